"""Rows that share a simulation would each step it, as when a factory wraps one env many times."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from torchrl.envs import EnvBase

from marl_envs.core.errors import InputError
from marl_envs.env.base import Env
from marl_envs.env.boundary import Boundary
from marl_envs.env.internals import wrapped_simulator
from marl_envs.env.render import without_wrappers
from marl_envs.extras import loaded_classes

_TWICE = "The factory must make a new env each time, and all that it wraps; it gave one twice."


def simulations_of(env: EnvBase) -> list[Any]:
    core = without_wrappers(env)
    if isinstance(core, Env):
        return core._simulations()
    return [core] if (simulator := wrapped_simulator(core)) is None else cores_of(simulator)


def cores_of(simulator: Any) -> list[Any]:
    """The envs inside lists, and inside Gymnasium's and PettingZoo's wrappers."""
    wrappers = loaded_classes("gymnasium", "Wrapper")
    wrappers += loaded_classes("gymnasium.vector", "VectorWrapper")
    wrappers += loaded_classes("pettingzoo.utils.wrappers", "BaseWrapper", "BaseParallelWrapper")
    while isinstance(simulator, wrappers) and "env" in vars(simulator):
        simulator = vars(simulator)["env"]
    if not isinstance(simulator, wrappers):  # PettingZoo's conversions have no common class.
        simulator = getattr(simulator, "unwrapped", simulator)
    if isinstance(simulator, loaded_classes("gymnasium.vector", "SyncVectorEnv")):
        simulator = list(vars(simulator)["envs"])
    if type(simulator) is list:
        return [core for part in simulator for core in cores_of(part)]
    return [simulator]


def require_new(made: Sequence[Any]) -> None:
    """For what the factories have returned."""
    if len(set(map(id, made))) < len(made):
        raise InputError(_TWICE)


def require_apart(simulations: Iterable[Any]) -> None:
    """Other libraries' envs get a warning, since they may hold no state."""
    simulations = list(simulations)
    uses = Counter(map(id, simulations))
    shared = [x for x in simulations if uses[id(x)] > 1]
    if any(isinstance(x, Boundary) for x in shared):
        raise InputError(_TWICE)
    if shared:
        warnings.warn(
            f"{_TWICE} If that {type(shared[0]).__name__} has state, the rows step each other.",
            stacklevel=1,
        )
