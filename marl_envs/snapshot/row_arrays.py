"""Finds the per-row arrays that an object holds, to keep or replace some rows of them."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from types import MappingProxyType
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor
from torch.nn.parameter import is_lazy

from marl_envs.core.alignment import align
from marl_envs.core.errors import ContractError
from marl_envs.core.internals import where
from marl_envs.core.state import DeclaresState, Role, declared_roles
from marl_envs.snapshot import aliases
from marl_envs.snapshot.objects import STATE, contents_of, has_places, items_of, owner_of

Path = tuple[Any, ...]
Skip = Callable[[Any], bool]

_LONG = 256  # entries


def _nothing(value: Any) -> bool:
    return False


def find_arrays(root: Any, size: torch.Size, skip: Skip = _nothing) -> Iterator[tuple[Path, Any]]:
    """Each array under `root` whose shape starts with `size`, and the way to it."""
    for path, _, _, value in walk(root, skip):
        if _is_array(value) and value.shape[: len(size)] == size:
            yield path, value


def find_values(root: Any, skip: Skip) -> Iterator[tuple[Path, Any]]:
    """Each array and number under `root`, and the way to it."""
    for path, _, _, value in walk(root, skip, STATE):
        if _is_array(value) or isinstance(value, int | float | np.number):
            yield path, value


def walk(
    root: Any, skip: Skip, wanted: tuple[Role, ...] = ("per_row",)
) -> Iterator[tuple[Path, Any, Any, Any]]:
    """All under `root` that may have a `wanted` role: its path, container and name, and itself."""
    seen = {id(root)}
    queue: deque[tuple[Path, Any, Any]] = deque([((), root, None)])
    while queue:
        path, holder, owner = queue.popleft()
        container = contents_of(holder, by_key=True)
        items = items_of(holder, wanted=wanted, by_key=True, owner=owner)
        for place, (name, value) in enumerate(items):
            # By position where the key is an object, since a copy of `root` has other objects.
            here = (*path, name if isinstance(name, str) else place)
            yield here, container, name, value
            if has_places(value) and id(value) not in seen and not skip(value):
                seen.add(id(value))
                queue.append((here, value, owner_of(holder, name)))


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) or (isinstance(value, Tensor) and not is_lazy(value))


def locate(root: Any, path: Path, like: Any) -> tuple[Any, Any] | None:
    """The container and name of the array at `path`, if one of the form of `like` is there."""
    value = root
    try:
        for step in path:
            container = contents_of(value, by_key=True)
            by_position = isinstance(step, int) and hasattr(container, "keys")
            name = list(container)[step] if by_position else step
            value = container[name]
    except (LookupError, TypeError):
        return None
    same_kind = isinstance(value, Tensor if isinstance(like, Tensor) else np.ndarray)
    return (container, name) if same_kind and value.shape == like.shape else None


def can_rebind(container: Any, name: Any) -> bool:
    is_locked = isinstance(container, TensorDictBase) and container.is_locked
    is_fixed = is_locked or isinstance(container, tuple | MappingProxyType)
    return not (is_fixed or isinstance(container[name], torch.nn.Parameter))


def replace_array(container: Any, name: Any, value: Any) -> None:
    """Rebind where possible: the old array may be a broadcast view, or be shared."""
    if can_rebind(container, name):
        container[name] = value
    else:
        with torch.no_grad():
            container[name][...] = value


class RowArrays:
    """An object's per-row arrays. They are looked for again only when its outline has changed."""

    def __init__(self, root: Any, size: torch.Size) -> None:
        self._root, self._size = root, size
        self._places: list[tuple[Path, Any, Any]] = []  # of every array, per row or not
        self._outlines: list[tuple[Any, list[type] | int]] = []
        self._links: list[tuple[Any, Any, Any]] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._root, self._size)

    def saved(self) -> SavedRows:
        if not self._is_current():
            self._look()
        size, arrays = self._size, ((path, x[name]) for path, x, name in self._places)
        return SavedRows(self._root, [x for x in arrays if x[1].shape[: len(size)] == size])

    def _is_current(self) -> bool:
        try:
            return (
                bool(self._outlines)
                and all(_outline(x, type(old) is int) == old for x, old in self._outlines)
                and all(container[name] is value for container, name, value in self._links)
            )
        except LookupError:
            return False

    def _look(self) -> None:
        root, size, found = self._root, self._size, list(walk(self._root, _nothing))
        places = [(path, x, name) for path, x, name, value in found if _is_array(value)]
        roles = declared_roles(root) if isinstance(root, DeclaresState) else {}
        leading: set[Path] = {()}  # the ways to per-row arrays
        for path, container, name in places:
            if container[name].shape[: len(size)] == size:
                leading.update(path[:end] for end in range(len(path)))
            elif roles.get(path[0]) == "per_row":
                raise ContractError(
                    f"{'.'.join(map(str, path))} is declared as per_row, so its shape must start "
                    f"with {tuple(size)}; it is {tuple(container[name].shape)}."
                )
        with_arrays = {path[0] for path, _, _ in places}
        for path, _, _, value in found:
            unfrozen = isinstance(value, int | float | np.number) and path[0] not in with_arrays
            if unfrozen and roles.get(path[0]) == "per_row":
                raise ContractError(
                    f"{path[0]} is declared as per_row, but holds plain numbers, which would move "
                    f"in a frozen row. Make it a tensor whose shape starts with {tuple(size)}."
                )
        # Of a long container with no rows in it, such as a data set, only the length is watched.
        closed: set[Path] = set()
        own = contents_of(root, by_key=True)
        self._outlines, self._links = [(own, _outline(own, False))], []
        for path, container, name, value in found:
            if path[:-1] in closed:
                closed.add(path)
            elif has_places(value):
                contents = contents_of(value, by_key=True)
                if path not in leading and _outline(contents, True) > _LONG:
                    closed.add(path)
                self._links.append((container, name, value))
                self._outlines.append((contents, _outline(contents, path in closed)))
        self._places = [place for place in places if place[0] not in closed]


def _outline(container: Any, length_only: bool) -> Any:
    values = container.values() if hasattr(container, "values") else container
    if length_only:
        return len(list(values) if isinstance(container, TensorDictBase) else container)
    return list(map(type, values))


class SavedRows:
    """A copy of some per-row arrays of an object, from which rows can be put back."""

    def __init__(self, root: Any, found: Iterable[tuple[Path, Any]]) -> None:
        self._root = root
        self.copies = [(path, x, aliases.copy_of(x)) for path, x in found]

    def changed_rows(self, like: Tensor) -> Tensor:
        """The rows in which any array differs from its copy, as a mask of the form of `like`."""
        changed = torch.zeros_like(like)
        for _, _, array, _, saved in self._now():
            differs = torch.as_tensor((array != saved) & (saved == saved))
            changed |= align(differs, like.shape).to(like.device)
        return changed

    def restore_except(self, rows: Tensor) -> None:
        """Put back every row outside the `(*B, 1)` mask `rows`. Views and aliases stay true."""
        entries = list(self._now())
        if not entries:
            return
        containers, names, arrays, originals, copies = zip(*entries, strict=True)
        results = [_merged(rows, *pair) for pair in zip(arrays, copies, strict=True)]
        # A new array may be another's, such as a constant, so only the old ones are written to.
        kept = [x is y for x, y in zip(arrays, originals, strict=True)]
        alone = set(range(len(arrays)))
        for group in aliases.overlapping(arrays):
            alone.difference_update(group)
            own, values = [arrays[at] for at in group], [results[at] for at in group]
            if any(kept[at] for at in group):
                values = aliases.written(own, values)
            else:
                values = aliases.laid_out(values, aliases.views_of(own))
            firsts: dict[int, Any] = {}
            for at, value in zip(group, values, strict=True):
                first = firsts.setdefault(id(arrays[at]), value)
                results[at] = (
                    first if first is value or aliases.same_values(first, value) else value
                )
        for at, array in enumerate(arrays):
            if at in alone and kept[at] and aliases.is_writable(array):
                array[...] = results[at]
            elif results[at] is not array:
                replace_array(containers[at], names[at], results[at])

    def _now(self) -> Iterator[tuple[Any, Any, Any, Any, Any]]:
        for path, original, saved in self.copies:
            if (found := locate(self._root, path, saved)) is not None:
                yield found[0], found[1], found[0][found[1]], original, saved


def save_rows(root: Any, size: torch.Size, skip: Skip = _nothing) -> SavedRows:
    return SavedRows(root, find_arrays(root, size, skip))


def save_declared_rows(root: DeclaresState, size: torch.Size) -> SavedRows | None:
    """Only the attributes that are declared as per row; None if there are none."""
    names = {name for name, role in declared_roles(root).items() if role == "per_row"}
    if not names:
        return None
    found = find_arrays(root, size)
    return SavedRows(root, (x for x in found if _attribute(root, x[0]) in names))


def _attribute(root: Any, path: Path) -> Any:
    """The name under which `root` was given what `path` leads to."""
    return path[0] if owner_of(root, path[0]) is None else path[1]


def _merged(rows: Tensor, array: Any, saved: Any) -> Any:
    keep = align(rows, torch.Size(array.shape))
    if isinstance(array, Tensor):
        return where(keep.to(array.device), array, saved)
    return np.where(keep.cpu().numpy(), array, saved)
