"""Which policy plays in which seat, drawn from a seed and an episode's number alone."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from marl_envs.authoring.streams import MIX_FACTORS, MIX_SHIFTS
from marl_envs.core.errors import InputError, suggest
from marl_envs.core.seeding import digest
from marl_envs.episodes.play import Numbers
from marl_envs.episodes.roster import Roster

_EPISODE, _DRAW = (np.uint64(digest(name) % 2**64 | 1) for name in ("episode", "draw"))
_ROUNDS = [tuple(map(np.uint64, x)) for x in zip(MIX_SHIFTS, (*MIX_FACTORS, 1), strict=True)]


class Lineups:
    """A lineup names a policy, or several to draw from, for each group or agent."""

    def __init__(self, roster: Roster, names: list[str], lineups: Any) -> None:
        if lineups is None:
            lineups = dict.fromkeys(roster.sides(), names)
        lineups = [lineups] if isinstance(lineups, Mapping) else lineups
        if not (isinstance(lineups, list | tuple) and lineups) or not all(
            isinstance(x, Mapping) for x in lineups
        ):
            raise InputError(
                f"A lineup is a dict such as {{{roster.sides()[0]!r}: {names[0]!r}}}. Give one, or "
                f"a list of them; got {lineups!r}."
            )
        # For each lineup and seat: the draw that decides it, and the policies' cumulative chances.
        self._draws = np.zeros((len(lineups), roster.size), np.int64)
        self._chances = np.zeros((len(lineups), roster.size, len(names)))
        for at, lineup in enumerate(lineups):
            # An agent's own entry comes last, and so overrules its group's.
            entries = [(roster.named(seat), choice) for seat, choice in lineup.items()]
            for seats, choice in sorted(entries, key=lambda entry: -len(entry[0])):
                self._draws[at, seats] = 1 + seats[0] + roster.size * (len(seats) > 1)
                self._chances[at, seats] = _cumulative(choice, names)
            for seat in np.flatnonzero(self._draws[at] == 0):
                raise InputError(
                    f"The lineup {lineup} has no policy for {roster.agents[seat]!r}. To have it "
                    "act at random, name a policy that is None."
                )

    def draw(self, seed: int, episodes: Numbers) -> Numbers:
        """`[episode, seat]`: each seat's policy."""
        keys = _mix(episodes.astype(np.uint64) * _EPISODE + np.uint64(digest(seed) % 2**64))
        count = len(self._draws)
        lineup = (_uniform(keys) * count).astype(np.int64) if count > 1 else slice(None)
        luck = _uniform(keys[:, None] + self._draws[lineup].astype(np.uint64) * _DRAW)
        policies: Numbers = (luck[..., None] >= self._chances[lineup]).sum(-1)
        return policies


def _cumulative(choice: Any, names: list[str]) -> NDArray[np.float64]:
    several = isinstance(choice, Sequence) and not isinstance(choice, str)
    pairs: list[tuple[Any, Any]] = [(name, 1) for name in (choice if several else [choice])]
    weights = np.zeros(len(names))
    for name, weight in choice.items() if isinstance(choice, Mapping) else pairs:
        if not isinstance(name, str) or name not in names:
            raise InputError(f"There is no policy named {name!r}. {suggest(name, names)}")
        if isinstance(weight, Tensor) and not weight.ndim:
            weight = weight.item()
        if not isinstance(weight, Real) or not 0 <= float(weight) < math.inf:
            raise InputError(f"The weight of {name!r} must be a number, 0 or more; got {weight!r}.")
        weights[names.index(name)] += float(weight)
    if not weights.any():
        raise InputError(f"A seat needs a policy whose weight is above 0; got {choice!r}.")
    totals = weights.cumsum()
    chances: NDArray[np.float64] = totals / totals[-1]
    return chances


def _mix(bits: NDArray[np.uint64]) -> NDArray[np.uint64]:
    for shift, factor in _ROUNDS:
        bits = (bits ^ (bits >> shift)) * factor
    return bits


def _uniform(keys: NDArray[np.uint64]) -> NDArray[np.float64]:
    unit: NDArray[np.float64] = (_mix(keys) >> np.uint64(11)) * 2.0**-53
    return unit
