"""`rware/...`: the robot warehouse, by the rules of `rware` 2.0."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torchrl.data import Bounded, Categorical

from marl_envs.authoring.group import Group
from marl_envs.authoring.kernel.env import KernelEnv
from marl_envs.core.errors import InputError, suggest
from marl_envs.core.keys import whole_number
from marl_envs.env.render import Image
from marl_envs.worlds.options import switch
from marl_envs.worlds.render import one_row
from marl_envs.worlds.rware.picture import picture
from marl_envs.worlds.rware.plan import (
    ACROSS,
    DOWN,
    NO_SHELF,
    REQUESTED,
    SHELF,
    read_plan,
    standard_plan,
)

NONE, FORWARD, LEFT, RIGHT, TOGGLE = range(5)
Y, X = range(2)
TURNED = np.tile(np.arange(4, dtype=np.uint8), (5, 1))  # the direction after each action
TURNED[LEFT], TURNED[RIGHT] = (2, 3, 1, 0), (3, 2, 0, 1)
NOBODY = -1
REWARD_TYPES = "individual", "global", "two_stage"
INDIVIDUAL, GLOBAL, TWO_STAGE = range(3)
OWN_VALUES, CELL_VALUES = 8, 7  # in an observation
TIME_LIMIT, MOST_AGENTS = 500, 1024


class Warehouse(KernelEnv):
    """Robots carry requested shelves to a goal, and must put them back before they take another.

    Observation: uint8 `(8 + 7 * cells,)`, 71 by default: own x and y, whether loaded, direction
        (one-hot: up, down, left, right), whether on a highway. Then for each cell in range, in
        reading order: robot, its direction ("up" with no robot), shelf, whether it is requested.
    Action: one of 5: none, forward, turn left, turn right, load or unload. All are always legal.
    Reward: 1 for a requested shelf on a goal: to its carrier, or with `reward_type="global"` to
        everyone. "two_stage" pays half then, and half when the carrier next unloads.
    Ending: truncated after `max_steps`, 500 by default, or `max_inactivity_steps` with no delivery.
    State: all observations, joined.
    Options: those of `rware`, without messages and image observations. `request_queue_size=None`
        is one request for each robot. `normalised_coordinates` makes observations float32.
        `layout` is text, with "x" for a shelf, "." for a highway and "g" for a goal.
    """

    def __init__(
        self,
        batch_size: int | Sequence[int] = (),
        *,
        n_agents: int = 2,
        shelf_rows: int = 1,
        shelf_columns: int = 3,
        column_height: int = 8,
        layout: str | None = None,
        request_queue_size: int | None = None,
        sensor_range: int = 1,
        reward_type: str = "individual",
        normalised_coordinates: bool = False,
        max_inactivity_steps: int | None = None,
        max_steps: int | None = None,
        **settings: Any,
    ) -> None:
        if layout is None:
            plan = standard_plan(shelf_rows, shelf_columns, column_height)
        else:
            plan = read_plan(layout)
        n, shelves = whole_number("n_agents", n_agents, 1), int((plan == "x").sum())
        if n > min(plan.size, MOST_AGENTS):
            raise InputError(f"There is room for {min(plan.size, MOST_AGENTS)} robots; got {n}.")
        requests = n if request_queue_size is None else request_queue_size
        if whole_number("request_queue_size", requests, 1) >= shelves:
            raise InputError(
                f"request_queue_size is {requests}, but must be below the number of shelves, "
                f"{shelves}: each delivery requests another shelf."
            )
        if reward_type not in REWARD_TYPES:
            hint = suggest(reward_type, REWARD_TYPES)
            raise InputError(f"Unknown reward_type {reward_type!r}. {hint}")
        patience = max_inactivity_steps
        patience = 0 if patience is None else whole_number("max_inactivity_steps", patience, 1)
        reach = whole_number("sensor_range", sensor_range, 0)
        size = OWN_VALUES + CELL_VALUES * (2 * reach + 1) ** 2
        scaled = switch("normalised_coordinates", normalised_coordinates)
        top, dtype = (1, torch.float32) if scaled else (max(plan.shape) - 1, torch.uint8)
        units = np.maximum(np.subtract(plan.shape, 1), 1) if scaled else np.ones(2)
        coordinates = np.arange(max(plan.shape)) / units[:, None]  # as observed, by axis

        super().__init__(
            {"agent": Group(n, Bounded(0, top, (size,), dtype=dtype), Categorical(5))},
            batch_size,
            variables={
                # Carried shelves too. The margin is as wide as a robot sees.
                "shelves": np.pad(np.where(plan == "x", SHELF, NO_SHELF), reach).astype(np.uint8),
                "place": np.zeros((n, 2), np.int16),
                "direction": np.zeros(n, np.uint8),
                "loaded": np.zeros(n, bool),
                "delivered": np.zeros(n, bool),  # since it last unloaded; for "two_stage"
                "idle_steps": 0,
            },
            constants={
                "highways": plan != "x",
                "goals": np.argwhere(plan == "g"),
                "requests": int(requests),
                "reward_type": REWARD_TYPES.index(reward_type),
                "patience": patience,
                "coordinates": coordinates.astype(np.float32 if scaled else np.uint8),
            },
            scratch={
                "target": np.zeros((n, 2), np.int16),
                "ahead": np.zeros(n, np.int16),  # who is on the target; oneself, if staying
                "queue": np.zeros(n, np.int16),  # the length of the longest line behind
                "yields": np.zeros(n, bool),
                "in_ring": np.zeros(n, bool),
                "cargo": np.zeros(n, np.uint8),
            },
            flags=["truncated"],
            state=Bounded(0, top, (n * size,), dtype=dtype),
            max_steps=TIME_LIMIT if max_steps is None else max_steps,
            **settings,
        )
        self._plan = plan
        self.declare_state(ignored=["_plan"])  # only for pictures

    @staticmethod
    def on_reset(row: Any) -> None:
        height, width = row.highways.shape
        for i in range(len(row.place)):
            y, x = divmod(row.random.integers(height * width), width)
            while _robot_at(row, y, x, i) != NOBODY:
                y, x = divmod(row.random.integers(height * width), width)
            row.place[i, Y], row.place[i, X] = y, x
            row.direction[i] = row.random.integers(4)
        for _ in range(row.requests):
            _request(row)

    @staticmethod
    def on_step(row: Any) -> None:
        _aim(row)
        if _anyone_meets(row):
            _give_way(row)
        _drive(row)
        _turn_and_toggle(row)
        row.idle_steps += 1
        for goal in range(len(row.goals)):
            _deliver(row, row.goals[goal, Y], row.goals[goal, X])
        row.truncated = 0 < row.patience <= row.idle_steps

    @staticmethod
    def observe(row: Any) -> None:
        for i in range(len(row.place)):
            _look(row, i, row.agent.observation[i])
        row.state[:] = row.agent.observation.ravel()

    def render(self, row: int = 0) -> Image:
        """The row with this flat index, as RGB bytes."""
        return picture(self._plan, one_row(self, self.variables, row))


def _reach(row: Any) -> int:
    """Sizes are known to the compiler, and constants are not: this lets it unroll the view."""
    return (len(row.shelves) - len(row.highways)) // 2


def _request(row: Any) -> None:
    """Request one of the other shelves, each with the same chance."""
    shelves, others = row.shelves.ravel(), 0
    for cell in range(len(shelves)):
        others += int(shelves[cell] == SHELF)
    left = row.random.integers(others)
    for cell in range(len(shelves)):
        left -= int(shelves[cell] == SHELF)
        if left < 0:
            shelves[cell] = REQUESTED
            break


def _robot_at(row: Any, y: int, x: int, among: int) -> int:
    """Which of the first `among` robots is on this cell."""
    found = NOBODY
    for j in range(among):
        found = j if (row.place[j, Y] == y) & (row.place[j, X] == x) else found
    return found


def _aim(row: Any) -> None:
    """Find each robot's target. Walls stop it, and so do standing shelves if it is loaded.

    A branch on an action is often mispredicted, so the step prefers `&`, `|` and tables.
    """
    (height, width), reach = row.highways.shape, _reach(row)
    for i in range(len(row.place)):
        own_y, own_x = int(row.place[i, Y]), int(row.place[i, X])
        way, goes = row.direction[i], int(row.agent.action[i] == FORWARD)
        y = min(max(own_y + goes * DOWN[way], 0), height - 1)
        x = min(max(own_x + goes * ACROSS[way], 0), width - 1)
        other = _robot_at(row, y, x, len(row.place))
        carried = (other != NOBODY) & row.loaded[other]
        stops = row.loaded[i] & (row.shelves[y + reach, x + reach] != NO_SHELF) & (not carried)
        row.ahead[i] = i if stops else other
        row.target[i, Y], row.target[i, X] = own_y if stops else y, own_x if stops else x


def _same_target(row: Any, i: int, j: int) -> Any:
    return (row.target[i, Y] == row.target[j, Y]) & (row.target[i, X] == row.target[j, X])


def _anyone_meets(row: Any) -> bool:
    meets = False
    for i in range(len(row.place)):
        meets |= (row.ahead[i] != i) & (row.ahead[i] != NOBODY)
        for j in range(i):
            meets |= _same_target(row, i, j)
    return meets


def _give_way(row: Any) -> None:
    """A ring of robots turns. Of the lines that lead to one free cell, only the longest moves."""
    n, ahead, queue = len(row.place), row.ahead, row.queue
    for i in range(n):
        j, length = ahead[i], 1
        while j != NOBODY and j != i and ahead[j] != j and length < n:
            queue[j] = max(queue[j], length)
            j, length = ahead[j], length + 1
        row.in_ring[i] = j == i and length > 2  # Two robots can't swap places.
    for i in range(n):
        for j in range(i):
            if _same_target(row, i, j):
                row.yields[j if queue[i] > queue[j] else i] = True
    for i in range(n):
        j, length = i, 0
        while j != NOBODY and ahead[j] != j and not row.yields[j] and length < n:
            j, length = ahead[j], length + 1
        if j != NOBODY and not row.in_ring[i]:
            row.target[i] = row.place[i]


def _drive(row: Any) -> None:
    """All loads leave their cells before any arrives."""
    shelves, place, reach = row.shelves, row.place, _reach(row)
    for i in range(len(place)):
        y, x = place[i, Y] + reach, place[i, X] + reach
        row.cargo[i] = shelves[y, x] * row.loaded[i]
        shelves[y, x] -= row.cargo[i]
    for i in range(len(place)):
        place[i, Y], place[i, X] = row.target[i, Y], row.target[i, X]
        shelves[place[i, Y] + reach, place[i, X] + reach] += row.cargo[i]


def _turn_and_toggle(row: Any) -> None:
    for i in range(len(row.place)):
        action, y, x, reach = row.agent.action[i], row.place[i, Y], row.place[i, X], _reach(row)
        row.direction[i] = TURNED[action, row.direction[i]]
        lifts = (action == TOGGLE) & (row.shelves[y + reach, x + reach] != NO_SHELF)
        unloads = (action == TOGGLE) & row.loaded[i] & (not row.highways[y, x])
        row.loaded[i] = (row.loaded[i] | lifts) & (not unloads)
        if row.delivered[i] & unloads:
            row.agent.reward[i], row.delivered[i] = 0.5, False


def _deliver(row: Any, y: int, x: int) -> None:
    reach = _reach(row)
    if row.shelves[y + reach, x + reach] != REQUESTED:
        return
    _request(row)
    row.shelves[y + reach, x + reach], row.idle_steps = SHELF, 0
    carrier = _robot_at(row, y, x, len(row.place))  # No shelf stands on a goal by itself.
    if row.reward_type == GLOBAL:
        for i in range(len(row.place)):
            row.agent.reward[i] += 1
    else:
        row.delivered[carrier] = row.reward_type == TWO_STAGE
        row.agent.reward[carrier] += 0.5 if row.reward_type == TWO_STAGE else 1.0


def _look(row: Any, i: int, seen: Any) -> None:
    y, x, reach = int(row.place[i, Y]), int(row.place[i, X]), _reach(row)
    side = 2 * reach + 1
    seen[0], seen[1], seen[2] = row.coordinates[X, x], row.coordinates[Y, y], row.loaded[i]
    seen[3 + row.direction[i]], seen[7] = 1, row.highways[y, x]
    for down in range(side):
        for right in range(side):
            at = OWN_VALUES + CELL_VALUES * (down * side + right)
            shelf = row.shelves[y + down, x + right]
            seen[at + 1], seen[at + 5], seen[at + 6] = 1, shelf != NO_SHELF, shelf == REQUESTED
    for j in range(len(row.place)):
        down, right = row.place[j, Y] - y + reach, row.place[j, X] - x + reach
        if (down >= 0) & (down < side) & (right >= 0) & (right < side):
            at = OWN_VALUES + CELL_VALUES * (down * side + right)
            seen[at], seen[at + 1] = 1, 0
            seen[at + 1 + row.direction[j]] = 1
