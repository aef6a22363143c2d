"""What units see and may do, and the global state."""

from __future__ import annotations

from typing import Any

from marl_envs.worlds.smax.armies import UNITS
from marl_envs.worlds.smax.battle import ATTACK, EAST, NORTH, STOP, allies_in, foe, is_within

OTHER, OWN = 7 + len(UNITS), 4 + len(UNITS)  # values for each unit; its kind comes last, one-hot
HEALTH, MOVE_EAST, MOVE_NORTH, TARGET, COOLDOWN, TRAITS = range(6)


def work_out_traits(row: Any) -> None:
    """The values that look the same to every observer."""
    allies, units = allies_in(row), len(row.health)
    for i in range(units):
        traits, kind, order = row.traits[i], row.kind[i], row.order[i]
        last_order = STOP + (units - allies if i < allies else allies)
        traits[HEALTH] = row.health[i] / row.full_health[kind]
        traits[MOVE_EAST], traits[MOVE_NORTH] = EAST[min(order, STOP)], NORTH[min(order, STOP)]
        traits[TARGET] = order / last_order if order >= ATTACK else 0
        traits[COOLDOWN] = min(max(row.cooldown[i] / row.reload[kind], 0), 1)


def look(row: Any, first: int, team: Any) -> None:
    """Write the observations and masks of the group whose first unit is `first`."""
    for k in range(len(team.alive)):
        i, legal = first + k, team.action_mask[k]
        legal[STOP] = True
        if row.health[i] > 0:
            legal[:STOP] = True
            for target in range(len(legal) - ATTACK):
                other = foe(allies_in(row), i, target)
                legal[ATTACK + target] = is_within(row, i, other, row.reach[row.kind[i]])
            _observe(row, i, team.observation[k])


def _observe(row: Any, i: int, out: Any) -> None:
    allies, units, sight = allies_in(row), len(row.health), row.sight[row.kind[i]]
    me = i if i < allies else units - 1 - i
    for slot in range(units - 1):
        j = slot + int(slot >= me)
        j = j if i < allies else units - 1 - j
        if not is_within(row, i, j, sight):
            continue
        at, traits = slot * OTHER, row.traits[j]
        out[at] = traits[HEALTH]
        out[at + 1] = (row.position[j, 0] - row.position[i, 0]) / sight
        out[at + 2] = (row.position[j, 1] - row.position[i, 1]) / sight
        if row.sees_enemy_orders or (i < allies) == (j < allies):
            out[at + 3], out[at + 4] = traits[MOVE_EAST], traits[MOVE_NORTH]
            out[at + 5] = traits[TARGET]
        out[at + 6], out[at + 7 + int(row.kind[j])] = traits[COOLDOWN], 1
    at = (units - 1) * OTHER
    out[at], out[at + 3] = row.traits[i, HEALTH], row.traits[i, COOLDOWN]
    out[at + 1], out[at + 2] = row.position[i, 0] / row.field[0], row.position[i, 1] / row.field[1]
    out[at + 4 + int(row.kind[i])] = 1


def write_state(row: Any) -> None:
    out, units = row.state, len(row.health)
    for i in range(units):
        at = i * OWN
        if row.health[i] > 0:
            out[at], out[at + 3] = row.traits[i, HEALTH], row.cooldown[i]
            out[at + 1], out[at + 2] = row.position[i, 0], row.position[i, 1]
            out[at + 4 + int(row.kind[i])] = 1
        out[units * OWN + i] = i >= allies_in(row)
        out[units * (OWN + 1) + i] = row.kind[i]
