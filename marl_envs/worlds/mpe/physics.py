"""How particles move. These functions are compiled into each world's hooks."""

from __future__ import annotations

import math
from typing import Any

TIME_STEP, DAMPING = 0.1, 0.25
STIFFNESS, SOFTNESS = 100.0, 0.001  # of contacts
THRUST = 5.0
MOVES = 5  # none, left, right, down, up

# Beyond this, log(1 + exp(x)) is within 1e-13 of max(x, 0).
_FAR = 30.0


def scatter(row: Any, extent: float) -> None:
    """Place the agents within 1 of the middle on each axis, and the landmarks within `extent`."""
    for points, far in (row.position, 1.0), (row.landmarks, extent):
        for i in range(len(points)):
            points[i, 0] = row.random.uniform(-far, far)
            points[i, 1] = row.random.uniform(-far, far)


def squared_distance(points: Any, i: int, others: Any, j: int) -> Any:
    dx, dy = points[i, 0] - others[j, 0], points[i, 1] - others[j, 1]
    return dx * dx + dy * dy


def distance(points: Any, i: int, others: Any, j: int) -> float:
    return math.sqrt(squared_distance(points, i, others, j))


def touching(row: Any, i: int, j: int) -> Any:
    reach = row.size[i] + row.size[j]
    return squared_distance(row.position, i, row.position, j) < reach * reach


def steer(force: Any, first: int, action: Any, thrust: float) -> None:
    """Set the force on a group's agents, of which the first has the index `first`."""
    for k in range(len(action)):
        if action.ndim == 1:
            move = action[k] % MOVES
            x, y = int(move == 2) - int(move == 1), int(move == 4) - int(move == 3)
            force[first + k, 0], force[first + k, 1] = x * thrust, y * thrust
        else:
            force[first + k, 0] = (action[k, 2] - action[k, 1]) * thrust
            force[first + k, 1] = (action[k, 4] - action[k, 3]) * thrust


def speak(message: Any, action: Any, k: int, moves: bool) -> None:
    """Set `message` to what agent `k` of a group says. A move comes first in an action."""
    for word in range(len(message)):
        if action.ndim == 1:
            message[word] = word == (action[k] // MOVES if moves else action[k])
        else:
            message[word] = action[k, MOVES + word if moves else word]


def contact(points: Any, i: int, others: Any, j: int, reach: float) -> tuple[float, float]:
    """The force on point `i` from point `j`, whose radii add up to `reach`."""
    dx, dy = points[i, 0] - others[j, 0], points[i, 1] - others[j, 1]
    squared = dx * dx + dy * dy
    if squared > (reach + _FAR * SOFTNESS) ** 2 or squared == 0:
        return 0.0, 0.0
    apart = math.sqrt(squared)
    depth = (reach - apart) / SOFTNESS
    smooth = depth if depth > _FAR else math.log1p(math.exp(depth))
    scale = STIFFNESS * SOFTNESS * smooth / apart
    return dx * scale, dy * scale


def collide(row: Any) -> None:
    """Add the forces between agents."""
    position, force = row.position, row.force
    for i in range(len(position)):
        for j in range(i + 1, len(position)):
            x, y = contact(position, i, position, j, row.size[i] + row.size[j])
            force[i, 0] += x
            force[i, 1] += y
            force[j, 0] -= x
            force[j, 1] -= y


def advance(row: Any) -> None:
    """A force shows in the velocity at once, and in the position a step later."""
    position, velocity, force = row.position, row.velocity, row.force
    for i in range(len(position)):
        for axis in range(2):
            position[i, axis] += velocity[i, axis] * TIME_STEP
            velocity[i, axis] = velocity[i, axis] * (1 - DAMPING) + force[i, axis] * TIME_STEP
