"""New tensors for a call to write its results to."""

from __future__ import annotations

from collections.abc import Iterable
from operator import call

import torch
from torch import Tensor
from torchrl.data import TensorSpec

from marl_envs.env.memory import allocator


class Outputs:
    def __init__(self, specs: Iterable[TensorSpec], device: torch.device) -> None:
        self._new = [allocator(x.shape, x.dtype, device) for x in specs]

    def new(self) -> list[Tensor]:
        return list(map(call, self._new))
