"""Gathers a rollout's steps in tensors that are allocated once."""

from __future__ import annotations

import math
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, TensorDict, TensorDictBase
from torch import Tensor

from marl_envs.core.internals import entries, unchecked_tensordict


class Storage:
    """Stacks `length` steps along a last batch dimension.

    Steps that aren't plain TensorDicts of one form are kept in a list, and stacked as TorchRL does.
    """

    def __init__(self, length: int, contiguous: bool = False, out: Any = None) -> None:
        self._length, self._contiguous, self._out = length, contiguous, out
        self._count = self._rank = 0
        self._tree: _Node | None = None
        self._loose: list[TensorDictBase] = []

    def add(self, step: TensorDictBase) -> None:
        if not self._count:
            self._rank = step.ndim
            if self._out is None and _is_plain(step):
                self._tree = _Node(step, self._rank, self._length)
        if self._tree is not None and not self._tree.write(step, self._count):
            self._loose = [self._tree.read(at) for at in range(self._count)]
            self._tree = None
        if self._tree is None:
            self._loose.append(step)
        self._count += 1

    def stacked(self) -> TensorDictBase:
        assert self._count == self._length
        if self._tree is not None:
            return self._tree.read(None)
        stack = torch.stack if self._contiguous else LazyStackedTensorDict.maybe_dense_stack
        return stack(self._loose, self._rank, out=self._out)


class _Node:
    def __init__(self, data: TensorDictBase, rank: int, length: int) -> None:
        self._size, self._device = data.batch_size, data.device
        self._stacked_size = torch.Size((*self._size[:rank], length, *self._size[rank:]))
        self._parts = {
            name: (_Leaf if type(value) is Tensor else _Node)(value, rank, length)
            for name, value in entries(data)
        }

    def write(self, data: Any, at: int) -> bool:
        """False if `data` doesn't have the first step's form."""
        if type(data) is not TensorDict or data.batch_size != self._size:
            return False
        parts, count = self._parts, 0
        for name, value in entries(data):
            if name not in parts or not parts[name].write(value, at):
                return False
            count += 1
        return count == len(parts)

    def read(self, at: int | None) -> TensorDictBase:
        """One step, or all of them."""
        values = {name: part.read(at) for name, part in self._parts.items()}
        size = self._stacked_size if at is None else self._size
        return unchecked_tensordict(values, size, self._device)


class _Leaf:
    def __init__(self, value: Tensor, rank: int, length: int) -> None:
        self._form, self._rank = _form(value), rank
        # Writing into one tensor would chain every step's gradient through all the others.
        self._kept: list[Tensor] | None = [] if value.requires_grad else None
        self._cells: Any = None
        if self._kept is not None:
            return
        shape = (*value.shape[:rank], length, *value.shape[rank:])
        with suppress(TypeError, RuntimeError):  # Not every device and dtype has a NumPy form.
            if value.numel():
                # NumPy asks for huge pages, which saves most of the time that first writes take.
                array = np.empty(shape, value.numpy().dtype)
                # With a row's values as one element, a step is one strided copy.
                self._cell = np.dtype((np.void, math.prod(shape[rank + 1 :]) * array.itemsize))
                self._cells = array.reshape(-1).view(self._cell).reshape(-1, length).T
                self._all = torch.from_numpy(array)
        if self._cells is None:
            self._all = value.new_empty(shape)

    def write(self, value: Any, at: int) -> bool:
        if type(value) is not Tensor or _form(value) != self._form:
            return False
        if self._kept is not None:
            self._kept.append(value)
        elif self._cells is not None:
            self._cells[at] = value.numpy().ravel().view(self._cell)
        else:
            self._all.select(self._rank, at).copy_(value)
        return True

    def read(self, at: int | None) -> Tensor:
        if self._kept is not None:
            return torch.stack(self._kept, self._rank) if at is None else self._kept[at]
        return self._all if at is None else self._all.select(self._rank, at)


def _form(value: Tensor) -> tuple[Any, ...]:
    return value.shape, value.dtype, value.requires_grad, value.is_cpu or value.device


def _is_plain(data: Any) -> bool:
    if type(data) is Tensor:
        return data.layout == torch.strided and not data.is_nested
    unnamed = type(data) is TensorDict and not any(data.names)
    return unnamed and all(_is_plain(value) for _, value in entries(data))
