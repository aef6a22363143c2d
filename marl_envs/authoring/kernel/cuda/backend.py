"""The CUDA back end. A call makes two launches, and reads nothing unless a row has had a fault."""

from __future__ import annotations

import linecache
import pickle
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from marl_envs.authoring.kernel.calls import Allocators, Backend, Code, Fault, Place, Table
from marl_envs.authoring.kernel.cuda import kernels, staging
from marl_envs.authoring.kernel.cuda.driver import Driver
from marl_envs.authoring.kernel.cuda.stock import Outputs, Stock
from marl_envs.authoring.kernel.phases import STEP
from marl_envs.core.layout import Specs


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
        self._stock = Stock(self._driver)

    def allocators(self, after: Specs, first: Specs, device: torch.device) -> Allocators:
        plain = super().allocators(after, first, device)
        kinds = [*after.values()], [*first.values()], [*after.values(), *first.values()]
        return Allocators(*map(self._stock.allocator, kinds, plain))

    def bind(self, memory: dict[int, Tensor]) -> None:
        self._table.bind(memory)

    def run(
        self, mode: int, inputs: Sequence[Tensor], outputs: Sequence[Tensor], place: Place
    ) -> Fault | None:
        if type(outputs) is Outputs:
            self._table.point_to_known(inputs, outputs.addresses, mode & STEP)
        else:
            self._table.point_to(inputs, outputs, mode & STEP)
        self._words[kernels.MODE] = mode
        if not self._may_wait():
            self._words[kernels.ALARM], self.was_captured = 0, True
            self._driver.launch(None)
            return None
        self._words[kernels.ALARM] = self._alarm_address
        self._driver.launch(self._stock.refill)
        return self.take_fault() if self._alarm[0] else None

    def take_fault(self) -> Fault | None:
        if not self._may_wait():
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

    def release(self) -> None:
        self._stock.clear()

    def _may_wait(self) -> bool:
        return not self.defers and self._driver.eager_stream() is not None
