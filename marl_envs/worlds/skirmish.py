"""`arena/skirmish`: fighters who respawn meet archers who get reinforcements, on a grid.

Agents are numbered through both teams, red first. Nothing looks further than a few cells, and the
grid grows with the teams, so the work per agent stays the same at any size.
"""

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
from marl_envs.worlds.render import canvas, disc, one_row

RED, BLUE = 0, 1
HEALTH, REACH, SIGHT = (3, 2), (1, 3), (2, 3)  # by team
HIT_REWARD, KILL_REWARD, DEATH_REWARD = 0.1, 1.0, -1.0

# Actions: stay, then four moves, then four attacks, each up, right, down and left.
MOVE, ATTACK, ACTIONS = 1, 5, 9
DOWN, ACROSS = (-1, 0, 1, 0), (0, 1, 0, -1)

EMPTY, WALL = -1, -2
MARGIN = max(*SIGHT, *REACH)  # of wall around the field, so that no look leaves the grid
NEVER = -1
CELLS_AN_AGENT, TIME_LIMIT, MOST_AGENTS = 6, 200, 512


class Skirmish(KernelEnv):
    def __init__(
        self,
        batch_size: int | Sequence[int] = (),
        *,
        n_agents: int = 16,
        respawns: int = 2,
        respawn_delay: int = 4,
        reinforce_at: int = 20,
        max_steps: int | None = None,
        **settings: Any,
    ) -> None:
        total = whole_number("n_agents", n_agents, 4)
        if total % 2 or total > MOST_AGENTS:
            raise InputError(f"n_agents must be even, from 4 to {MOST_AGENTS}; got {total}.")
        side = math.ceil(math.sqrt(CELLS_AN_AGENT * total))
        grid = np.pad(np.full((side, side), EMPTY, np.int16), MARGIN, constant_values=WALL)

        def team(which: int, **lives: Any) -> Group:
            seen = _square(2 * SIGHT[which] + 1)
            return Group(total // 2, seen, Categorical(ACTIONS), action_mask=True, **lives)

        super().__init__(
            {"red": team(RED, respawn=True), "blue": team(BLUE, joins_late=True)},
            batch_size,
            variables={
                "grid": grid,  # who is in each cell
                # What agents see of each cell: wall, red's health and blue's health.
                "field": np.multiply.outer(grid == WALL, (1, 0, 0)).astype(np.uint8),
                "claims": np.zeros_like(grid, np.int8),  # how many want it; 0 between steps
                "place": np.zeros((total, 2), np.int16),
                "health": np.zeros(total, np.int16),  # 0 while off the field
                "target": np.zeros(total, np.int16),
                "respawns": np.full(total // 2, whole_number("respawns", respawns, 0)),
                "due": np.full(total, NEVER),  # the step on which an absent agent enters
            },
            constants={
                "respawn_delay": whole_number("respawn_delay", respawn_delay, 0),
                "reinforce_at": whole_number("reinforce_at", reinforce_at, 1),
            },
            flags=[
                "terminated",
                *((x, y) for x in ("red", "blue") for y in ("terminated", "spawn")),
            ],
            state=_square(side),
            max_steps=TIME_LIMIT if max_steps is None else max_steps,
            **settings,
        )

    @staticmethod
    def on_reset(row: Any) -> None:
        half = len(row.respawns)
        for i in range(2 * half):
            if i < 2 * half - half // 2:
                _enter(row, i)
            else:
                row.blue.alive[i - half] = False
                row.due[i] = row.reinforce_at

    @staticmethod
    def on_spawn(row: Any) -> None:
        half = len(row.respawns)
        for i in range(2 * half):
            if row.red.spawn[i] if i < half else row.blue.spawn[i - half]:
                _enter(row, i)

    @staticmethod
    def on_step(row: Any) -> None:
        _fight(row)
        _walk(row)
        red_left = _call_up(row, 0, row.red.spawn)
        blue_left = _call_up(row, len(row.respawns), row.blue.spawn)
        row.terminated = not (red_left and blue_left)

    @staticmethod
    def observe(row: Any) -> None:
        half = len(row.respawns)
        for k in range(half):
            if row.red.wanted[k]:
                _look(row, k, row.red.observation[k], row.red.action_mask[k])
            if row.blue.wanted[k]:
                _look(row, half + k, row.blue.observation[k], row.blue.action_mask[k])
        _crop(row.field, MARGIN, MARGIN, row.state)

    def render(self, row: int = 0) -> Image:
        """The row with this flat index, as a square of RGB bytes. The wounded are smaller."""
        values = one_row(self, self.variables, row)
        side, half = len(values["grid"]) - 2 * MARGIN, len(values["respawns"])
        cell = max(8, 2 * (200 // side))
        image = canvas(side * cell, side * cell, (0.96, 0.95, 0.9))
        image[::cell] = image[:, ::cell] = 220
        for i in np.flatnonzero(values["health"]):
            (y, x), team = (values["place"][i] - MARGIN + 0.5) * cell, int(i >= half)
            radius = cell * (0.15 + 0.3 * values["health"][i] / HEALTH[team])
            disc(image, x, y, radius, (0.2, 0.35, 0.85) if team else (0.85, 0.2, 0.2))
        return image


def _square(side: int) -> Any:
    return Bounded(0, max(HEALTH), (side, side, 3), dtype=torch.uint8)


def _show(row: Any, i: int, present: bool) -> None:
    """Make the agent's cell show it as it is now, or be empty."""
    y, x = row.place[i, 0], row.place[i, 1]
    row.grid[y, x] = i if present else EMPTY
    row.field[y, x, 1 + _team(row, i)] = row.health[i] if present else 0


def _team(row: Any, i: int) -> int:
    return int(i >= len(row.respawns))


def _action(row: Any, i: int) -> Any:
    """Agents that are off the field always have action 0."""
    half = len(row.respawns)
    return row.red.action[i] if i < half else row.blue.action[i - half]


def _earn(row: Any, i: int, reward: float) -> None:
    half = len(row.respawns)
    if i < half:
        row.red.reward[i] += reward
    else:
        row.blue.reward[i - half] += reward


def _enter(row: Any, i: int) -> None:
    """Put an agent on a free cell of its team's half: the first from a random one on."""
    if row.health[i] > 0:  # A caller may reset a living agent.
        _show(row, i, False)
    side, team = len(row.grid) - 2 * MARGIN, _team(row, i)
    home = side * (side // 2)  # more cells than there are agents
    cell = row.random.integers(0, home)
    while True:
        y, x = MARGIN + cell % side, MARGIN + (side - 1 - cell // side if team else cell // side)
        if row.grid[y, x] == EMPTY:
            break
        cell = (cell + 1) % home
    row.place[i, 0], row.place[i, 1] = y, x
    row.health[i], row.due[i] = HEALTH[team], NEVER
    _show(row, i, True)


def _enemy_in_reach(row: Any, i: int, way: int) -> Any:
    """Whom an attack would hit. Allies and walls block it."""
    y, x, team = int(row.place[i, 0]), int(row.place[i, 1]), _team(row, i)
    for far in range(1, REACH[team] + 1):
        other = row.grid[y + far * DOWN[way], x + far * ACROSS[way]]
        if other != EMPTY:
            return other if other != WALL and _team(row, other) != team else EMPTY
    return EMPTY


def _fight(row: Any) -> None:
    """All attacks land at once, so two agents can kill each other."""
    half, health, target = len(row.respawns), row.health, row.target
    for i in range(2 * half):
        action = _action(row, i)
        target[i] = _enemy_in_reach(row, i, action - ATTACK) if action >= ATTACK else EMPTY
        if target[i] != EMPTY:
            health[target[i]] = max(health[target[i]] - 1, 0)
            _show(row, target[i], True)
    for i in range(2 * half):
        if target[i] != EMPTY:
            _earn(row, i, HIT_REWARD + (KILL_REWARD if health[target[i]] == 0 else 0.0))
        if health[i] == 0 and (row.red.alive[i] if i < half else row.blue.alive[i - half]):
            _die(row, i)


def _die(row: Any, i: int) -> None:
    half = len(row.respawns)
    _show(row, i, False)
    _earn(row, i, DEATH_REWARD)
    if i >= half:
        row.blue.terminated[i - half] = True
        return
    row.red.terminated[i] = True
    if row.respawns[i] > 0:
        row.respawns[i] -= 1
        row.due[i] = row.steps + row.respawn_delay


def _walk(row: Any) -> None:
    """A move succeeds if its cell is empty after the fight, and nobody else wants it."""
    grid, claims, place = row.grid, row.claims, row.place
    for phase in range(3):  # claim, move, and clear the claims that failed
        for i in range(len(place)):
            way = _action(row, i) - MOVE
            if row.health[i] == 0 or not 0 <= way < 4:
                continue
            y, x = place[i, 0] + DOWN[way], place[i, 1] + ACROSS[way]
            if phase == 0:
                claims[y, x] += int(grid[y, x] == EMPTY)
            elif phase == 1 and claims[y, x] == 1:
                _show(row, i, False)
                place[i, 0], place[i, 1], claims[y, x] = y, x, 0
                _show(row, i, True)
            elif phase == 2:
                claims[y, x] = 0


def _call_up(row: Any, first: int, spawn: Any) -> bool:
    """Ask for a team's agents that are due. Returns whether it has any left, here or to come."""
    left = False
    for k in range(len(spawn)):
        spawn[k] = row.due[first + k] == row.steps
        left = left or row.health[first + k] > 0 or row.due[first + k] != NEVER
    return left


def _look(row: Any, i: int, seen: Any, legal: Any) -> None:
    legal[0] = True
    if row.health[i] == 0:
        return
    y, x = int(row.place[i, 0]), int(row.place[i, 1])
    _crop(row.field, y - len(seen) // 2, x - len(seen) // 2, seen)
    for way in range(4):
        legal[MOVE + way] = row.grid[y + DOWN[way], x + ACROSS[way]] != WALL
        legal[ATTACK + way] = _enemy_in_reach(row, i, way) != EMPTY


def _crop(field: Any, top: int, left: int, square: Any) -> None:
    # This changes nothing, but shows the compiler that it can drop the bounds checks.
    last = len(field) - len(square)
    top, left = min(max(top, 0), last), min(max(left, 0), last)
    for y in range(len(square)):
        for x in range(len(square)):
            for channel in range(3):
                square[y, x, channel] = field[top + y, left + x, channel]
