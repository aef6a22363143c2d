"""A batch's workers, wherever they run: who owes a reply, and who has failed."""

from __future__ import annotations

import contextlib
import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from marl_envs.batching import channel
from marl_envs.batching.buffers import Buffers, Plan
from marl_envs.batching.factories import PackedFactory
from marl_envs.batching.host import Failure
from marl_envs.core.errors import WorkerError

_LIVENESS_SECONDS = 0.25
INTERRUPTED = "was cut off by an interrupt"


class PoolSettings(NamedTuple):
    threads: int
    timeout: float
    startup_timeout: float
    shutdown_timeout: float


class Ticket:
    """One message to one worker, and what came of it."""

    __slots__ = ("failure", "limit", "open", "reply", "sent")

    def __init__(self, limit: str, failure: WorkerError | None = None) -> None:
        self.limit, self.sent = limit, time.monotonic()  # `limit` names a setting
        self.open, self.failure = failure is None, failure
        self.reply: Any = None


class Pool(ABC):
    """A worker has one message at a time. Subclasses start workers and carry the messages."""

    shares_memory = False  # whether workers write to the buffers themselves

    def __init__(self, factories: Sequence[PackedFactory], settings: PoolSettings) -> None:
        self._factories, self._settings = factories, settings
        self.dead: dict[int, WorkerError] = {}
        self.rows_each = 0  # once it is known
        self._owed: dict[int, Ticket] = {}
        self._next_check = 0.0

    def start(self, indices: Collection[int]) -> dict[int, Ticket]:
        """Launch workers, in place of any that are there. Each replies with its layout."""
        tickets = {}
        for index in indices:
            self._remove(index)
            self._launch(index)
            self.dead.pop(index, None)
            tickets[index] = self._owed[index] = Ticket("startup_timeout")
        return tickets

    def settle(self, indices: Iterable[int]) -> None:
        """Wait for replies that nobody wants any more, as after an interrupt."""
        if self._owed:
            self.wait([self._owed[x] for x in indices if x in self._owed], patient=True)

    def post(self, messages: dict[int, bytes]) -> dict[int, Ticket]:
        """Send each worker its message. They must owe nothing."""
        tickets = {}
        for index, message in messages.items():
            tickets[index] = ticket = Ticket("timeout", self.dead.get(index))
            if ticket.open:
                try:
                    self._owed[index] = ticket
                    self._send(index, message)
                except Exception as error:
                    self._lose(index, error)
                except BaseException:
                    self._cut_off(index, message)
                    raise
        return tickets

    def wait(self, tickets: Collection[Ticket], patient: bool, least: int | None = None) -> None:
        """Wait for all `tickets`, or for `least`. Unless `patient`, the first failure raises."""
        if least is not None:
            self._hear(0)  # Every reply that is in has its chance to be chosen.
        spare = 0 if least is None else len(tickets) - least
        while True:
            waiting = 0
            for ticket in tickets:
                waiting += ticket.open
                if ticket.failure is not None and not patient:
                    raise ticket.failure
            if waiting <= spare:
                return
            self._hear(_LIVENESS_SECONDS)

    def close(self) -> None:
        for index in list(self._owed):  # Nobody wants their results, and they may never finish.
            self._remove(index)

    @abstractmethod
    def allocate(self, plan: Plan) -> Buffers:
        """The batch's buffers. By the time a reply is in, they have that worker's results."""

    @abstractmethod
    def attach(self, index: int) -> None:
        """Connect a worker that has just started to the buffers."""

    @abstractmethod
    def _launch(self, index: int) -> None: ...

    @abstractmethod
    def _send(self, index: int, message: bytes) -> None: ...

    @abstractmethod
    def _listen(self, seconds: float) -> None:
        """Wait that long at most for a reply, and `_deliver` or `_lose` whatever has come."""

    @abstractmethod
    def _silent_fault(self, index: int) -> str | None:
        """Why a worker that owes a reply will never give one, if that is known."""

    @abstractmethod
    def _cause_of_death(self, index: int, error: BaseException) -> str: ...

    @abstractmethod
    def _kill(self, index: int) -> None:
        """End a worker at once, if there is one."""

    def _hear(self, seconds: float) -> None:
        self._listen(seconds)
        now = time.monotonic()
        if now < self._next_check:
            return
        self._next_check = now + _LIVENESS_SECONDS
        faults = {index: self._silent_fault(index) for index in self._owed}
        self._listen(0)  # A reply that came in time counts, however late it is read.
        for index, ticket in list(self._owed.items()):
            if fault := faults[index]:
                self._lose(index, fault)
            elif now - ticket.sent > getattr(self._settings, ticket.limit):
                self._lose(index, self._too_late(ticket.limit))

    def _too_late(self, limit: str) -> str:
        return f"did not answer within {limit}={getattr(self._settings, limit):g} s, and was killed"

    def _deliver(self, index: int, kind: bytes, message: bytes | None) -> None:
        ticket = self._owed[index]
        reply = kind if message is None else channel.loads(message)
        if isinstance(reply, Failure):
            trace = f"\n\nIn the worker:\n{reply.trace}"
            ticket.failure = self._error(index, f"raised {reply.summary}", trace)
            with contextlib.suppress(Exception):
                ticket.failure.__cause__ = channel.loads(reply.error or b"")
        else:
            ticket.reply = reply
        ticket.open = False
        del self._owed[index]  # Last, so that an interrupt never finds a reply half delivered.

    def _cut_off(self, index: int, sending: bytes = b"") -> None:
        """An interrupt has left it unknown how much of a message or a reply has passed."""
        self._lose(index, INTERRUPTED)

    def _lose(self, index: int, how: str | BaseException) -> None:
        what = how if isinstance(how, str) else self._cause_of_death(index, how)
        self.dead[index] = self._error(index, what)
        self._remove(index, self.dead[index])

    def _error(self, index: int, what: str, details: str = "") -> WorkerError:
        first, count = index * self.rows_each, self.rows_each
        rows = f"rows {first} to {first + count - 1}" if count > 1 else f"row {first}"
        where = f" [{rows}]" if count else ""
        return WorkerError(f"Worker {index} {what}{where}{details}", index)

    def _remove(self, index: int, failure: WorkerError | None = None) -> None:
        if ticket := self._owed.pop(index, None):
            ticket.open, ticket.failure = False, failure
        self._kill(index)
