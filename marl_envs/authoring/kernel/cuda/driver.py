"""Loads PTX with the CUDA driver, and launches it on torch's current stream, for graphs too."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
from torch import Tensor

from marl_envs.authoring.kernel.calls import Code
from marl_envs.authoring.kernel.cuda.internals import current_stream
from marl_envs.authoring.kernel.cuda.ptx import KERNELS, arch_for, ptx_of
from marl_envs.extras import require

# By a kernel's name: how many blocks, and how many threads in each.
Grids = dict[str, tuple[int, int]]


class Driver:
    """One env's kernels on one GPU. This is all of the back end that needs a card."""

    def __init__(self, code: Code, device: torch.device, grids: Grids, arguments: int) -> None:
        """`arguments` is the address of the addresses of the kernels' values."""
        self._api, self._index = require("cuda.bindings.driver", "cuda"), device.index
        major, minor = torch.cuda.get_device_capability(device)
        ptx = ptx_of(code, arch_for(10 * major + minor))
        self.errors, self._arguments = ptx.errors, arguments
        self._context, functions = _loaded(self._api, ptx.text, device.index)
        self._launches = [(functions[x], a, 1, 1, b, 1, 1, 0) for x, (a, b) in grids.items()]

    def new_alarm(self) -> Tensor:
        """A byte of the host's memory that a kernel can write to."""
        return torch.zeros(1, dtype=torch.uint8, device="cpu", pin_memory=True)

    def launch(self, waits: bool) -> None:
        """Start the kernels, in order."""
        api, stream = self._api, current_stream(self._index)
        # The calling thread may have another GPU's context, or none yet.
        _checked(api.cuCtxPushCurrent(self._context))
        try:
            for launch in self._launches:
                _checked(api.cuLaunchKernel(*launch, stream, self._arguments, 0))
            if waits:
                _checked(api.cuStreamSynchronize(stream))
        finally:
            _checked(api.cuCtxPopCurrent())

    def is_capturing(self) -> bool:
        stream = current_stream(self._index)  # The default one, 0, is never captured.
        return bool(stream and _checked(self._api.cuStreamIsCapturing(stream)))


@cache
def _loaded(api: Any, text: str, index: int) -> tuple[Any, dict[str, Any]]:
    """Kept for good, since a graph may outlive its env. The primary context is torch's too."""
    _checked(api.cuInit(0))
    context = _checked(api.cuDevicePrimaryCtxRetain(_checked(api.cuDeviceGet(index))))
    _checked(api.cuCtxPushCurrent(context))
    try:
        module = _checked(api.cuModuleLoadData(text.encode() + b"\0"))
        return context, {x: _checked(api.cuModuleGetFunction(module, x.encode())) for x in KERNELS}
    finally:
        _checked(api.cuCtxPopCurrent())


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0] != 0:
        raise RuntimeError(
            f"The CUDA driver answered {result[0].name}. Kernels need a driver for CUDA 12.1 or "
            "later, and a cuda-bindings package that is no newer than the driver."
        )
    return result[-1]
