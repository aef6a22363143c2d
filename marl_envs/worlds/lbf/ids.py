"""The ids `lbf/...`. Free of torch and Numba."""

from __future__ import annotations

import re

from marl_envs.worlds.scenario import Scenario

_NAME = re.compile(r"(grid-)?(?:(\d+)s-)?(\d+)x(\d+)-(\d+)p-(\d+)f(-coop)?(-pen)?")
_OPTIONS = (
    "sight min_player_level max_player_level min_food_level max_food_level paper_food_levels "
    "penalty normalize_reward observe_agent_levels grid_observation debug"
)

# Those with published scores. Any other name of this form works too.
LISTED = [
    "8x8-2p-2f-coop",
    "2s-8x8-2p-2f-coop",
    "10x10-3p-3f",
    "2s-10x10-3p-3f",
    "15x15-3p-5f",
    "15x15-4p-3f",
    "15x15-4p-5f",
]


def read(name: str) -> Scenario | None:
    if not (found := _NAME.fullmatch(name)):
        return None
    grid, sight, height, width, players, foods, coop, penalty = found.groups()
    arguments = {
        "field_size": (int(height), int(width)),
        "players": int(players),
        "max_num_food": int(foods),
        "sight": None if sight is None else int(sight),
        "force_coop": bool(coop),
        "grid_observation": bool(grid),
        "penalty": 0.1 if penalty else 0.0,
    }
    return Scenario("lbf.env:Foraging", _OPTIONS, arguments)
