"""Shares a compiled loop's rows among threads, when it runs long enough to gain from that.

These are ordinary Python threads, in which the loop runs without the GIL. Numba's own thread
pools clash with torch's OpenMP, or with a fork, or with a second env in another thread.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from time import perf_counter
from typing import Any

import torch

# Waking a thread, and moving its rows to another core's cache, takes a good part of this.
LEAST_SECONDS_A_THREAD = 5e-4


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), "marl_envs kernel")


os.register_at_fork(after_in_child=_pool.cache_clear)  # A child has none of the threads.


class Splitter:
    def __init__(self, rows: int) -> None:
        self._rows = rows
        self._seconds = 0.0  # that the last call would have taken on one thread

    def run(self, loop: Callable[..., None], arguments: tuple[Any, ...], memory: object) -> None:
        """Call `loop(*arguments, start, stop)` over all rows. `memory` outlives every call."""
        rows, parts = self._rows, 1
        if self._seconds >= 2 * LEAST_SECONDS_A_THREAD:
            parts = min(int(self._seconds / LEAST_SECONDS_A_THREAD), torch.get_num_threads(), rows)
        if parts == 1:
            start = perf_counter()
            loop(*arguments, 0, rows)
            self._seconds = perf_counter() - start
            return

        def run_part(part: int, memory: object) -> float:
            start = perf_counter()
            loop(*arguments, rows * part // parts, rows * (part + 1) // parts)
            return perf_counter() - start

        others = [_pool().submit(run_part, part, memory) for part in range(1, parts)]
        try:
            own = run_part(0, memory)
        finally:
            wait(others)
        self._seconds = own + sum(other.result() for other in others)
