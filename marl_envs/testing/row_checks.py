"""The checks that one row's resets and waits leave the others, and itself, as they should be.

Each disturbs rows on every step of an episode, both ways round, so that no verdict depends on how
long the episodes happen to be. Only first episodes are compared with the recorded run, since a
simulator may draw later starts for the whole batch.
"""

from __future__ import annotations

import torch
from torch import Tensor

from marl_envs.authoring.env import AuthoredEnv
from marl_envs.core.errors import InputError
from marl_envs.env.base import Env
from marl_envs.testing.driver import Driver, Step, Untested
from marl_envs.testing.twin_checks import Twins, agree, some_rows

_MOST_STEPS = 32


def untouched(twins: Twins, steps: list[Step]) -> None:
    run = twins.start()
    if run.rows == 1:
        raise Untested("the env has a single row")
    if run.layout.rows_interact:
        raise Untested(run.layout.rows_interact)
    _with_resets(run, steps, some_rows(run))
    _with_resets(twins.start(), steps, ~some_rows(run))
    lengths = torch.stack([run.ended(step.after) for step in steps]).cumsum(0).eq(0).sum(0)
    if lengths.min() < lengths.max():
        _without_resets(twins.start(), steps)


def _words(when: str) -> tuple[str, str, str]:
    fix = "Change only the rows in '_reset', and draw from no stream that the others step with."
    return "Rule 4 (untouched means untouched)", when, fix


def _with_resets(run: Driver, steps: list[Step], reset: Tensor) -> None:
    """The other rows must go on as recorded, though `reset` is reset after every step."""
    words, watched = _words("as without the reset of other rows"), ~reset
    run.reset()
    for step in steps:
        got = run.step(step.number, actions=step.before, of_rows=watched)
        agree(run, got.after, step.after, step.number, words, watched)
        watched = watched & ~run.ended(step.after)
        if not watched.any():
            return
        if step.number <= _MOST_STEPS:
            agree(run, run.reset(reset), step.first, step.number, words, watched)


def _without_resets(run: Driver, steps: list[Step]) -> None:
    """The recorded run may itself be spoilt, by the resets of the rows that ended early."""
    words = _words("as when no other row is reset")
    watched = torch.ones(run.rows, dtype=torch.bool)
    run.reset()
    for step in steps:
        try:
            after = run.step_only(step.number, step.before, watched)
        except Exception as error:
            if _is_ours(run) and run.layout.can_wait and not isinstance(error, InputError):
                raise
            if run.ended(steps[0].after).any():  # Then every step of the other runs had a reset.
                raise Untested(f"some episodes last one step, and can't wait ({error})") from None
            return
        agree(run, step.after, after, step.number, words, watched)
        watched = watched & ~run.ended(after)
        if not watched.any():
            return


def frozen_rows(twins: Twins, steps: list[Step]) -> None:
    """Two sets of rows take each of the recorded steps in turn."""
    run = twins.start()
    if not (run.layout.can_freeze or run.layout.foreign):
        raise Untested("optional, and not supported")
    rule = "Rule 9 (a false '_step' freezes a row)"
    fix = "Leave the rows whose '_step' is false as they are, and pay them 0."
    still = rule, "as before the frozen step", fix
    fix = (
        "Keep each row's state in tensors or NumPy arrays that start with the batch size, and "
        "whose number and shapes stay the same."
    )
    later = rule, "as without the frozen steps", fix
    is_authored = any(isinstance(part, AuthoredEnv) for part in run.env.modules())
    before, watched = run.reset(), torch.ones(run.rows, dtype=torch.bool)
    for step in steps[:_MOST_STEPS]:
        for moving in ~some_rows(run), some_rows(run):
            try:
                got = run.step(step.number, moving, step.before, watched & moving)
                expected = {**before, **run.layout.no_rewards}
                agree(run, got.after, expected, step.number, still, ~moving)
            except Exception as error:
                if _is_ours(run) and not isinstance(error, InputError):
                    raise
                raise Untested(f"optional, and not supported ({error})") from None
            before = got.first
            if is_authored:
                agree(run, got.after, step.after, step.number, later, watched & moving)
            elif found := run.difference(got.after, step.after, watched & moving):
                raise Untested(
                    f"the row stood still, but then went on otherwise ({found[0]} {found[2]}); "
                    "that is expected only if the simulator draws numbers for the whole batch"
                )
        watched = watched & ~run.ended(step.after)
        if not watched.any():
            return


def _is_ours(run: Driver) -> bool:
    return isinstance(run.env, Env) and not run.layout.foreign
