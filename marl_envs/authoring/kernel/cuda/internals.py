"""The private names of torch that a launch needs. They work only in its CUDA builds."""

from __future__ import annotations

import torch
from torch._C._dynamo.guards import _empty_strided_cuda  # type: ignore[attr-defined]

# Takes a shape and strides as tuples, and a dtype. It costs half of `torch.empty_like`, but uses
# the current GPU, and no dispatch mode sees it.
empty_on_gpu = _empty_strided_cuda


def current_gpu() -> int:
    return torch._C._cuda_getDevice()


def current_stream(index: int) -> int:
    """The handle of torch's stream on that GPU, at a twentieth of the cost of the public way."""
    return torch._C._cuda_getCurrentRawStream(index)
