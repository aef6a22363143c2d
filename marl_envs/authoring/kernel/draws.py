"""`row.random`: the same code runs compiled and in debug mode.

Draw number k of a hook has the bits of element k of the first draw that `RowRandom` would make.
A back end gives `random.advance()`, which returns the place in the row's stream and moves on.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from marl_envs.authoring.streams import MIX_FACTORS, MIX_SHIFTS

_FACTORS, _SHIFTS = (tuple(map(np.uint64, values)) for values in (MIX_FACTORS, MIX_SHIFTS))
_MOST = 2**63 - 1
_LOW_63 = np.uint64(_MOST)


def bits(random: Any) -> Any:
    """63 random bits."""
    mixed = random.advance()
    mixed = np.multiply(mixed ^ (mixed >> _SHIFTS[0]), _FACTORS[0])
    mixed = np.multiply(mixed ^ (mixed >> _SHIFTS[1]), _FACTORS[1])
    return np.int64((mixed ^ (mixed >> _SHIFTS[2])) & _LOW_63).item()


def uniform(random: Any, low: float = 0.0, high: float = 1.0) -> Any:
    return (random.bits() & 0xFFFFFF) * 2.0**-24 * (high - low) + low


def normal(random: Any, mean: float = 0.0, std: float = 1.0) -> Any:
    bits = random.bits()
    radius = math.sqrt(-2.0 * math.log(((bits >> 31) + 1) * 2.0**-32))
    return radius * math.cos((bits & 0x7FFFFFFF) * (math.tau * 2.0**-31)) * std + mean


def integers(random: Any, low: int = 0, high: int | None = None) -> Any:
    if high is None:
        start, stop = 0, int(low)
    else:
        start, stop = int(low), int(high)
    if stop <= start:
        raise ValueError("row.random.integers(low, high) needs low < high.")
    if start < 0 and stop > start + _MOST:
        raise ValueError("row.random.integers(low, high) needs high - low < 2**63.")
    return random.bits() % (stop - start) + start


def shuffle(random: Any, array: Any) -> None:
    for i in range(len(array) - 1, 0, -1):
        j = random.bits() % (i + 1)
        for rest in np.ndindex(array.shape[1:]):
            one, other = (i,) + rest, (j,) + rest  # noqa: RUF005
            array[one], array[other] = array[other], array[one]


def choice(random: Any, weights: Any) -> int:
    total = 0.0
    for i in range(len(weights)):
        if not weights[i] >= 0:
            raise ValueError("row.random.choice got a weight that is negative or NaN.")
        total += np.float64(weights[i])
    if not 0 < total < math.inf:
        raise ValueError("row.random.choice needs finite weights, of which one is above 0.")
    left, chosen = (random.bits() >> 10) * 2.0**-53 * total, 0
    for i in range(len(weights)):
        if weights[i] > 0:  # So that rounding can't choose a weight of 0.
            chosen = i
            left -= np.float64(weights[i])
            if left < 0:
                break
    return chosen


DRAWS = bits, uniform, normal, integers, shuffle, choice
