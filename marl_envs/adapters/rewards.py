"""A simulator's rewards: one number, or one for each objective that its `reward_space` declares."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from marl_envs.adapters.spaces import Array, fitted
from marl_envs.core.keys import Key

_FLOAT = np.dtype(np.float32)
_ADVICE = (
    "For a reward with several objectives, give the env a reward_space of that shape: a Box in "
    "Gymnasium, and a method that takes the agent in PettingZoo."
)


def objectives_in(space: Any) -> int:
    return math.prod(getattr(space, "shape", None) or ())


def fitted_reward(value: Any, key: Key, shape: tuple[int, ...], more_advice: str = "") -> Array:
    """`shape` ends with the number of objectives. A plain 0 is 0 in each."""
    if np.isscalar(value) and value == 0:
        return np.zeros(shape, _FLOAT)
    return fitted(value, key, shape, _FLOAT, _ADVICE + more_advice)
