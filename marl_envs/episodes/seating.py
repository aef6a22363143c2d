"""Who sits where in each row of an env and what they remember, and how rows of that are copied."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

import numpy as np
import torch

from marl_envs.core.errors import InputError
from marl_envs.core.internals import put_rows
from marl_envs.core.keys import TimeStep, show
from marl_envs.episodes.play import Numbers
from marl_envs.episodes.player import Player

NOBODY = -1


class Seating(NamedTuple):
    """Nothing in it is ever written to, so an env may keep it for copies of its rows."""

    names: list[str]
    policies: Numbers  # `[row, seat]`, as indices of `names`
    memories: list[TimeStep]  # by policy, for every row


def with_copies(
    own: Seating, copies: dict[int, tuple[Seating | None, int]], players: list[Player]
) -> Seating:
    """`own`, where each row in `copies` is as a row of another seating was.

    Where that had other policies or none, nobody is seated, so the row gets a new lineup.
    """
    policies, memories = own.policies.copy(), [dict(x) for x in own.memories]
    by_source = defaultdict(list)
    for row, (source, _) in copies.items():
        by_source[id(source)].append(row)
    for targets in by_source.values():
        source, to = copies[targets[0]][0], np.array(targets)
        policies[to] = NOBODY
        if source is None:
            continue
        rows = np.array([copies[row][1] for row in targets])
        places = [own.names.index(x) if x in own.names else NOBODY for x in source.names]
        theirs = np.array([*places, NOBODY])[source.policies[rows]]  # The last is for -1.
        known = (theirs != NOBODY).all(1)
        strange = ~known & (source.policies[rows] != NOBODY).all(1)
        if strange.any() and any(player.states for player in players):
            raise InputError(
                f"Row {to[strange][0]} was copied from a game among {source.names}, and the "
                f"recurrent policies of these Seats, {own.names}, have no memory of it. Give both "
                "Seats the same names, or reset that row."
            )
        policies[to[known]] = theirs[known]
        for at in np.unique(source.policies[rows[known]]).tolist():
            name, memory = source.names[at], memories[places[at]]
            _copy_memory(name, source.memories[at], rows[known], memory, to[known], len(policies))
    return Seating(own.names, policies, memories)


def _copy_memory(
    name: str, source: TimeStep, rows: Numbers, memory: TimeStep, to: Numbers, count: int
) -> None:
    """A policy's function may not have written to one of the two yet."""
    for key in {**memory, **source}:
        if key in source:
            values = source[key][torch.from_numpy(rows)]
        else:
            values = memory[key].new_zeros((len(to), *memory[key].shape[1:]))
        old = memory[key] if key in memory else values.new_zeros((count, *values.shape[1:]))
        if old.shape[1:] != values.shape[1:]:
            raise InputError(
                f"In the rows that were copied, the policy {name!r} has a {show(key)} of shape "
                f"{tuple(values.shape[1:])}, and here {tuple(old.shape[1:])}. Give that name to "
                "one policy in both Seats, or reset those rows."
            )
        memory[key] = put_rows(old.clone(), torch.from_numpy(to).to(old.device), values.to(old))
