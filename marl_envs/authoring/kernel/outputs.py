"""New tensors for a call to write its results to."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor
from torchrl.data import TensorSpec


class Outputs:
    def __init__(self, specs: Iterable[TensorSpec], device: torch.device) -> None:
        self._like = [torch.empty(x.shape, dtype=x.dtype, device=device) for x in specs]

    def new(self) -> list[Tensor]:
        return list(map(torch.empty_like, self._like))
