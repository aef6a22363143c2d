"""Shards in worker processes: shared memory for the data, and one byte each way for a step."""

from __future__ import annotations

import contextlib
import os
import socket
import weakref
from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor
from torchrl.data import NonTensor

from marl_envs.batching import channel
from marl_envs.batching.buffers import Buffers, Region, allocate, plan_for
from marl_envs.batching.pool import Pool, PoolSettings
from marl_envs.batching.recipes import PackedRecipe
from marl_envs.batching.shard import Recipe
from marl_envs.batching.transport import Calls, Transport
from marl_envs.core.errors import CallOrderError, WorkerError
from marl_envs.core.keys import STEP, Frame
from marl_envs.core.layout import Layout


class ProcessTransport(Transport):
    _failures: dict[int, WorkerError]
    # The replies and failures of a step that raised, which the same call can then finish.
    _cut: tuple[dict[int, Any], dict[int, WorkerError]] | None = None

    def __init__(self, recipes: Sequence[Recipe], settings: PoolSettings) -> None:
        self._recipes, self._settings = [PackedRecipe.of(x) for x in recipes], settings
        self._seeding: Calls = {}
        self.layouts = self._launch()

    def __getstate__(self) -> dict[str, Any]:
        """A copy starts workers of its own, with the same seed, when it is first used."""
        kept = "_recipes", "_settings", "_seeding", "layouts", "layout", "survives"
        return {**{name: getattr(self, name) for name in kept}, "_owner": None}

    def start(self, layout: Layout) -> None:
        super().start(layout)
        self._pool.rows_each = self.layouts[0].batch_size.numel()
        self._plan = plan = plan_for(layout)
        self._memory = allocate(plan.size)
        self._release = weakref.finalize(self, os.close, self._memory)
        self._buffers = Buffers(self._memory, plan)
        self._share_memory(self._pool.handles)
        inputs = {**layout.actions, **layout.optional_inputs}
        self._loose_inputs = [key for key, spec in inputs.items() if isinstance(spec, NonTensor)]
        self._has_loose = bool(self._loose_inputs) or len(plan.after) < len(layout.outputs)
        self._loose_current: list[Frame] = [{} for _ in self._recipes]

    def call(self, method: str, calls: Calls) -> list[Any]:
        if method == "seed" and len(calls) == len(self._recipes):
            self._seeding = calls
        # A worker that is rebuilt is told these again; the caller needs every answer to the rest.
        patient = self.survives and method in ("reset", "seed", "seed_episodes", "set_options")
        messages = {index: channel.framed((method, args)) for index, args in calls.items()}
        replies = self._exchange(messages, patient)
        return [replies.get(index) for index in calls]

    def refresh(self, method: str, calls: Calls) -> Frame:
        self._cut = None
        for index, loose in zip(calls, self.call(method, calls), strict=True):
            self._loose_current[index] = loose or self._loose_current[index]
        return self._read(self._buffers.first, self._loose_current)

    def step(
        self, inputs: Frame, rows: dict[int, Tensor | None], then_reset: bool
    ) -> tuple[Frame, Frame | None]:
        replies = self._send_step(inputs, rows, then_reset) if self._cut is None else self._finish()
        loose_after, was_reset = self._loose_current, channel.STEPPED_AND_RESET in replies.values()
        if self._has_loose:
            loose_after = list(loose_after)
            for index, reply in replies.items():
                shard_reset, loose_after[index], self._loose_current[index] = reply
                was_reset |= shard_reset
        buffers = self._buffers
        first = self._read(buffers.first, self._loose_current) if was_reset else None
        after = self._read(buffers.after, loose_after)
        for index in range(len(self._recipes)) if len(rows) < len(self._recipes) else ():
            if index not in rows:
                self._hold(after, index)
        return after, first

    def take_failures(self) -> dict[int, WorkerError]:
        failures, self._failures = {**self._pool.dead, **self._failures}, {}
        return failures

    def rebuild(self, index: int) -> bool:
        self._pool.start([index], patient=True)
        self._failures.update(self._pool.failures)
        if index in self._pool.replies:
            self.layouts[0].require_same(self._pool.replies[index], index)
            self._share_memory([index])
        return index in self._pool.replies

    def close(self) -> None:
        if self._owner == os.getpid():
            self._pool.close()
            if vars(self).pop("_buffers", None):
                self._release()

    def _launch(self) -> list[Layout]:
        self._owner: int | None = os.getpid()
        self._pool = Pool(self._recipes, self._settings)
        self._failures = {}
        try:
            self._pool.start(range(len(self._recipes)), patient=False)
        except BaseException:
            self.close()
            raise
        return [self._pool.replies[index] for index in range(len(self._recipes))]

    def _share_memory(self, indices: Iterable[int]) -> None:
        message = channel.framed(self._plan)
        for index in indices:
            with contextlib.suppress(OSError):  # The next call will find it dead.
                connection = self._pool.handles[index].connection
                socket.send_fds(connection, [message[:1]], [self._memory])
                connection.sendall(message[1:])

    def _exchange(self, messages: dict[int, bytes], patient: bool) -> dict[int, Any]:
        self._require_workers(patient)
        replies = self._pool.exchange(messages, patient)
        self._failures.update(self._pool.failures)
        return replies

    def _require_workers(self, patient: bool) -> None:
        if self._owner is None:
            self._launch()
            self.start(self.layout)
            self.call("seed", self._seeding)
        if self._owner != os.getpid():
            raise CallOrderError(
                "This ParallelEnv belongs to the process that made it. Pass a factory instead."
            )
        self._pool.collect(patient=True)
        for index, error in () if patient else self._pool.dead.items():
            fix = (
                "The next step restarts it" if self.survives else "Close this env and make another"
            )
            raise WorkerError(f"{error}. {fix}.", index)

    def _send_step(self, inputs: Frame, rows: dict[int, Tensor | None], then_reset: bool) -> Any:
        self._require_workers(self.survives)
        if any(mask is not None for mask in rows.values()):
            inputs = {**inputs, (STEP,): self._step_mask(rows)}
        self._buffers.write_inputs(inputs)
        messages = dict.fromkeys(rows, channel.STEP_AND_RESET if then_reset else channel.STEP)
        if self._has_loose:
            keys = [key for key in self._loose_inputs if key in inputs]
            loose = {index: {key: inputs[key][index] for key in keys} for index in rows}
            messages = {i: channel.framed(("step", (own, then_reset))) for i, own in loose.items()}
        try:
            replies = self._pool.exchange(messages, self.survives)
        except WorkerError as error:
            self._cut = self._pool.replies, self._pool.failures
            index, count = error.worker or 0, len(self._recipes)
            error._failed_share = Fraction(index, count), Fraction(index + 1, count)
            raise
        self._failures.update(self._pool.failures)
        return replies

    def _finish(self) -> dict[int, Any]:
        assert self._cut is not None
        self._require_workers(patient=False)
        (replies, self._failures), self._cut = self._cut, None
        return replies

    def _step_mask(self, rows: dict[int, Tensor | None]) -> Tensor:
        mask = torch.ones(self.layout.tree.row_shape, dtype=torch.bool)
        for index, own in rows.items():
            if own is not None:
                mask[index] = own
        return mask

    def _hold(self, after: Frame, index: int) -> None:
        """Fill in the results of a worker that was not woken."""
        current = self._buffers.first.views
        for key in self._buffers.after.views:
            after[key][index] = current[key][index] if key in current else 0

    def _read(self, region: Region, loose: list[Frame]) -> Frame:
        frame = region.read()
        if self.layout.device.type != "cpu":
            frame = {key: value.to(self.layout.device) for key, value in frame.items()}
        for key in loose[0] if all(loose) else ():
            frame[key] = torch.stack([own[key] for own in loose])
        return frame
