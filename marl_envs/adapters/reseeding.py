"""Finds the simulators that take a new seed from the system in `reset(seed=None)`.

One seed fixes only the first episode of these, so they are given one for every episode.
"""

from __future__ import annotations

import random
from collections.abc import Callable
from typing import Any

import numpy as np

from marl_envs.adapters.trial import Path, reachable, trial
from marl_envs.snapshot.objects import generator_state

# Resets a simulator with this seed, and returns its observations.
Reset = Callable[[int | None], Any]

_TRIAL_SEEDS = (1, None, None, None)
_MOST_COMPARED = 2**16  # numbers of an array
_OBSERVATIONS, _GLOBALS, _SIMULATOR = range(3)


def next_seed(seed: int) -> int:
    """It passes through all 2**31 seeds before it repeats one."""
    return (1103515245 * seed + 0x3C6EF35F) % 2**31


def reseeds_itself(simulator: Any, reset: Reset) -> bool:
    """Whether two runs that start alike from one seed part in the resets that follow."""
    if any(kind == "ours" for _, kind, _ in reachable(simulator)):
        return False
    runs = []
    for _ in range(2):
        with trial(simulator):
            try:
                runs.append([_outline(reset(seed), simulator) for seed in _TRIAL_SEEDS])
            except Exception:  # It can't be tried. A fault of its own will show in the real reset.
                return False
    unseeded, *later = (_differences(*pair) for pair in zip(*runs, strict=True))
    parted = {path: kind for own in later for path, kind in own.items() if path not in unseeded}
    if unseeded:
        # Some of the env is beyond any seed, and a small number of that may have matched by chance.
        return any(kind == "random" or path[0] != _SIMULATOR for path, kind in parted.items())
    return bool(parted)


def _outline(observations: Any, simulator: Any) -> dict[Path, tuple[str, Any]]:
    shared = hash(random.getstate()[1]), repr(np.random.get_state())
    outline: dict[Path, tuple[str, Any]] = {}
    for path, kind, value in reachable((observations, shared, simulator)):
        if kind == "tensor":
            outline[path] = kind, repr(value.detach().flatten()[:_MOST_COMPARED].tolist())
        elif kind == "numpy":
            outline[path] = kind, value.flat[:_MOST_COMPARED].tobytes()
        elif kind == "random":
            state = generator_state(value)
            outline[path] = kind, repr(state.tolist() if hasattr(state, "tolist") else state)
        elif kind == "plain":
            outline[path] = kind, repr(value)
    return outline


def _differences(one: dict[Path, Any], other: dict[Path, Any]) -> dict[Path, str]:
    both = {**one, **other}
    return {path: kind for path, (kind, _) in both.items() if one.get(path) != other.get(path)}
