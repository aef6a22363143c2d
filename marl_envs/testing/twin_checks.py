"""The checks that compare two runs of an env, which should agree."""

from __future__ import annotations

import random
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torchrl.envs import EnvBase

from marl_envs.batching.envs import ParallelEnv, SerialEnv
from marl_envs.core.errors import InputError
from marl_envs.core.keys import TimeStep
from marl_envs.testing import run_checks
from marl_envs.testing.driver import Driver, Step, Untested, fail
from marl_envs.transforms.env import TransformedEnv

SEED, OTHER_SEED = 7, 8
_SHORT = 12


class Twins:
    """Makes the envs, and closes them after each check."""

    def __init__(self, factory: Callable[[], EnvBase]) -> None:
        self.factory = factory
        self._open: list[Driver] = []

    def start(self, seed: int = SEED, wrap: Callable[..., EnvBase] | None = None) -> Driver:
        self._open.append(Driver(wrap(self.factory) if wrap else self.factory(), seed))
        return self._open[-1]

    def close(self) -> None:
        while self._open:
            self._open.pop().close()


def agree(
    run: Driver,
    got: TimeStep,
    expected: TimeStep,
    step: int,
    words: tuple[str, str, str],
    rows: Tensor | None = None,
) -> None:
    rule, when, fix = words
    if found := run.difference(got, expected, rows):
        fail(rule, *found[:2], step, f"{found[2]} {when}", fix)


def _follow(
    run: Driver, twin: Driver, rows: Tensor, steps: int, words: tuple[str, str, str]
) -> None:
    """Both must play out the present episodes of `rows` alike."""
    for number in range(1, steps + 1):
        got, expected = run.step(number).after, twin.step(number).after
        agree(run, got, expected, number, words, rows)
        rows = rows & ~run.ended(expected)
        if not rows.any():
            return


def _replay(
    run: Driver, steps: list[Step], words: tuple[str, str, str], between: Callable[[], object]
) -> None:
    between()
    agree(run, run.reset(), steps[0].before, 0, words)
    for step in steps:
        between()
        got = run.step(step.number, actions=step.before)
        agree(run, got.after, step.after, step.number, words)
        agree(run, got.first, step.first, step.number, words)


def some_rows(run: Driver) -> Tensor:
    """A mask that no mirroring or shift of the rows leaves the same."""
    return (torch.arange(run.rows) % 3 == 0) & (torch.arange(run.rows) < max(run.rows - 1, 1))


def _mid_episode(run: Driver, steps: list[Step], rows: Tensor, near: int) -> int:
    """The step nearest to `near` on which the fewest of `rows` have just been reset."""
    return min(
        steps, key=lambda x: (int(run.ended(x.after)[rows].sum()), abs(x.number - near))
    ).number


def seeds(twins: Twins, steps: list[Step]) -> None:
    rule = "Rule 11 (seeds)"
    fix = "Draw every random number from a generator that the env's seed sets."
    _replay(twins.start(), steps, (rule, "as with the same seed before", fix), lambda: None)

    run = twins.start()

    def draw() -> object:
        on_device = torch.rand(1, device=run.layout.device)
        return torch.rand(1), on_device, np.random.rand(), random.random()

    fix = "Give the env a generator of its own, in place of the global ones."
    _replay(run, steps, (rule, "once the global generators are used in between", fix), draw)
    run, neighbour = twins.start(), twins.start(OTHER_SEED)
    other_start = neighbour.reset()
    fix = "Keep state in the instance, not in the class or a module."
    words = rule, "once another instance runs beside it", fix
    _replay(run, steps[:_SHORT], words, lambda: neighbour.step(1))
    run_checks.fresh_starts(run, steps, other_start)


def no_leak(twins: Twins, steps: list[Step]) -> None:
    """A reset must leave an env that has played as it leaves one that hasn't."""
    fix = "State leaks over episodes: restart all of it for the rows in the mask."
    for partial, late in (False, True), (True, True), (True, False):
        used, new = twins.start(), twins.start()
        if partial and used.layout.rows_interact:
            raise Untested(f"after a masked reset: {used.layout.rows_interact}")
        rows = some_rows(used) if partial else torch.ones(used.rows, dtype=torch.bool)
        rows = rows if late else ~rows
        used.reset(), new.reset()
        used.play(_mid_episode(used, steps, rows, len(steps) if late else 2))
        used.env.set_seed(OTHER_SEED), new.env.set_seed(OTHER_SEED)
        kind = "masked" if partial else "full"
        words = (
            "Rule 3 (a reset restarts its rows)",
            f"as after the same {kind} reset of a new env",
            fix,
        )
        first, expected = (run.reset(rows if partial else None) for run in (used, new))
        agree(used, first, expected, 0, words, rows)
        _follow(used, new, rows, len(steps), words)
        twins.close()


def wrappers(twins: Twins, steps: list[Step]) -> None:
    fix = "Wrappers go by the specs, and call _step and _reset: keep all behaviour in those."
    stacks: dict[str, Callable[..., EnvBase]] = {
        "TransformedEnv": lambda make: TransformedEnv(make()),
        "SerialEnv": lambda make: SerialEnv(1, make),
        "ParallelEnv": lambda make: ParallelEnv(1, make),
    }
    for name, wrap in stacks.items():
        try:
            run = twins.start(wrap=wrap)
        except InputError as error:
            raise Untested(f"{name} refuses the env: {error}") from None
        words = "Rule 8 (wrapping changes no reset)", f"as without {name}", fix
        _replay(run, steps, words, lambda: None)


def snapshots(twins: Twins, steps: list[Step]) -> None:
    run, resumed = (
        twins.start(seed, lambda make: TransformedEnv(make())) for seed in (SEED, OTHER_SEED)
    )
    run.reset()
    every_row = torch.ones(run.rows, dtype=torch.bool)
    half = run.play(_mid_episode(run, steps[:-1], every_row, len(steps) // 2))
    try:
        resumed.env.load_state_dict(run.env.state_dict())
    except InputError as error:
        raise Untested(f"optional, and not supported ({error})") from None
    resumed.data = resumed.env.current_input()
    fix = (
        "Keep state in attributes, not in closures or globals. Clone a constant or an argument "
        "before you keep it as state, since a load writes into it."
    )
    words = "Snapshots", "as in the run that was saved", fix
    for step in steps[len(half) :]:
        got = resumed.step(step.number, actions=step.before)
        agree(resumed, got.after, step.after, step.number, words)
