"""The process that hosts one shard."""

from __future__ import annotations

import contextlib
import fcntl
import os
import random
import select
import signal
import socket
import traceback
from typing import Any, NamedTuple

import numpy as np
import torch
from torchrl.data import NonTensor

from marl_envs.batching import channel
from marl_envs.batching.buffers import Buffers, Plan
from marl_envs.batching.recipes import PackedRecipe
from marl_envs.batching.shard import Shard
from marl_envs.core.keys import STEP, Frame


class Settings(NamedTuple):
    """What a worker takes over from its parent; the fork server may be older than these."""

    threads: int
    environment: dict[str, str]
    dtype: torch.dtype


class Failure(NamedTuple):
    """An exception on its way to the parent."""

    summary: str
    trace: str
    error: bytes | None

    @classmethod
    def of(cls, error: BaseException) -> Failure:
        data = None
        with contextlib.suppress(Exception):
            data = channel.dumps(error)
        trace = "".join(traceback.format_exception(error))
        return cls(f"{type(error).__name__}: {error}", trace, data)


def main(
    connection: socket.socket,
    lifeline: socket.socket,
    parents_ends: list[socket.socket],
    index: int,
    recipe: PackedRecipe,
    settings: Settings,
) -> None:
    for end in parents_ends:
        end.close()  # A forked copy would hide the parent's death.
    _die_with(lifeline)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to handle.
    os.environ.clear()
    os.environ.update(settings.environment)
    torch.set_num_threads(settings.threads)
    torch.set_default_dtype(settings.dtype)
    # Forked workers would otherwise all draw the same numbers from the global generators.
    torch.default_generator.seed()
    np.random.seed()
    random.seed()
    with contextlib.suppress(EOFError, ConnectionError):  # The parent is gone.
        try:
            worker = _Worker(connection, index, Shard(recipe.unpack()))
        except Exception as error:
            connection.sendall(channel.framed(Failure.of(error)))
            return
        try:
            worker.serve()
        finally:
            worker.shard.close()


def _die_with(lifeline: socket.socket) -> None:
    """Have the kernel end this process when the other end closes, even if it is stuck in C."""
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
    if hasattr(fcntl, "F_SETSIG"):
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, fcntl.fcntl(lifeline, fcntl.F_GETFL) | os.O_ASYNC)
    poll = select.poll()
    poll.register(lifeline, select.POLLIN)
    if poll.poll(0):  # It closed while this process was starting.
        os._exit(1)


class _Worker:
    def __init__(self, connection: socket.socket, index: int, shard: Shard) -> None:
        self.shard = shard
        self._connection, self._index = connection, index
        outputs = shard.engine.layout.outputs
        self._loose = [key for key, spec in outputs.items() if isinstance(spec, NonTensor)]
        connection.sendall(channel.framed(shard.engine.layout))

    def serve(self) -> None:
        connection = self._connection
        _, descriptors, _, _ = socket.recv_fds(connection, 1, 1)
        if not descriptors:
            return
        plan: Plan = channel.loads(channel.read_message(connection))
        self._buffers = Buffers(descriptors[0], plan, self._index)
        os.close(descriptors[0])
        listener = channel.Listener(connection)
        while (command := listener.next_byte()) not in (b"", channel.CLOSE):
            message = channel.read_message(connection) if command == channel.MESSAGE else None
            try:
                if message is None:
                    was_reset, _, _ = self.step({}, command == channel.STEP_AND_RESET)
                    reply = channel.STEPPED_AND_RESET if was_reset else channel.STEPPED
                else:
                    method, args = channel.loads(message)
                    own = method in ("step", "reset", "load", "attribute")
                    reply = channel.framed(getattr(self if own else self.shard, method)(*args))
            except Exception as error:
                reply = channel.framed(Failure.of(error))
            connection.sendall(reply)

    def step(self, loose: Frame, then_reset: bool) -> tuple[bool, Frame, Frame]:
        """Tensors go through shared memory; `loose` and the frames returned are the rest."""
        inputs = {**self._buffers.read_inputs(), **loose}
        active = inputs.pop((STEP,), None)
        active = None if active is None or active.all() else active.clone()
        after, first, masks = self.shard.step(inputs, active, then_reset)
        self._buffers.after.write(after)
        self._buffers.first.write(first)
        return masks is not None, self._loose_part(after), self._loose_part(first)

    def reset(self, *args: Any) -> Frame:
        return self._publish(self.shard.reset(*args))

    def load(self, *args: Any) -> Frame:
        return self._publish(self.shard.load(*args))

    def _publish(self, current: Frame) -> Frame:
        if current:
            self._buffers.first.write(current)
        return self._loose_part(current)

    def attribute(self, path: tuple[str, ...]) -> Any:
        """Plain data as it is. What is called, or can't travel, stays here."""
        value = self.shard.attribute(path)
        if isinstance(value, list) or not callable(value):
            with contextlib.suppress(Exception):
                channel.dumps(value)
                return value
        return stays_in_worker

    def _loose_part(self, frame: Frame) -> Frame:
        return {key: frame[key] for key in self._loose if key in frame}


def stays_in_worker() -> None:
    """Stands for an attribute that can only be called or looked into."""
