"""Gathers steps, by value, in `[rows, time]` tensors that are allocated once."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from tensordict import LazyStackedTensorDict, TensorDict, TensorDictBase
from torch import Tensor
from torchrl.data import NonTensor

from marl_envs.core.alignment import is_strided
from marl_envs.core.internals import entries, plain_entries, unchecked_tensordict
from marl_envs.core.keys import NEXT, STEP, Key, TimeStep
from marl_envs.core.layout import Layout
from marl_envs.env.columns import Columns, Like, Room
from marl_envs.env.memory import Memory
from marl_envs.env.packing import Packer


class Storage:
    """Stacks `length` steps along a last batch dimension.

    Steps that aren't plain TensorDicts of one form are kept in a list, and stacked as TorchRL does.
    """

    def __init__(
        self, length: int, contiguous: bool = False, out: Any = None, room: Room | None = None
    ) -> None:
        self._length, self._contiguous, self._out = length, contiguous, out
        self.allocates, self.room = out is None, room or Room(Memory())
        self._count = self._rank = 0
        self._tree: _Node | None = None
        self._loose: list[TensorDictBase] = []

    def add(self, step: TensorDictBase) -> None:
        if not self._count:
            self._start(step)
        if self._tree is not None:
            values: list[Any] = []
            if not (self._tree.gather(step, values) and self._stored(values)):
                steps = self._columns.steps[: self._count]
                self._loose = [self._tree.build(iter(x), None).clone() for x in steps]
                self._tree = None
        if self._tree is None:
            self._loose.append(step.clone())
        self._count += 1

    def stacked(self) -> TensorDictBase:
        assert self._count == self._length
        if self._tree is not None:
            return self._tree.build(iter(self._columns.finish()), (self._rank, self._length))
        # A stack would hide a mask that the policy writes only when it freezes a row.
        if masks := [step[STEP] for step in self._loose if STEP in step]:
            for step in self._loose:
                step.setdefault(STEP, torch.ones_like(masks[0]))
        stack = torch.stack if self._contiguous else LazyStackedTensorDict.maybe_dense_stack
        return stack(self._loose, self._rank, out=self._out)

    def _stored(self, values: list[Any]) -> bool:
        """False if they lack the first step's forms."""
        if not self._columns.try_scatter(self._count, values):
            if _forms(values) != self._forms:
                return False
            self._columns.write(self._count, values)
        return True

    def _start(self, step: TensorDictBase) -> None:
        self._rank = step.ndim
        if self.allocates and _is_plain(step):
            values: list[Any] = []
            self._tree = _Node(step)
            self._tree.gather(step, values)
            self._forms = _forms(values)
            likes = [Like(x.shape, x.dtype, x.device) for x in values]
            self._columns = Columns(likes, self._rank, self._length, self.room, may_wait=True)


class Destination:
    """Where an env writes what goes under "next": at time `at`, in tensors of its specs' forms."""

    def __init__(self, layout: Layout, length: int, room: Room) -> None:
        self.length, self.at, self._layout = length, 0, layout
        self._places = {key: at for at, key in enumerate(layout.outputs)}
        likes = [Like(x.shape, x.dtype, layout.device) for x in layout.outputs.values()]
        self._columns = Columns(likes, len(layout.batch_size), length, room)
        self.columns = self._columns.all  # contiguous, and in the order of `layout.outputs`
        self.scatter = room.scatter
        self._flags: dict[Key, NDArray[np.bool_]] = {}

    def write(self, time_step: TimeStep) -> None:
        values = list(map(time_step.__getitem__, self._places))
        if not self._columns.try_scatter(self.at, values):
            self._columns.write(self.at, values)

    def column(self, key: Key) -> Tensor:
        return self.columns[self._places[key]]

    def values(self, key: Key) -> Tensor:
        return self.column(key).select(len(self._layout.batch_size), self.at)

    def rows_with(self, key: Key) -> NDArray[np.bool_]:
        """On the CPU: for each row, by flat index, whether any of its flags at `key` is set."""
        if key not in self._flags:
            shape = self._layout.batch_size.numel(), self.length, -1
            self._flags[key] = self.column(key).numpy().reshape(shape)
        flags = self._flags[key]
        return flags[:, self.at, 0] if flags.shape[2] == 1 else np.any(flags[:, self.at], axis=1)

    def added_to(self, batch: TensorDictBase) -> TensorDictBase:
        columns = dict(zip(self._places, self.columns, strict=True))
        after = _over_time(self._layout, self.length).pack(columns)
        own = batch.get(NEXT, None)  # left there by a recurrent policy
        if own is not None:
            after.update(own.exclude(*after.keys(True, True)))
        return batch.set(NEXT, after)


def is_dense(layout: Layout) -> bool:
    """Whether a step is a plain TensorDict of tensors."""
    specs = {**layout.outputs, **layout.actions}.values()
    is_plain = not layout.agent_dims and not layout.classes
    return is_plain and not any(isinstance(spec, NonTensor) for spec in specs)


def _over_time(layout: Layout, length: int) -> Packer:
    """Packs the `[rows, time]` tensors of a dense layout."""
    rank = len(layout.batch_size)
    nodes = {path: torch.Size((*x[:rank], length, *x[rank:])) for path, x in layout.nodes.items()}
    return Packer(replace(layout, batch_size=nodes[()], nodes=nodes))


class _Node:
    """The form of a TensorDict, whose tensors travel as a flat list."""

    def __init__(self, data: TensorDictBase) -> None:
        own = entries(data)
        self._size, self._device, self._names = data.batch_size, data.device, dict.fromkeys(own)
        self._leaves = [name for name, value in own.items() if type(value) is Tensor]
        self._nodes = {name: _Node(x) for name, x in own.items() if type(x) is not Tensor}

    def gather(self, data: Any, values: list[Any]) -> bool:
        """Add the tensors of `data` to `values`. False if it doesn't have this form."""
        own = plain_entries(data, self._size)
        if own is None or own.keys() != self._names.keys():
            return False
        values += map(own.__getitem__, self._leaves)
        for name, node in self._nodes.items():  # noqa: SIM110
            if not node.gather(own[name], values):
                return False
        return True

    def build(self, values: Iterator[Tensor], time: tuple[int, int] | None) -> TensorDictBase:
        """`time` is the place and the length of a new batch dimension."""
        own: dict[str, Any] = self._names | {name: next(values) for name in self._leaves}
        own.update({name: node.build(values, time) for name, node in self._nodes.items()})
        size = self._size
        if time is not None:
            size = torch.Size((*size[: time[0]], time[1], *size[time[0] :]))
        return unchecked_tensordict(own, size, self._device)


def _forms(values: list[Any]) -> list[Any]:
    return [type(x) is Tensor and (x.shape, x.dtype, x.requires_grad) for x in values]


def _is_plain(data: Any) -> bool:
    if type(data) is Tensor:
        # Writing into one tensor would chain every step's gradient through all the others.
        return is_strided(data) and not data.requires_grad
    unnamed = type(data) is TensorDict and not any(data.names)
    return unnamed and all(map(_is_plain, entries(data).values()))
