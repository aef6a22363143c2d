"""Loads PTX with the CUDA driver, and launches it on torch's current stream, for graphs too."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch

from marl_envs.authoring.kernel.calls import Code
from marl_envs.authoring.kernel.cuda.ptx import KERNELS, arch_for, ptx_of
from marl_envs.authoring.kernel.cuda.staging import THREADS
from marl_envs.extras import require


class Driver:
    """One env's kernels on one GPU. This is all of the back end that needs a card."""

    def __init__(self, code: Code, device: torch.device) -> None:
        self._api, self._device = require("cuda.bindings.driver", "cuda"), device
        major, minor = torch.cuda.get_device_capability(device)
        ptx = ptx_of(code, arch_for(10 * major + minor))
        self.errors = ptx.errors
        self._context, self._functions = _loaded(self._api, ptx.text, device.index)

    def launch(self, blocks: dict[str, int], arguments: int) -> None:
        """Start kernels, in order. `arguments` is the address of the addresses of their values."""
        api, stream = self._api, torch.cuda.current_stream(self._device).cuda_stream
        # The calling thread may have another GPU's context, or none yet.
        _checked(api.cuCtxPushCurrent(self._context))
        try:
            for name, count in blocks.items():
                function = self._functions[name]
                _checked(
                    api.cuLaunchKernel(
                        function, count, 1, 1, THREADS, 1, 1, 0, stream, arguments, 0
                    )
                )
        finally:
            _checked(api.cuCtxPopCurrent())

    def is_capturing(self) -> bool:
        with torch.cuda.device(self._device):
            return torch.cuda.is_current_stream_capturing()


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
