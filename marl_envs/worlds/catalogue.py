"""The ids of the built-in worlds, and their options. Free of torch and Numba."""

from __future__ import annotations

from functools import partial
from typing import Any

from marl_envs.core.errors import InputError, suggest
from marl_envs.entries import Entry
from marl_envs.worlds.hanabi import ids as hanabi
from marl_envs.worlds.lbf import ids as lbf
from marl_envs.worlds.overcooked import ids as overcooked
from marl_envs.worlds.rware import ids as rware
from marl_envs.worlds.scenario import Scenario
from marl_envs.worlds.smax import ids as smax

_MPE = "max_cycles continuous_actions benchmark_data debug"
_SIGHT = "num_agent_neighbors num_landmark_neighbors radius knn_mode"
_STAGES = "curriculum terminate_on_success"

_WORLDS = {
    "arena/skirmish": ("skirmish:Skirmish", "n_agents respawns respawn_delay reinforce_at debug"),
    "games/connect_four": ("connect_four:ConnectFour", "debug"),
    "mpe/simple_adversary": ("mpe.adversary:SimpleAdversary", f"N {_MPE} {_SIGHT}"),
    "mpe/simple_push": ("mpe.push:SimplePush", f"{_MPE} {_SIGHT}"),
    "mpe/simple_reference": ("mpe.reference:SimpleReference", f"local_ratio {_MPE}"),
    "mpe/simple_speaker_listener": ("mpe.speaker_listener:SimpleSpeakerListener", _MPE),
    "mpe/simple_spread": (
        "mpe.spread:SimpleSpread",
        f"N local_ratio {_MPE} {_SIGHT} {_STAGES}",
    ),
    "mpe/simple_spread_tensor": (
        "mpe.spread_tensor:TensorSpread",
        "N local_ratio max_cycles continuous_actions terminate_on_success",
    ),
    "mpe/simple_tag": (
        "mpe.tag:SimpleTag",
        f"num_good num_adversaries num_obstacles {_MPE} {_SIGHT} {_STAGES}",
    ),
}

# Worlds with many scenarios. Each has `LISTED`, the most common name first, and `read(name)`.
_FAMILIES = {
    "hanabi": hanabi,
    "lbf": lbf,
    "overcooked": overcooked,
    "rware": rware,
    "smax": smax,
}
# What the reference simulators and their trainers call `max_steps`.
_TIME_LIMITS = (
    "max_episode_steps",
    "max_cycles",
    "max_step",
    "time_limit",
    "episode_limit",
    "horizon",
)


def ids() -> list[str]:
    return [*_WORLDS, *(f"{x}/{name}" for x, own in _FAMILIES.items() for name in own.LISTED)]


def examples() -> list[str]:
    """One id for each world."""
    return [*_WORLDS, *(f"{x}/{own.LISTED[0]}" for x, own in _FAMILIES.items())]


def entry(id: str) -> Entry | None:
    scenario = _scenario(id)
    return scenario and Entry(_build, (scenario,), partial(_check_options, id, scenario))


def _scenario(id: str) -> Scenario | None:
    if id in _WORLDS:
        return Scenario(*_WORLDS[id], {})
    family, _, name = id.partition("/")
    return _FAMILIES[family].read(name) if family in _FAMILIES else None


def _build(
    scenario: Scenario,
    num_envs: int,
    seed: int | None = None,
    max_steps: int | None = None,
    device: Any = None,
    **options: Any,
) -> Any:
    world = Entry(f"marl_envs.worlds.{scenario.world}").load()
    options = scenario.arguments | options
    return world(num_envs, seed=seed, max_steps=max_steps, device=device, **options)


def _check_options(id: str, scenario: Scenario, names: list[str]) -> None:
    known = scenario.options.split()
    for name in names:
        if name in ("render_mode", "dynamic_rescaling"):
            raise InputError(f"{id} has no option {name!r}: env.render() always gives a frame.")
        if name not in known and name in scenario.arguments:
            raise InputError(f"The id {id} sets {name}. For another value, choose another id.")
        if name not in known and name in _TIME_LIMITS:
            raise InputError(f"{id} has no option {name!r}. Its time limit is max_steps.")
        if name not in known:
            raise InputError(f"{id} has no option {name!r}. {suggest(name, known)}")
