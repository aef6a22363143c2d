"""`games/connect_four`: two players drop pieces in turns, until one has four in a line."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torchrl.data import Bounded, Categorical

from marl_envs.authoring.group import Group
from marl_envs.authoring.kernel.env import KernelEnv
from marl_envs.env.render import Image
from marl_envs.worlds.render import canvas, disc, one_row

HEIGHT, WIDTH, LINE = 6, 7, 4
EMPTY = -1

_CELL = 56  # pixels
_COLOURS = {EMPTY: (1, 1, 1), 0: (0.85, 0.2, 0.2), 1: (0.95, 0.8, 0.2)}


class ConnectFour(KernelEnv):
    def __init__(self, batch_size: int | Sequence[int] = (), **settings: Any) -> None:
        planes = Bounded(0, 1, (HEIGHT, WIDTH, 2), dtype=torch.int8)
        super().__init__(
            {"player": Group(2, planes, Categorical(WIDTH), takes_turns=True, action_mask=True)},
            batch_size,
            # The board's first line is its top.
            variables={"board": np.full((HEIGHT, WIDTH), EMPTY, np.int8), "mover": 0},
            flags=["terminated"],
            **settings,
        )

    @staticmethod
    def on_reset(row: Any) -> None:
        """Every game starts from the declared values."""

    @staticmethod
    def on_step(row: Any) -> None:
        board, mover = row.board, row.mover
        x = row.player.action[mover]
        if board[0, x] != EMPTY:
            row.player.reward[mover] = -1
            row.terminated = True
            return
        y = HEIGHT - 1
        while board[y, x] != EMPTY:
            y -= 1
        board[y, x] = mover
        row.mover = 1 - mover
        for dy, dx in (0, 1), (1, 0), (1, 1), (1, -1):
            if 1 + _run(board, y, x, dy, dx) + _run(board, y, x, -dy, -dx) >= LINE:
                row.player.reward[mover], row.player.reward[1 - mover] = 1, -1
                row.terminated = True
                return
        row.terminated = y == 0 and _is_full(board)

    @staticmethod
    def observe(row: Any) -> None:
        board, player = row.board, row.player
        for i in range(2):
            for y in range(HEIGHT):
                for x in range(WIDTH):
                    player.observation[i, y, x, 0] = board[y, x] == i
                    player.observation[i, y, x, 1] = board[y, x] == 1 - i
        player.acting[row.mover] = True
        for x in range(WIDTH):
            player.action_mask[row.mover, x] = board[0, x] == EMPTY

    def render(self, row: int = 0) -> Image:
        """The row with this flat index, as `(336, 392, 3)` RGB bytes."""
        image = canvas(HEIGHT * _CELL, WIDTH * _CELL, (0.15, 0.3, 0.7))
        for (y, x), piece in np.ndenumerate(one_row(self, self.variables, row)["board"]):
            disc(image, (x + 0.5) * _CELL, (y + 0.5) * _CELL, 0.4 * _CELL, _COLOURS[int(piece)])
        return image


def _run(board: Any, y: int, x: int, dy: int, dx: int) -> int:
    """How many like pieces follow the one at `(y, x)` in one direction."""
    for count in range(LINE - 1):
        at_y, at_x = y + (count + 1) * dy, x + (count + 1) * dx
        if not (0 <= at_y < HEIGHT and 0 <= at_x < WIDTH and board[at_y, at_x] == board[y, x]):
            return count
    return LINE - 1


def _is_full(board: Any) -> bool:
    free = 0
    for x in range(WIDTH):
        free += int(board[0, x] == EMPTY)
    return free == 0
