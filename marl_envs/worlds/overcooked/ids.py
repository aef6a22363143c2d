"""The ids `overcooked/...`. Free of torch and Numba."""

from __future__ import annotations

from marl_envs.worlds.overcooked.layouts import LAYOUTS
from marl_envs.worlds.scenario import Scenario

_WORLD = "overcooked.env:Overcooked"
_OPTIONS = (
    "recipes agent_view_size random_agent_positions random_reset start_cooking_interaction "
    "negative_rewards sample_recipe_on_delivery indicate_successful_delivery "
    "op_ingredient_permutations shaping debug"
)

LISTED = list(LAYOUTS)  # "custom" is left out, since it can't be made without a layout.


def read(name: str) -> Scenario | None:
    if name == "custom":
        return Scenario(_WORLD, f"layout {_OPTIONS}", {"layout": None})
    return Scenario(_WORLD, _OPTIONS, {"layout": name}) if name in LAYOUTS else None
