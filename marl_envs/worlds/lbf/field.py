"""How actions, players, foods and cells are numbered."""

from __future__ import annotations

from typing import Any

import numpy as np

NONE, NORTH, SOUTH, WEST, EAST, LOAD = range(6)
Y, X, LEVEL = range(3)  # the columns of `players` and `foods`
NO_FOOD = -1, -1, 0

# A cell is one number, with its row in the low half, so that a move is one addition.
HALF, LOW = 16, 2**16 - 1
MOVES = np.array([0, -1, 1, -(1 << HALF), 1 << HALF, 0])  # by action


def cell_of(things: Any, k: int) -> int:
    return int(things[k, Y]) & LOW | (int(things[k, X]) & LOW) << HALF


def has_food(row: Any, cell: int) -> bool:
    found = False
    for k in range(len(row.foods)):
        found |= cell == cell_of(row.foods, k)
    return found


def is_open(row: Any, cell: int) -> Any:
    """On the field, and with no food. Before the first row or column, a half is far too large."""
    return (cell & LOW < row.height) & (cell >> HALF & LOW < row.width) & (not has_food(row, cell))
