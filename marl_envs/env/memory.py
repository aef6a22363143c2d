"""Memory for batches."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from marl_envs.core.internals import empty_on_cpu

_LARGE = 2**17  # bytes; the allocator itself reuses smaller blocks
_LARGE_FOR_A_STEP = 2**20
_STEPS_IN_USE = 3  # by a loop that keeps none: the last, this one, and one that is being dropped


Allocator = Callable[[], Tensor]


def cpu_allocator(shape: torch.Size, dtype: torch.dtype) -> Allocator:
    """The quickest way to a new, contiguous tensor of this form on every step."""
    if shape.numel() * dtype.itemsize >= _LARGE_FOR_A_STEP:
        return partial(Memory(_STEPS_IN_USE).new, shape, dtype, torch.device("cpu"))
    strides = torch.empty(shape, device="meta").stride()
    return partial(empty_on_cpu, tuple(shape), strides, dtype)


class Memory:
    """New tensors. On the CPU, their memory is that of dropped ones where there are any.

    The system takes longer to clear new pages than a kernel takes to fill them. Of each size, it
    keeps the `most` that were dropped first.
    """

    def __init__(self, most: float = math.inf) -> None:
        self._most = most
        self._free: dict[int, list[NDArray[np.uint8]]] = {}
        self._stages: dict[int, tuple[Tensor, tuple[Tensor, ...]]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Memory, (self._most,)

    def new(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if device.type != "cpu" or size < _LARGE:
            return torch.empty(shape, dtype=dtype, device=device)
        free = self._free.setdefault(size, [])
        # NumPy asks for huge pages, which saves most of the time that first writes take.
        block = free.pop() if free else np.empty(size, np.uint8)
        lease = block.view()  # The tensor's storage holds it for as long as any view lives.
        weakref.finalize(lease, _give_back, weakref.ref(self), block).atexit = False
        return torch.from_numpy(lease).view(dtype).view(shape)

    def stage(self, place: int, like: Tensor, length: int) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Room for `length` such values, and a view of each. A later batch gets the same again."""
        shape, known = (length, *like.shape), self._stages.get(place)
        if known is None or (known[0].shape, known[0].dtype) != (shape, like.dtype):
            whole = torch.empty(shape, dtype=like.dtype, device=like.device)
            known = self._stages[place] = whole, whole.unbind()
        return known

    def release(self) -> None:
        """Let go of the memory that is not in use."""
        self._free.clear()


def _give_back(owner: weakref.ref[Memory], block: NDArray[np.uint8]) -> None:
    if (memory := owner()) is not None:
        free = memory._free.setdefault(block.size, [])
        if len(free) < memory._most:
            free.append(block)
