"""`row.random`: the same code runs compiled and in debug mode.

Draw number k of a hook has the bits of element k of the first draw that `RowRandom` would make.
"""

from __future__ import annotations

import math
from typing import Any

# SplitMix64's finaliser, as in `core.seeding`: shift and multiply twice, then shift.
MIX_ROUNDS, MIX_LAST_SHIFT = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)), 31


def uniform(random: Any, low: float = 0.0, high: float = 1.0) -> Any:
    return (random.bits() & 0xFFFFFF) * 2.0**-24 * (high - low) + low


def normal(random: Any, mean: float = 0.0, std: float = 1.0) -> Any:
    bits = random.bits()
    radius = math.sqrt(-2.0 * math.log(((bits >> 31) + 1) * 2.0**-32))
    return radius * math.cos((bits & 0x7FFFFFFF) * (math.tau * 2.0**-31)) * std + mean


def integers(random: Any, low: int, high: int) -> Any:
    if high <= low:
        raise ValueError("row.random.integers(low, high) needs low < high.")
    return random.bits() % (int(high) - int(low)) + int(low)
