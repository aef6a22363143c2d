"""The checks that read one recorded run."""

from __future__ import annotations

import torch
from torch import Tensor

from marl_envs.core.alignment import align, expand
from marl_envs.core.keys import ALIVE, OBSERVATION_VALID, Key, TimeStep, is_under, show
from marl_envs.core.masks import Level
from marl_envs.core.rules import is_paid
from marl_envs.testing.driver import Driver, Step, Untested, fail

NO_ENDING = "no episode ended; give the env a time limit, or raise max_steps"
# Keys of the usual transforms, with what they hold at the start of a life.
_FRESH = {"is_init": 1, "step_count": 0, "previous_action": 0}


def _require(
    run: Driver, step: Step, key: Key, bad: Tensor, rule: str, found: str, fix: str
) -> None:
    for row in run.by_row(bad).any(1).nonzero().flatten().tolist():
        fail(rule, key, row, step.number, found, fix)


def _sensed(run: Driver, level: Level | None = None) -> list[Key]:
    """The keys that show the simulation: not flags, and not the usual transforms' counters."""
    keys = [key for key in run.layout.observations if level is None or is_under(key, level.path)]
    own = [key for key in keys if "observation" in key or key == ("state",)]
    return own or [key for key in keys if key[-1] not in (*_FRESH, ALIVE, "episode_reward")]


def _unchanged(run: Driver, one: TimeStep, other: TimeStep) -> Tensor:
    same = torch.ones(run.rows, dtype=torch.bool)
    for key in _sensed(run):
        same &= ~run.differing(one[key], other[key]) if key in one else True
    return same


def specs(run: Driver, steps: list[Step]) -> None:
    _fits_specs(run, steps[0], steps[0].before, steps[0].before)
    for step in steps:
        _fits_specs(run, step, step.after, step.before)
        _fits_specs(run, step, step.first, step.first)


def _fits_specs(run: Driver, step: Step, time_step: TimeStep, lives: TimeStep) -> None:
    """NaN counts only for the agents that are alive in `lives`."""
    rule, valid = "Specs", time_step.get((OBSERVATION_VALID,))
    for key, value in time_step.items():
        if (spec := run.layout.outputs.get(key)) is None:
            continue
        if (value.shape, value.dtype) != (spec.shape, spec.dtype):
            found = f"is {value.dtype} {tuple(value.shape)}, not {spec.dtype} {tuple(spec.shape)}"
            fail(rule, key, 0, step.number, found, "Change the value or its spec.")
        if value.is_floating_point():
            bad, level = value.isnan(), run.layout.tree.owner(key)
            if level is not None and level.has_alive:
                bad &= run.layout.tree.fit(lives[level.alive], key, value.shape)
            if valid is not None and key in run.layout.observations:
                bad &= align(valid, value.shape)
            _require(run, step, key, bad, rule, "is NaN", "Look for a division by zero.")


def flags(run: Driver, steps: list[Step]) -> None:
    rule, tree = "Rule 6 (flags are complete)", run.layout.tree
    for step in steps:
        after = step.after
        for level in tree.levels.values():
            done, terminated, truncated = level.flags
            if terminated in after:
                either = after[terminated] | after.get(truncated, False)
                fix = (
                    "Set 'truncated' at a time limit, 'terminated' otherwise, and 'done' for both."
                )
                found = "is not terminated | truncated"
                _require(run, step, done, after[done] != either, rule, found, fix)
            if level.parent is not None:
                left = align(after[tree.levels[level.parent].done], level.shape) > after[done]
                if level.has_alive:
                    left &= step.before[level.alive]
                found, fix = "is false at the episode's end", "Give living agents the root's flags."
                _require(run, step, done, left, rule, found, fix)
    if not any(run.ended(step.after).any() for step in steps):
        raise Untested(NO_ENDING)


def buffers(run: Driver, steps: list[Step]) -> None:
    for number, original, copy in run.handed_out:
        if found := run.difference(original, copy, keys=copy):
            fix = "Clone what you return, and don't write to a step's input."
            rule = "Rule 10 (returned tensors are the caller's)"
            fail(rule, *found[:2], number, f"was overwritten later: it {found[2]}", fix)


def autoreset(run: Driver, steps: list[Step]) -> str | None:
    rule = "Rule 5 (one autoreset convention)"
    endings = [
        (step, row) for step in steps for row in run.ended(step.after).nonzero().flatten().tolist()
    ]
    if not endings:
        raise Untested(NO_ENDING)
    keys = [key for key in _sensed(run) if key in steps[0].after]
    moving = [~_unchanged(run, step.before, step.after) for step in steps]
    if not keys or not torch.stack(moving).any():
        raise Untested("the observations never change")
    step, row = endings[0]
    if all(_unchanged(run, x.after, x.first)[row] for x, row in endings) and len(endings) > 1:
        found = "is the same at an episode's end and at the next one's start"
        fix = (
            "Restart the state in the reset, and not in the step. If episodes are meant to end "
            "where they start, check the env with a time limit that cuts some of them short."
        )
        fail(rule, keys[0], row, step.number, found, fix)

    def is_idle(step: Step, row: int) -> bool:
        earned = any(run.by_row(step.after[key])[row].any() for key in run.layout.rewards)
        return not moving[step.number - 1][row] and not earned

    openings = [(steps[x.number], row) for x, row in endings if x.number < len(steps)]
    usual = sum(is_idle(x, row) for x in steps for row in range(run.rows)) - len(openings)
    rare = usual < 0.2 * (len(steps) * run.rows - len(openings))
    if len(openings) < 2 or not rare or not all(is_idle(*x) for x in openings):
        return None
    fix = "cancel the simulator's own autoreset when the row is reset."
    # No ending comes before the very first step, so an env that idles there may be slow to start.
    if all(is_idle(steps[0], row) for row in range(run.rows)):
        return (
            f"{show(keys[0])} stands still, with no reward, on the first step of every episode. "
            f"Unless the world starts at rest, that is a filler step: {fix}"
        )
    found = "stands still, with no reward, on the first step after each ending"
    step, row = openings[0]
    fail(rule, keys[0], row, step.number, found, f"That is a filler step: {fix}")


def lives(run: Driver, steps: list[Step]) -> None:
    rule, tree = "Rule 7 (lives)", run.layout.tree
    levels = [level for level in tree.below if level.has_alive]
    absent = False
    for level in levels:
        rewards = [key for key in run.layout.rewards if tree.owner(key) is level]
        for step in steps:
            before, after = step.before, step.after
            dead = ~(before[level.alive] | after[level.alive])
            absent |= bool(dead.any())
            unpaid = dead & ~is_paid(
                before[level.alive], before[level.done], run.layout.pays_dead(level)
            )
            for key in rewards:
                paid = tree.fit(unpaid, key, after[key].shape) & (after[key] != 0)
                fix = "Multiply rewards by who was alive at the step's start."
                _require(run, step, key, paid, rule, "is not 0 for a dead agent", fix)
            lost = dead & before[level.done] & ~after[level.done]
            fix = "A dead agent keeps its flags until its next life."
            _require(run, step, level.done, lost, rule, "was cleared for a dead agent", fix)
            undead = before[level.done] & before[level.alive]
            fix = "An agent is not alive after the step on which it is done."
            _require(run, step, level.alive, undead, rule, "is true for an agent that is done", fix)
    if not absent:
        raise Untested("no agent was ever absent" if levels else "the env has no 'alive' key")


def new_lives(run: Driver, steps: list[Step]) -> str | None:
    """What a world carries over is its own affair, so an old observation only gets a remark."""
    rule, spawned, remark = "Rule 7 (each life starts afresh)", False, None
    for level in (level for level in run.layout.tree.below if level.has_alive):
        keys, stale = _sensed(run, level), []
        for step in steps:
            going_on = expand(~run.ended(step.after).view(run.layout.tree.row_shape), level.shape)
            shown = step.first[level.alive]
            born = (shown > (step.before[level.alive] & step.after[level.alive])).cpu() & going_on
            if not born.any():
                continue
            spawned = True
            for name, start in _FRESH.items():
                if (key := (*level.path, name)) in step.first:
                    bad = align(born, step.first[key].shape) & (step.first[key].cpu() != start)
                    fix = "Restart it with the group's '_reset' mask."
                    _require(run, step, key, bad, rule, f"is not {start} in a new life", fix)
            died = born & step.before[level.done].cpu() | born & step.after[level.done].cpu()
            ending = step.after if step.after[level.done][born].any() else step.before
            if died.any():
                changed = (
                    run.layout.tree.fit(died, key, ending[key].shape)
                    & (ending[key] != step.first[key]).cpu()
                    for key in keys
                )
                stale.append(not any(x.any() for x in changed))
        varies = any(not _unchanged(run, x.before, x.after).all() for x in steps)
        if keys and varies and len(stale) > 2 and all(stale):
            remark = (
                f"{show(keys[0])} is the old life's last in every new life. Unless agents are "
                "meant to come back as they were, clear that state in on_spawn."
            )
    if not spawned:
        raise Untested("no agent started a life within an episode")
    return remark


def fresh_starts(run: Driver, steps: list[Step], other_start: TimeStep) -> None:
    """`other_start` is the first input under another seed."""
    start = steps[0].before
    random = ~_unchanged(run, start, other_start)
    later = [(step, run.ended(step.after) & random) for step in steps]
    count = sum(int(rows.sum()) for _, rows in later)
    if count >= 6 and all(_unchanged(run, start, x.first)[rows].all() for x, rows in later):
        step, rows = next((x, rows) for x, rows in later if rows.any())
        found, fix = "repeats the first episode's random start", "Draw a new start at each reset."
        _require(run, step, _sensed(run)[0], rows, "Rule 11 (seeds)", found, fix)
