"""The process that hosts one shard."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import mmap
import os
import select
import signal
import socket
from typing import NamedTuple

import torch

from marl_envs.batching import channel
from marl_envs.batching.buffers import Plan, ShardBuffers
from marl_envs.batching.factories import PackedFactory
from marl_envs.batching.host import Failure, Host


class Settings(NamedTuple):
    """What a worker takes over from its parent; the fork server may be older than these."""

    threads: int
    environment: dict[str, str]
    dtype: torch.dtype


def main(
    connection: socket.socket,
    lifeline: socket.socket,
    parents_ends: list[socket.socket],
    index: int,
    factory: PackedFactory,
    settings: Settings,
) -> None:
    for end in parents_ends:
        end.close()  # A forked copy would hide the parent's death.
    _die_with(lifeline)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to handle.
    os.environ.clear()
    os.environ.update(settings.environment)
    with contextlib.suppress(EOFError, ConnectionError):  # The parent is gone.
        try:
            host = Host(factory, settings.threads, settings.dtype)
        except Exception as error:
            connection.sendall(channel.framed(Failure.of(error)))
            return
        try:
            _serve(connection, index, host)
        finally:
            host.shard.close()


def _die_with(lifeline: socket.socket) -> None:
    """Have the kernel end this process when the other end closes, even if it is stuck in C."""
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
    if hasattr(fcntl, "F_SETSIG"):
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    else:
        # macOS sends SIGIO, which it ignores by default. A Python handler needs the GIL.
        libc = ctypes.CDLL(None)
        libc.signal.argtypes = ctypes.c_int, ctypes.c_void_p
        libc.signal(signal.SIGIO, ctypes.cast(libc["_exit"], ctypes.c_void_p))
    fcntl.fcntl(lifeline, fcntl.F_SETFL, fcntl.fcntl(lifeline, fcntl.F_GETFL) | os.O_ASYNC)
    poll = select.poll()
    poll.register(lifeline, select.POLLIN)
    if poll.poll(0):  # It closed while this process was starting.
        os._exit(1)


def _wait_for_a_turn() -> None:
    """A worker that is woken would take the batch's core, before the batch has woken the others."""
    if hasattr(os, "SCHED_BATCH"):
        with contextlib.suppress(OSError):  # A sandbox may forbid it.
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _serve(connection: socket.socket, index: int, host: Host) -> None:
    connection.sendall(channel.framed(host.shard.engine.layout))
    _, descriptors, _, _ = socket.recv_fds(connection, 1, 1)
    if not descriptors:
        return
    plan: Plan = channel.loads(channel.read_message(connection))
    host.tensors = ShardBuffers(mmap.mmap(descriptors[0], plan.size), plan, index)
    os.close(descriptors[0])
    _wait_for_a_turn()
    listener = channel.Listener(connection)
    while (command := listener.next_byte()) not in (b"", channel.CLOSE):
        message = channel.read_message(connection) if command == channel.MESSAGE else None
        connection.sendall(host.answer(command, message))
