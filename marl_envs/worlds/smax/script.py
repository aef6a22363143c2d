"""The scripted enemy."""

from __future__ import annotations

import math
from typing import Any

from marl_envs.worlds.smax.battle import (
    ATTACK,
    EAST,
    NORTH,
    STOP,
    allies_in,
    foe,
    is_within,
    squared_distance,
)


def set_goals(row: Any) -> None:
    """Each enemy sets out for the point opposite its start, which takes it through the middle."""
    for k in range(len(row.goal)):
        for axis in range(2):
            row.goal[k, axis] = row.field[axis] - row.position[allies_in(row) + k, axis]


def choose_order(row: Any, i: int) -> int:
    """Attack an ally in reach; or else chase a random one in sight; or else head for the goal."""
    allies, kind, last = allies_in(row), row.kind[i], row.order[i] - ATTACK
    reach = row.reach[kind] if row.enemy_shoots else 0.0
    if last >= 0 and is_within(row, i, foe(allies, i, last), reach):
        return int(row.order[i])
    closest, least, in_reach, in_sight = 0, math.inf, 0, 0
    for k in range(allies):
        ally = foe(allies, i, k)
        row.near[k] = is_within(row, i, ally, reach)
        if row.near[k] and squared_distance(row, i, ally) < least:
            closest, least = k, squared_distance(row, i, ally)
        in_reach += int(row.near[k])
    if in_reach:
        return ATTACK + (int(row.random.choice(row.near)) if row.attacks_any else closest)
    for ally in range(allies):
        row.near[ally] = is_within(row, i, ally, row.sight[kind])
        in_sight += int(row.near[ally])
    x, y = row.position[row.random.choice(row.near)] if in_sight else row.goal[i - allies]
    return _way(x - row.position[i, 0], y - row.position[i, 1])


def _way(east: float, north: float) -> int:
    best = 0
    for way in range(STOP):
        if east * EAST[way] + north * NORTH[way] > east * EAST[best] + north * NORTH[best]:
            best = way
    return best
