"""What an agent sees of a grid around itself."""

from __future__ import annotations

from typing import Any


def crop(grid: Any, y: int, x: int, out: Any, fill: Any = 0, turns: int = 0) -> None:
    """Copy the cells of `grid` around `(y, x)` into `out`, with that cell in the middle.

    Both arrays have height and width first, and then the same channels, if any. Call it in a hook,
    as `KernelEnv.crop(...)`.

    Args:
        fill: the value of cells that lie outside the grid.
        turns: where the agent faces, in quarter turns clockwise from up. That way is up in `out`.
    """
    height, width = out.shape[0], out.shape[1]
    top, left = int(y) - height // 2, int(x) - width // 2
    if out.shape[2:] != grid.shape[2:]:
        raise ValueError("crop needs a grid and an output with the same channels, which come last.")
    if turns == 0 and 0 <= top <= len(grid) - height and 0 <= left <= grid.shape[1] - width:
        out[:] = grid[top : top + height, left : left + width]
        return
    for i in range(height):
        for j in range(width):
            down, right = i - height // 2, j - width // 2
            for _ in range(turns % 4):
                down, right = right, -down
            if 0 <= int(y) + down < len(grid) and 0 <= int(x) + right < grid.shape[1]:
                out[i, j] = grid[int(y) + down, int(x) + right]
            else:
                out[i, j] = fill
