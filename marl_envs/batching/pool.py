"""A batch's worker processes: who owes a reply, and who has failed."""

from __future__ import annotations

import contextlib
import select
import signal
import time
from collections.abc import Iterable, Sequence
from multiprocessing.util import Finalize
from typing import Any, NamedTuple

from marl_envs.batching import channel
from marl_envs.batching.launch import Handle, launch, stop
from marl_envs.batching.recipes import PackedRecipe
from marl_envs.batching.worker import Failure
from marl_envs.core.errors import WorkerError

_LIVENESS_MS = 250


class PoolSettings(NamedTuple):
    start_method: str | None
    threads: int
    timeout: float
    startup_timeout: float
    shutdown_timeout: float


class Pool:
    def __init__(self, recipes: Sequence[PackedRecipe], settings: PoolSettings) -> None:
        self._recipes, self._settings = recipes, settings
        self.handles: dict[int, Handle] = {}  # of the living
        self.replies: dict[int, Any] = {}  # to the latest exchange
        self.failures: dict[int, WorkerError] = {}  # likewise
        self.dead: dict[int, WorkerError] = {}
        self.rows_each = 0  # once it is known
        self._owed: set[int] = set()
        self._limit = "timeout", settings.timeout
        self._poll = select.poll()
        self._index_of: dict[int, int] = {}
        # Runs on garbage collection too, and at exit before multiprocessing waits for children.
        self._stop = Finalize(
            self, stop, (self.handles, settings.shutdown_timeout), exitpriority=10
        )

    def start(self, indices: Iterable[int], patient: bool) -> None:
        """Launch workers, in place of any that are there. Each replies with its layout."""
        settings = self._settings
        self._begin("startup_timeout", settings.startup_timeout)
        for index in indices:
            self._remove(index)
            self.dead.pop(index, None)
            handle = launch(index, self._recipes[index], settings.start_method, settings.threads)
            self.handles[index], self._index_of[handle.connection.fileno()] = handle, index
            self._poll.register(handle.connection, select.POLLIN)
            self._owed.add(index)
        self.collect(patient)

    def exchange(self, messages: dict[int, bytes], patient: bool) -> dict[int, Any]:
        self._begin("timeout", self._settings.timeout)
        for index, message in messages.items():
            if index in self.handles:
                try:
                    self._owed.add(index)
                    self.handles[index].connection.sendall(message)
                except OSError:
                    self._lose(index)
                except BaseException:
                    self._lose(index, "was cut off by an interrupt")
                    raise
        self.collect(patient)
        return self.replies

    def collect(self, patient: bool) -> None:
        """Wait for the replies that are owed. Unless `patient`, the first failure raises."""
        name, limit = self._limit
        deadline = time.monotonic() + limit
        while self._owed and (patient or not self.failures):
            ready = self._poll.poll(_LIVENESS_MS)
            for descriptor, _ in ready:
                self._receive(self._index_of[descriptor])
            late = time.monotonic() > deadline
            for index in sorted(self._owed) if not ready else ():
                # A dead worker's own children can keep its socket open.
                if not self.handles[index].process.is_alive() and not self._poll.poll(0):
                    self._lose(index)
                elif late:
                    self._lose(index, f"did not answer within {name}={limit:g} s, and was killed")
        if self.failures and not patient:
            raise next(iter(self.failures.values()))

    def close(self) -> None:
        for index in list(self._owed):  # Nobody wants their results, and they may never finish.
            self._remove(index)
        self._stop()

    def _begin(self, name: str, limit: float) -> None:
        if self._owed:  # The last exchange was cut short.
            self.collect(patient=True)
        self._limit, self.replies, self.failures = (name, limit), {}, {}

    def _receive(self, index: int) -> None:
        connection = self.handles[index].connection
        try:
            kind = connection.recv(1)
            reply = channel.read_message(connection) if kind == channel.MESSAGE else kind
            self._owed.discard(index)
        except (EOFError, OSError):
            kind = b""
        except BaseException:
            self._lose(index, "was cut off by an interrupt")
            raise
        if not kind:
            self._lose(index)
            return
        self.replies[index] = result = channel.loads(reply) if kind == channel.MESSAGE else reply
        if isinstance(result, Failure):
            del self.replies[index]
            self._fail(index, f"raised {result.summary}", f"\n\nIn the worker:\n{result.trace}")
            with contextlib.suppress(Exception):
                self.failures[index].__cause__ = channel.loads(result.error or b"")

    def _lose(self, index: int, how: str | None = None) -> None:
        if how is None:
            process = self.handles[index].process
            process.join(0.5)
            code = process.exitcode
            how = f"died with exit code {code}"
            if code is not None and code < 0:
                how = f"died of signal {signal.Signals(-code).name} (exit code {code})"
        self._remove(index)
        self._fail(index, how)
        self.dead[index] = self.failures[index]

    def _fail(self, index: int, what: str, details: str = "") -> None:
        first, count = index * self.rows_each, self.rows_each
        rows = f"rows {first} to {first + count - 1}" if count > 1 else f"row {first}"
        where = f" [{rows}]" if count else ""
        self.failures[index] = WorkerError(f"Worker {index} {what}{where}{details}", index)

    def _remove(self, index: int) -> None:
        self._owed.discard(index)
        if index in self.handles:
            self._poll.unregister(self.handles[index].connection)
            stop({index: self.handles.pop(index)}, patience=0)
