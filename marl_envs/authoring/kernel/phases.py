"""A step of one row, in plain Python. Every back end runs these same functions.

A back end loops over blocks of rows. It runs phase 0 for a block, copies out what goes under
"next", runs phase 1, and copies out the next input. `program.py` lays out the `row` used here.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from marl_envs.authoring.streams import TERM_WEIGHTS
from marl_envs.core import rules
from marl_envs.core.errors import ContractError

# What a call does, as a sum of these.
STEP = 1  # the rows in the step mask
AUTORESET = 2  # what the step has ended, and the agents that are due
RESET = 4  # what the reset masks select
# The results go straight to the caller: rows that have ended wait, and the agents get the root's
# flags. Under a wrapper, which may add or cancel an ending, both are left to the wrapper.
OUTERMOST = 8
# With STEP and AUTORESET, where every row steps and none can spawn: `observe` writes straight into
# the next input. The env's own observations are then out of date.
UNKEPT = 16
OBSERVE = 32  # With RESET: bring those up to date, in every row.

# Phase 0 in two halves. The second has STEP in its mode only for a row that the first has changed.
MOVE, SHOW = 2, 3
IS_DUE = 4  # only asks whether phase 1 may have work to do

RETURNED = "A kernel's hook returns nothing: it writes its results into `row`."

# What a group says about its episode.
_DONE, _TRUNCATED, _OPEN = 1, 2, 4
_PER_EPISODE, _PER_STEP, _PER_SPAWN = (np.uint64(x % 2**64) for x in TERM_WEIGHTS[1:])


# A back end replaces these six.


def on_reset(row: Any) -> Any: ...
def on_step(row: Any) -> Any: ...
def on_spawn(row: Any) -> Any: ...
def observe(row: Any) -> Any: ...


def each(parts: Any, function: Callable[[Any, Any, Any], Any], one: Any, two: Any) -> Any:
    """The bitwise OR of `function(part, one, two)` over `parts`, whose types may differ."""


def copy(copies: Any, piece: int) -> None:
    """Make the moves of a `fields.Copies`, for one piece."""


def checked(hook: Callable[[Any], Any]) -> Any:
    def call(row: Any) -> None:
        if hook(row) is not None:
            raise ContractError(RETURNED)

    return call


def bad_actions(row: Any, mode: int) -> Any:
    """Not 0 if the row would take an action that its spec forbids."""
    return each(row.actions, _is_bad, None, None) & int(_takes_step(row, mode))


def run_phase(row: Any, phase: int, mode: int) -> bool:
    """Step the row in phase 0, and reset it in phase 1. Returns whether it has changed."""
    whole = True
    if phase == IS_DUE:
        starts = _starts(row, mode, row.done, row.reset_mask)
        return bool(starts | row.can_spawn | (mode & OBSERVE != 0))
    if phase == SHOW:
        changed = mode & STEP != 0
    elif phase != 1:
        copy(row.before_step, 0)
        changed = _takes_step(row, mode)
        if changed:
            _step(row)
        if phase == MOVE:
            return bool(changed)
    else:
        whole = _starts(row, mode, row.done, row.reset_mask)
        if whole:
            _reset(row)
        changed = whole or (row.can_spawn and each(row.groups, _mark_spawns, row, mode) != 0)
        if row.can_spawn and changed and not whole:
            each(row.groups, _spawn, row, None)
        changed = changed or mode & OBSERVE != 0
    if changed:
        _observe(row, whole)
    if phase != 1 and mode & OUTERMOST != 0 and row.done:
        each(row.groups, _pass_down, row, None)
    return bool(changed)


def _takes_step(row: Any, mode: int) -> Any:
    return (mode & STEP != 0) & rules.takes_step(row.step_mask, (mode & OUTERMOST != 0) & row.done)


def _starts(row: Any, mode: int, due: Any, selected: Any) -> Any:
    if mode & AUTORESET:
        return rules.autoresets(row.step_mask, due)
    return mode & RESET != 0 and selected


def _enter(row: Any, salt: Any) -> None:
    """Put `row.random` at the start of a hook's draws. Ufuncs wrap around without a warning."""
    clock = row.clock
    time = np.add(np.multiply(clock.episodes, _PER_EPISODE), np.multiply(clock.steps, _PER_STEP))
    row.place = np.add(np.add(clock.key, salt), time)


# Actions.


def _counts(action: Any, i: int) -> Any:
    return rules.acts(action.alive[i], action.acting[i]) if action.may_idle else True


def _is_bad(action: Any, _: None, __: None) -> int:
    given, bad = action.given, False
    for i in range(given.shape[0]):
        wrong, total = False, 0.0
        for j in range(given.shape[1]):
            value = given[i, j]
            wrong |= not ((value >= action.low[i, j]) & (value <= action.high[i, j]))
            if action.whole:
                wrong |= np.floor(value * 1.0) != value
            if action.one_hot:
                total += value
                if action.ends_span[i, j]:
                    wrong |= total != 1
                    total = 0.0
        bad |= wrong & _counts(action, i)
    return int(bad)


def _take(action: Any, _: None, __: None) -> int:
    given, taken = action.given, action.taken
    for i in range(given.shape[0]):
        counts = _counts(action, i)
        for j in range(given.shape[1]):
            value, idle = given[i, j], action.idle[i, j]
            taken[i, j] = value if counts else idle
            if action.clamps:
                taken[i, j] = min(max(taken[i, j], action.floor[i, j]), action.ceiling[i, j])
    return 0


# The step.


def _step(row: Any) -> None:
    row.steps += 1
    each(row.actions, _take, None, None)
    copy(row.before_on_step, 0)
    _enter(row, row.step_salt)
    on_step(row.on_step)
    agents = each(row.groups, _advance, None, None)
    terminated, truncated = row.reported_terminated, row.reported_truncated
    if row.derives_ending:
        ended = agents & _DONE != 0 if row.ends_with_any else agents & _OPEN == 0
        derived = rules.derived_ending(ended, agents & _TRUNCATED != 0)
        terminated, truncated = terminated | derived[0], truncated | derived[1]
    row.terminated = terminated
    row.truncated = truncated | rules.out_of_time(row.steps, row.limit)
    row.done = rules.is_done(row.terminated, row.truncated)


def _advance(group: Any, _: None, __: None) -> int:
    said = 0
    for i in range(len(group.alive)):
        alive = group.alive[i]
        if group.has_absent and not rules.is_paid(alive, group.done[i], group.rewards_after_death):
            for j in range(group.reward.shape[1]):
                group.reward[i, j] = 0
        terminated = rules.end_flag(group.terminated[i], alive, group.reported_terminated[i])
        truncated = rules.end_flag(group.truncated[i], alive, group.reported_truncated[i])
        done = rules.is_done(terminated, truncated)
        alive = rules.lives_on(alive, done)
        if group.reports_endings:  # If not, they are as they were.
            group.terminated[i], group.truncated[i] = terminated, truncated
            group.done[i], group.alive[i] = done, alive
        if group.spawns:
            asked = group.reported_spawn[i] if group.reports_spawn else done
            group.due[i] = rules.spawning(group.due[i], asked, alive, done, group.respawn)
        said |= _DONE * done | _TRUNCATED * rules.implied_truncated(done, terminated)
        said |= _OPEN * rules.keeps_episode_open(alive, group.due[i], done)
    return said if group.decides else 0


def _pass_down(group: Any, row: Any, _: None) -> int:
    """Whoever still runs gets the flags of a row that has ended."""
    for i in range(len(group.alive)):
        alive = group.alive[i]
        terminated = rules.end_flag(group.terminated[i], alive, row.terminated)
        truncated = rules.end_flag(group.truncated[i], alive, row.truncated)
        done = rules.is_done(terminated, truncated)
        group.terminated[i], group.truncated[i] = terminated, truncated
        group.done[i], group.alive[i] = done, rules.lives_on(alive, done)
        if group.spawns:
            group.due[i] = rules.spawns(group.due[i], row.done)
    return 0


# Resets and spawns.


def _reset(row: Any) -> None:
    row.episodes += 1
    copy(row.before_on_reset, 0)
    _enter(row, row.reset_salt)
    on_reset(row.on_reset)


def _mark_spawns(group: Any, row: Any, mode: int) -> int:
    """All groups' new agents are alive before any `on_spawn` runs."""
    found = False
    for i in range(len(group.alive)):
        starts = _starts(row, mode, group.due[i], group.reset_mask[i])
        group.wanted[i] = starts
        found |= starts
        if starts:
            group.alive[i] = True
            group.done[i] = group.terminated[i] = group.truncated[i] = False
            if group.spawns:
                group.due[i] = False
    return int(found)


def _spawn(group: Any, row: Any, _: None) -> int:
    found = False
    for i in range(len(group.wanted)):
        found |= group.wanted[i]
    if found:
        row.spawns += 1
        copy(group.before_on_spawn, 0)
        _enter(row, np.add(group.spawn_salt, np.multiply(row.clock.spawns, _PER_SPAWN)))
        on_spawn(row.on_spawn)
    return 0


def _observe(row: Any, whole: bool) -> None:
    """After a spawn, only the new agents' observations and the global state change."""
    keeps = row.can_spawn and not whole
    if keeps:
        copy(row.keep_observations, 0)
    else:
        copy(row.want_all, 0)
    copy(row.before_observe, 0)
    _enter(row, row.observe_salt)
    observe(row.observe)
    if keeps:
        each(row.groups, _restore_unwanted, None, None)


def _restore_unwanted(group: Any, _: None, __: None) -> int:
    for i in range(len(group.wanted)):
        if not group.wanted[i]:
            copy(group.restore_observations, i)
    return 0
