"""The compiled CPU back end. It shares the rows among threads, when a call runs long enough."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from operator import attrgetter
from time import perf_counter

import numpy as np
import torch
from torch import Tensor

from marl_envs.authoring.kernel.calls import Backend, Code, Fault, Place, Table
from marl_envs.authoring.kernel.compiler.cpu_loop import (
    ALIGNED_ROWS,
    CHECK,
    RUN,
    loop_of,
    work_bytes,
)
from marl_envs.authoring.kernel.compiler.cpu_rows import STREAM
from marl_envs.authoring.kernel.compiler.scatter import CompiledScatter
from marl_envs.authoring.kernel.phases import STEP
from marl_envs.authoring.kernel.threads import Span, in_threads, shares
from marl_envs.core.layout import Specs
from marl_envs.env.memory import Allocator, cpu_allocator

# Waking a thread, and moving its rows to another core's cache, takes a good part of this.
LEAST_SECONDS_A_THREAD = 5e-4
# Bytes of each phase's outputs. The policy reads the second's at once, so they must be too many
# for the caches. The first's would only push others out.
LEAST_STREAMED = 2**20, 2**23


class _WorkArea:
    def __init__(self, size: int) -> None:
        self.words = np.zeros(-(-size // 8), np.int64)
        self.address = self.words.ctypes.data


class CpuBackend(Backend):
    takes_columns = takes_unkept = True
    scatter = CompiledScatter()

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
        self._check_seconds = 0.0  # likewise, for a step's check when it ran apart

    def _allocator(self, specs: Specs, device: torch.device) -> Allocator:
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
        if seconds < 2 * LEAST_SECONDS_A_THREAD or self._threads(seconds) == 1:
            self._seconds[steps], fault = self._work(mode | check | RUN, None, 0, self._all_rows)
            return fault
        memory = inputs, outputs
        if check:  # No row may move before all are checked.
            self._check_seconds, fault = self._shared(mode | CHECK, memory, self._check_seconds)
            if fault:
                return fault
        self._seconds[steps], fault = self._shared(mode | RUN, memory, seconds)
        return fault

    def _shared(self, mode: int, memory: object, seconds: float) -> tuple[float, Fault | None]:
        """`_work` for all rows, on as many threads as so many `seconds` are worth."""
        if (threads := self._threads(seconds)) == 1:
            return self._work(mode, None, 0, self._all_rows)
        while len(self._areas) < threads:
            self._areas.append(_WorkArea(work_bytes(self.code.program)))
        spans = shares(self.rows, threads, ALIGNED_ROWS)
        results = in_threads(partial(self._work, mode, memory), spans)
        faults = (fault for _, fault in results if fault)
        return sum(x for x, _ in results), min(faults, key=attrgetter("row"), default=None)

    def _threads(self, seconds: float) -> int:
        worth = max(int(seconds / LEAST_SECONDS_A_THREAD), 1)
        return min(worth, torch.get_num_threads(), self.rows)

    def _work(
        self, mode: int, memory: object, thread: int, spans: Iterable[Span]
    ) -> tuple[float, Fault | None]:
        """The seconds it took, and the fault of the lowest span, in whatever order spans come.

        `memory` outlives the call, even if the caller is interrupted.
        """
        area, start, fault = self._areas[thread], perf_counter(), None
        for first, stop in spans:
            if fault is None or first < fault.row:
                try:
                    bad = self._loop(self._table.address, area.address, mode, first, stop)
                except Exception as error:
                    fault = Fault(int(area.words[0]), error)
                else:
                    fault = fault if bad < 0 else Fault(bad, None)
        return perf_counter() - start, fault
