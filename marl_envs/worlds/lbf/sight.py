"""What players see and may do."""

from __future__ import annotations

from typing import Any

import numpy as np

from marl_envs.worlds.lbf.field import EAST, LEVEL, LOAD, NONE, NORTH, SOUTH, WEST, X, Y

AGENTS, FOOD, FREE = range(3)  # the layers of a grid observation
_TOWARDS = np.array([NORTH, WEST, NONE, EAST, SOUTH])  # the cells around one, in reading order


def find_legal(row: Any, i: int, legal: Any) -> None:
    y, x = int(row.players[i, Y]), int(row.players[i, X])
    legal[NONE], legal[NORTH], legal[WEST] = True, y > 0, x > 0
    legal[SOUTH], legal[EAST] = y < row.height - 1, x < row.width - 1
    for k in range(len(row.foods)):
        down, right = row.foods[k, Y] - y, row.foods[k, X] - x
        if (abs(down) + abs(right) == 1) & (row.foods[k, LEVEL] > 0):
            legal[_TOWARDS[2 + 2 * down + right]], legal[LOAD] = False, True


def look(row: Any, seen: Any) -> None:
    # Numba knows an argument's `ndim`, and compiles only the branch that fits it.
    if seen.ndim > 2:
        for i in range(len(seen)):
            _draw_in_sight(row, i, seen[i])
    elif row.sight >= max(row.height, row.width):
        _list_all(row, seen)
    else:
        for i in range(len(seen)):
            _list_in_sight(row, i, seen[i])


def _list_all(row: Any, seen: Any) -> None:
    """What `_list_in_sight` gives all players, where nothing is out of sight."""
    players, foods, at = row.players, row.foods, 0
    for k in range(len(foods)):
        seen[:, 3 * k : 3 * k + 2] = -1
        if foods[k, LEVEL] > 0:
            for i in range(len(seen)):
                seen[i, at], seen[i, at + 1], seen[i, at + 2] = (
                    foods[k, Y],
                    foods[k, X],
                    foods[k, LEVEL],
                )
            at += 3
    first = 3 * len(foods)
    size = (seen.shape[1] - first) // len(players)  # 2 without levels
    for j in range(len(players)):
        for i in range(len(seen)):
            place = 0 if j == i else j + int(j < i)
            for column in range(size):
                seen[i, first + size * place + column] = players[j, column]


def _list_in_sight(row: Any, i: int, seen: Any) -> None:
    players, foods, sight = row.players, row.foods, row.sight
    y, x = int(players[i, Y]), int(players[i, X])
    top, left = max(y - sight, 0), max(x - sight, 0)
    at = 0
    for k in range(len(foods)):
        seen[3 * k] = seen[3 * k + 1] = -1
        if (foods[k, LEVEL] > 0) & (max(abs(foods[k, Y] - y), abs(foods[k, X] - x)) <= sight):
            seen[at], seen[at + 1] = foods[k, Y] - top, foods[k, X] - left
            seen[at + 2] = foods[k, LEVEL]
            at += 3
    first = at = 3 * len(foods)
    size = (len(seen) - first) // len(players)  # 2 without levels
    for place in range(len(players)):
        seen[first + size * place] = seen[first + size * place + 1] = -1
        j = i if place == 0 else place - int(place <= i)
        down, right = players[j, Y] - top, players[j, X] - left
        # As in `lbforaging`, the top and left edges push the view of players, but not of food.
        if (min(down, right) >= 0) & (max(down, right) <= 2 * sight):
            seen[at], seen[at + 1] = down, right
            if size == 3:
                seen[at + 2] = players[j, LEVEL]
            at += size


def _draw_in_sight(row: Any, i: int, seen: Any) -> None:
    players, foods, side = row.players, row.foods, seen.shape[1]
    top, left = int(players[i, Y]) - side // 2, int(players[i, X]) - side // 2
    seen[FREE, max(-top, 0) : row.height - top, max(-left, 0) : row.width - left] = 1
    for j in range(len(players)):
        level = players[j, LEVEL] if row.shows_levels else 1
        _mark(seen, AGENTS, players[j, Y] - top, players[j, X] - left, level)
    for k in range(len(foods)):
        if foods[k, LEVEL] > 0:
            _mark(seen, FOOD, foods[k, Y] - top, foods[k, X] - left, foods[k, LEVEL])


def _mark(seen: Any, layer: int, y: int, x: int, level: int) -> None:
    if min(y, x) >= 0 and max(y, x) < seen.shape[1]:
        seen[layer, y, x], seen[FREE, y, x] = level, 0
