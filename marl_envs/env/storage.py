"""Gathers steps, by value, in `[rows, time]` tensors that are allocated once."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, TensorDict, TensorDictBase
from torch import Tensor
from torchrl.data import NonTensor

from marl_envs.core.internals import entries, unchecked_tensordict
from marl_envs.core.keys import NEXT, Key, TimeStep
from marl_envs.core.layout import Layout
from marl_envs.env.packing import Packer


class Storage:
    """Stacks `length` steps along a last batch dimension.

    Steps that aren't plain TensorDicts of one form are kept in a list, and stacked as TorchRL does.
    """

    def __init__(self, length: int, contiguous: bool = False, out: Any = None) -> None:
        self._length, self._contiguous, self._out = length, contiguous, out
        self.allocates = out is None
        self._count = self._rank = 0
        self._tree: _Node | None = None
        self._loose: list[TensorDictBase] = []

    def add(self, step: TensorDictBase) -> None:
        if not self._count:
            self._rank = step.ndim
            if self.allocates and _is_plain(step):
                self._tree = _Node(step, self._rank, self._length)
        if self._tree is not None and not self._tree.write(step, self._count):
            self._loose = [self._tree.read(at) for at in range(self._count)]
            self._tree = None
        if self._tree is None:
            self._loose.append(step.clone())
        self._count += 1

    def stacked(self) -> TensorDictBase:
        assert self._count == self._length
        if self._tree is not None:
            return self._tree.read(None)
        stack = torch.stack if self._contiguous else LazyStackedTensorDict.maybe_dense_stack
        return stack(self._loose, self._rank, out=self._out)


class Destination:
    """Where an env writes what goes under "next": at time `at`, in tensors of its specs' forms."""

    def __init__(self, layout: Layout, length: int) -> None:
        self.length, self.at = length, 0
        self._layout, self._rank = layout, len(layout.batch_size)
        self._columns = {
            key: _Column(spec.shape, spec.dtype, layout.device, self._rank, length)
            for key, spec in layout.outputs.items()
        }

    def write(self, time_step: TimeStep) -> None:
        at = self.at
        for key, column in self._columns.items():
            column.put(time_step[key], at)

    def views(self) -> tuple[Tensor, ...]:
        """In the order of `layout.outputs`. In each, the rows lie `length` rows apart."""
        return self._views[self.at]

    def values(self, key: Key) -> Tensor:
        return self._columns[key].all.select(self._rank, self.at)

    def added_to(self, batch: TensorDictBase) -> TensorDictBase:
        columns = {key: column.all for key, column in self._columns.items()}
        after = over_time(self._layout, self.length).pack(columns)
        own = batch.get(NEXT, None)  # left there by a recurrent policy
        if own is not None:
            after.update(own.exclude(*after.keys(True, True)))
        return batch.set(NEXT, after)

    @cached_property
    def _views(self) -> list[tuple[Tensor, ...]]:
        columns = (column.all.unbind(self._rank) for column in self._columns.values())
        return list(zip(*columns, strict=True))


def is_dense(layout: Layout) -> bool:
    """Whether a step is a plain TensorDict of tensors."""
    specs = {**layout.outputs, **layout.actions}.values()
    return not layout.agent_dims and not any(isinstance(spec, NonTensor) for spec in specs)


def over_time(layout: Layout, length: int) -> Packer:
    """Packs the `[rows, time]` tensors of a dense layout."""
    rank = len(layout.batch_size)
    nodes = {path: torch.Size((*x[:rank], length, *x[rank:])) for path, x in layout.nodes.items()}
    return Packer(replace(layout, batch_size=nodes[()], nodes=nodes))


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


class _Column:
    def __init__(
        self, shape: torch.Size, dtype: torch.dtype, device: torch.device, rank: int, length: int
    ) -> None:
        whole, self._rank = (*shape[:rank], length, *shape[rank:]), rank
        self._cells: Any = None
        with suppress(TypeError, RuntimeError):  # Not every device and dtype has a NumPy form.
            if shape.numel():
                # NumPy asks for huge pages, which saves most of the time that first writes take.
                array = np.empty(whole, torch.empty(0, dtype=dtype, device=device).numpy().dtype)
                # With a row's values as one element, a step is one strided copy.
                self._cell = np.dtype((np.void, math.prod(shape[rank:]) * array.itemsize))
                self._cells = array.reshape(-1).view(self._cell).reshape(-1, length).T
                self.all = torch.from_numpy(array)
        if self._cells is None:
            self.all = torch.empty(whole, dtype=dtype, device=device)

    def put(self, value: Tensor, at: int) -> None:
        if self._cells is None or value.requires_grad:
            self.all.select(self._rank, at).copy_(value)
        else:
            self._cells[at] = value.numpy().ravel().view(self._cell)


class _Leaf:
    def __init__(self, value: Tensor, rank: int, length: int) -> None:
        self._form, self._rank = _form(value), rank
        # Writing into one tensor would chain every step's gradient through all the others.
        self._kept: list[Tensor] | None = [] if value.requires_grad else None
        if self._kept is None:
            self._column = _Column(value.shape, value.dtype, value.device, rank, length)

    def write(self, value: Any, at: int) -> bool:
        if type(value) is not Tensor or _form(value) != self._form:
            return False
        if self._kept is None:
            self._column.put(value, at)
        else:
            self._kept.append(value.clone())
        return True

    def read(self, at: int | None) -> Tensor:
        if self._kept is not None:
            return torch.stack(self._kept, self._rank) if at is None else self._kept[at]
        return self._column.all if at is None else self._column.all.select(self._rank, at)


def _form(value: Tensor) -> tuple[Any, ...]:
    return value.shape, value.dtype, value.requires_grad, value.is_cpu or value.device


def _is_plain(data: Any) -> bool:
    if type(data) is Tensor:
        return data.layout == torch.strided and not data.is_nested
    unnamed = type(data) is TensorDict and not any(data.names)
    return unnamed and all(_is_plain(value) for _, value in entries(data))
