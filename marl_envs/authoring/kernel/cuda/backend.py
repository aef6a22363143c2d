"""The CUDA back end. A call makes two launches, and reads nothing unless a row has had a fault."""

from __future__ import annotations

import linecache
import pickle
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from marl_envs.authoring.kernel.calls import Backend, Code, Fault, Place, Table
from marl_envs.authoring.kernel.cuda import kernels, staging
from marl_envs.authoring.kernel.cuda.driver import Driver
from marl_envs.authoring.kernel.phases import STEP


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
        grids = {
            "check": (-(-rows // kernels.CHECK_THREADS), kernels.CHECK_THREADS),
            "run": (plan.blocks(rows), staging.THREADS),
        }
        self._driver = Driver(code, device, grids, self._arguments.ctypes.data)
        with torch.inference_mode(False):
            self._healthy = torch.tensor(kernels.SOUND, device=device)
            self._status = self._healthy.clone()
        spill = torch.empty(plan.blocks(rows) * plan.spill_bytes, dtype=torch.uint8, device=device)
        alarm = self._driver.new_alarm()
        self._alarm, self._alarm_address = alarm.numpy().data, alarm.data_ptr()
        table.bind({kernels.STATUS: self._status, kernels.SPILL: spill})
        table.words[kernels.ROWS] = rows
        self._words = table.words.data

    def bind(self, memory: dict[int, Tensor]) -> None:
        self._table.bind(memory)

    def run(
        self, mode: int, inputs: Sequence[Tensor], outputs: Sequence[Tensor], place: Place
    ) -> Fault | None:
        self._table.point_to(inputs, outputs, mode & STEP)
        waits = not (self.defers or self._driver.is_capturing())
        self._words[kernels.MODE] = mode
        self._words[kernels.ALARM] = self._alarm_address if waits else 0
        self._driver.launch(waits)
        if not waits:
            self.was_captured = True
        elif self._alarm[0]:
            return self.take_fault()
        return None

    def take_fault(self) -> Fault | None:
        if self.defers or self._driver.is_capturing():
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
