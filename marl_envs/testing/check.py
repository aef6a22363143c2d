"""`check_env`."""

from __future__ import annotations

import random
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from torchrl.envs import EnvBase

from marl_envs.core.errors import InputError
from marl_envs.core.keys import whole_number
from marl_envs.env.base import require_env
from marl_envs.testing import remarks, row_checks, run_checks, twin_checks
from marl_envs.testing.driver import Driver, Step, Untested, fail, forked_generators

_EPISODES = 3

_OF_THE_RUN: dict[str, Callable[[Driver, list[Step]], str | None]] = {
    "specs": run_checks.specs,
    "own tensors": run_checks.buffers,
    "complete flags": run_checks.flags,
    "last observations, no filler steps": run_checks.autoreset,
    "dead agents": run_checks.lives,
    "new lives": run_checks.new_lives,
}
_OF_TWINS = {
    "seeds": twin_checks.seeds,
    "untouched rows": row_checks.untouched,
    "no leak between episodes": twin_checks.no_leak,
    "frozen rows": row_checks.frozen_rows,
    "serial, parallel and transformed runs agree": twin_checks.wrappers,
    "snapshots": twin_checks.snapshots,
}


@dataclass
class Report:
    """The checks that passed, and why each of the others could not be made.

    Attributes:
        never_ended: the flat indices of the rows that ended no episode.
        warnings: what breaks no rule, but is seldom meant.
    """

    passed: list[str] = field(default_factory=list)
    untested: dict[str, str] = field(default_factory=dict)
    never_ended: list[int] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        lines = [f"passed    {name}" for name in self.passed]
        lines += [f"untested  {name}: {why}" for name, why in self.untested.items()]
        return "\n".join(lines + [f"warning   {text}" for text in self.warnings])


def check_env(factory: Callable[[], EnvBase], *, max_steps: int = 500) -> Report:
    """Test the behaviour of any TorchRL env against the rules. Raises `ContractError`.

    Args:
        factory: makes a new env each time. A few rows that end at different times show the most.
        max_steps: how long to wait for every row to end three episodes.
    """
    if isinstance(factory, EnvBase) or not callable(factory):
        raise InputError("check_env compares several envs, so it takes a function that makes one.")
    limit = whole_number("max_steps", max_steps, 3)
    twins = twin_checks.Twins(partial(_make, factory))
    report, states = Report(), (np.random.get_state(), random.getstate())

    def attempt(name: str, check: Callable[[], str | None]) -> None:
        try:
            report.warnings += filter(None, [check()])
            report.passed.append(name)
        except Untested as reason:
            report.untested[name] = str(reason)

    try:
        with ExitStack() as forks, torch.no_grad():
            forks.enter_context(forked_generators(None))
            env = twins.factory()  # Only now is the device known.
            forks.enter_context(forked_generators(env.device))
            run = twins.start(wrap=lambda _: env)
            steps = _three_episodes(run, limit)
            report.never_ended = remarks.never_ended(run, steps)
            if report.never_ended:
                report.untested[f"the endings of {remarks.listed(report.never_ended)}"] = (
                    f"they never ended in {len(steps)} steps; give the env a time limit, or raise "
                    "max_steps"
                )
            for name, of_run in _OF_THE_RUN.items():
                attempt(name, partial(of_run, run, steps))
            twin = twins.start()
            for one in run, twin:  # A start is what `on_reset` most often takes from a constant.
                one.reset()
            found = remarks.deserted(run, steps), remarks.borrowed(run, twin)
            report.warnings += filter(None, found)
            for name, of_twins in _OF_TWINS.items():
                twins.close()
                attempt(name, partial(of_twins, twins, steps))
    finally:
        twins.close()
        np.random.set_state(states[0])
        random.setstate(states[1])
    for text in report.warnings:
        warnings.warn(text, stacklevel=2)
    return report


def _make(factory: Callable[[], EnvBase]) -> EnvBase:
    return require_env(factory(), "What the factory returns")


def _three_episodes(run: Driver, limit: int) -> list[Step]:
    steps: list[Step] = []
    endings = torch.zeros(run.rows)
    run.reset()
    while len(steps) < limit and (endings.min() < _EPISODES or len(steps) < 3):
        steps.append(run.step(len(steps) + 1))
        endings += run.ended(steps[-1].after)
        for row in run.ended(steps[-1].first).nonzero().flatten().tolist():
            found, fix = "is true after the reset", "Restart the rows that '_reset' selects."
            done = run.layout.tree.tops[0].done
            fail("Rule 3 (a reset restarts its rows)", done, row, len(steps), found, fix)
    return steps
