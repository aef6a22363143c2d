"""Entries of a time step as a trainer's values, and the trainer's actions as tensors."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchrl.data import OneHot, TensorSpec

from marl_envs.adapters.space_specs import space_of, spaces
from marl_envs.adapters.spaces import Array
from marl_envs.core.errors import InputError
from marl_envs.core.keys import Key, TimeStep, show
from marl_envs.core.validation import conform

Route = tuple[str, ...]  # a place in a trainer's nested dict; () for a plain array


class Column:
    """One entry of a time step, as `(rows, *space.shape)`.

    The first `lead` dimensions of its spec are rows. With a `place`, all but the first of them are
    agents, and the part is that agent's.
    """

    def __init__(
        self, key: Key, spec: TensorSpec, lead: int, place: int | None, action: bool = False
    ) -> None:
        self.key, self.place = key, place or 0
        agents = spec.shape[1:lead] if place is not None else torch.Size()
        own = (
            spec[(slice(None), *map(int, np.unravel_index(self.place, agents)))] if agents else spec
        )
        self.space = space_of(own, key, lead - len(agents), action)
        rows = spec.shape[: lead - len(agents)].numel()
        self._spec, self._grid = spec, (rows, agents.numel(), *spec.shape[lead:])
        self._shape = rows, *self.space.shape
        self._one_hot = action and isinstance(own, OneHot)

    def tensor(self, time_step: TimeStep) -> Tensor:
        """It shares the time step's memory."""
        return time_step[self.key].reshape(self._grid)[:, self.place].reshape(self._shape)

    def array(self, time_step: TimeStep) -> Array:
        """A new array."""
        return self._numpy(time_step).astype(self.space.dtype, order="C").reshape(self._shape)

    def column(self, time_step: TimeStep) -> Array:
        """One number for each row. It may share the time step's memory."""
        return self._numpy(time_step).reshape(-1)

    def _numpy(self, time_step: TimeStep) -> Array:
        tensor = time_step[self.key]
        if not tensor.is_cpu or tensor.requires_grad or tensor.dtype is torch.bfloat16:
            tensor = (tensor.float() if tensor.dtype is torch.bfloat16 else tensor).detach().cpu()
        return tensor.numpy().reshape(self._grid)[:, self.place]

    def action(self, value: Any, lead: tuple[int, ...], source: str) -> Tensor:
        """A trainer's action of shape `(*lead, *space.shape)`, as our values for those rows."""
        spec = self._spec
        dtype = torch.int64 if self._one_hot else spec.dtype
        form = torch.Size((*lead, *self.space.shape)), dtype, spec.device
        action = conform(value, self.key, form, InputError, source)
        if self._one_hot:
            counts = np.ravel(getattr(self.space, "nvec", self._grid[-1])).tolist()
            choices = action.reshape(-1, len(counts), 1).unbind(1)
            hot = (
                x == torch.arange(n, device=x.device) for x, n in zip(choices, counts, strict=True)
            )
            action = torch.cat(list(hot), -1).to(spec.dtype)
        return action.reshape(math.prod(lead), *self._grid[2:])

    def write(self, actions: TimeStep, action: Tensor, rows: Tensor | slice) -> None:
        actions[self.key].view(self._grid)[rows, self.place] = action


class Value:
    """Parts that a trainer sees together: one array, or a dict of them that may be nested."""

    def __init__(self, parts: dict[Route, Column]) -> None:
        self.parts = parts

    def __bool__(self) -> bool:
        return bool(self.parts)

    @classmethod
    def of(cls, **values: Value) -> Value:
        return cls({(name, *at): x for name, own in values.items() for at, x in own.parts.items()})

    def make_space(self, leaf: Callable[[Any], Any] = lambda space: space) -> Any:
        """A new space, since each has a random generator of its own."""
        return _dict_spaces(self.map(lambda part: leaf(deepcopy(part.space))))

    def map(self, function: Callable[[Column], Any]) -> Any:
        return nested([(route, function(part)) for route, part in self.parts.items()])

    def read(self, time_step: TimeStep) -> Any:
        """New arrays, each with a leading dimension of rows."""
        return self.map(lambda part: part.array(time_step))

    def actions(self, value: Any, lead: tuple[int, ...], source: str = "") -> dict[Column, Tensor]:
        """A trainer's action, part by part."""
        found = {}
        for route, part in self.parts.items():
            own = value
            for name in route:
                if not (isinstance(own, Mapping) and name in own):
                    got = (
                        f"the keys {list(own)}" if isinstance(own, Mapping) else type(own).__name__
                    )
                    raise InputError(
                        f"{source}{show(part.key)} is missing: expected a dict with {name!r}; "
                        f"got {got}."
                    )
                own = own[name]
            found[part] = part.action(own, lead, source)
        return found


def nested(items: Iterable[tuple[Route, Any]]) -> Any:
    tree: dict[str, Any] = {}
    for route, value in items:
        if not route:
            return value
        branch = tree
        for name in route[:-1]:
            branch = branch.setdefault(name, {})
        branch[route[-1]] = value
    return tree


def rows_of(values: Any, rows: Any) -> Any:
    """One row or some rows of an array, or of each array of a nested dict."""
    if isinstance(values, dict):
        return {name: rows_of(own, rows) for name, own in values.items()}
    return values[rows]


def by_row(values: Any, count: int) -> list[Any]:
    """An array or a nested dict of arrays, as a list with an item for each row."""
    if not isinstance(values, dict):
        return list(values)
    items: list[Any] = [{} for _ in range(count)]
    for name, own in values.items():
        for item, value in zip(items, by_row(own, count), strict=True):
            item[name] = value
    return items


def object_array(items: list[Any]) -> Array:
    return np.fromiter(items, object, len(items))


def _dict_spaces(tree: Any) -> Any:
    if not isinstance(tree, dict):
        return tree
    return spaces().Dict({name: _dict_spaces(own) for name, own in tree.items()})
