"""Finds the per-row arrays that an object holds, to keep or replace some rows of them."""

from __future__ import annotations

import enum
import types
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor
from torch.nn.parameter import is_lazy

from marl_envs.core.masks import align

Path = tuple[Any, ...]

_OPAQUE = (str, bytes, int, float, type, enum.Enum, types.ModuleType, types.FunctionType)
_NAMED = (dict, TensorDictBase)
_CONTAINERS = (*_NAMED, list, tuple, deque)


def find_arrays(
    root: Any, batch_size: torch.Size, skip: Callable[[Any], bool] = lambda _: False
) -> Iterator[tuple[Path, Any]]:
    """Each array under `root` whose shape starts with `batch_size`, and the way to it."""
    for path, value in find_values(root, skip, numbers=False):
        if value.shape[: len(batch_size)] == batch_size:
            yield path, value


def find_values(
    root: Any, skip: Callable[[Any], bool], numbers: bool = True
) -> Iterator[tuple[Path, Any]]:
    """Each array and number under `root`, and the way to it."""
    seen = {id(root)}
    queue: deque[tuple[Path, Any]] = deque([((), root)])
    while queue:
        path, holder = queue.popleft()
        container = _contents(holder)
        named = container.items() if isinstance(container, _NAMED) else enumerate(container)
        for place, (name, value) in enumerate(named):
            is_number = numbers and isinstance(value, int | float | np.number)
            if not is_number and (value is None or isinstance(value, _OPAQUE)):
                continue
            # By position where the key is an object, since a copy of `root` has other objects.
            here = (*path, name if isinstance(name, str) else place)
            if is_number or isinstance(value, Tensor | np.ndarray):
                if not (isinstance(value, Tensor) and is_lazy(value)):
                    yield here, value
            elif id(value) not in seen and not skip(value):
                seen.add(id(value))
                if isinstance(value, _CONTAINERS) or hasattr(value, "__dict__"):
                    queue.append((here, value))


def locate(root: Any, path: Path, like: Any) -> tuple[Any, Any] | None:
    """The container and name of the array at `path`, if one of the form of `like` is there."""
    value = root
    try:
        for step in path:
            container = _contents(value)
            by_position = isinstance(step, int) and isinstance(container, dict)
            name = list(container)[step] if by_position else step
            value = container[name]
    except (LookupError, TypeError):
        return None
    same_kind = isinstance(value, Tensor if isinstance(like, Tensor) else np.ndarray)
    return (container, name) if same_kind and value.shape == like.shape else None


def _contents(holder: Any) -> Any:
    return holder if isinstance(holder, _CONTAINERS) else vars(holder)


def replace_array(container: Any, name: Any, value: Any) -> None:
    """Rebind where possible: the old array may be a broadcast view, or be shared."""
    if isinstance(container, tuple) or isinstance(container[name], torch.nn.Parameter):
        with torch.no_grad():
            container[name][...] = value
    else:
        container[name] = value


def is_writable(array: Any) -> bool:
    if isinstance(array, Tensor):
        return 0 not in array.stride() and not array.requires_grad
    return bool(array.flags.writeable)


class SavedRows:
    """A copy of an object's per-row arrays, from which rows can be put back."""

    def __init__(
        self, root: Any, batch_size: torch.Size, skip: Callable[[Any], bool] = lambda _: False
    ) -> None:
        self._root = root
        self._saved = [
            (path, array, array.clone() if isinstance(array, Tensor) else array.copy())
            for path, array in find_arrays(root, batch_size, skip)
        ]

    def restore_except(self, rows: Tensor) -> None:
        """Put back every row outside the `(*B, 1)` mask `rows`."""
        for path, original, saved in self._saved:
            found = locate(self._root, path, saved)
            if found is None:
                continue
            container, name = found
            array = container[name]
            keep = align(rows, torch.Size(array.shape))
            if isinstance(array, Tensor):
                merged: Any = torch.where(keep.to(array.device), array, saved)
            else:
                merged = np.where(keep.cpu().numpy(), array, saved)
            # In place where the array was kept, so that its views and aliases stay true.
            if array is original and is_writable(array):
                array[...] = merged
            else:
                replace_array(container, name, merged)
