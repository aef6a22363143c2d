"""Workers as processes: shared memory for the data, and one byte each way for a step."""

from __future__ import annotations

import contextlib
import math
import mmap
import os
import select
import signal
import socket
import struct
import weakref
from collections.abc import Sequence
from multiprocessing.util import Finalize

from marl_envs.batching import channel
from marl_envs.batching.buffers import Buffers, Plan, allocate
from marl_envs.batching.factories import PackedFactory
from marl_envs.batching.launch import Handle, launch, stop
from marl_envs.batching.pool import INTERRUPTED, Pool, PoolSettings


class ProcessPool(Pool):
    shares_memory = True

    def __init__(
        self, factories: Sequence[PackedFactory], settings: PoolSettings, start_method: str | None
    ) -> None:
        super().__init__(factories, settings)
        self._start_method = start_method
        self._handles: dict[int, Handle] = {}  # of the living
        self._poll = select.poll()
        self._index_of: dict[int, int] = {}
        # For workers that were cut off: the reply that ends the junk, and the latest bytes.
        self._echoes: dict[int, tuple[bytes, bytes]] = {}
        self._release: weakref.finalize[[int], ProcessPool] | None = None
        # Runs on garbage collection too, and at exit before multiprocessing waits for children.
        self._stop = Finalize(
            self, stop, (self._handles, settings.shutdown_timeout), exitpriority=10
        )

    def allocate(self, plan: Plan) -> Buffers:
        self._plan, self._memory = plan, allocate(plan)
        self._release = weakref.finalize(self, os.close, self._memory)
        return Buffers(mmap.mmap(self._memory, plan.size), plan)

    def attach(self, index: int) -> None:
        message = channel.framed(self._plan)
        with contextlib.suppress(OSError, KeyError):  # The next call will find it dead.
            connection = self._handles[index].connection
            socket.send_fds(connection, [message[:1]], [self._memory])
            connection.sendall(message[1:])

    def close(self) -> None:
        super().close()
        self._stop()
        if self._release:
            self._release()

    def _launch(self, index: int) -> None:
        handle = launch(index, self._factories[index], self._start_method, self._settings.threads)
        self._handles[index], self._index_of[handle.connection.fileno()] = handle, index
        self._poll.register(handle.connection, select.POLLIN)
        # A long message can stall halfway. `settimeout` would add a system call to every step.
        seconds = struct.pack("ll", math.ceil(min(self._settings.timeout, 2**31 - 1)), 0)
        for direction in socket.SO_SNDTIMEO, socket.SO_RCVTIMEO:
            handle.connection.setsockopt(socket.SOL_SOCKET, direction, seconds)

    def _send(self, index: int, message: bytes) -> None:
        self._handles[index].connection.sendall(message)

    def _listen(self, seconds: float) -> None:
        for descriptor, _ in self._poll.poll(seconds * 1000):
            index = self._index_of[descriptor]
            try:
                self._read(index)
            except BaseException:
                self._cut_off(index)
                raise

    def _read(self, index: int) -> None:
        connection, is_junk = self._handles[index].connection, index in self._echoes
        try:
            data = connection.recv(2**16 if is_junk else 1)
            if not data:
                raise EOFError
            has_message = data == channel.MESSAGE and not is_junk
            message = channel.read_message(connection) if has_message else None
        except (EOFError, OSError) as error:
            return self._lose(index, error)
        if not is_junk:
            return self._deliver(index, data, message)
        echo, latest = self._echoes[index]
        self._echoes[index] = echo, (latest := (latest + data)[-len(echo) :])
        if latest == echo:
            ticket = self._owed[index]
            ticket.open, ticket.failure = False, self._error(index, INTERRUPTED)
            del self._echoes[index], self._owed[index]

    def _cut_off(self, index: int, sending: bytes = b"") -> None:
        """The worker is asked to echo random bytes, and whatever it says before them is dropped."""
        if (ticket := self._owed.get(index)) is None:
            return
        if len(sending) > select.PIPE_BUF or ticket.limit != "timeout":
            return super()._cut_off(index)  # It may have half a message, or still be starting.
        token, ticket.open = os.urandom(16), True
        self._echoes[index] = channel.framed(token), b""
        with contextlib.suppress(OSError):  # The next wait will find it dead.
            self._send(index, channel.framed(("echo", (token,))))

    def _silent_fault(self, index: int) -> str | None:
        """A dead worker's own children can keep its socket open."""
        return None if self._handles[index].process.is_alive() else self._exit_status(index)

    def _cause_of_death(self, index: int, error: BaseException) -> str:
        if isinstance(error, BlockingIOError):
            return self._silent_fault(index) or self._too_late("timeout")
        self._handles[index].process.join(0.5)
        return self._exit_status(index)

    def _exit_status(self, index: int) -> str:
        code = self._handles[index].process.exitcode
        if code is not None and code < 0:
            return f"died of signal {signal.Signals(-code).name} (exit code {code})"
        return f"died with exit code {code}"

    def _kill(self, index: int) -> None:
        self._echoes.pop(index, None)
        if index in self._handles:
            self._poll.unregister(self._handles[index].connection)
            stop({index: self._handles.pop(index)}, patience=0)
