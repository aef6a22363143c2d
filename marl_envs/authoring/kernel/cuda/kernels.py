"""The two kernels around the phases, as LLVM code.

`check` looks at every row's actions. `run` has a block of threads copy some rows into shared
memory; one thread steps each row there, and all copy out. A thread that worked on its row in
global memory would be many times slower.

Both take the same arguments: the words of a `Table` at `parameters(program)`.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils

from marl_envs.authoring.kernel.compiler.emit import (
    ADDRESS,
    WORD,
    at_row,
    has_bits,
    open_row,
    smaller,
)
from marl_envs.authoring.kernel.compiler.front_end import SIGNATURES, call
from marl_envs.authoring.kernel.cuda import staging
from marl_envs.authoring.kernel.cuda.copies import INT, Copier, Move
from marl_envs.authoring.kernel.fields import Home
from marl_envs.authoring.kernel.phases import AUTORESET, OUTERMOST, RESET, STEP
from marl_envs.authoring.kernel.program import Program

# The words that follow a table's addresses. The alarm is a word of the host's memory, or null.
# A fault sets it, so a call that has had none need not fetch the status.
STATUS, ALARM, SPILL, ROWS, MODE = MORE = range(-5, 0)
# The status has the first row with a bad action; the first row that raised, with the number of its
# error in the low bits; and whether an earlier call has had either. Then no row moves.
BAD_ROW, RAISED, STOPPED = range(3)
NONE, ERROR_BITS = 2**63 - 1, 20
SOUND = [NONE, NONE, 0]
CHECK_THREADS = 128

_BYTE = cgutils.int8_t
_GLOBAL_ADDRESS, _SHARED_SPACE = _BYTE.as_pointer(1), 3
_ALIGNMENT = 16  # of shared memory, and of the engine's own tensors


class Form(NamedTuple):
    """What the kernels' code depends on, besides the env."""

    threads: int  # in a block of `run`
    overlaps: bool  # whether `run` may start, and copy its rows in, while `check` is at work


def parameters(program: Program) -> list[int]:
    slots, homes = program.slots, (Home.STATE, Home.INPUT, Home.SHARED)
    outputs = range(len(slots), len(slots) + sum(map(len, program.outputs)))
    return [*(at for at, slot in enumerate(slots) if slot.home in homes), *outputs, *MORE]


def kernels_module(program: Program, form: Form) -> str:
    module = ir.Module()
    _Check(module, "check", program, form, parameters(program)).emit()
    _Run(module, "run", program, form, parameters(program)).emit()
    return str(module)


class _Function:
    """Its arguments are the table's words at `places`, and then `more`."""

    def __init__(
        self, module: Any, name: str, program: Program, form: Form, places: list[int], *more: Any
    ) -> None:
        self._program, self._form = program, form
        kinds = [WORD if at in (ROWS, MODE) else _GLOBAL_ADDRESS for at in places]
        self.function = ir.Function(module, ir.FunctionType(ir.VoidType(), [*kinds, *more]), name)
        self._builder = builder = ir.IRBuilder(self.function.append_basic_block())
        self._given = dict(zip(places, self.function.args, strict=False))
        for at, slot in enumerate(program.slots):
            if at in places and slot.home in (Home.INPUT, Home.SHARED):  # Nothing writes these.
                self._given[at].add_attribute("noalias")
        self._words = {
            at: x if x.type == WORD else builder.addrspacecast(x, ADDRESS)
            for at, x in self._given.items()
        }
        self._thread = self._intrinsic("read.ptx.sreg.tid.x", INT)
        self._block = builder.zext(self._intrinsic("read.ptx.sreg.ctaid.x", INT), WORD)

    def _intrinsic(self, name: str, result: Any, *values: Any) -> Any:
        kind = ir.FunctionType(result, [value.type for value in values])
        function = cgutils.get_or_insert_function(self._builder.module, kind, f"llvm.nvvm.{name}")
        return self._builder.call(function, values)

    def _overlap(self, action: str) -> None:
        """As an intrinsic, this would let LLVM move a load of the status ahead of it."""
        if self._form.overlaps:
            kind = ir.FunctionType(ir.VoidType(), [])
            self._builder.asm(kind, f"griddepcontrol.{action};", "~{memory}", [], side_effect=True)

    def _status(self, word: int) -> Any:
        return cgutils.gep(
            self._builder, self._builder.bitcast(self._words[STATUS], WORD.as_pointer()), word
        )

    def _has(self, word: int) -> Any:
        value = self._builder.load(self._status(word))
        return self._builder.icmp_signed("!=", value, WORD(SOUND[word]))

    def _report(self, word: int, value: Any) -> None:
        self._builder.atomic_rmw("min", self._status(word), value, "monotonic")
        self._sound_alarm()

    def _stop(self) -> None:
        self._builder.store(WORD(1), self._status(STOPPED))
        self._sound_alarm()

    def _sound_alarm(self) -> None:
        with self._builder.if_then(cgutils.is_not_null(self._builder, self._given[ALARM])):
            self._builder.store(_BYTE(1), self._words[ALARM])

    def _call(self, name: str, *values: Any) -> tuple[Any, Any]:
        return call(self._builder, name, SIGNATURES[name], *values)


class _Check(_Function):
    def emit(self) -> None:
        builder, words = self._builder, self._words
        self.function.calling_convention = "ptx_kernel"
        self._overlap("launch_dependents")
        first = builder.mul(self._block, WORD(CHECK_THREADS))
        index = builder.add(first, builder.zext(self._thread, WORD))
        with builder.if_else(builder.or_(self._has(RAISED), self._has(STOPPED))) as (stop, go):
            with stop:
                self._stop()
            with go, builder.if_then(builder.icmp_signed("<", index, words[ROWS])):
                _, bad = self._call(
                    "bad_actions", open_row(builder, self._program, words, index), words[MODE]
                )
                with cgutils.if_unlikely(builder, cgutils.is_not_null(builder, bad)):
                    self._report(BAD_ROW, index)
        builder.ret_void()


class _OfBlock(_Function):
    """Knows where its block's rows are."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        builder, words, slots = self._builder, self._words, self._program.slots
        self._plan = plan = staging.staging_of(self._program)
        self._first = builder.mul(self._block, WORD(plan.rows))
        count = smaller(builder, WORD(plan.rows), builder.sub(words[ROWS], self._first))
        self._count = builder.trunc(count, INT)
        self._homes = {
            at: at_row(builder, words[at], self._first, 0 if x.home is Home.SHARED else x.size)
            for at, x in enumerate(slots)
            if at in words
        }
        spill = at_row(builder, words[SPILL], self._block, plan.spill_bytes)
        self._starts = {
            **self._homes,
            **{at: builder.gep(spill, [WORD(x)]) for at, x in plan.spilled.items()},
            **{
                at: self._shared(f"slot{at}", staging.block_bytes(slots[at], plan.rows))
                for at in plan.staged
            },
        }
        # Which rows the phase has not observed anew; and whether the step has left any such.
        self._unobserved, self._some = (
            self._shared("unobserved", plan.rows),
            self._shared("some", 1),
        )

    def _shared(self, name: str, size: int) -> Any:
        module, kind = self._builder.module, ir.ArrayType(_BYTE, max(size, 1))
        if name not in module.globals:
            array = ir.GlobalVariable(module, kind, name, _SHARED_SPACE)
            array.linkage, array.align = "internal", _ALIGNMENT
            array.initializer = kind(ir.Undefined)
        return self._builder.addrspacecast(module.globals[name], ADDRESS)


class _Phase(_OfBlock):
    """One phase of the block's rows. It stays a function, so that `observe` is there only once."""

    def emit(self) -> None:
        builder = self._builder
        phase = builder.and_(self.function.args[-1], WORD(1))  # The halves' code is then dropped.
        self.function.linkage = "internal"
        self.function.attributes.add("noinline")
        rows = self._thread, self._count, INT(self._form.threads)
        if self._plan.rows <= self._form.threads:  # A loop would fill the registers with constants.
            with builder.if_then(builder.icmp_unsigned("<", *rows[:2])):
                self._run_row(self._thread, phase)
        else:
            with cgutils.for_range_slice(builder, *rows, INT) as (index, _):
                self._run_row(index, phase)
        builder.ret_void()

    def _run_row(self, index: Any, phase: Any) -> None:
        builder, index = self._builder, self._builder.zext(index, WORD)
        row = open_row(builder, self._program, self._starts, index)
        status, observed = self._call("run_phase", row, phase, self._words[MODE])
        unobserved = builder.not_(builder.and_(status.is_ok, observed))
        builder.store(builder.zext(unobserved, _BYTE), builder.gep(self._unobserved, [index]))
        with builder.if_then(unobserved):
            builder.store(_BYTE(1), self._some)
        with cgutils.if_unlikely(builder, status.is_error):
            # `ptx.py` puts numbers in the place of the errors' addresses.
            error = builder.select(
                status.is_user_exc, builder.ptrtoint(status.excinfoptr, WORD), WORD(0)
            )
            place = builder.shl(builder.add(self._first, index), WORD(ERROR_BITS))
            self._report(RAISED, builder.or_(place, error))


class _Run(_OfBlock):
    def emit(self) -> None:
        builder, program, staged = self._builder, self._program, self._plan.staged
        self.function.calling_convention = "ptx_kernel"
        places = [at for at in self._given if at < len(program.slots) and at not in staged]
        phase = _Phase(builder.module, "phase", program, self._form, places, WORD)
        phase.emit()

        # A row that steps writes its observations anew, so only the others need their old ones.
        early = (at for at in staged if at in self._homes and at not in program.observations)
        builder.store(_BYTE(0), self._some)
        self._copy(map(self._move_in, early))
        self._overlap("wait")
        stopped = builder.or_(self._has(BAD_ROW), self._has(STOPPED))
        with cgutils.if_unlikely(builder, stopped):
            self._stop()
        given, mode = {**self._given}, self._given[MODE]
        given[MODE] = builder.select(stopped, builder.and_(mode, WORD(OUTERMOST)), mode)
        for number, copy_out in enumerate((self._copy_after, self._copy_first)):
            self._barrier()
            builder.call(phase.function, [*map(given.__getitem__, places), WORD(number)])
            self._barrier()
            copy_out()
        state = (at for at in staged if program.slots[at].home is Home.STATE)
        self._copy(self._move(self._homes[at], self._starts[at], at) for at in state)
        builder.ret_void()

    def _copy_after(self) -> None:
        builder, program = self._builder, self._program
        late = (at for at in self._plan.staged if at in program.observations)
        with builder.if_then(cgutils.is_not_null(builder, builder.load(self._some))):
            self._copy(self._move_in(at)._replace(wanted=self._is_unobserved) for at in late)
            self._barrier()
        with builder.if_then(has_bits(builder, self._words[MODE], STEP)):
            self._copy(self._moves_out(program.outputs[0], len(program.slots)))

    def _copy_first(self) -> None:
        builder, (after, first) = self._builder, self._program.outputs
        with builder.if_then(has_bits(builder, self._words[MODE], AUTORESET | RESET)):
            self._copy(self._moves_out(first, len(self._program.slots) + len(after)))

    def _copy(self, moves: Iterable[Move]) -> None:
        Copier(self._builder, self._thread, self._form.threads, staging.WARP).copy(moves)

    def _move(self, target: Any, source: Any, at: int) -> Move:
        slot = self._program.slots[at]
        count, most = (INT(1), 1) if slot.home is Home.SHARED else (self._count, self._plan.rows)
        # An input may be a view that starts anywhere in the caller's tensor.
        alignment = slot.itemsize if slot.home is Home.INPUT else _ALIGNMENT
        return Move(target, source, slot.size, count, most, math.gcd(alignment, slot.size * most))

    def _move_in(self, at: int) -> Move:
        return self._move(self._starts[at], self._homes[at], at)

    def _moves_out(self, outputs: tuple[int, ...], first_place: int) -> list[Move]:
        builder, slots = self._builder, self._program.slots
        return [
            self._move(
                at_row(builder, self._words[place], self._first, slots[at].size),
                self._starts[at],
                at,
            )
            for place, at in enumerate(outputs, first_place)
        ]

    def _is_unobserved(self, row: Any) -> Any:
        builder = self._builder
        return cgutils.is_not_null(builder, builder.load(builder.gep(self._unobserved, [row])))

    def _barrier(self) -> None:
        self._intrinsic("barrier.cta.sync.aligned.all", ir.VoidType(), INT(0))
