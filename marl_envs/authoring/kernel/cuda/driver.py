"""Loads PTX with the CUDA driver, and launches it on torch's current stream, for graphs too."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cache
from itertools import starmap
from typing import Any

import torch
from torch import Tensor

from marl_envs.authoring.kernel.calls import Code
from marl_envs.authoring.kernel.cuda.internals import current_gpu, current_stream, empty_on_gpu
from marl_envs.authoring.kernel.cuda.kernels import CHECK_THREADS
from marl_envs.authoring.kernel.cuda.ptx import KERNELS, arch_for, form_for, ptx_of
from marl_envs.authoring.kernel.cuda.staging import staging_of
from marl_envs.extras import require

TensorForm = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]  # with the strides in the middle
_CAPTURES_OVERLAP = 12_030  # the first version of the driver whose graphs take such a launch


class Driver:
    """One env's kernels on one GPU. This is all of the back end that needs a card."""

    def __init__(self, code: Code, device: torch.device, rows: int, arguments: int) -> None:
        """`arguments` is the address of the addresses of the kernels' values."""
        self._api = api = require("cuda.bindings.driver", "cuda")
        card, plan = torch.cuda.get_device_properties(device), staging_of(code.program)
        arch = arch_for(10 * card.major + card.minor)
        form = form_for(arch, plan.threads(rows, card.multi_processor_count))
        ptx = ptx_of(code, arch, form)
        self.errors, self._arguments, self._index = ptx.errors, arguments, device.index
        self._context, functions = _loaded(api, ptx.text, device.index)
        check = _config(api, -(-rows // CHECK_THREADS), CHECK_THREADS)
        run = _config(api, plan.blocks(rows), form.threads)
        if form.overlaps and _checked(api.cuDriverGetVersion()) >= _CAPTURES_OVERLAP:
            early = api.CUlaunchAttribute()
            early.id = api.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            early.value.programmaticStreamSerializationAllowed = 1
            run.attrs, run.numAttrs = [early], 1
        self._launches = (check, functions["check"]), (run, functions["run"])
        self._stream: Any = None
        self._handle: int | None = None

    def new_alarm(self) -> Tensor:
        """A byte of the host's memory that a kernel can write to."""
        return torch.zeros(1, dtype=torch.uint8, device="cpu", pin_memory=True)

    def new_tensors(self, forms: Iterable[TensorForm]) -> list[Tensor] | None:
        """Quickly, or else not at all."""
        return [*starmap(empty_on_gpu, forms)] if current_gpu() == self._index else None

    def eager_stream(self) -> int | None:
        """The current stream, unless it is being captured. The default one, 0, never is."""
        stream = current_stream(self._index)
        return None if stream and _checked(self._api.cuStreamIsCapturing(stream)) else stream

    def launch(self, meanwhile: Callable[[int], None] | None) -> None:
        """Start the kernels, in order. With work for `meanwhile`, do it and then wait for them."""
        api, handle = self._api, current_stream(self._index)
        if handle != self._handle:
            self._handle, self._stream = None, api.CUstream(handle)  # in case of an interrupt
            for config, _ in self._launches:
                config.hStream = self._stream
            self._handle = handle
        # The calling thread may have another GPU's context, or none yet.
        _checked(api.cuCtxPushCurrent(self._context))
        try:
            for config, function in self._launches:
                _checked(api.cuLaunchKernelEx(config, function, self._arguments, 0))
            if meanwhile is not None:
                meanwhile(handle)
                _checked(api.cuStreamSynchronize(self._stream))
        finally:
            _checked(api.cuCtxPopCurrent())


def _config(api: Any, blocks: int, threads: int) -> Any:
    config = api.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    return config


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
    if result[0]:
        raise RuntimeError(
            f"The CUDA driver answered {result[0].name}. Kernels need a driver for CUDA 12.1 or "
            "later, and a cuda-bindings package that is no newer than the driver."
        )
    return result[-1]
