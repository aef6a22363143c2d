"""The spec of an action that has some bounds, but not all."""

from __future__ import annotations

from abc import ABCMeta
from typing import Any

import torch
from torch import Tensor
from torchrl.data import Bounded, BoundedContinuous


def is_open(bound: Tensor) -> Tensor:
    """Some libraries write the largest float for infinity, and a cast may have widened it."""
    return bound.abs() >= min(torch.finfo(bound.dtype).max, torch.finfo(torch.float32).max)


class _OwnClass(type(Bounded)):  # type: ignore[misc]
    """TorchRL's metaclass would turn each instance into one of its own class."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return ABCMeta.__call__(cls, *args, **kwargs)


class HalfBounded(BoundedContinuous, metaclass=_OwnClass):
    """A `Bounded` whose random values are finite, where TorchRL's would be infinite or NaN."""

    def rand(self, shape: Any = None) -> Tensor:
        size = (*(shape or ()), *self.shape)
        low, high = (x.to(self.device).expand(size) for x in (self.low, self.high))
        normal = torch.randn(size, dtype=self.dtype, device=self.device)
        between = torch.lerp(low, high, torch.rand_like(normal)).clamp(low, high)
        above = torch.where(is_open(high), low + normal.abs(), between)
        below = torch.where(is_open(high), normal, high - normal.abs())
        return torch.where(is_open(low), below, above)

    def to(self, dest: Any) -> Any:
        moved = super().to(dest)
        if moved is self or not moved.dtype.is_floating_point:
            return moved
        return HalfBounded(moved.low, moved.high, moved.shape, moved.device, moved.dtype)
