"""Turns at a collector, for the thread that collects and for one that saves or loads."""

from __future__ import annotations

import threading
import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from itertools import repeat
from typing import Any, TypeVar

Item = TypeVar("Item")


class Turns:
    is_moving = False  # Whoever has the turn and sees this has interrupted its own thread.

    def __init__(self) -> None:
        self._lock, self._waiting = threading.RLock(), set[int]()

    def __reduce__(self) -> tuple[Any, ...]:
        return Turns, ()

    @contextmanager
    def take(self, moves: bool = False) -> Iterator[None]:
        self._waiting.add(thread := threading.get_ident())
        try:
            with self._lock:
                self._waiting.discard(thread)
                before = self.is_moving
                try:
                    self.is_moving = before or moves
                    yield
                finally:
                    self.is_moving = before
        finally:
            self._waiting.discard(thread)

    def each(self, batches: Iterator[Item]) -> Generator[Item, None, None]:
        """One turn a batch. It keeps none of them, so that their memory can be used again."""
        yield from map(self._next, repeat(batches))

    def _next(self, batches: Iterator[Item]) -> Item:
        while self._waiting:  # A lock isn't fair: this thread would take it again at once.
            time.sleep(1e-3)
        with self._lock:
            return next(batches)
