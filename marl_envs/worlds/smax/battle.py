"""Starts, moves and shots.

Units are numbered through both teams, the allies first. A unit is dead when its health is 0.
"""

from __future__ import annotations

import math
from typing import Any

# Orders: north, east, south and west; stop; and then an attack on each foe.
STOP, ATTACK = 4, 5
EAST, NORTH = (0, 1, 0, -1, 0), (1, 0, -1, 0, 0)
TICKS, TICK = 8, 1 / 16  # in a step; in seconds
SCATTER = 2.0  # Units start up to this far from their group's centre, along each axis.


def allies_in(row: Any) -> int:
    return len(row.health) - len(row.goal)


def foe(allies: int, i: int, k: int) -> int:
    """Whom unit `i` means by its foe number `k`. Enemies count all units backwards."""
    return allies + k if i < allies else allies - 1 - k


def squared_distance(row: Any, i: int, j: int) -> Any:
    across, up = row.position[j, 0] - row.position[i, 0], row.position[j, 1] - row.position[i, 1]
    return across * across + up * up


def is_within(row: Any, i: int, j: int, distance: float) -> Any:
    """Whether unit `j` is alive, and so near to unit `i`."""
    return (row.health[j] > 0) & (squared_distance(row, i, j) < distance * distance)


def strength(row: Any, start: int, stop: int) -> float:
    """The mean share of their health that these units have left."""
    total = 0.0
    for i in range(start, stop):
        total += float(row.health[i]) / row.full_health[row.kind[i]]
    return total / (stop - start)


def deploy(row: Any) -> None:
    allies, (width, height) = allies_in(row), row.field
    if row.drawn:
        _draw_armies(row)
    for i in range(len(row.health)):
        if not row.drawn:
            _put_near(row, i, width * (0.25 if i < allies else 0.75), height / 2)
        row.health[i] = row.full_health[row.kind[i]]
    _push_apart(row)


def _put_near(row: Any, i: int, x: float, y: float) -> None:
    row.position[i, 0] = x + row.random.uniform(-SCATTER, SCATTER)
    row.position[i, 1] = y + row.random.uniform(-SCATTER, SCATTER)


def _draw_armies(row: Any) -> None:
    """Two like armies. They start as mirror images, or one in the middle with the other around."""
    team, (width, height), random = allies_in(row), row.field, row.random
    for i in range(team):
        row.kind[i] = row.kind[team + i] = random.integers(len(row.speed))
    if random.integers(2):
        for i in range(team):
            x, y = random.uniform(0.0, width / 2), random.uniform(0.0, height)
            row.position[i, 0], row.position[team + i, 0] = x, width - x
            row.position[i, 1] = row.position[team + i, 1] = y
        return
    # The outer team has a group somewhere on the way to each corner.
    shares = random.uniform(), random.uniform(), random.uniform(), random.uniform()
    inner = random.integers(2)
    for i in range(2 * team):
        corner = random.integers(4)
        far = 0.0 if i // team == inner else shares[corner]
        x, y = 0.5 + far * (corner // 2 - 0.5), 0.5 + far * (corner % 2 - 0.5)
        _put_near(row, i, width * x, height * y)


def fight(row: Any) -> None:
    """Carry out every unit's order for one step."""
    for _ in range(TICKS):
        _shoot(row)
        _move(row)
        _push_apart(row)


def _shoot(row: Any) -> None:
    """The wounds count only after all have shot, so two units can kill each other."""
    allies = allies_in(row)
    for i in range(len(row.health)):
        if row.health[i] == 0:
            continue
        if row.order[i] >= ATTACK and row.cooldown[i] <= 0:
            target, kind = foe(allies, i, row.order[i] - ATTACK), row.kind[i]
            if is_within(row, i, target, row.reach[kind]):
                row.wounds[target] += row.damage[kind]
                row.cooldown[i] = row.reload[kind] + row.random.uniform(-TICK, 2 * TICK)
                continue
        row.cooldown[i] -= TICK


def _move(row: Any) -> None:
    width, height = row.field
    for i in range(len(row.health)):
        if row.health[i] == 0:
            continue
        way, stride = min(row.order[i], STOP), row.speed[row.kind[i]] * TICK
        row.position[i, 0] = min(max(row.position[i, 0] + EAST[way] * stride, 0), width)
        row.position[i, 1] = min(max(row.position[i, 1] + NORTH[way] * stride, 0), height)
        row.health[i], row.wounds[i] = max(row.health[i] - row.wounds[i], 0), 0
        if row.walls_kill and not (
            0 < row.position[i, 0] < width and 0 < row.position[i, 1] < height
        ):
            row.health[i] = 0


def _push_apart(row: Any) -> None:
    """Each of two units that overlap gives way by half of the overlap."""
    position, push = row.position, row.push
    for i in range(len(position)):
        if row.health[i] == 0:
            continue
        radius = row.radius[row.kind[i]]
        for j in range(i):
            touching = radius + row.radius[row.kind[j]]
            if is_within(row, i, j, touching):
                share = (touching / (math.sqrt(squared_distance(row, i, j)) + 1e-6) - 1) / 2
                for axis in range(2):
                    shift = share * (position[i, axis] - position[j, axis])
                    push[i, axis] += shift
                    push[j, axis] -= shift
    for i in range(len(position)):
        for axis in range(2):
            position[i, axis] += push[i, axis]
            push[i, axis] = 0
