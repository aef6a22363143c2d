"""Sorts the state in a layer's objects by whether it belongs to rows, and overwrites rows of it."""

from __future__ import annotations

import enum
import warnings
from collections import deque
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import Parameter, is_lazy
from torchrl.envs import TimeMaxPool, VecNorm, VecNormV2

from marl_envs.core.internals import put_rows
from marl_envs.core.state import State
from marl_envs.snapshot import aliases
from marl_envs.snapshot.objects import (
    class_name,
    fixed_label,
    items_of,
    kind_of,
    owner_of,
    roles_of,
    stock_arguments,
)
from marl_envs.snapshot.row_arrays import find_arrays, replace_array
from marl_envs.snapshot.settings import settings_of


class Place(NamedTuple):
    container: Any
    name: Any
    array: Any


class RowValues:
    """What `state.objects` lead to. Each dict is by path, as in "Chase.x"."""

    def __init__(self, state: State, size: torch.Size) -> None:
        self._size, self._ignored = size, state.ignored
        self.per_row: dict[str, Place] = {}
        self.declared: set[str] = set()  # those of `per_row` that are so by more than their shape
        self.others: dict[str, Any] = {}  # undeclared state that belongs to no row
        self.settings: dict[str, Any] = dict(state.settings)
        self.opaque: list[str] = []  # state that can't be split into rows, or even seen
        self._fixed = [x for time_step in state.rows.values() for x in time_step.values()]
        self._bases: dict[str, Any] = {}  # arrays of no row that are state, and so may change
        # Each value comes with those that led to it, so that aliases are found and cycles end.
        self._queue: deque[tuple[str, Any, Any, Any, bool, frozenset[int]]] = deque()
        for name, value in state.objects.items():
            path = class_name(value) if kind_of(value) == "object" else name
            self._queue.append((path, state.objects, name, value, False, frozenset()))
        self._lists: list[str] = []  # with as many items as there are rows
        while self._queue:
            self._visit(*self._queue.popleft())

    def write(self, rows: Tensor, values: dict[str, Tensor]) -> None:
        """Give the `rows` these values. In place, unless that would change something else too."""
        self._warn_of_lists()
        places = [self.per_row[path] for path in values]
        arrays, new = [place.array for place in places], list(values.values())
        unchanged = [x.array for path, x in self.per_row.items() if path not in values]
        groups = aliases.overlapping([*arrays, *unchanged, *self._fixed])
        alone = set(range(len(arrays))).difference(*groups)
        for group in *groups, *([at] for at in alone):
            own = [at for at in group if at < len(arrays)]
            if len(own) == len(group) == 1 and _takes_rows(arrays[own[0]]):
                _put(arrays[own[0]], self._size, rows, new[own[0]])
                continue
            results = [with_rows(arrays[at], self._size, rows, new[at]) for at in own]
            if len(own) == len(group):
                results = aliases.written([arrays[at] for at in own], results)
            for at, result in zip(own, results, strict=True):
                if result is not arrays[at]:
                    self._warn_if_cut_off(list(values)[at], arrays[at])
                    replace_array(places[at].container, places[at].name, result)

    def _warn_of_lists(self) -> None:
        unsure = [path for path, value in self.others.items() if not isinstance(value, str)]
        unsure += self.per_row.keys() - self.declared
        for path in self._lists:
            if any(own.startswith(f"{path}[") for own in unsure):
                warnings.warn(
                    f"{path} has as many items as there are rows, and copy_rows copies only within "
                    "arrays. If an item is a row's, make the list an array with the rows first. If "
                    "not, name it in declare_state, as shared or as per_row.",
                    stacklevel=2,
                )

    def _warn_if_cut_off(self, path: str, array: Any) -> None:
        """It may be a slice of a table that must not change, or a field that must follow it."""
        for name, base in self._bases.items() if aliases.is_writable(array) else ():
            if base.shape != array.shape and aliases.overlapping([array, base]):
                warnings.warn(
                    f"{path} was a view of {name}, which belongs to no row. copy_rows has given it "
                    "memory of its own, so a write to one no longer shows in the other. Put the "
                    f"rows first in {name}; or, if it is constant, declare it in settings.",
                    stacklevel=2,
                )

    def _visit(
        self, path: str, container: Any, name: Any, value: Any, declared: bool, way: frozenset[int]
    ) -> None:
        if isinstance(value, bool | int | float | str | np.generic):
            self.others[path] = value
        if fixed_label(value) is not None or id(value) in way:
            return
        kind = "tuple" if isinstance(value, tuple) else kind_of(value)
        if kind in ("tensor", "numpy"):
            self._add_array(path, Place(container, name, value), declared)
        elif kind == "random" or (kind is None and not is_plain(value)):
            self.opaque.append(f"{path}, a {class_name(value)},")
        elif kind in ("tuple", "list", "deque", "dict", "object"):
            if way and kind == "list" and len(value) == self._size.numel() > 1:
                self._lists.append(path)
            way |= {id(value)}
            for child in self._children(path, value, kind):
                self._queue.append((*child[:4], declared or child[4], way))

    def _add_array(self, path: str, place: Place, declared: bool) -> None:
        array = place.array
        if array.shape[: len(self._size)] == self._size and not isinstance(array, Parameter):
            self.per_row[path] = place
            self.declared.update([path] * declared)
        else:
            self.others[path] = array
            self._fixed.append(array)
            self._bases[path] = array

    def _children(
        self, path: str, holder: Any, kind: str
    ) -> Iterable[tuple[str, Any, Any, Any, bool]]:
        if kind != "object":
            for at, (name, x) in enumerate(items_of(holder)):
                yield f"{path}[{name if is_plain(name) else at!r}]", holder, name, x, False
            return
        roles = roles_of(holder)
        self.settings.update({f"{path}.{name}": x for name, x in settings_of(holder).items()})
        self.settings[f"the class of {path}"] = class_name(holder)
        kept = [getattr(holder, name) for name, role in roles.items() if role != "per_row"]
        self._fixed += [array for _, array in find_arrays(kept, torch.Size())]
        for name in (name for name, role in roles.items() if role == "shared"):
            for _, array in find_arrays([getattr(holder, name)], torch.Size()):
                self._bases[f"{path}.{name}"] = array
        if isinstance(holder, VecNorm | VecNormV2):  # Running statistics, whatever their shape.
            return
        if isinstance(holder, TimeMaxPool):  # Its buffers have time first.
            views = [x.movedim(0, -1) for x in holder.buffers() if not is_lazy(x)]
            yield from ((f"{path}[{at}]", tuple(views), at, x, True) for at, x in enumerate(views))
            return
        for name, value in items_of(holder, self._ignored):
            is_torchs = owner_of(holder, name) is holder
            container = value if is_torchs else vars(holder)
            for own, x in value.items() if is_torchs else [(name, value)]:
                if isinstance(x, Tensor) and own in stock_arguments(holder) and not is_lazy(x):
                    self.settings[f"{path}.{own}"] = x
                elif roles.get(own, "per_row") == "per_row":
                    yield f"{path}.{own}", container, own, x, own in roles


def is_plain(value: Any) -> bool:
    plain = bool, int, float, str, bytes, tuple, frozenset, enum.Enum, np.generic
    return value is None or isinstance(value, (*plain, torch.device, torch.dtype))


def rows_of(array: Any, size: torch.Size, rows: Tensor) -> Tensor:
    """A copy of the rows with these flat indices."""
    if isinstance(array, np.ndarray):
        return torch.from_numpy(
            array.reshape(size.numel(), *array.shape[len(size) :])[rows.numpy()]
        )
    flat: Tensor = array.detach().reshape(size.numel(), *array.shape[len(size) :])
    return flat.index_select(0, rows.to(flat.device))


def with_rows(array: Any, size: torch.Size, rows: Tensor, values: Tensor) -> Any:
    """A copy of `array`, with `values` in the rows with these flat indices."""
    is_tensor = isinstance(array, Tensor)
    copy = (
        array.detach().clone(memory_format=torch.contiguous_format) if is_tensor else array.copy()
    )
    _put(copy, size, rows, values)
    return copy


def _takes_rows(array: Any) -> bool:
    dense = array.is_contiguous() if isinstance(array, Tensor) else array.flags.c_contiguous
    return bool(dense) and aliases.is_writable(array)


def _put(array: Any, size: torch.Size, rows: Tensor, values: Tensor) -> None:
    flat = array.reshape(size.numel(), *values.shape[1:])
    if isinstance(array, Tensor):
        put_rows(flat, rows.to(array.device), values.to(array.device))
    else:
        flat[rows.numpy()] = values.cpu().numpy()
