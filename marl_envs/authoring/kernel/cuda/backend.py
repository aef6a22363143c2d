"""The CUDA back end. A call makes two launches, and reads nothing but their status."""

from __future__ import annotations

import linecache
import pickle
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from marl_envs.authoring.kernel.calls import Backend, Code, Fault, Place, Table
from marl_envs.authoring.kernel.cuda import kernels
from marl_envs.authoring.kernel.cuda.driver import Driver
from marl_envs.authoring.kernel.cuda.staging import THREADS, staging_of
from marl_envs.authoring.kernel.phases import STEP


class CudaBackend(Backend):
    """While a graph is captured nothing can be read, so a fault waits for `take_fault`.

    Until then, no row moves in any later call or replay.
    """

    def __init__(self, code: Code, rows: int, device: torch.device) -> None:
        super().__init__(code, rows)
        self._driver, staging = Driver(code, device), staging_of(code.program)
        self._blocks = {"check": -(-rows // THREADS), "run": staging.blocks(rows)}
        self._table = table = Table(code.program, more=len(kernels.MORE))
        with torch.inference_mode(False):
            self._healthy = torch.tensor(kernels.SOUND, device=device)
            self._status = self._healthy.clone()
        spill = torch.empty(
            staging.blocks(rows) * staging.spill_bytes, dtype=torch.uint8, device=device
        )
        table.bind({kernels.STATUS: self._status, kernels.SPILL: spill})
        table.words[kernels.ROWS] = rows
        places = np.array(kernels.parameters(code.program)) % len(table.words)
        self._arguments = table.address + table.words.itemsize * places
        self._arguments_address = self._arguments.ctypes.data

    def bind(self, memory: dict[int, Tensor]) -> None:
        self._table.bind(memory)

    def run(
        self, mode: int, inputs: Sequence[Tensor], outputs: Sequence[Tensor], place: Place
    ) -> Fault | None:
        self._table.point_to(inputs, outputs, mode & STEP)
        self._table.words[kernels.MODE] = mode
        self._driver.launch(self._blocks, self._arguments_address)
        if self.defers or self._driver.is_capturing():
            self.was_captured = True
            return None
        return self.take_fault()

    def take_fault(self) -> Fault | None:
        if self.defers or self._driver.is_capturing():
            return None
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
