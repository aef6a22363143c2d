"""What players see and may do."""

from __future__ import annotations

from typing import Any

from marl_envs.worlds.lbf.field import LEVEL, LOAD, NONE, NORTH, X, Y, cell_of, has_food, is_open

AGENTS, FOOD, FREE = range(3)  # the layers of a grid observation


def find_legal(row: Any, i: int, legal: Any) -> None:
    here, loads = cell_of(row.players, i), False
    for action in range(NORTH, LOAD):
        legal[action] = is_open(row, here + row.moves[action])
        loads |= has_food(row, here + row.moves[action])
    legal[NONE], legal[LOAD] = True, loads


def look(row: Any, seen: Any, state: Any) -> None:
    # Numba knows an argument's `ndim`, and compiles only the branch that fits it.
    if seen.ndim > 2:
        for i in range(len(seen)):
            _draw_in_sight(row, i, seen[i])
    elif len(row.sees_all) > 1:
        _list_all(row, seen, state)
        return
    else:
        for i in range(len(seen)):
            _list_in_sight(row, i, seen[i])
    state[:] = seen.ravel()


def _list_all(row: Any, seen: Any, state: Any) -> None:
    """What `_list_in_sight` gives all players, where nothing is out of sight.

    It writes `state` too. A copy would wait for each of these small writes to land.
    """
    players, foods, each = row.players, row.foods, seen.shape[1]
    size = (each - foods.size) // len(players)  # 2 without levels
    for i in range(len(players)):
        for k in range(len(foods)):
            for column in range(3):
                at = 3 * k + column
                seen[i, at] = state[i * each + at] = foods[k, column]
        for place in range(len(players)):
            j = i if place == 0 else place - int(place <= i)
            for column in range(size):
                at = foods.size + size * place + column
                seen[i, at] = state[i * each + at] = players[j, column]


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
