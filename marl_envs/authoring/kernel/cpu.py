"""The compiled CPU back end. It shares the rows among threads, when a call runs long enough.

These are ordinary Python threads, in which the loop runs without the GIL. Numba's own thread
pools clash with torch's OpenMP, or with a fork, or with a second env in another thread.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from itertools import chain, pairwise
from operator import attrgetter
from time import perf_counter

import numpy as np
import torch
from torch import Tensor

from marl_envs.authoring.kernel.calls import Backend, Code, Fault, Place, Table
from marl_envs.authoring.kernel.compiler.cpu_loop import CHECK, RUN, STREAM, loop_of, work_bytes
from marl_envs.authoring.kernel.phases import STEP
from marl_envs.core.layout import Specs
from marl_envs.env.memory import Allocator, cpu_allocator

# Waking a thread, and moving its rows to another core's cache, takes a good part of this.
LEAST_SECONDS_A_THREAD = 5e-4
_SPARES_IN_A_SHARE = 10  # A spare span is a tenth of a thread's even share of the rows.
# Bytes of each phase's outputs. The policy reads the second's at once, so they must be too many
# for the caches. The first's would only push others out.
LEAST_STREAMED = 2**20, 2**23


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), "marl_envs kernel")


os.register_at_fork(after_in_child=_pool.cache_clear)  # A child has none of the threads.


class _WorkArea:
    def __init__(self, size: int) -> None:
        self.words = np.zeros(-(-size // 8), np.int64)
        self.address = self.words.ctypes.data


class CpuBackend(Backend):
    takes_columns = takes_unkept = True

    def __init__(self, code: Code, rows: int) -> None:
        super().__init__(code, rows)
        self._loop, self._table = loop_of(code), Table(code.program, more=2)
        self._areas = [_WorkArea(work_bytes(code.program))]  # one for each thread
        sizes = (sum(code.program.slots[at].size for at in own) for own in code.program.outputs)
        phases = zip(STREAM, sizes, LEAST_STREAMED, strict=True)
        self._streams = sum(bit for bit, size, least in phases if rows * size >= least)
        self._all_rows = [(0, rows)]
        self._placed: Place | None = None
        self._seconds = [0.0, 0.0]  # that the last reset and step would have taken on one thread

    def allocator(self, specs: Specs, device: torch.device) -> Allocator:
        return cpu_allocator((spec.shape, spec.dtype) for spec in specs.values())

    def bind(self, memory: dict[int, Tensor]) -> None:
        self._table.bind(memory)

    def run(
        self, mode: int, inputs: Sequence[Tensor], outputs: Sequence[Tensor], place: Place
    ) -> Fault | None:
        steps = mode & STEP
        mode |= self._streams
        self._table.point_to(inputs, outputs, steps)
        if place != self._placed:
            self._table.words[-2], self._table.words[-1] = self._placed = place
        seconds, check = self._seconds[steps], CHECK if steps else 0
        if seconds < 2 * LEAST_SECONDS_A_THREAD or (threads := self._threads(seconds)) == 1:
            self._seconds[steps], fault = self._work(mode | check | RUN, 0, self._all_rows)
            return fault
        if check and (fault := self._in_threads(mode | check, threads, 0, inputs, outputs)[1]):
            return fault
        spare = min(int(seconds / LEAST_SECONDS_A_THREAD) - threads, 2 * threads)
        self._seconds[steps], fault = self._in_threads(mode | RUN, threads, spare, inputs, outputs)
        return fault

    def _in_threads(
        self, mode: int, threads: int, spare: int, *memory: object
    ) -> tuple[float, Fault | None]:
        """Each thread has rows of its own, which stay in its caches from one call to the next.

        The `spare` spans go to whichever is free, since cores and rows differ in speed.
        """
        self._areas += [
            _WorkArea(work_bytes(self.code.program)) for _ in range(len(self._areas), threads)
        ]
        whole = _SPARES_IN_A_SHARE * threads
        edges = [self.rows * (whole - spare) * at // (whole * threads) for at in range(threads)]
        edges += [self.rows * at // whole for at in range(whole - spare, whole + 1)]
        spans = list(pairwise(edges))
        left = iter(spans[threads:])
        shares = [chain([own], left) for own in spans[:threads]]
        others = []
        try:
            for thread in range(1, threads):
                others.append(_pool().submit(self._work, mode, thread, shares[thread], *memory))
            results = [self._work(mode, 0, shares[0])]
        finally:
            wait(others)
        results += [other.result() for other in others]
        faults = (fault for _, fault in results if fault)
        return sum(x for x, _ in results), min(faults, key=attrgetter("row"), default=None)

    def _threads(self, seconds: float) -> int:
        return min(int(seconds / LEAST_SECONDS_A_THREAD), torch.get_num_threads(), self.rows)

    def _work(
        self, mode: int, thread: int, spans: Iterable[tuple[int, int]], *memory: object
    ) -> tuple[float, Fault | None]:
        """`memory` outlives the call, even if the caller is interrupted."""
        area, start = self._areas[thread], perf_counter()
        for first, stop in spans:
            try:
                bad = self._loop(self._table.address, area.address, mode, first, stop)
            except Exception as error:
                return 0.0, Fault(int(area.words[0]), error)
            if bad >= 0:
                return perf_counter() - start, Fault(bad, None)
        return perf_counter() - start, None
