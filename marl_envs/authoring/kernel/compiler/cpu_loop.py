"""The CPU's loop over rows, as machine code.

It takes a block of rows at a time, so that their results are copied out while still in the cache.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numba
from numba import types
from numba.core import cgutils, serialize
from numba.core.compiler import CompileResult
from numba.core.compiler_lock import global_compiler_lock
from numba.core.environment import lookup_environment
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from marl_envs.authoring.kernel.calls import Code, in_work_area, packed
from marl_envs.authoring.kernel.compiler import cache
from marl_envs.authoring.kernel.compiler.cpu_rows import BY_ROW, Output, Rows, call_phases, streams
from marl_envs.authoring.kernel.compiler.emit import (
    ADDRESS,
    WORD,
    at_row,
    has_bits,
    move_bytes,
    open_row,
    pass_on_error,
    smaller,
    stream_bytes,
)
from marl_envs.authoring.kernel.compiler.front_end import FrontEnd
from marl_envs.authoring.kernel.fields import Home
from marl_envs.authoring.kernel.phases import AUTORESET, RESET, STEP, UNKEPT
from marl_envs.authoring.kernel.program import Program

# `loop(table, work, mode, start, stop)` returns the first row with a bad action, or -1. The first
# word of `work` has the row that is running, for the sake of errors. The table ends with the call's
# `Place`: the rows of a step's destinations are spaced by the length.
Loop = Callable[[int, int, int, int, int], int]
CHECK, RUN = 64, 128  # beside the modes of the phases

# So many rows of 4-byte numbers fill whole cache lines. Streaming is slow where it splits a line.
ALIGNED_ROWS = 16

_HEAD, _BLOCK_BYTES, _MOST_BYTES, _MOST_ROWS = 64, 2**15, 2**17, 256
_LEAST_STREAMED = 32  # bytes of one row
_SIGNATURE = (types.intp,) * 5
_LOOPS: dict[str, CompileResult] = {}  # whole, since the code has bare addresses of their parts


def block_rows(program: Program) -> int:
    size = sum(slot.size for slot in program.slots if slot.home is Home.STATE)
    # Large rows overflow the first cache anyway, and each block has a cost of its own.
    least = min(ALIGNED_ROWS, _MOST_BYTES // size)
    rows = max(1, least, min(_MOST_ROWS, _BLOCK_BYTES // size))
    return rows - rows % ALIGNED_ROWS or 1 << (rows.bit_length() - 1)


def work_bytes(program: Program) -> int:
    return _HEAD + _work_area(program)[1]


def _work_area(program: Program) -> tuple[dict[int, int], int]:
    """Observations that are streamed, and not kept, are made here."""
    return packed(program, [*in_work_area(program), *program.observations], block_rows(program))


def loop_of(code: Code) -> Loop:
    context = cpu_target.target_context
    front = FrontEnd(code, "cpu", on_cpu=True)
    if front.key not in _LOOPS:
        if (stored := cache.load(front.key)) is not None:
            with global_compiler_lock:
                context.refresh()
                result = CompileResult._rebuild(context, *pickle.loads(stored))
        else:
            result = _compile(front, code.program)
            if not result.library.has_dynamic_globals:  # addresses of this process
                cache.store(front.key, serialize.dumps(result._reduce()))
        _LOOPS[front.key] = result
    loop: Loop = _LOOPS[front.key].entry_point
    return loop


def _compile(front: FrontEnd, program: Program) -> Any:
    with front.compiling() as library:

        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            context.add_linking_libs([library])
            return _Emitter(context, program).loop(builder, *arguments)

        body = intrinsic(lambda typing, a, b, c, d, e: (types.intp(*_SIGNATURE), generate))

        def loop(table: int, work: int, mode: int, start: int, stop: int) -> Any:
            return body(table, work, mode, start, stop)

        loop.__qualname__ = f"kernel_{front.key}"
        compiled = numba.njit(loop, nogil=True, no_cfunc_wrapper=True)
        with _vectorizing():
            compiled.compile(_SIGNATURE)
        result = compiled.overloads[_SIGNATURE]
        # `print` finds its Python objects through these.
        environments = []
        for variable in result.library._final_module.global_variables:
            if (environment := lookup_environment(variable.name)) is not None:
                result.library.codegen.set_env(variable.name, environment)
                environments.append(environment)
        return result._replace(referenced_envs=environments)


@contextmanager
def _vectorizing() -> Iterator[None]:
    """Numba leaves out the pass that joins neighbouring stores, which is most of an `observe`."""
    before, numba.config.SLP_VECTORIZE = numba.config.SLP_VECTORIZE, 1
    try:
        yield
    finally:
        numba.config.SLP_VECTORIZE = before


def _copy_out(
    builder: Any, phase: int, moves: list[tuple[Any, Any, int]], count: Any, spacing: Any, past: Any
) -> None:
    with builder.if_else(builder.icmp_signed("==", spacing, WORD(1))) as (adjacent, spaced):
        with adjacent:
            for target, source, size in moves:
                total = builder.mul(count, WORD(size))
                own = past if size >= _LEAST_STREAMED else cgutils.false_bit
                with builder.if_else(own) as (streamed, cached):
                    with streamed:
                        if phase or size not in BY_ROW:  # `Rows.step` has done the others.
                            stream_bytes(builder, target, source, total)
                    with cached, builder.if_then(builder.icmp_unsigned("!=", target, source)):
                        move_bytes(builder, target, source, total, 1)
        with spaced, cgutils.for_range(builder, count) as rows:
            index = builder.mul(rows.index, spacing)
            for target, source, size in moves:
                here = at_row(builder, source, rows.index, size)
                move_bytes(builder, at_row(builder, target, index, size), here, WORD(size), 1)


class _Emitter:
    def __init__(self, context: Any, program: Program) -> None:
        self._context, self._program = context, program
        self._block = block_rows(program)
        self._offsets = _work_area(program)[0]
        homes = Home.STATE, Home.INPUT, Home.SHARED
        self._tensors = [at for at, slot in enumerate(program.slots) if slot.home in homes]

    def loop(self, builder: Any, table: Any, work: Any, mode: Any, start: Any, stop: Any) -> Any:
        program, words = self._program, builder.inttoptr(table, ADDRESS.as_pointer())
        count = len(program.slots) + sum(map(len, program.outputs))
        addresses = [builder.load(cgutils.gep(builder, words, at)) for at in range(count)]
        spacing, time = (
            builder.ptrtoint(builder.load(cgutils.gep(builder, words, at)), WORD)
            for at in (count, count + 1)
        )
        for place, at in enumerate(program.outputs[0], len(program.slots)):
            addresses[place] = at_row(builder, addresses[place], time, program.slots[at].size)
        with builder.if_then(has_bits(builder, mode, CHECK)):
            bad = self._first_bad_row(builder, addresses, mode, start, stop)
            with cgutils.if_unlikely(builder, builder.icmp_signed("<", bad, stop)):
                self._context.call_conv.return_value(builder, bad)
        with builder.if_then(has_bits(builder, mode, RUN)):
            blocks = cgutils.for_range_slice(builder, start, stop, WORD(self._block))
            with blocks as (first, _):
                size = smaller(builder, WORD(self._block), builder.sub(stop, first))
                work_area = builder.inttoptr(work, ADDRESS)
                self._run_block(builder, addresses, work_area, mode, first, size, spacing)
            builder.fence("seq_cst")
        return WORD(-1)

    def _first_bad_row(
        self, builder: Any, addresses: list[Any], mode: Any, start: Any, stop: Any
    ) -> Any:
        """Or `stop`. With no way out of the loop, it checks several rows at once."""
        starts = {at: addresses[at] for at in self._tensors}
        first = cgutils.alloca_once_value(builder, stop)
        with cgutils.for_range(builder, stop, start) as rows:
            row = open_row(builder, self._program, starts, rows.index)
            bad = call_phases(self._context, builder, "bad_actions", row, mode)
            own = builder.select(cgutils.is_not_null(builder, bad), rows.index, stop)
            builder.store(smaller(builder, own, builder.load(first)), first)
        return builder.load(first)

    def _run_block(
        self,
        builder: Any,
        addresses: list[Any],
        work: Any,
        mode: Any,
        first: Any,
        count: Any,
        spacing: Any,
    ) -> None:
        slots, starts = self._program.slots, {}
        for at in self._tensors:
            size = 0 if slots[at].home is Home.SHARED else slots[at].size
            starts[at] = at_row(builder, addresses[at], first, size)
        rooms = {at: builder.gep(work, [WORD(_HEAD + x)]) for at, x in self._offsets.items()}
        starts = {**rooms, **starts}
        destinations = iter(addresses[len(slots) :])
        outputs = [
            Output(at, phase, at_row(builder, next(destinations), row, slots[at].size))
            for phase, row in enumerate((builder.mul(first, spacing), first))
            for at in self._program.outputs[phase]
        ]
        unkept, streamed = has_bits(builder, mode, UNKEPT), streams(builder, mode, spacing)
        for at, phase, target in outputs:
            if phase and at in self._program.observations:
                elsewhere = builder.select(streamed[1], rooms[at], target)
                starts[at] = builder.select(unkept, elsewhere, starts[at])
        context, program = self._context, self._program
        for phase, bits in enumerate((STEP, AUTORESET | RESET)):
            with builder.if_then(has_bits(builder, mode, bits)):
                early = [] if phase else outputs
                name = f"phase_{phase}"
                rows = Rows(context, builder.module, name, program, self._block, [*starts], early)
                (rows.reset if phase else rows.step)()
                values = [*starts.values(), *(x.target for x in early), work]
                values += [first, count, mode, spacing]
                status, _ = context.call_conv.call_function(
                    builder, rows.function, types.none, rows.kinds, values
                )
                pass_on_error(context, builder, status)
                moves = [
                    (x.target, starts[x.slot], slots[x.slot].size)
                    for x in outputs
                    if x.phase == phase
                ]
                _copy_out(
                    builder, phase, moves, count, WORD(1) if phase else spacing, streamed[phase]
                )
