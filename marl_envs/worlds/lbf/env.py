"""`lbf/...`: level-based foraging, by the rules of `lbforaging` 2.0."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torchrl.data import Bounded, Categorical

from marl_envs.authoring.group import Group
from marl_envs.authoring.kernel.env import KernelEnv
from marl_envs.core.errors import InputError
from marl_envs.core.keys import whole_number
from marl_envs.env.render import Image
from marl_envs.worlds.lbf.field import (
    HALF,
    LEVEL,
    LOAD,
    LOW,
    MOVES,
    NO_FOOD,
    X,
    Y,
    cell_of,
    is_open,
)
from marl_envs.worlds.lbf.picture import picture
from marl_envs.worlds.lbf.sight import find_legal, look
from marl_envs.worlds.options import is_number, switch
from marl_envs.worlds.render import one_row

TIME_LIMIT, ATTEMPTS, MOST_LEVEL, LONGEST_SIDE = 50, 1000, 255, 1000


class Foraging(KernelEnv):
    """Players lift a food when those who load it together have at least its level.

    Observation: float32 `(3 * max_num_food + 3 * players,)`: the row, column and level of each
        food in sight, of oneself, and of each other player in sight. Both lists are padded with
        (-1, -1, 0), and places count from the top left corner of the view. With
        `grid_observation`, uint8 `(3, 2 * sight + 1, 2 * sight + 1)`: players, food, free cells.
    Action: one of 6: none, north, south, west, east, load. One that the mask forbids is "none".
    Reward: a food's level, shared by its loaders in proportion to their levels. With
        `normalize_reward`, all of an episode's food is worth 1.
    Ending: terminated when no food is left; truncated after `max_steps`, 50 by default.
    State: all observations, flattened and joined.
    Options: those of `lbforaging`, where a level's bound is one number. `sight=None` sees the
        whole field. `max_food_level=None` is the sum of the three lowest players' levels.
        `paper_food_levels` stops food one short of that, as `lbforaging` 1 did.
    """

    def __init__(
        self,
        batch_size: int | Sequence[int] = (),
        *,
        field_size: tuple[int, int] = (8, 8),
        players: int = 2,
        max_num_food: int = 2,
        sight: int | None = None,
        force_coop: bool = False,
        min_player_level: int = 1,
        max_player_level: int = 2,
        min_food_level: int = 1,
        max_food_level: int | None = None,
        paper_food_levels: bool = False,
        penalty: float = 0.0,
        normalize_reward: bool = True,
        observe_agent_levels: bool = True,
        grid_observation: bool = False,
        max_steps: int | None = None,
        **settings: Any,
    ) -> None:
        height, width = (whole_number("A side of the field", x, 3) for x in field_size)
        if max(height, width) > LONGEST_SIDE:
            raise InputError(f"A side can have {LONGEST_SIDE} cells; got {height}x{width}.")
        n = whole_number("players", players, 1)
        foods = whole_number("max_num_food", max_num_food, 1)
        if n >= height * width:
            raise InputError(f"{n} players leave no room for food on {height}x{width} cells.")
        sight = max(height, width) if sight is None else whole_number("sight", sight, 1)
        if not is_number(penalty) or not 0 <= penalty < math.inf:
            raise InputError(f"penalty must be a finite number, 0 or more; got {penalty!r}.")
        levels, top = _levels(n, min_player_level, max_player_level, min_food_level, max_food_level)
        shows_levels = switch("observe_agent_levels", observe_agent_levels)

        if switch("grid_observation", grid_observation):
            seen = Bounded(0, top, (3, 2 * sight + 1, 2 * sight + 1), dtype=torch.uint8)
            state = Bounded(0, top, (n * seen.shape.numel(),), dtype=torch.uint8)
        else:
            size, top = 3 * foods + (2 + shows_levels) * n, max(top, height - 1, width - 1)
            seen, state = Bounded(-1, top, (size,)), Bounded(-1, top, (n * size,))

        super().__init__(
            {"agent": Group(n, seen, Categorical(6), action_mask=True)},
            batch_size,
            variables={
                "players": np.zeros((n, 3), np.int16),
                "foods": np.zeros((foods, 3), np.int16),  # in reading order; level 0 once gone
                "total_food": 0,  # the sum of the levels at the start
            },
            constants={
                **levels,
                "moves": MOVES,
                "height": height,
                "width": width,
                "sight": sight,
                # A flag, as a length. The compiler knows lengths, and drops the other branch.
                "sees_all": np.zeros(1 + (sight >= max(height, width))),
                "force_coop": switch("force_coop", force_coop),
                "paper_food_levels": switch("paper_food_levels", paper_food_levels),
                "penalty": float(penalty),
                "normalize_reward": switch("normalize_reward", normalize_reward),
                "shows_levels": shows_levels,
            },
            scratch={"cells": np.zeros(n, int)},
            flags=["terminated"],
            state=state,
            max_steps=TIME_LIMIT if max_steps is None else max_steps,
            **settings,
        )
        self._field_size = height, width
        self.declare_state(ignored=["_field_size"])  # only for pictures

    @staticmethod
    def on_reset(row: Any) -> None:
        _place_players(row)
        _place_foods(row)

    @staticmethod
    def on_step(row: Any) -> None:
        if _has_gaps(row.foods):  # A user has taken a food away.
            _close_gaps(row.foods)
        _move(row)
        if _someone_loads(row):
            for k in range(len(row.foods)):
                if row.foods[k, LEVEL] > 0:
                    _load(row, k)
            _close_gaps(row.foods)
        row.terminated = row.foods[0, LEVEL] == 0

    @staticmethod
    def observe(row: Any) -> None:
        look(row, row.agent.observation, row.state)
        for i in range(len(row.players)):
            find_legal(row, i, row.agent.action_mask[i])

    def render(self, row: int = 0) -> Image:
        """The row with this flat index, as RGB bytes."""
        return picture(self._field_size, one_row(self, self.variables, row))


def _levels(
    players: int, weakest: Any, strongest: Any, lightest: Any, heaviest: Any
) -> tuple[dict[str, int], int]:
    """The checked bounds, with 0 for no `max_food_level`, and the highest level of anything."""
    weakest = whole_number("min_player_level", weakest, 1)
    strongest = whole_number("max_player_level", strongest, weakest)
    lightest = whole_number("min_food_level", lightest, 1)
    heaviest = 0 if heaviest is None else whole_number("max_food_level", heaviest, lightest)
    if not heaviest and lightest > min(players, 3) * weakest:
        raise InputError(
            f"min_food_level is {lightest}, but the players may be too weak for any food above "
            f"{min(players, 3) * weakest}. Lower it, or set max_food_level."
        )
    top = max(strongest, heaviest or min(players, 3) * strongest)
    if top > MOST_LEVEL:
        raise InputError(f"Levels go up to {MOST_LEVEL}, but these options allow {top}.")
    names = "min_player_level", "max_player_level", "min_food_level", "max_food_level"
    return dict(zip(names, (weakest, strongest, lightest, heaviest), strict=True)), top


def _has_player(row: Any, y: int, x: int) -> bool:
    found = False
    for i in range(len(row.players)):
        found |= row.players[i, LEVEL] > 0 and row.players[i, Y] == y and row.players[i, X] == x
    return found


def _place_players(row: Any) -> None:
    for i in range(len(row.players)):
        while row.players[i, LEVEL] == 0:
            y, x = row.random.integers(row.height), row.random.integers(row.width)
            if not _has_player(row, y, x):
                level = row.random.integers(row.min_player_level, row.max_player_level + 1)
                row.players[i, Y], row.players[i, X], row.players[i, LEVEL] = y, x, level


def _three_lowest_levels(row: Any) -> int:
    total, wanted = 0, 3
    for level in range(row.min_player_level, row.max_player_level + 1):
        for i in range(len(row.players)):
            if wanted > 0 and row.players[i, LEVEL] == level:
                total, wanted = total + level, wanted - 1
    return total


def _place_foods(row: Any) -> None:
    """Food keeps off the border and apart, so no cell touches two. A small field may get fewer."""
    high = row.max_food_level if row.max_food_level > 0 else _three_lowest_levels(row)
    low = high if row.force_coop else row.min_food_level
    if row.paper_food_levels and high > low:
        high -= 1
    foods, placed = row.foods, 0
    for _ in range(ATTEMPTS):
        y, x = row.random.integers(1, row.height - 1), row.random.integers(1, row.width - 1)
        free = not _has_player(row, y, x)
        for k in range(placed):
            free &= abs(foods[k, Y] - y) + abs(foods[k, X] - x) > 2
        if not free:
            continue
        k = placed
        while k > 0 and (foods[k - 1, Y] > y or (foods[k - 1, Y] == y and foods[k - 1, X] > x)):
            foods[k] = foods[k - 1]
            k -= 1
        foods[k, Y], foods[k, X], foods[k, LEVEL] = y, x, row.random.integers(low, high + 1)
        row.total_food += int(foods[k, LEVEL])
        placed += 1
        if placed == len(foods):
            return
    _close_gaps(foods)


def _move(row: Any) -> None:
    """A move succeeds if no other player heads for that cell, or means to stay on it."""
    players, targets = row.players, row.cells
    for i in range(len(players)):
        action = np.uint64(row.agent.action[i])  # As an index, it needs no test for a minus sign.
        to = cell_of(players, i) + row.moves[action]
        targets[i] = to if is_open(row, to) else cell_of(players, i)
    for i in range(len(players)):
        claims = 0
        for j in range(len(players)):
            claims += int(targets[j] == targets[i])
        if claims == 1:
            players[i, Y], players[i, X] = targets[i] & LOW, targets[i] >> HALF


def _someone_loads(row: Any) -> bool:
    found = False
    for i in range(len(row.players)):
        for k in range(len(row.foods)):
            found |= _loads(row, i, k)
    return found


def _loads(row: Any, i: int, k: int) -> Any:
    # Only for a neighbour is the square 1 or `(1 << HALF) ** 2`, so one mask tests all four sides.
    square = (cell_of(row.players, i) - cell_of(row.foods, k)) ** 2
    return (square & ~(1 | 1 << 2 * HALF) == 0) & (row.agent.action[i] == LOAD)


def _load(row: Any, k: int) -> None:
    """Pays or fines those who load food `k`."""
    strength, level = 0, int(row.foods[k, LEVEL])
    for i in range(len(row.players)):
        strength += int(row.players[i, LEVEL]) if _loads(row, i, k) else 0
    if strength == 0:
        return
    share = level / (strength * row.total_food) if row.normalize_reward else float(level)
    for i in range(len(row.players)):
        if _loads(row, i, k):
            row.agent.reward[i] += (
                share * row.players[i, LEVEL] if strength >= level else -row.penalty
            )
    if strength >= level:
        row.foods[k, LEVEL] = 0


def _has_gaps(foods: Any) -> bool:
    found = False
    for k in range(len(foods)):
        is_last = k + 1 == len(foods) or foods[k + 1, LEVEL] == 0
        found |= (foods[k, LEVEL] == 0) & ((foods[k, Y] >= 0) | (not is_last))
    return found


def _close_gaps(foods: Any) -> None:
    """Put `NO_FOOD` after the rest, as observations show it. All the other code counts on that."""
    kept = 0
    for k in range(len(foods)):
        if foods[k, LEVEL] > 0:
            for column in range(3):
                foods[kept, column] = foods[k, column]
            kept += 1
    for k in range(kept, len(foods)):
        foods[k, Y], foods[k, X], foods[k, LEVEL] = NO_FOOD
