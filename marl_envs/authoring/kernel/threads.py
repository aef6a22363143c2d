"""Shares a call's rows among threads.

These are ordinary Python threads, in which compiled code runs without the GIL. Numba's own thread
pools clash with torch's OpenMP, or with a fork, or with a second env in another thread.
"""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache, lru_cache
from itertools import pairwise
from typing import TypeVar

Span = tuple[int, int]  # a first row, and the row after the last
Result = TypeVar("Result")

_HALVINGS = 6  # The last span of a thread's share is a 64th of it.


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), "marl_envs kernel")


os.register_at_fork(after_in_child=_pool.cache_clear)  # A child has none of the threads.


@lru_cache(maxsize=64)
def shares(rows: int, threads: int, unit: int) -> tuple[tuple[Span, ...], ...]:
    """For each thread, an even share of the rows, in spans that are each half as long as the last.

    Spans start at multiples of `unit`, unless there are too few rows for that to be even.
    """
    unit = unit if rows >= 8 * threads * unit else 1
    units = -(-rows // unit)
    result = []
    for start, stop in pairwise(units * at // threads for at in range(threads + 1)):
        edges = sorted({stop, *(stop - ((stop - start) >> at) for at in range(_HALVINGS + 1))})
        result.append(tuple(pairwise(min(edge * unit, rows) for edge in edges)))
    return tuple(result)


def in_threads(
    work: Callable[[int, Iterator[Span]], Result], spans: Sequence[Sequence[Span]]
) -> list[Result]:
    """Call `work(thread, its spans)` in each thread. The caller is thread 0.

    A thread starts with its own rows, which stay in its caches from one call to the next. Then it
    takes the others' last spans, since cores and rows differ in speed. Nobody waits for a thread
    that has yet to wake.
    """
    left = [*map(deque, spans)]
    others = []
    try:
        for thread in range(1, len(left)):
            others.append(_pool().submit(work, thread, _taken(left, thread)))
        results = [work(0, _taken(left, 0))]
        return results + [other.result() for other in others if not other.cancel()]
    except BaseException:
        for queue in left:
            queue.clear()
        wait([other for other in others if not other.cancel()])
        raise


def _taken(left: list[deque[Span]], thread: int) -> Iterator[Span]:
    for queue in left[thread:] + left[:thread]:
        take = queue.popleft if queue is left[thread] else queue.pop
        while queue:
            try:
                span = take()
            except IndexError:  # Another thread was quicker.
                break
            yield span
