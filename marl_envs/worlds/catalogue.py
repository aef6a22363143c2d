"""The ids of the built-in worlds, and their options. Free of torch and Numba."""

from __future__ import annotations

from functools import partial
from typing import Any

from marl_envs.core.errors import InputError, suggest
from marl_envs.entries import Entry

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


def ids() -> list[str]:
    return list(_WORLDS)


def entry(id: str) -> Entry | None:
    return Entry(_build, (id,), partial(_check_options, id)) if id in _WORLDS else None


def _build(
    id: str,
    num_envs: int,
    seed: int | None = None,
    max_steps: int | None = None,
    device: Any = None,
    **options: Any,
) -> Any:
    world = Entry(f"marl_envs.worlds.{_WORLDS[id][0]}").load()
    return world(num_envs, seed=seed, max_steps=max_steps, device=device, **options)


def _check_options(id: str, names: list[str]) -> None:
    known = _WORLDS[id][1].split()
    for name in names:
        if name in ("render_mode", "dynamic_rescaling"):
            raise InputError(f"{id} has no option {name!r}: env.render() always gives a frame.")
        if name not in known:
            raise InputError(f"{id} has no option {name!r}. {suggest(name, known)}")
