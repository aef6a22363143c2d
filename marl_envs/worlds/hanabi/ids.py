"""The ids `hanabi/...`. Free of torch and Numba."""

from __future__ import annotations

from marl_envs.worlds.scenario import Scenario

_OPTIONS = (
    "num_agents num_colors num_ranks hand_size max_info_tokens max_life_tokens num_cards_of_rank "
    "shuffle_player_order weighted_knowledge debug"
)
_SMALL = {"hand_size": 2, "max_info_tokens": 3, "max_life_tokens": 1}
_GAMES = {
    "full": {},
    "small": {"num_colors": 2, **_SMALL},
    "very_small": {"num_colors": 1, **_SMALL},
}

LISTED = list(_GAMES)


def read(name: str) -> Scenario | None:
    return Scenario("hanabi.env:Hanabi", _OPTIONS, _GAMES[name]) if name in _GAMES else None
