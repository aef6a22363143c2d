"""The compiled CPU back end. It shares the rows among threads, when a call runs long enough.

These are ordinary Python threads, in which the loop runs without the GIL. Numba's own thread
pools clash with torch's OpenMP, or with a fork, or with a second env in another thread.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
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
        if seconds < 2 * LEAST_SECONDS_A_THREAD or (parts := self._parts(seconds)) == 1:
            self._seconds[steps], fault = self._part(mode | check | RUN, 0, 1)
            return fault
        if check and (fault := self._in_threads(mode | check, parts, inputs, outputs)[1]):
            return fault
        self._seconds[steps], fault = self._in_threads(mode | RUN, parts, inputs, outputs)
        return fault

    def _in_threads(self, mode: int, parts: int, *memory: object) -> tuple[float, Fault | None]:
        self._areas += [
            _WorkArea(work_bytes(self.code.program)) for _ in range(len(self._areas), parts)
        ]
        others = []
        try:
            for part in range(1, parts):
                others.append(_pool().submit(self._part, mode, part, parts, *memory))
            results = [self._part(mode, 0, parts)]
        finally:
            wait(others)
        results += [other.result() for other in others]
        return sum(x for x, _ in results), next((fault for _, fault in results if fault), None)

    def _parts(self, seconds: float) -> int:
        return min(int(seconds / LEAST_SECONDS_A_THREAD), torch.get_num_threads(), self.rows)

    def _part(
        self, mode: int, part: int, parts: int, *memory: object
    ) -> tuple[float, Fault | None]:
        """`memory` outlives the call, even if the caller is interrupted."""
        rows, area, start = self.rows, self._areas[part], perf_counter()
        first, stop = rows * part // parts, rows * (part + 1) // parts
        try:
            bad = self._loop(self._table.address, area.address, mode, first, stop)
        except Exception as error:
            return 0.0, Fault(int(area.words[0]), error)
        return perf_counter() - start, None if bad < 0 else Fault(bad, None)
