"""One phase of one block of rows, on the CPU."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from marl_envs.authoring.kernel.compiler.emit import (
    WORD,
    at_row,
    has_bits,
    line_before,
    move_bytes,
    open_row,
    pass_on_error,
    prefetch,
    stream_bytes,
    stream_lines,
    to_next_line,
)
from marl_envs.authoring.kernel.compiler.front_end import SIGNATURES, call
from marl_envs.authoring.kernel.phases import IS_DUE, MOVE, SHOW, STEP
from marl_envs.authoring.kernel.program import Program

STREAM = 256, 512  # modes, for each phase: its large outputs go past the caches

# Bytes of one row, for outputs that are prefetched or streamed as each row steps. The processor
# fetches smaller ones itself, and larger ones would fill its queues.
BY_ROW = range(128, 2049)
_AHEAD = 2  # rows, for the next input, which `observe` may write at once
# Rows of a block. Small rows are all stepped, and then all observed. `observe` then doesn't wait
# for what `on_step` has only just written, and each loop has the registers to itself.
_LEAST_FOR_HALVES = 64


class Output(NamedTuple):
    """Where a block's values of a slot go after a phase."""

    slot: int
    phase: int
    target: Any


def streams(builder: Any, mode: Any, spacing: Any) -> tuple[Any, Any]:
    """Whether each phase's outputs are streamed. Spaced rows fill too few whole cache lines."""
    step, reset = (has_bits(builder, mode, bit) for bit in STREAM)
    return builder.and_(step, builder.icmp_signed("==", spacing, WORD(1))), reset


def call_phases(context: Any, builder: Any, name: str, *values: Any) -> Any:
    status, result = call(builder, name, SIGNATURES[name], *values)
    pass_on_error(context, builder, status)
    return result


class Rows:
    """A function of its own, since as its arguments the slots can be declared not to overlap.

    They are the block's start in each of `slots`, and the target of each of `outputs`. Then come
    the work area, the first row, the count, the mode and the spacing.
    """

    def __init__(
        self,
        context: Any,
        module: Any,
        name: str,
        program: Program,
        block: int,
        slots: list[int],
        outputs: list[Output],
    ) -> None:
        self._context, self._program, self._block = context, program, block
        convention = context.call_conv
        self.kinds = [types.voidptr] * (len(slots) + len(outputs) + 1) + [types.intp] * 4
        kind = convention.get_function_type(types.none, self.kinds)
        self.function = function = ir.Function(module, kind, name)
        function.linkage = "internal"
        function.attributes.add("noinline")
        names = list(map(str, range(len(self.kinds))))
        convention.decorate_function(function, names, self.kinds, True)
        *addresses, self._work, self._first, self._count, self._mode, self._spacing = (
            convention.get_arguments(function)
        )
        self._starts = dict(zip(slots, addresses, strict=False))
        targets = zip(outputs, addresses[len(slots) :], strict=True)
        self._outputs = [output._replace(target=target) for output, target in targets]
        self._builder = ir.IRBuilder(function.append_basic_block())
        self._streams = streams(self._builder, self._mode, self._spacing)

    def step(self) -> None:
        """Phase 0. If its outputs are streamed, it also copies out those in `BY_ROW`."""
        builder, finish = self._builder, self._phase_0()
        large = [x for x in self._outputs if not x.phase and self._size(x) in BY_ROW]
        with cgutils.for_range(builder, self._count) as rows:
            self._prefetch(rows.index)
            # A row at a time, so that memory takes those writes while the next row is worked out.
            is_later = builder.icmp_signed(">", rows.index, WORD(0))
            with builder.if_then(builder.and_(self._streams[0], is_later)):
                for output in large:
                    edges = (self._edge(output, builder.sub(rows.index, WORD(x))) for x in (1, 0))
                    stream_lines(builder, output.target, self._starts[output.slot], *edges)
            finish(rows.index)
        with builder.if_then(self._streams[0]):
            for output in large:
                self._stream_ends(output)
        self._context.call_conv.return_native_none(builder)

    def reset(self) -> None:
        """Phase 1. Few rows are due, and a loop that only lists them is far lighter."""
        builder, found = self._builder, cgutils.alloca_once_value(self._builder, WORD(0))
        due = cgutils.alloca_once(builder, WORD, self._block)
        with cgutils.for_range(builder, self._count) as rows:
            is_due, count = self._run(IS_DUE, rows.index, self._mode), builder.load(found)
            builder.store(rows.index, builder.gep(due, [count]))
            builder.store(builder.add(count, builder.zext(is_due, WORD)), found)
        with cgutils.for_range(builder, builder.load(found)) as places:
            self._run(1, builder.load(builder.gep(due, [places.index])), self._mode)
        self._context.call_conv.return_native_none(builder)

    def _phase_0(self) -> Callable[[Any], object]:
        """Emits its first half, if that runs apart. Returns what emits the rest for one row."""
        builder, mode = self._builder, self._mode
        if self._block < _LEAST_FOR_HALVES:
            return lambda row: self._run(0, row, mode)
        moved = cgutils.alloca_once(builder, cgutils.int8_t, self._block)
        with cgutils.for_range(builder, self._count) as rows:
            changed = self._run(MOVE, rows.index, builder.or_(mode, WORD(STEP)))
            builder.store(builder.zext(changed, cgutils.int8_t), builder.gep(moved, [rows.index]))

        def show(row: Any) -> None:
            step = builder.mul(
                builder.zext(builder.load(builder.gep(moved, [row])), WORD), WORD(STEP)
            )
            self._run(SHOW, row, builder.or_(builder.and_(mode, WORD(~STEP)), step))

        return show

    def _run(self, phase: int, index: Any, mode: Any) -> Any:
        builder = self._builder
        running = builder.bitcast(self._work, WORD.as_pointer())
        builder.store(builder.add(self._first, index), running)
        row = open_row(builder, self._program, self._starts, index)
        return call_phases(self._context, builder, "run_phase", row, WORD(phase), mode)

    def _prefetch(self, row: Any) -> None:
        """So that the destinations arrive as the rows step."""
        builder, small = self._builder, []  # Adjacent rows of these share their cache lines.
        for output in self._outputs:
            size, (_, phase, target) = self._size(output), output
            index = builder.add(row, WORD(_AHEAD)) if phase else builder.mul(row, self._spacing)
            if size in BY_ROW:
                with builder.if_then(builder.not_(self._streams[phase])):
                    prefetch(builder, at_row(builder, target, index, size), size)
            elif size < BY_ROW.start and not phase:
                small.append((target, index, size))
        with builder.if_then(builder.icmp_signed("!=", self._spacing, WORD(1))):
            for target, index, size in small:
                prefetch(builder, at_row(builder, target, index, size), size)

    def _edge(self, output: Output, rows: Any) -> Any:
        """Where the whole cache lines of so many rows end, in bytes from the target."""
        size = WORD(self._size(output))
        return line_before(self._builder, output.target, self._builder.mul(rows, size))

    def _stream_ends(self, output: Output) -> None:
        """What the loop has left: the bytes before the first whole line, and the last row."""
        builder, target, source = self._builder, output.target, self._starts[output.slot]
        move_bytes(builder, target, source, to_next_line(builder, target), 1)
        edge = self._edge(output, builder.sub(self._count, WORD(1)))
        rest = builder.sub(builder.mul(self._count, WORD(self._size(output))), edge)
        stream_bytes(builder, builder.gep(target, [edge]), builder.gep(source, [edge]), rest)

    def _size(self, output: Output) -> int:
        return self._program.slots[output.slot].size
