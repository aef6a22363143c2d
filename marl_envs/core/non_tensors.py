"""Moves text and other objects with the operations that move tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from tensordict import NonTensorData, NonTensorStack
from tensordict.utils import is_non_tensor
from torch import Tensor


def is_leaf(value: Any) -> bool:
    """A tensor or objects, and no TensorDict of further entries."""
    return isinstance(value, Tensor) or bool(is_non_tensor(value))


def elements(value: Any) -> list[Any]:
    own = [value.tolist()]
    for _ in value.shape:
        own = [x for part in own for x in part]
    return own


class Numbering:
    """Numbers stand in for objects. 0 is a blank, the empty text."""

    def __init__(self) -> None:
        self._objects: list[Any] = [""]

    def numbers(self, value: Any) -> Tensor:
        self._objects += (own := elements(value))
        stop = len(self._objects)
        return torch.arange(stop - len(own), stop, device=value.device).view(value.shape)

    def objects(self, numbers: Tensor) -> Any:
        table, device = self._objects, numbers.device

        def stacked(own: Any) -> Any:
            if isinstance(own, list):
                return NonTensorStack(*map(stacked, own))
            return NonTensorData(table[own], device=device)

        if not numbers.numel():
            return NonTensorData("", batch_size=numbers.shape, device=device)
        return stacked(numbers.tolist())


def moved(function: Callable[..., Tensor], *values: Any) -> Any:
    """`function(*values)`, for one that only moves elements and fills in zeros."""
    if isinstance(values[0], Tensor):
        return function(*values)
    numbering = Numbering()
    return numbering.objects(function(*map(numbering.numbers, values)))
