"""How many rows a block of threads takes, and which of their slots lie in shared memory."""

from __future__ import annotations

from typing import NamedTuple

from marl_envs.authoring.kernel.calls import in_work_area, packed
from marl_envs.authoring.kernel.fields import Home
from marl_envs.authoring.kernel.program import Program

THREADS = 128  # of a block. They all copy, and the first warp runs the rows.
SHARED_BYTES = 47 * 1024  # Every card gives a block 48 KiB.
_ROWS = 32, 16, 8, 4


class Staging(NamedTuple):
    rows: int
    staged: list[int]
    spilled: dict[int, int]  # slots with no tensor that don't fit: their offsets in global memory
    spill_bytes: int  # for each block

    def blocks(self, rows: int) -> int:
        return -(-rows // self.rows)


def staging_of(program: Program) -> Staging:
    """As many rows as fit. Slots that are too large even for the fewest stay in global memory."""
    slots, work = program.slots, in_work_area(program)
    state = [at for at, slot in enumerate(slots) if slot.home is Home.STATE]
    staged = sorted([*state, *work], key=lambda at: slots[at].size)

    def fits(rows: int) -> bool:
        return packed(program, staged, rows)[1] <= SHARED_BYTES

    while not fits(_ROWS[-1]):
        staged.pop()
    rows = next(filter(fits, _ROWS))
    spilled = packed(program, [at for at in work if at not in staged], rows)
    return Staging(rows, sorted(staged), *spilled)
