"""Copies that a block's threads make together, adjacent threads to adjacent bytes.

A load takes hundreds of cycles to arrive, so a thread starts many before it stores any. Each move
also costs a dozen instructions, so the warps share out those that one warp can make at once.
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
_MOST_LOADS = 8  # of whole blocks of threads, on their way at once
_MOST_SMALL_LOADS = 16


class Move(NamedTuple):
    """`count` parts of `size` bytes. `count` is a value of the code, and is at most `most`."""

    target: Any
    source: Any
    size: int
    count: Any
    most: int
    alignment: int  # of both ends
    wanted: Callable[[Any], Any] | None = None  # whether to copy the part with this index

    def width(self, threads: int) -> int:
        """The narrowest unit with which so many threads need one round, or else the widest."""
        whole = self.size if self.wanted else self.size * self.most
        widths = [x for x in _UNITS if self.alignment % x == 0 == whole % x]
        return next((x for x in widths if self.size * self.most <= x * threads), widths[-1])

    def rounds(self, threads: int) -> int:
        return -(-self.size * self.most // (self.width(threads) * threads))


class _Unit(NamedTuple):
    """What one thread copies in one round."""

    move: Move
    width: int
    place: Any  # in units


class Copier:
    def __init__(self, builder: Any, thread: Any, threads: int, warp: int) -> None:
        """`threads` and `warp` are the sizes of a block and of a warp."""
        self._builder, self._thread, self._threads, self._warp = builder, thread, threads, warp

    def copy(self, moves: Iterable[Move]) -> None:
        moves, threads, warp = [move for move in moves if move.size], self._threads, self._warp
        small = [move for move in moves if move.rounds(warp) == 1]
        large = [move for move in moves if move.rounds(warp) > 1]
        units: list[_Unit] = []
        for move in large:
            if move.rounds(threads) > _MOST_LOADS:
                self._copy_in_a_loop(move)
            else:
                units += self._units(move, move.width(threads), self._thread, move.rounds(threads))
        first, later = units[:_MOST_LOADS], units[_MOST_LOADS:]
        loaded = self._load(first)
        self._copy_by_warps(small)
        self._store(first, loaded)
        self._in_batches(later, _MOST_LOADS)
        self._copy_ends(
            [(x, x.width(warp)) for x in small] + [(x, x.width(threads)) for x in large]
        )

    def _copy_by_warps(self, moves: list[Move]) -> None:
        builder, warps = self._builder, self._threads // self._warp
        own, lane = (x(self._thread, INT(self._warp)) for x in (builder.udiv, builder.urem))
        for warp in range(warps):
            with builder.if_then(builder.icmp_unsigned("==", own, INT(warp))):
                units = [_Unit(x, x.width(self._warp), lane) for x in moves[warp::warps]]
                self._in_batches(units, _MOST_SMALL_LOADS)

    def _copy_in_a_loop(self, move: Move) -> None:
        builder, before, width = self._builder, self._builder.block, move.width(self._threads)
        body, end = builder.append_basic_block(), builder.append_basic_block()
        builder.branch(body)
        builder.position_at_end(body)
        place = builder.phi(INT)
        self._in_batches(self._units(move, width, place, _MOST_LOADS), _MOST_LOADS)
        following = builder.add(place, INT(self._threads * _MOST_LOADS))
        place.add_incoming(self._thread, before)
        place.add_incoming(following, builder.block)
        builder.cbranch(builder.icmp_unsigned("<", following, self._count(move, width)), body, end)
        builder.position_at_end(end)

    def _copy_ends(self, widths: list[tuple[Move, int]]) -> None:
        """The bytes after the last whole unit, which only a block that isn't full has."""
        builder, widths = self._builder, [(x, y) for x, y in widths if x.size % y]
        if not widths:
            return
        some = widths[0][0]
        with cgutils.if_unlikely(builder, builder.icmp_unsigned("<", some.count, INT(some.most))):
            units: list[_Unit] = []
            for move, width in widths:
                first = builder.add(builder.mul(self._count(move, width), INT(width)), self._thread)
                units += self._units(move, 1, first, -(-width // self._threads))
            self._in_batches(units, _MOST_SMALL_LOADS)

    def _in_batches(self, units: list[_Unit], most: int) -> None:
        for at in range(0, len(units), most):
            batch = units[at : at + most]
            self._store(batch, self._load(batch))

    def _count(self, move: Move, width: int) -> Any:
        size = self._builder.mul(move.count, INT(move.size), flags=["nuw", "nsw"])
        return self._builder.udiv(size, INT(width))

    def _units(self, move: Move, width: int, first: Any, rounds: int) -> list[_Unit]:
        steps = (INT(x * self._threads) for x in range(rounds))
        return [
            _Unit(move, width, self._builder.add(first, x, flags=["nuw", "nsw"])) for x in steps
        ]

    def _load(self, units: list[_Unit]) -> list[tuple[Any, Any]]:
        """For each unit: whether this thread has it, and its value if so."""
        builder, values = self._builder, []
        for move, width, place in units:
            has = builder.icmp_unsigned("<", place, self._count(move, width))
            if move.wanted:
                part = builder.udiv(builder.select(has, place, INT(0)), INT(move.size // width))
                has = builder.and_(has, move.wanted(part))
            before = builder.block
            with builder.if_then(has):
                loaded = builder.load(self._at(move.source, width, place), align=width)
                within = builder.block
            value = builder.phi(_UNITS[width])
            value.add_incoming(loaded, within)
            value.add_incoming(value.type(ir.Undefined), before)
            values.append((has, value))
        return values

    def _store(self, units: list[_Unit], values: list[tuple[Any, Any]]) -> None:
        for (move, width, place), (has, value) in zip(units, values, strict=True):
            with self._builder.if_then(has):
                self._builder.store(value, self._at(move.target, width, place), align=width)

    def _at(self, start: Any, width: int, place: Any) -> Any:
        units = self._builder.bitcast(start, _UNITS[width].as_pointer())
        return self._builder.gep(units, [place], inbounds=True)
