"""The private names of torch that a launch needs. Only its CUDA builds have them."""

from __future__ import annotations

import torch


def current_stream(index: int) -> int:
    """The handle of torch's stream on that GPU, at a twentieth of the cost of the public way."""
    return torch._C._cuda_getCurrentRawStream(index)
