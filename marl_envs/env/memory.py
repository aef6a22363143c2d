"""Memory for batches."""

from __future__ import annotations

import math
import weakref
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_LARGE = 2**17  # bytes; the allocator itself reuses smaller blocks


class Memory:
    """New tensors. On the CPU, their memory is that of dropped ones where there are any.

    The system takes longer to clear new pages than a kernel takes to fill them.
    """

    def __init__(self) -> None:
        self._free: dict[int, list[NDArray[np.uint8]]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Memory, ()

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

    def release(self) -> None:
        """Let go of the memory that is not in use."""
        self._free.clear()


def _give_back(owner: weakref.ref[Memory], block: NDArray[np.uint8]) -> None:
    if (memory := owner()) is not None:
        memory._free.setdefault(block.size, []).append(block)
