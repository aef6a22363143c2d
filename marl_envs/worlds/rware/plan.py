"""A warehouse's floor plan: "x" for a shelf's place, "." for a highway, "g" for a goal."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from marl_envs.core.errors import InputError
from marl_envs.core.keys import whole_number

NO_SHELF, SHELF, REQUESTED = range(3)  # what is on a cell
DOWN, ACROSS = np.array([[-1, 1, 0, 0], [0, 0, -1, 1]])  # by direction: up, down, left, right
LONGEST_SIDE = 256


def standard_plan(shelf_rows: Any, shelf_columns: Any, column_height: Any) -> NDArray[np.str_]:
    """Blocks of shelves, two wide. The block above the goals is left out, for robots to queue."""
    down = whole_number("column_height", column_height, 1) + 1
    if whole_number("shelf_columns", shelf_columns, 1) % 2 == 0:
        raise InputError(f"shelf_columns must be odd; got {shelf_columns}.")
    height, width = down * whole_number("shelf_rows", shelf_rows, 1) + 2, 3 * shelf_columns + 1
    _check_size(height, width)
    plan, middle = np.full((height, width), "x"), slice(width // 2 - 1, width // 2 + 1)
    plan[::down] = plan[-1] = plan[:, ::3] = plan[-down - 1 :, middle] = "."
    plan[-1, middle] = "g"
    return plan


def read_plan(layout: Any) -> NDArray[np.str_]:
    if not isinstance(layout, str):
        raise InputError(f"layout must be text, with a line for each row; got {layout!r}.")
    text = layout.removeprefix("\ufeff").rstrip().lower()
    given = ["".join(line.split()) for line in text.splitlines()]
    first = next((at for at, line in enumerate(given) if line), 0)
    lines = given[first:]
    for number, line in enumerate(lines, first + 1):
        if unknown := sorted(set(line) - set("x.g")):
            raise InputError(
                f"Line {number} of the layout has {unknown[0]!r}. Use 'x' for a shelf, '.' for a "
                "highway and 'g' for a goal."
            )
        if len(line) != len(lines[0]):
            raise InputError(
                f"Line {number} of the layout has {len(line)} cells, but line {first + 1} has "
                f"{len(lines[0])}. Give all lines the same length."
            )
    if not any("g" in line for line in lines):
        raise InputError("The layout needs a goal: a 'g'.")
    _check_size(len(lines), len(lines[0]))
    return np.array([list(line) for line in lines])


def _check_size(height: int, width: int) -> None:
    if max(height, width) > LONGEST_SIDE:  # A coordinate is one byte.
        raise InputError(f"A side can have {LONGEST_SIDE} cells; got {height}x{width}.")
