"""The CUDA back end. A call makes two launches, and reads nothing unless a row has had a fault."""

from __future__ import annotations

import linecache
import pickle
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from marl_envs.authoring.kernel.calls import Backend, Code, Fault, Place, Table
from marl_envs.authoring.kernel.cuda import kernels, staging
from marl_envs.authoring.kernel.cuda.driver import Driver, TensorForm
from marl_envs.authoring.kernel.phases import STEP
from marl_envs.core.layout import Specs
from marl_envs.env.memory import Allocator

_MOST_AHEAD = 2**24  # bytes. Larger outputs take the GPU much longer than they take to allocate.
_STEPS_HELD = 2  # A loop holds a step's results while it takes the next two.


@dataclass(slots=True)
class _Stock:
    forms: list[TensorForm]
    ready: list[Tensor] | None = None
    stream: int | None = None  # on which those were made
    given: list[list[Tensor]] = field(default_factory=list)  # in the last calls


class CudaBackend(Backend):
    """While a graph is captured nothing can be read, so a fault waits for `take_fault`.

    Until then, no row moves in any later call or replay.
    """

    def __init__(self, code: Code, rows: int, device: torch.device) -> None:
        super().__init__(code, rows)
        self._table = table = Table(code.program, more=len(kernels.MORE))
        places = np.array(kernels.parameters(code.program)) % len(table.words)
        self._arguments = table.address + table.words.itemsize * places
        plan = staging.staging_of(code.program)
        self._driver = Driver(code, device, rows, self._arguments.ctypes.data)
        with torch.inference_mode(False):
            self._healthy = torch.tensor(kernels.SOUND, device=device)
            self._status = self._healthy.clone()
        spill = torch.empty(plan.blocks(rows) * plan.spill_bytes, dtype=torch.uint8, device=device)
        alarm = self._driver.new_alarm()
        self._alarm, self._alarm_address = alarm.numpy().data, alarm.data_ptr()
        table.bind({kernels.STATUS: self._status, kernels.SPILL: spill})
        table.words[kernels.ROWS] = rows
        self._words = table.words.data
        self._stocks: list[_Stock] = []

    def allocator(self, specs: Specs, device: torch.device) -> Allocator:
        """While the GPU works, the next call's tensors are made and old ones are freed."""
        plain = super().allocator(specs, device)
        likes = [torch.empty(x.shape, dtype=x.dtype, device="meta") for x in specs.values()]
        if sum(x.nbytes for x in likes) > _MOST_AHEAD:
            return plain
        self._stocks.append(stock := _Stock([(tuple(x.shape), x.stride(), x.dtype) for x in likes]))

        eager_stream = self._driver.eager_stream

        def allocate() -> list[Tensor]:
            ready, stock.ready = stock.ready, None
            # Memory belongs to the stream on which it was made, and a graph needs its own.
            if not ready or self.defers or stock.stream != eager_stream():
                return plain()
            stock.given.append(ready)
            return ready

        return allocate

    def bind(self, memory: dict[int, Tensor]) -> None:
        self._table.bind(memory)

    def run(
        self, mode: int, inputs: Sequence[Tensor], outputs: Sequence[Tensor], place: Place
    ) -> Fault | None:
        self._table.point_to(inputs, outputs, mode & STEP)
        self._words[kernels.MODE] = mode
        if self.defers or self._driver.eager_stream() is None:
            self._words[kernels.ALARM], self.was_captured = 0, True
            self._driver.launch(None)
            return None
        self._words[kernels.ALARM] = self._alarm_address
        self._driver.launch(self._restock)
        return self.take_fault() if self._alarm[0] else None

    def take_fault(self) -> Fault | None:
        if self.defers or self._driver.eager_stream() is None:
            return None
        self._alarm[0] = 0
        if (status := self._status.tolist()) == kernels.SOUND:
            return None
        self._status.copy_(self._healthy)
        if status[kernels.RAISED] == kernels.NONE:
            return Fault(status[kernels.BAD_ROW], None)
        row, number = divmod(status[kernels.RAISED], 2**kernels.ERROR_BITS)
        kind, arguments, place = pickle.loads(self._driver.errors[number])
        error = (kind or RuntimeError)(*arguments)
        if place is not None:
            _, file, line = place
            error.add_note(
                f'  File "{file}", line {line}\n    {linecache.getline(file, line).strip()}'
            )
        return Fault(row, error)

    def _restock(self, stream: int) -> None:
        try:
            for stock in self._stocks:
                if stock.ready is None:
                    del stock.given[:-_STEPS_HELD]
                    stock.ready, stock.stream = self._driver.new_tensors(stock.forms), stream
        except torch.OutOfMemoryError:  # It would cost the step that is under way.
            pass
