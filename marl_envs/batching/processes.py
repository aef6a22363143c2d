"""Shards in worker processes: shared memory for the data, and one byte each way for a step."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import socket
from collections.abc import Sequence
from multiprocessing.util import Finalize
from typing import Any

import torch
from torch import Tensor
from torchrl.data import NonTensor

from marl_envs.batching import channel
from marl_envs.batching.buffers import Buffers, Region, allocate, plan_for
from marl_envs.batching.launch import Handle, launch, stop
from marl_envs.batching.recipes import PackedRecipe
from marl_envs.batching.shard import Recipe
from marl_envs.batching.transport import Calls, Transport
from marl_envs.batching.worker import Failure
from marl_envs.core.errors import CallOrderError, WorkerError
from marl_envs.core.keys import STEP, Frame
from marl_envs.core.layout import Layout

_LIVENESS_MS = 250


class ProcessTransport(Transport):
    def __init__(
        self, recipes: Sequence[Recipe], start_method: str | None, threads: int, patience: float
    ) -> None:
        self._recipes = [PackedRecipe.of(recipe) for recipe in recipes]
        self._settings = start_method, threads, patience
        self._seeding: Calls = {}
        self.layouts = self._launch_all()

    def __getstate__(self) -> dict[str, Any]:
        """A copy starts workers of its own, with the same seed, when it is first used."""
        kept = "_recipes", "_settings", "_seeding", "layouts", "layout"
        return {**{name: vars(self)[name] for name in kept}, "_handles": [], "_owner": None}

    def _launch_all(self) -> list[Layout]:
        start_method, threads, patience = self._settings
        self._handles: list[Handle] = []
        self._owner: int | None = os.getpid()
        # Runs on garbage collection too, and at exit before multiprocessing waits for children.
        self._stop = Finalize(self, stop, (self._handles, patience), exitpriority=10)
        self._poll = select.poll()
        self._index_of: dict[int, int] = {}
        self._owed: set[int] = set()  # workers whose reply has not been read
        self._lost: WorkerError | None = None
        try:
            for index, recipe in enumerate(self._recipes):
                self._handles.append(launch(index, recipe, start_method, threads))
                self._index_of[self._handles[index].connection.fileno()] = index
                self._poll.register(self._handles[index].connection, select.POLLIN)
                self._owed.add(index)
            replies = self._collect()
        except BaseException:
            self.close()
            raise
        return [replies[index] for index in range(len(self._recipes))]

    def start(self, layout: Layout) -> None:
        super().start(layout)
        plan = plan_for(layout)
        descriptor = allocate(plan.size)
        try:
            self._buffers = Buffers(descriptor, plan)
            message = channel.framed(plan)
            for _, connection in self._handles:
                socket.send_fds(connection, [message[:1]], [descriptor])
                connection.sendall(message[1:])
        finally:
            os.close(descriptor)
        inputs = {**layout.actions, **layout.optional_inputs}
        self._loose_inputs = [key for key, spec in inputs.items() if isinstance(spec, NonTensor)]
        self._has_loose = bool(self._loose_inputs) or len(plan.after) < len(layout.outputs)
        self._loose_current: list[Frame] = [{} for _ in self._handles]

    def call(self, method: str, calls: Calls) -> list[Any]:
        messages = {index: channel.framed((method, args)) for index, args in calls.items()}
        self._settle()
        if method == "seed":
            self._seeding = calls
        replies = self._exchange(messages)
        return [replies[index] for index in calls]

    def reset(self, calls: Calls) -> Frame:
        for index, loose in zip(calls, self.call("reset", calls), strict=True):
            self._loose_current[index] = loose
        return self._read(self._buffers.first, self._loose_current)

    def step(
        self, inputs: Frame, rows: dict[int, Tensor | None], then_reset: bool
    ) -> tuple[Frame, Frame | None]:
        self._settle()
        buffers = self._buffers
        if len(rows) < len(self._handles) or any(mask is not None for mask in rows.values()):
            inputs = {**inputs, (STEP,): self._step_mask(rows)}
        buffers.write_inputs(inputs)
        loose_after = self._loose_current
        if self._has_loose:
            keys = [key for key in self._loose_inputs if key in inputs]
            calls = {i: ({key: inputs[key][i] for key in keys}, then_reset) for i in rows}
            loose_after, was_reset = list(loose_after), False
            for index, reply in zip(calls, self.call("step", calls), strict=True):
                shard_reset, loose_after[index], self._loose_current[index] = reply
                was_reset |= shard_reset
        else:
            command = channel.STEP_AND_RESET if then_reset else channel.STEP
            was_reset = (
                channel.STEPPED_AND_RESET in self._exchange(dict.fromkeys(rows, command)).values()
            )
        first = self._read(buffers.first, self._loose_current) if was_reset else None
        after = self._read(buffers.after, loose_after)
        for index in range(len(self._handles)) if len(rows) < len(self._handles) else ():
            if index not in rows:
                self._hold(after, index)
        return after, first

    def close(self) -> None:
        if os.getpid() == self._owner:
            # Nobody wants the results of these any more, and they may never finish.
            for index in self._owed:
                self._handles[index].process.terminate()
            self._owed.clear()
            self._stop()
        vars(self).pop("_buffers", None)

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
        for key in loose[0]:
            frame[key] = torch.stack([own[key] for own in loose])
        return frame

    def _settle(self) -> None:
        """Wait out the call that an error or an interrupt cut short."""
        if self._owner is None:
            self._launch_all()
            self.start(self.layout)
            self.call("seed", self._seeding)
        if os.getpid() != self._owner:
            raise CallOrderError(
                "This ParallelEnv belongs to the process that made it. Pass a factory instead."
            )
        while self._owed and self._lost is None:
            with contextlib.suppress(WorkerError):
                self._collect()
        if self._lost is not None:
            raise WorkerError(f"{self._lost} Close this env and make another.", self._lost.worker)

    def _exchange(self, messages: dict[int, bytes]) -> dict[int, Any]:
        for index, message in messages.items():
            try:
                self._handles[index].connection.sendall(message)
                self._owed.add(index)
            except OSError:
                raise self._death(index) from None
            except BaseException:
                self._lost = WorkerError(f"A call to worker {index} was interrupted.", index)
                raise
        return self._collect()

    def _collect(self) -> dict[int, Any]:
        """Every reply that is owed. The first failure raises, with no wait for the others."""
        replies = {}
        while self._owed:
            ready = self._poll.poll(_LIVENESS_MS)
            for descriptor, _ in ready:
                index = self._index_of[descriptor]
                replies[index] = self._receive(index)
            if not ready:
                # A dead worker's own children can keep its socket open.
                for index in self._owed:
                    if not self._handles[index].process.is_alive() and not self._poll.poll(0):
                        raise self._death(index)
        return replies

    def _receive(self, index: int) -> Any:
        connection = self._handles[index].connection
        try:
            kind = connection.recv(1)
            data = channel.read_message(connection) if kind == channel.MESSAGE else None
            self._owed.discard(index)
        except (EOFError, OSError):
            kind = b""
        except BaseException:
            self._lost = WorkerError(f"A reply of worker {index} was interrupted.", index)
            raise
        if not kind:
            raise self._death(index)
        reply = kind if data is None else channel.loads(data)
        if isinstance(reply, Failure):
            raise WorkerError(
                f"Worker {index} raised {reply.summary}\n\nIn the worker:\n{reply.trace}", index
            ) from _original(reply)
        return reply

    def _death(self, index: int) -> WorkerError:
        process = self._handles[index].process
        process.join(1)
        code = process.exitcode
        how = f"with exit code {code}"
        if code is not None and code < 0:
            how = f"of signal {signal.Signals(-code).name} (exit code {code})"
        self._owed.discard(index)
        self._lost = WorkerError(f"Worker {index} died {how}.", index)
        return WorkerError(str(self._lost), index)


def _original(failure: Failure) -> BaseException | None:
    with contextlib.suppress(Exception):
        error: BaseException = channel.loads(failure.error or b"")
        return error
    return None
