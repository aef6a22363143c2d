"""The ids `smax/...`. Free of torch and Numba."""

from __future__ import annotations

from marl_envs.worlds.scenario import Scenario
from marl_envs.worlds.smax.armies import ARMIES

_OPTIONS = (
    "scripted_enemy enemy_shoots attack_mode map_width map_height walls_cause_death "
    "see_enemy_actions won_battle_bonus use_self_play_reward debug"
)

LISTED = list(ARMIES)


def read(name: str) -> Scenario | None:
    return Scenario("smax.env:smax", _OPTIONS, {"scenario": name}) if name in ARMIES else None
