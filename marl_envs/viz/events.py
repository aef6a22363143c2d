"""Finds what happened in a rollout: endings, lives, and resets that don't match the flags."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from marl_envs.core.errors import InputError
from marl_envs.core.keys import (
    ALIVE,
    DONE,
    FAULTED,
    FLAGS,
    OBSERVATION,
    STATE,
    STEP,
    TERMINATED,
    TRUNCATED,
)
from marl_envs.viz.readings import Array, Level, read_levels

_SENSED = (OBSERVATION, "pixels")
_COUNTERS = ("step_count", "episode_reward")


@dataclass(frozen=True)
class Lives:
    """One group's events, each `(rows, steps, agents)`."""

    present: Array
    died: Array  # on this step, and the episode went on
    respawned: Array  # this step is the first of a further life
    joined: Array  # this step is the first of a first life, and not of the episode
    unasked_restart: Array  # before this step, of this agent alone


@dataclass(frozen=True)
class Events:
    """Each array is `(rows, steps)`. An ending has at most one of its three kinds."""

    stepped: Array  # false for padding and frozen rows
    episode: Array  # counts from 0 in each row
    terminated: Array
    truncated: Array
    faulted: Array
    unasked_restart: Array  # something started anew before this step, with no done
    missed_restart: Array  # something went on into this step, after a done
    groups: dict[str, Lives]

    @property
    def wrong_resets(self) -> Array:
        """`(rows, steps)`: whether the row, or one of its agents, has one."""
        of_agents = [lives.unasked_restart.any(2) for lives in self.groups.values()]
        wrong: Array = np.any([self.unasked_restart, self.missed_restart, *of_agents], axis=0)
        return wrong


class _Seams:
    """Links each step to the row's last one before it, across any that were frozen."""

    def __init__(self, stepped: Array) -> None:
        latest = np.maximum.accumulate(np.where(stepped, np.arange(stepped.shape[1]), -1), 1)
        self._index = np.pad(latest[:, :-1], [(0, 0), (1, 0)], constant_values=-1)
        self.stepped, self.exist = stepped, stepped & (self._index >= 0)

    def earlier(self, values: Array) -> Array:
        """Where no seam exists, the result means nothing."""
        picked: Array = values[np.arange(len(values))[:, None], self._index]
        return picked


def find_events(data: Any) -> Events:
    root, groups = read_levels(data)
    stepped = np.ones(root.shape[:2], bool)
    for name in "mask", ("collector", "mask"), STEP, ALIVE:
        if (mask := root.flag(name)) is not None:
            stepped &= mask[..., 0].astype(bool)
    ended, terminated = (x & stepped for x in _endings(root, groups))
    faulted = root.is_set(FAULTED, after=True)[..., 0] & stepped
    seams = _Seams(stepped)
    after_done = seams.exist & seams.earlier(ended)
    going_on = seams.exist & ~after_done

    # An agent stays if the same life goes on from the step before.
    presence = [_present(group) & stepped[..., None] for group in groups]
    staying = [
        going_on[..., None] & present & seams.earlier(present & ~group.is_set(*FLAGS, after=True))
        for group, present in zip(groups, presence, strict=True)
    ]
    restarts = [
        (_restarted(x, seams) | _changed(x, seams, *_SENSED)) & own
        for x, own in zip(groups, staying, strict=True)
    ]
    # Where the rows are agents, others may have spawned, which changes the state.
    shared = _SENSED if root.flag(ALIVE) is not None else (*_SENSED, STATE)
    newcomers = _any_agent([x & ~own for x, own in zip(presence, staying, strict=True)])
    unasked = _restarted(root, seams)[..., 0] | ~newcomers & _changed(root, seams, *shared)[..., 0]
    if (ids := root.flag(("collector", "traj_ids"))) is not None:
        # In an env that isn't ours, TorchRL's collector renews the id whenever an agent is done.
        some_done = np.zeros_like(stepped) | _any_agent(
            [x.is_set(DONE, after=True) for x in groups]
        )
        unasked |= (ids != seams.earlier(ids))[..., 0] & ~seams.earlier(some_done)
    unasked &= going_on
    # If no agent was spared, it is the row that restarted.
    spared = [own & ~restart for own, restart in zip(staying, restarts, strict=True)]
    unasked |= _any_agent(restarts) & ~_any_agent(spared)

    went_on = [_went_on(x, seams) & own for x, own in zip(groups, presence, strict=True)]
    missed = _went_on(root, seams)[..., 0] | _any_agent(went_on)
    missed |= _observations_went_on([root, *groups], seams, after_done)

    starts = after_done | unasked
    inside = seams.exist & ~starts
    return Events(
        stepped=stepped,
        episode=starts.cumsum(1),
        terminated=terminated & ~faulted,
        truncated=ended & ~terminated & ~faulted,
        faulted=faulted,
        unasked_restart=unasked,
        missed_restart=after_done & missed,
        groups={
            "/".join(map(str, x.path)): _lives(x, present, stays, own, inside, ended, seams)
            for x, present, stays, own in zip(groups, presence, staying, restarts, strict=True)
        },
    )


def _endings(root: Level, groups: list[Level]) -> tuple[Array, Array]:
    """Which steps ended an episode, and which terminated one. With no root flag, any leaf does."""
    flagged = [x for x in (root, *groups) if any(x.flag(name, True) is not None for name in FLAGS)]
    if not flagged:
        raise InputError("A timeline needs done flags, and the data has none under 'next'.")
    deciding = [root] if flagged[0] is root else flagged
    terminated = [
        x.is_set(TERMINATED, after=True)
        | (x.is_set(DONE, after=True) & ~x.is_set(TRUNCATED, after=True))
        for x in deciding
    ]
    return _any_agent([x.is_set(*FLAGS, after=True) for x in deciding]), _any_agent(terminated)


def _present(group: Level) -> Array:
    alive = group.flag(ALIVE)
    return ~group.is_set(*FLAGS) if alive is None else alive.astype(bool)


def _lives(
    group: Level,
    present: Array,
    staying: Array,
    restarted: Array,
    inside: Array,
    ended: Array,
    seams: _Seams,
) -> Lives:
    """`inside` marks the steps that are not the first of an episode, or of the data."""
    born = inside[..., None] & present & ~staying
    # The dead keep their flags, which tells of a life before the data began.
    traces = (present | group.is_set(*FLAGS)) & seams.stepped[..., None]
    steps = np.arange(inside.shape[1])
    start = np.maximum.accumulate(np.where(seams.stepped & ~inside, steps, 0), 1)
    last_trace = np.maximum.accumulate(np.where(traces, steps[:, None], -1), 1)
    lived = seams.earlier(last_trace) >= start[..., None]
    return Lives(
        present=present,
        died=present & group.is_set(*FLAGS, after=True) & ~ended[..., None],
        respawned=born & lived,
        joined=born & ~lived,
        unasked_restart=restarted & inside[..., None],
    )


def _restarted(level: Level, seams: _Seams) -> Array:
    """Signs in the counters that a step's input is not what the step before it left."""
    return level.is_set("is_init") | _changed(level, seams, *_COUNTERS, "life_id")


def _went_on(level: Level, seams: _Seams) -> Array:
    """Signs that a step's input is not the start of an episode."""
    # Where the rows are agents, a count may be of the episode, and so outlast a life.
    counters = _COUNTERS if level.path or level.flag(ALIVE) is None else ()
    signs = level.is_set(*counters, *(() if level.path else FLAGS))
    if (is_init := level.flag("is_init")) is not None:
        signs |= is_init == 0
    for ids in map(level.flag, (("collector", "traj_ids"), "life_id")):
        if ids is not None:
            signs |= ids == seams.earlier(ids)
    return signs


def _observations_went_on(levels: list[Level], seams: _Seams, after_done: Array) -> Array:
    """Whether an episode's first observations are the last ones of the episode before.

    In a small world that happens by chance, so it counts only in a row of floats that never repeat.
    """
    pairs = [pair[1:] for level in levels for name in _SENSED for pair in level.pairs(name)]
    same = after_done & any(before.dtype.kind == "f" for before, _ in pairs)
    for before, after in pairs:
        same &= ~_differs(before, seams.earlier(after)).any(2)
    for row in np.flatnonzero(same.any(1)):
        steps = np.flatnonzero(seams.stepped[row])
        seen = {b"".join(before[row, step].tobytes() for before, _ in pairs) for step in steps}
        same[row] &= len(seen) == len(steps)
    return same


def _changed(level: Level, seams: _Seams, *names: str) -> Array:
    changed = np.zeros(level.shape, bool)
    for name in names:
        for agents, before, after in level.pairs(name):
            changed[..., agents] |= _differs(before, seams.earlier(after))
    return changed


def _differs(first: Array, second: Array) -> Array:
    unlike = first != second
    if first.dtype.kind == "f":
        unlike &= ~(np.isnan(first) & np.isnan(second))
    differs: Array = unlike.any(-1)
    return differs


def _any_agent(masks: list[Array]) -> Array:
    found: Array = np.any([mask.any(2) for mask in masks], axis=0)
    return found
