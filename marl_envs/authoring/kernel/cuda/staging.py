"""How many rows a block of threads takes, and which of their slots lie in shared memory."""

from __future__ import annotations

from itertools import accumulate
from typing import NamedTuple

from marl_envs.authoring.kernel.calls import aligned, in_work_area, packed
from marl_envs.authoring.kernel.fields import Home, Slot
from marl_envs.authoring.kernel.program import Program

WARP = 32  # threads that run in step
MOST_THREADS = 4 * WARP  # of a block. They all copy, and the first warp runs the rows.
_THREADS_AT_ONCE = 256  # on one multiprocessor, if each has all the registers that it may have
# Every card gives a block 48 KiB: so much for the slots that are written, and for the others.
WRITTEN_BYTES, READ_BYTES = 44 * 1024, 3 * 1024
_ROWS = 32, 16, 8, 4


class Staging(NamedTuple):
    rows: int
    staged: list[int]
    spilled: dict[int, int]  # slots with no tensor that don't fit: their offsets in global memory
    spill_bytes: int  # for each block

    def blocks(self, rows: int) -> int:
        return -(-rows // self.rows)

    def threads(self, rows: int, multiprocessors: int) -> int:
        """More threads copy sooner, but their registers would keep other blocks waiting."""
        room = multiprocessors * _THREADS_AT_ONCE // self.blocks(rows)
        return next((x for x in (MOST_THREADS, 2 * WARP) if x <= room), WARP)


def block_bytes(slot: Slot, rows: int) -> int:
    return slot.size if slot.home is Home.SHARED else slot.size * rows


def staging_of(program: Program) -> Staging:
    """As many rows as fit. Slots that are too large even for the fewest stay in global memory."""
    slots, work = program.slots, in_work_area(program)
    state = [at for at, slot in enumerate(slots) if slot.home is Home.STATE]
    staged = sorted([*state, *work], key=lambda at: slots[at].size)

    def fits(rows: int) -> bool:
        return packed(program, staged, rows)[1] <= WRITTEN_BYTES

    while not fits(_ROWS[-1]):
        staged.pop()
    rows = next(filter(fits, _ROWS))
    spilled = packed(program, [at for at in work if at not in staged], rows)
    return Staging(rows, sorted([*staged, *_smallest_read(program, rows)]), *spilled)


def _smallest_read(program: Program, rows: int) -> list[int]:
    """A row would otherwise wait for each of these in turn."""
    sizes = {
        at: aligned(block_bytes(slot, rows))
        for at, slot in enumerate(program.slots)
        if slot.home in (Home.INPUT, Home.SHARED)
    }
    order = sorted(sizes, key=sizes.__getitem__)
    totals = accumulate(sizes[at] for at in order)
    return [at for at, total in zip(order, totals, strict=True) if total <= READ_BYTES]
