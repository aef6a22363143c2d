"""Shares a call's rows among threads.

These are ordinary Python threads, in which compiled code runs without the GIL. Numba's own thread
pools clash with torch's OpenMP, or with a fork, or with a second env in another thread. And Ctrl-C
can leave a lock of `concurrent.futures` held, so only locks and queues written in C are used here.
"""

from __future__ import annotations

import os
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache, lru_cache, partial
from itertools import pairwise
from queue import SimpleQueue
from threading import Lock, Thread
from typing import TypeVar

import torch

Span = tuple[int, int]  # a first row, and the row after the last
Result = TypeVar("Result")

_HALVINGS = 6  # The last span of a thread's share is a 64th of it.
_MOST_SPANS = 32  # or two a thread. Between spans, threads queue for the GIL.


class _Pool:
    def __init__(self) -> None:
        self.jobs: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self.threads: list[Thread] = []

    def offer(self, jobs: Sequence[Callable[[], None]]) -> None:
        with suppress(RuntimeError):  # No thread can start, as when the interpreter exits.
            while len(self.threads) < len(jobs):
                thread = Thread(target=self._serve, name="marl_envs kernel", daemon=True)
                thread.start()
                self.threads.append(thread)
        for job in jobs[: len(self.threads)]:
            self.jobs.put(job)

    def _serve(self) -> None:
        while True:
            self.jobs.get()()


_pool = cache(_Pool)
os.register_at_fork(after_in_child=_pool.cache_clear)  # A child has none of the threads.


@lru_cache(maxsize=64)
def shares(rows: int, threads: int, unit: int) -> tuple[tuple[Span, ...], ...]:
    """For each thread, an even share of the rows, in spans that are each half as long as the last.

    Spans start at multiples of `unit`, unless there are too few rows for that to be even.
    """
    unit = unit if rows >= 8 * threads * unit else 1
    units = -(-rows // unit)
    spans, result = min(max(_MOST_SPANS // threads, 2), _HALVINGS + 1), []
    for start, stop in pairwise(units * at // threads for at in range(threads + 1)):
        edges = sorted({stop, *(stop - ((stop - start) >> at) for at in range(spans))})
        result.append(tuple(pairwise(min(edge * unit, rows) for edge in edges)))
    return tuple(result)


def in_threads(
    work: Callable[[int, Iterator[Span]], Result], spans: Sequence[Sequence[Span]]
) -> list[Result]:
    """Call `work(thread, its spans)` in each thread. The caller is thread 0.

    A thread starts with its own rows, which stay in its caches from one call to the next. Then it
    takes the others' last spans, since cores and rows differ in speed. Nobody waits for a thread
    that has yet to wake. As with a single thread, an interrupt waits for the rows under way.
    """
    left, busy = [*map(deque, spans)], [Lock() for _ in spans]
    results: list[Result] = []
    errors: list[BaseException] = []
    flushes = sys.float_info.min / 2 == 0  # Each thread has its own mode, and torch has no getter.

    def help_out(thread: int) -> None:
        with busy[thread]:
            try:
                torch.set_flush_denormal(flushes)
                results.append(work(thread, _taken(left, thread)))
            except BaseException as error:
                errors.append(error)

    try:
        _pool().offer([partial(help_out, thread) for thread in range(1, len(spans))])
        results.append(work(0, _taken(left, 0)))
    finally:
        while True:
            try:
                for queue in left:
                    queue.clear()
                for lock in busy:
                    with lock:
                        pass
                break
            except BaseException as interrupt:
                errors.append(interrupt)
    if errors:
        raise errors[0]
    return results.copy()  # A thread that wakes late still adds to it.


def _taken(left: list[deque[Span]], thread: int) -> Iterator[Span]:
    for queue in left[thread:] + left[:thread]:
        take = queue.popleft if queue is left[thread] else queue.pop
        while queue:
            try:
                span = take()
            except IndexError:  # Another thread was quicker.
                break
            yield span
