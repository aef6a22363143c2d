"""The two kernels around the phases, as LLVM code.

`check` looks at every row's actions. `run` has a block of threads copy some rows into shared
memory, adjacent threads to adjacent bytes; one thread steps each row there, and all copy out.
A thread that worked on its row in global memory would be many times slower.

Both take the same arguments: the words of a `Table` at `parameters(program)`.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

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
from marl_envs.authoring.kernel.cuda.staging import staging_of
from marl_envs.authoring.kernel.fields import Home
from marl_envs.authoring.kernel.phases import AUTORESET, OUTERMOST, RESET, STEP
from marl_envs.authoring.kernel.program import Program

# The words that follow a table's addresses.
STATUS, SPILL, ROWS, MODE = MORE = range(-4, 0)
# The status has the first row with a bad action; the first row that raised, with the number of its
# error in the low bits; and whether an earlier call has had either. Then no row moves.
BAD_ROW, RAISED, STOPPED = range(3)
NONE, ERROR_BITS = 2**63 - 1, 20
SOUND = [NONE, NONE, 0]

_SHARED_SPACE, _INT = 3, ir.IntType(32)
_UNITS = {16: ir.VectorType(_INT, 4), 4: _INT, 1: cgutils.int8_t}


def parameters(program: Program) -> list[int]:
    slots, homes = program.slots, (Home.STATE, Home.INPUT, Home.SHARED)
    outputs = range(len(slots), len(slots) + sum(map(len, program.outputs)))
    return [*(at for at, slot in enumerate(slots) if slot.home in homes), *outputs, *MORE]


def kernels_module(program: Program) -> str:
    module = ir.Module()
    _Check(module, "check", program).emit()
    _Run(module, "run", program).emit()
    return str(module)


class _Kernel:
    def __init__(self, module: Any, name: str, program: Program) -> None:
        self._program, places = program, parameters(program)
        kinds = [WORD if at in (ROWS, MODE) else ADDRESS for at in places]
        function = ir.Function(module, ir.FunctionType(ir.VoidType(), kinds), name)
        function.calling_convention = "ptx_kernel"
        self._words = dict(zip(places, function.args, strict=True))
        for at, slot in enumerate(program.slots):
            if slot.home in (Home.INPUT, Home.SHARED):  # Nothing writes these during a call.
                self._words[at].add_attribute("noalias")
        self._builder = ir.IRBuilder(function.append_basic_block())
        self._thread, self._threads, self._block = map(self._register, ("tid", "ntid", "ctaid"))

    def _register(self, name: str) -> Any:
        return self._builder.zext(self._intrinsic(f"read.ptx.sreg.{name}.x", _INT), WORD)

    def _intrinsic(self, name: str, result: Any, *values: Any) -> Any:
        kind = ir.FunctionType(result, [value.type for value in values])
        function = cgutils.get_or_insert_function(self._builder.module, kind, f"llvm.nvvm.{name}")
        return self._builder.call(function, values)

    def _status(self, word: int) -> Any:
        return cgutils.gep(
            self._builder, self._builder.bitcast(self._words[STATUS], WORD.as_pointer()), word
        )

    def _has(self, word: int) -> Any:
        value = self._builder.load(self._status(word))
        return self._builder.icmp_signed("!=", value, WORD(SOUND[word]))

    def _report(self, word: int, value: Any) -> None:
        self._builder.atomic_rmw("min", self._status(word), value, "monotonic")

    def _call(self, name: str, *values: Any) -> tuple[Any, Any]:
        return call(self._builder, name, SIGNATURES[name], *values)


class _Check(_Kernel):
    def emit(self) -> None:
        builder, words = self._builder, self._words
        index = builder.add(builder.mul(self._block, self._threads), self._thread)
        with builder.if_else(builder.or_(self._has(RAISED), self._has(STOPPED))) as (stop, go):
            with stop:
                builder.store(WORD(1), self._status(STOPPED))
            with go, builder.if_then(builder.icmp_signed("<", index, words[ROWS])):
                _, bad = self._call(
                    "bad_actions", open_row(builder, self._program, words, index), words[MODE]
                )
                with cgutils.if_unlikely(builder, cgutils.is_not_null(builder, bad)):
                    self._report(BAD_ROW, index)
        builder.ret_void()


class _Run(_Kernel):
    def emit(self) -> None:
        builder, words, program = self._builder, self._words, self._program
        slots, staging = program.slots, staging_of(program)
        self._most = staging.rows
        self._first = builder.mul(self._block, WORD(staging.rows))
        self._count = smaller(builder, WORD(staging.rows), builder.sub(words[ROWS], self._first))
        self._homes = {
            at: at_row(builder, words[at], self._first, 0 if x.home is Home.SHARED else x.size)
            for at, x in enumerate(slots)
            if at in words
        }
        spill = at_row(builder, words[SPILL], self._block, staging.spill_bytes)
        self._starts = {
            **self._homes,
            **{at: builder.gep(spill, [WORD(x)]) for at, x in staging.spilled.items()},
            **{
                at: self._shared(f"slot{at}", slots[at].size * staging.rows)
                for at in staging.staged
            },
        }
        self._observed = self._shared("observed", staging.rows)
        state = [at for at in staging.staged if slots[at].home is Home.STATE]
        # A row that steps writes its observations anew, so only the others need their old ones.
        late = [at for at in state if at in program.observations]

        stopped = builder.or_(self._has(BAD_ROW), self._has(STOPPED))
        with cgutils.if_unlikely(builder, stopped):
            builder.store(WORD(1), self._status(STOPPED))
        mode = builder.select(stopped, builder.and_(words[MODE], WORD(OUTERMOST)), words[MODE])
        for at in state:
            if at not in late:
                self._copy_block(self._starts[at], self._homes[at], at)
        self._barrier()
        with cgutils.for_range(builder, WORD(2)) as phases:
            self._run_rows(phases.index, mode)
            self._barrier()
            self._copy_results(phases.index, late)
            self._barrier()
        for at in state:
            self._copy_block(self._homes[at], self._starts[at], at)
        builder.ret_void()

    def _run_rows(self, phase: Any, mode: Any) -> None:
        builder = self._builder
        with self._shared_out(self._count) as index:
            row = open_row(builder, self._program, self._starts, index)
            status, observed = self._call("run_phase", row, phase, mode)
            observed = builder.zext(builder.and_(status.is_ok, observed), cgutils.int8_t)
            builder.store(observed, builder.gep(self._observed, [index]))
            with cgutils.if_unlikely(builder, status.is_error):
                # `ptx.py` puts numbers in the place of the errors' addresses.
                error = builder.select(
                    status.is_user_exc, builder.ptrtoint(status.excinfoptr, WORD), WORD(0)
                )
                place = builder.shl(builder.add(self._first, index), WORD(ERROR_BITS))
                self._report(RAISED, builder.or_(place, error))

    def _copy_results(self, phase: Any, late: list[int]) -> None:
        builder, program = self._builder, self._program
        is_step = cgutils.is_null(builder, phase)
        with builder.if_then(is_step):
            with cgutils.for_range(builder, self._count) as rows:
                observed = builder.load(builder.gep(self._observed, [rows.index]))
                with builder.if_then(cgutils.is_null(builder, observed)):
                    for at in late:
                        size = program.slots[at].size
                        target = at_row(builder, self._starts[at], rows.index, size)
                        source = at_row(builder, self._homes[at], rows.index, size)
                        self._copy(target, source, WORD(size), size)
            self._barrier()
        place = len(program.slots)
        turns = (is_step, STEP), (builder.not_(is_step), AUTORESET | RESET)
        for outputs, (is_turn, bits) in zip(program.outputs, turns, strict=True):
            with builder.if_then(builder.and_(is_turn, has_bits(builder, self._words[MODE], bits))):
                for at in outputs:
                    size = program.slots[at].size
                    target = at_row(builder, self._words[place], self._first, size)
                    self._copy_block(target, self._starts[at], at)
                    place += 1

    def _shared(self, name: str, size: int) -> Any:
        kind = ir.ArrayType(cgutils.int8_t, max(size, 1))
        array = ir.GlobalVariable(self._builder.module, kind, name, _SHARED_SPACE)
        array.linkage, array.align, array.initializer = "internal", 16, kind(ir.Undefined)
        return self._builder.addrspacecast(array, ADDRESS)

    def _barrier(self) -> None:
        self._intrinsic("barrier.cta.sync.aligned.all", ir.VoidType(), _INT(0))

    @contextmanager
    def _shared_out(self, stop: Any, start: Any = None) -> Iterator[Any]:
        """A loop in which each of the block's threads takes every nth index."""
        first = self._thread if start is None else self._builder.add(start, self._thread)
        with cgutils.for_range_slice(self._builder, first, stop, self._threads) as (index, _):
            yield index

    def _copy_block(self, target: Any, source: Any, slot: int) -> None:
        size = self._program.slots[slot].size
        self._copy(target, source, self._builder.mul(self._count, WORD(size)), size * self._most)

    def _copy(self, target: Any, source: Any, size: Any, period: int) -> None:
        """Both ends lie a multiple of `period` bytes after an address that 16 divides."""
        builder, done = self._builder, None
        for width in dict.fromkeys([next(x for x in _UNITS if period % x == 0), 1]):
            count, unit = builder.udiv(size, WORD(width)), _UNITS[width].as_pointer()
            with self._shared_out(count, done) as index:
                to, start = (
                    builder.gep(builder.bitcast(x, unit), [index]) for x in (target, source)
                )
                builder.store(builder.load(start, align=width), to, align=width)
            done = builder.mul(count, WORD(width))
