"""What players see and may do."""

from __future__ import annotations

from typing import Any

import numpy as np

from marl_envs.worlds.lbf.field import EAST, LEVEL, LOAD, NORTH, SOUTH, WEST, X, Y

AGENTS, FOOD, FREE = range(3)  # the layers of a grid observation
_LINE = np.int64(2**16)  # longer than any line of the field


def find_legal(row: Any, i: int, legal: Any) -> None:
    """Sets of actions are bits here, which compile to fewer instructions than flags do."""
    y, x = int(row.players[i, Y]), int(row.players[i, X])
    walls = _moves(y == 0, y == row.height - 1, x == 0, x == row.width - 1)
    food = 0
    for k in range(len(row.foods)):
        way = (row.foods[k, Y] - y) * _LINE + (row.foods[k, X] - x)
        beside = _moves(way == -_LINE, way == _LINE, way == -1, way == 1)
        food |= beside if row.foods[k, LEVEL] > 0 else 0
    forbidden = walls | food | int(food == 0) << LOAD
    for action in range(len(legal)):
        legal[action] = forbidden & 1 << action == 0


def _moves(north: Any, south: Any, west: Any, east: Any) -> int:
    return int(north) << NORTH | int(south) << SOUTH | int(west) << WEST | int(east) << EAST


def look(row: Any, i: int, seen: Any) -> None:
    # Numba knows an argument's `ndim`, and compiles only the branch that fits it.
    if seen.ndim == 1:
        _list_in_sight(row, i, seen)
    else:
        _draw_in_sight(row, i, seen)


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
