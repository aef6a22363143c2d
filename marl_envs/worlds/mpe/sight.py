"""What a particle sees of the others: all of them, the nearest few, or those within a radius."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from marl_envs.core.errors import InputError, suggest
from marl_envs.core.keys import whole_number
from marl_envs.worlds.mpe.physics import distance
from marl_envs.worlds.options import is_number

EVERYTHING, COMPACT, MASKED = range(3)
NOBODY = -1


class View(NamedTuple):
    """How one kind of thing is seen."""

    mode: int
    most: int  # that are seen at once
    slots: int  # that an observation has for them

    @property
    def array(self) -> Any:
        """For kernels. It is empty if all is seen, so that the compiler drops the search."""
        return np.array(() if self.mode == EVERYTHING else self, np.int64)


class Sight(NamedTuple):
    agents: View
    landmarks: View
    radius: float

    @classmethod
    def take(cls, options: dict[str, Any], agents: int, landmarks: int) -> Sight:
        """Remove the options on sight from `options`."""
        radius, mode = options.pop("radius", None), options.pop("knn_mode", "compact")
        if radius is not None and not (is_number(radius) and 0 < radius < math.inf):
            raise InputError(f"radius must be a positive number or None; got {radius!r}.")
        if mode not in ("compact", "masked"):
            raise InputError(f"Unknown knn_mode {mode!r}. {suggest(mode, ['compact', 'masked'])}")

        def view(name: str, count: int) -> View:
            given = options.pop(name, None)
            if given is None and radius is None:
                return View(EVERYTHING, count, count)
            most = count if given is None else whole_number(name, given, 1)
            return View(COMPACT, most, most) if mode == "compact" else View(MASKED, most, count)

        views = view("num_agent_neighbors", agents - 1), view("num_landmark_neighbors", landmarks)
        return cls(*views, math.inf if radius is None else float(radius))

    @property
    def width(self) -> int:
        """Of the offsets to landmarks and to other agents."""
        return 2 * (self.landmarks.slots + self.agents.slots)

    @property
    def constants(self) -> dict[str, Any]:
        return {
            "agent_view": self.agents.array,
            "landmark_view": self.landmarks.array,
            "radius": self.radius,
        }


def slot_of(row: Any, i: int, points: Any, j: int, view: Any, skip: int) -> int:
    """The slot in which agent `i` sees point `j`, or `NOBODY`. The point `skip` takes none."""
    in_order = j - 1 if NOBODY < skip < j else j
    if len(view) == 0:
        return in_order
    away, rank = distance(row.position, i, points, j), 0
    for k in range(len(points)):
        other = distance(row.position, i, points, k)
        if k != skip and (other < away or (other == away and k < j)):
            rank += 1
    if away > row.radius or rank >= view[1]:
        return NOBODY
    return rank if view[0] == COMPACT else in_order


def put(seen: Any, at: int, x: float, y: float) -> int:
    """Like the functions below, this writes from `at` on, and returns where it ended."""
    seen[at], seen[at + 1] = x, y
    return at + 2


def put_offset(seen: Any, at: int, row: Any, i: int, points: Any, j: int) -> int:
    return put(seen, at, points[j, 0] - row.position[i, 0], points[j, 1] - row.position[i, 1])


def put_all(seen: Any, at: int, values: Any) -> int:
    for k in range(len(values)):
        seen[at + k] = values[k]
    return at + len(values)


def put_landmarks(seen: Any, at: int, row: Any, i: int) -> Any:
    return _put_offsets(seen, at, row, i, row.landmarks, row.landmark_view, NOBODY)


def put_others(seen: Any, at: int, row: Any, i: int) -> Any:
    return _put_offsets(seen, at, row, i, row.position, row.agent_view, i)


def _put_offsets(seen: Any, at: int, row: Any, i: int, points: Any, view: Any, skip: int) -> Any:
    if len(view) == 0:
        for j in range(len(points)):
            if j != skip:
                at = put_offset(seen, at, row, i, points, j)
        return at
    for j in range(len(points)):
        slot = NOBODY if j == skip else slot_of(row, i, points, j, view, skip)
        if slot != NOBODY:
            put_offset(seen, at + 2 * slot, row, i, points, j)
    return at + 2 * view[2]


def put_group(state: Any, at: int, observation: Any) -> int:
    """The global state is every agent's observation, one after the other."""
    agents, width = observation.shape
    for k in range(agents):
        for place in range(width):
            state[at + k * width + place] = observation[k, place]
    return int(at + agents * width)
