"""Shards in other processes, here or on other machines, reached through a pool."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor
from torchrl.data import NonTensor

from marl_envs.batching import channel
from marl_envs.batching.buffers import Region, plan_for
from marl_envs.batching.pages import Lender, Role
from marl_envs.batching.pool import Pool, Ticket
from marl_envs.batching.transport import Calls, Transport
from marl_envs.core.errors import CallOrderError, WorkerError
from marl_envs.core.keys import STEP, Key, TimeStep
from marl_envs.core.layout import Layout

# A worker that raises in one of these is restarted. In any other call, the caller gets the error.
_MENDED_BY_RESTART = "reset", "seed", "seed_episodes", "set_options"


class RemoteTransport(Transport):
    _failures: dict[int, WorkerError]
    _lender: Lender | None = None
    _cut = False  # whether a step has raised, which the same call can then finish

    def __init__(self, count: int, make_pool: Callable[[], Pool]) -> None:
        self._count, self._make_pool = count, make_pool
        self._seeding: Calls = {}
        self.layouts = self._launch()

    def __getstate__(self) -> dict[str, Any]:
        """A copy starts workers of its own, with the same seed, when it is first used."""
        kept = "_count", "_make_pool", "_seeding", "layouts", "layout", "survives"
        return {**{name: getattr(self, name) for name in kept}, "_owner": None}

    def start(self, layout: Layout) -> None:
        super().start(layout)
        self._pool.rows_each = self.layouts[0].batch_size.numel()
        # A restart reads what a worker last wrote, so that must always lie in one place.
        plan = plan_for(layout, with_pages=self._pool.shares_memory and not self.survives)
        self._buffers = self._pool.allocate(plan)
        self._lender = Lender(self._buffers.memory, plan.paged) if plan.paged else None
        self.lends = self._lender is not None
        for index in range(self._count):
            self._pool.attach(index)
        inputs = {**layout.actions, **layout.optional_inputs}
        self._loose_inputs = [key for key, spec in inputs.items() if isinstance(spec, NonTensor)]
        self._has_loose = bool(self._loose_inputs) or len(plan.after) < len(layout.outputs)
        self._loose_current: list[TimeStep] = [{} for _ in range(self._count)]

    def call(self, method: str, calls: Calls) -> list[Any]:
        tickets = self._ask(method, calls, self.survives and method in _MENDED_BY_RESTART)
        self._note_failures(tickets)
        return [ticket.reply for ticket in tickets.values()]

    def answers(self, method: str, calls: Calls) -> dict[int, Any]:
        if not self.survives:
            return super().answers(method, calls)
        tickets = self._ask(method, calls, patient=True)
        alive = {index: ticket for index, ticket in tickets.items() if index not in self._pool.dead}
        self._pool.wait(alive.values(), patient=method in _MENDED_BY_RESTART)
        self._note_failures(alive)
        return {index: ticket.reply for index, ticket in alive.items()}

    def refresh(self, method: str, calls: Calls) -> TimeStep:
        self._cut = False
        self._end_loan()
        for index, loose in zip(calls, self.call(method, calls), strict=True):
            self._loose_current[index] = loose or self._loose_current[index]
            self._steps.pop(index, None)
        return self._read(self._buffers.first, {}, self._loose_current)

    def step(
        self, inputs: TimeStep, rows: dict[int, Tensor | None], then_reset: bool
    ) -> tuple[TimeStep, TimeStep | None]:
        if self._cut:
            self._require_workers(rows, patient=False)
            self._cut = False
            return self.receive(rows)
        if self._lender and then_reset and len(rows) == self._count:
            self._require_workers(rows, patient=False)
            self._lender.lend()
            self._post(inputs, rows, then_reset)
        else:
            self.send(inputs, rows, then_reset)
        try:
            self._pool.wait([self._steps[index] for index in rows], self.survives)
        except WorkerError as error:
            self._cut, index = True, error.worker or 0
            error._failed_share = Fraction(index, self._count), Fraction(index + 1, self._count)
            raise
        return self.receive(rows)

    def let_go(self, keys: Collection[Key]) -> None:
        assert self._lender is not None
        self._lender.let_go(keys)

    def send(self, inputs: TimeStep, rows: dict[int, Tensor | None], then_reset: bool) -> None:
        self._require_workers(rows, self.survives)
        self._end_loan()
        self._post(inputs, rows, then_reset)

    def ready(self, shards: list[int], least: int) -> list[int]:
        self._require_workers((), patient=True)
        busy = {index: self._steps[index] for index in shards if index in self._steps}
        self._pool.wait(busy.values(), self.survives, least - len(shards) + len(busy))
        return [index for index in shards if index not in busy or not busy[index].open]

    def receive(self, shards: Collection[int]) -> tuple[TimeStep, TimeStep | None]:
        tickets = {index: self._steps.pop(index) for index in shards if index in self._steps}
        loose_after, was_reset = list(self._loose_current), False
        for index, ticket in tickets.items():
            if ticket.failure is not None:
                self._failures[index] = ticket.failure
            elif self._has_loose:
                shard_reset, loose_after[index], self._loose_current[index] = ticket.reply
                was_reset |= shard_reset
            else:
                was_reset |= ticket.reply == channel.STEPPED_AND_RESET
        first, pages = None, self._lent(Role.FIRST)
        if was_reset or pages:
            first = self._read(self._buffers.first, pages, self._loose_current)
        return self._read(self._buffers.after, self._lent(Role.AFTER), loose_after), first

    def step_failures(self) -> dict[int, WorkerError]:
        self._require_workers(self._steps, patient=False)
        return {index: x.failure for index, x in self._steps.items() if x.failure is not None}

    def take_failures(self) -> dict[int, WorkerError]:
        failures, self._failures = {**self._pool.dead, **self._failures}, {}
        return failures

    def rebuild(self, index: int) -> bool:
        tickets = self._pool.start([index])
        self._pool.wait(tickets.values(), patient=True)
        self._note_failures(tickets)
        layout = tickets[index].reply
        if layout is not None:
            self.layouts[0].require_same(layout, index)
            self._pool.attach(index)
        return layout is not None

    def close(self) -> None:
        if self._owner == os.getpid():
            self._pool.close()
            vars(self).pop("_buffers", None)
            self._lender = None

    def _post(self, inputs: TimeStep, rows: dict[int, Tensor | None], then_reset: bool) -> None:
        if any(mask is not None for mask in rows.values()):
            inputs = {**inputs, (STEP,): self._step_mask(rows)}
        self._buffers.write_inputs(inputs, None if len(rows) == self._count else list(rows))
        messages = dict.fromkeys(rows, channel.STEP_AND_RESET if then_reset else channel.STEP)
        if self._has_loose:
            keys = [key for key in self._loose_inputs if key in inputs]
            loose = {index: {key: inputs[key][index] for key in keys} for index in rows}
            messages = {i: channel.framed(("step", (own, then_reset))) for i, own in loose.items()}
        self._steps.update(self._pool.post(messages))

    def _ask(self, method: str, calls: Calls, patient: bool) -> dict[int, Ticket]:
        if method == "seed" and len(calls) == self._count:
            self._seeding = calls
        messages = {index: channel.framed((method, args)) for index, args in calls.items()}
        self._require_workers(calls, patient)
        tickets = self._pool.post(messages)
        self._pool.wait(tickets.values(), patient)
        return tickets

    def _launch(self) -> list[Layout]:
        self._pool = self._make_pool()
        self._owner: int | None = os.getpid()
        self._failures = {}
        self._steps: dict[int, Ticket] = {}  # until they are received
        try:
            tickets = self._pool.start(range(self._count)).values()
            self._pool.wait(tickets, patient=False)
        except BaseException:
            self.close()
            raise
        return [ticket.reply for ticket in tickets]

    def _note_failures(self, tickets: dict[int, Ticket]) -> None:
        self._failures.update({i: x.failure for i, x in tickets.items() if x.failure is not None})

    def _require_workers(self, shards: Collection[int], patient: bool) -> None:
        """Have `shards` ready for a message."""
        if self._owner is None:
            self._launch()
            self.start(self.layout)
            self.call("seed", self._seeding)
        if self._owner != os.getpid():
            raise CallOrderError(
                "This env's workers belong to the process that made it. Pass a factory instead."
            )
        self._pool.settle(shards)
        for index, error in () if patient else self._pool.dead.items():
            restart = "The next step or reset restarts it"
            fix = restart if self.survives else "Close this env and make another"
            raise WorkerError(f"{error}. {fix}.", index)

    def _step_mask(self, rows: dict[int, Tensor | None]) -> Tensor:
        mask = torch.ones(self.layout.tree.row_shape, dtype=torch.bool)
        for index, own in rows.items():
            if own is not None:
                mask[index] = own
        return mask

    def _lent(self, role: Role) -> TimeStep:
        return self._lender.take(role) if self._lender else {}

    def _end_loan(self) -> None:
        if self._lender and self._lender.has_loan:
            self._require_workers(range(self._count), patient=True)
            self._lender.recall(self._buffers.first.views)

    def _read(self, region: Region, pages: TimeStep, loose: list[TimeStep]) -> TimeStep:
        time_step = region.read(pages)
        if self.layout.device.type != "cpu":
            time_step = {key: value.to(self.layout.device) for key, value in time_step.items()}
        for key in loose[0] if all(loose) else ():
            time_step[key] = torch.stack([own[key] for own in loose])
        return time_step
