"""Drives an env through its public methods, and keeps what it saw, for `check_env`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, NoReturn

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase

from marl_envs.core.alignment import align, expand
from marl_envs.core.errors import ContractError
from marl_envs.core.keys import NEXT, RESET, STEP, Key, TimeStep, nested_key, show
from marl_envs.core.masks import ended_rows
from marl_envs.env import internals
from marl_envs.env.link import engine_of
from marl_envs.env.packing import Packer, copied
from marl_envs.env.statistics import frozen_statistics

# These count on from one episode to the next by design.
_RUNNING_COUNTS = ("life_id", "traj_count")


class Untested(Exception):
    """A check could not be made; the message says why."""


class Step(NamedTuple):
    number: int  # from 1
    before: TimeStep  # with the action
    after: TimeStep
    first: TimeStep  # the next input


def fail(rule: str, key: Key, row: int, step: int, found: str, fix: str) -> NoReturn:
    raise ContractError(f"{rule}: {show(key)} in row {row} at step {step} {found}. {fix}")


@contextmanager
def forked_generators(device: torch.device | None, seed: int | None = None) -> Iterator[None]:
    """Puts torch's global generators back afterwards: the CPU's, and that of `device`."""
    owners = [] if device is None or device.type == "cpu" else [torch.get_device_module(device)]
    states = [owner.get_rng_state(device) for owner in owners]
    try:
        with torch.random.fork_rng(devices=[]):
            if seed is not None:
                torch.default_generator.manual_seed(seed)
                for owner in owners:
                    seeded = torch.Generator(device).manual_seed(seed)
                    owner.set_rng_state(seeded.get_state(), device)
            yield
    finally:
        for owner, state in zip(owners, states, strict=True):
            owner.set_rng_state(state, device)


class Driver:
    """One env under test. Its actions depend on the step's number, and on no global generator."""

    def __init__(self, env: EnvBase, seed: int) -> None:
        self.env, self.layout = env, engine_of(env).layout
        self.rows = self.layout.batch_size.numel()
        self.count = 0
        self.data: TensorDictBase = None
        self.handed_out: list[tuple[int, TimeStep, TimeStep]] = []  # with a copy made at once
        self._packer = Packer(self.layout)
        internals.allow_done_after_reset(env)  # Our own check of that names the row and the step.
        self._frozen = frozen_statistics(env)
        self._frozen.__enter__()
        env.set_seed(seed)

    def close(self) -> None:
        self._frozen.__exit__(None, None, None)
        engine_of(self.env).close()

    def reset(self, rows: Tensor | None = None) -> TimeStep:
        """Reset the rows in the flat mask `rows`, or everything."""
        data = None
        if rows is not None:
            data = self.data.clone()
            for top in self.layout.tree.tops:
                data[nested_key((*top.path, RESET))] = expand(self._shaped(rows), top.shape).clone()
        self.data = self.env.reset(data)
        return self._keep(self.data)

    def step(
        self,
        number: int,
        rows: Tensor | None = None,
        actions: TimeStep | None = None,
        of_rows: Tensor | None = None,
    ) -> Step:
        """Step `rows`, or all. `actions` replace the random ones, in `of_rows` or everywhere."""
        data = self._with_actions(number, actions, of_rows)
        before = self._keep(data)
        if rows is not None:
            data.set(STEP, self._shaped(rows).squeeze(-1))
        transition, self.data = self.env.step_and_maybe_reset(data)
        return Step(number, before, self._keep(transition.get(NEXT)), self._keep(self.data))

    def step_only(self, number: int, actions: TimeStep, of_rows: Tensor) -> TimeStep:
        """A step after which lives may start, but no episode does. Returns its "next"."""
        transition = self.env.step(self._with_actions(number, actions, of_rows))
        after, self.data = self._keep(transition.get(NEXT)), self.env.step_mdp(transition)
        if self.layout.spawning:
            for key in (nested_key(top.done) for top in self.layout.tree.tops):
                self.data[key] = torch.zeros_like(self.data[key])
            self.data = self.env.maybe_reset(self.data)
        return after

    def play(self, steps: int) -> list[Step]:
        return [self.step(number) for number in range(1, steps + 1)]

    def ended(self, time_step: TimeStep) -> Tensor:
        return ended_rows(self.layout.tree, time_step).flatten().cpu()

    def by_row(self, value: Tensor) -> Tensor:
        return value.reshape(self.rows, -1).cpu()

    def differing(self, one: Tensor, other: Tensor) -> Tensor:
        one, other = self.by_row(one), self.by_row(other)
        return ((one != other) & ~(one.isnan() & other.isnan())).any(1)

    def difference(
        self, one: TimeStep, other: TimeStep, rows: Tensor | None = None, keys: Iterable[Key] = ()
    ) -> tuple[Key, int, str] | None:
        """The first key and row at which the time steps differ, and both values."""
        for key in keys or self.layout.outputs:
            if key in one and key in other and key[-1] not in _RUNNING_COUNTS:
                if one[key].device == other[key].device and torch.equal(one[key], other[key]):
                    continue
                bad = self.differing(one[key], other[key])
                for row in (bad if rows is None else bad & rows).nonzero().flatten().tolist():
                    mine, theirs = self.by_row(one[key])[row], self.by_row(other[key])[row]
                    at = int((mine != theirs).nonzero()[0])
                    return key, row, f"is {mine[at].item():.7g}, not {theirs[at].item():.7g}"
        return None

    def _with_actions(
        self, number: int, actions: TimeStep | None, rows: Tensor | None
    ) -> TensorDictBase:
        self.count = number
        with forked_generators(self.layout.device, number):
            data = self.env.rand_action(self.data.clone())
        if actions is None:
            return data
        given = {k: actions[k].reshape(x.shape).clone() for k, x in self.layout.actions.items()}
        if rows is not None:
            own, mask = self._packer.unpack(data), self._shaped(rows)
            given = {k: torch.where(align(mask, x.shape), x, own[k]) for k, x in given.items()}
        return data.update(self._packer.pack(given))

    def _shaped(self, rows: Tensor) -> Tensor:
        return rows.view(self.layout.tree.row_shape).to(self.layout.device)

    def _keep(self, data: TensorDictBase) -> TimeStep:
        time_step = {k: x for k, x in self._packer.unpack(data).items() if isinstance(x, Tensor)}
        self.handed_out.append((self.count, time_step, copied(time_step)))
        return copied(time_step)
