"""Copies that a block's threads make together, adjacent threads to adjacent bytes.

A load takes hundreds of cycles to arrive, so a thread starts many before it stores any.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils

INT = ir.IntType(32)
_UNITS = {
    1: ir.IntType(8),
    2: ir.IntType(16),
    4: INT,
    8: ir.VectorType(INT, 2),
    16: ir.VectorType(INT, 4),
}
_MOST_ROUNDS = 8  # of one move, with no loop
_MOST_REGISTERS = 80  # for values on their way


class Move(NamedTuple):
    """`count` parts of `size` bytes. `count` is a value of the code, and is at most `most`."""

    target: Any
    source: Any
    size: int
    count: Any
    most: int
    alignment: int  # of both ends
    wanted: Callable[[Any], Any] | None = None  # whether to copy the part with this index


class _Load(NamedTuple):
    """One unit for each thread."""

    move: Move
    width: int
    place: Any  # in units


class Copier:
    def __init__(self, builder: Any, thread: Any, threads: int) -> None:
        self._builder, self._thread, self._threads = builder, thread, threads

    def copy(self, moves: Iterable[Move]) -> None:
        widths = [(move, self._width(move)) for move in moves if move.size]
        loads: list[_Load] = []
        for move, width in widths:
            rounds = -(-move.size * move.most // (width * self._threads))
            if rounds > _MOST_ROUNDS:
                self._emit_loop(move, width)
                continue
            loads += self._loads(move, width, self._thread, rounds)
            if sum(-(-x.width // 4) for x in loads) >= _MOST_REGISTERS:
                self._emit(loads)
                loads = []
        self._emit(loads)
        self._copy_ends([(move, width) for move, width in widths if move.size % width])

    def _width(self, move: Move) -> int:
        """The narrowest unit with which one round is enough, or else the widest."""
        whole = move.size if move.wanted else move.size * move.most
        widths = [x for x in _UNITS if move.alignment % x == 0 == whole % x]
        return next((x for x in widths if move.size * move.most <= x * self._threads), widths[-1])

    def _bytes(self, move: Move) -> Any:
        return self._builder.mul(move.count, INT(move.size), flags=["nuw", "nsw"])

    def _units(self, move: Move, width: int) -> Any:
        return self._builder.udiv(self._bytes(move), INT(width))

    def _loads(self, move: Move, width: int, first: Any, rounds: int) -> list[_Load]:
        places = (
            self._builder.add(first, INT(x * self._threads), flags=["nuw", "nsw"])
            for x in range(rounds)
        )
        return [_Load(move, width, place) for place in places]

    def _emit(self, loads: list[_Load]) -> None:
        builder, values = self._builder, []
        for move, width, place in loads:
            counts = builder.icmp_unsigned("<", place, self._units(move, width))
            if move.wanted:
                part = builder.udiv(builder.select(counts, place, INT(0)), INT(move.size // width))
                counts = builder.and_(counts, move.wanted(part))
            before = builder.block
            with builder.if_then(counts):
                loaded = builder.load(self._at(move.source, width, place), align=width)
                within = builder.block
            value = builder.phi(_UNITS[width])
            value.add_incoming(loaded, within)
            value.add_incoming(value.type(ir.Undefined), before)
            values.append((counts, value))
        for (move, width, place), (counts, value) in zip(loads, values, strict=True):
            with builder.if_then(counts):
                builder.store(value, self._at(move.target, width, place), align=width)

    def _emit_loop(self, move: Move, width: int) -> None:
        builder, before = self._builder, self._builder.block
        body, end = builder.append_basic_block(), builder.append_basic_block()
        builder.branch(body)
        builder.position_at_end(body)
        place = builder.phi(INT)
        self._emit(self._loads(move, width, place, _MOST_ROUNDS))
        following = builder.add(place, INT(self._threads * _MOST_ROUNDS))
        place.add_incoming(self._thread, before)
        place.add_incoming(following, builder.block)
        more = builder.icmp_unsigned("<", following, self._units(move, width))
        builder.cbranch(more, body, end)
        builder.position_at_end(end)

    def _copy_ends(self, widths: list[tuple[Move, int]]) -> None:
        """The bytes after the last whole unit, which only a block that isn't full has."""
        if not widths:
            return
        builder, some, loads = self._builder, widths[0][0], []
        with cgutils.if_unlikely(builder, builder.icmp_unsigned("<", some.count, INT(some.most))):
            for move, width in widths:
                first = builder.add(builder.mul(self._units(move, width), INT(width)), self._thread)
                loads += self._loads(move, 1, first, -(-width // self._threads))
            self._emit(loads)

    def _at(self, start: Any, width: int, place: Any) -> Any:
        units = self._builder.bitcast(start, _UNITS[width].as_pointer())
        return self._builder.gep(units, [place], inbounds=True)
