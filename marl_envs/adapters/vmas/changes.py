"""Notices when anyone but the simulation has changed one of VMAS's own scenarios."""

from __future__ import annotations

from copy import deepcopy
from functools import cache
from operator import getitem, is_
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from marl_envs.adapters.vmas.catalogue import scenario_files
from marl_envs.adapters.vmas.rows import is_entity_state
from marl_envs.snapshot.internals import writes_to
from marl_envs.snapshot.row_arrays import walk

_GONE = object()


def shipped_name(scenario: Any) -> str | None:
    """The name of one of VMAS's own scenarios, if nobody has replaced its methods."""
    kind = type(scenario)
    replaced = vars(scenario).keys() - {"reward"}
    if any(callable(getattr(kind, name, None)) for name in replaced):
        return None
    methods = [x for name, x in vars(kind).items() if name != "reward" and _is_method(x)]
    files = {getattr(getattr(method, "__code__", None), "co_filename", "") for method in methods}
    return _shipped_in(files.pop()) if len(files) == 1 else None


@cache  # Each reset asks, and resolving a path goes to the file system.
def _shipped_in(filename: str) -> str | None:
    file = Path(filename).resolve()
    return file.stem if scenario_files().get(file.stem) == file else None


def is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(is_plain, value))
    return isinstance(value, int | float | str)


def plain_attributes(scenario: Any) -> dict[str, Any]:
    return {name: deepcopy(value) for name, value in vars(scenario).items() if is_plain(value)}


class Watch:
    """Looks at every place under a scenario, but for those that the simulation is seen to write.

    Moving an entity is no change. Nor is a new plain value on the scenario itself, which the
    shortcuts follow.
    """

    def __init__(self, scenario: Any) -> None:
        self._scenario, self._own, self._changed = scenario, vars(scenario), False
        plain = {name for name, value in self._own.items() if is_plain(value)}
        found = [
            x for x in walk(scenario, is_entity_state) if len(x[0]) < 2 or x[0][0] not in plain
        ]
        # VMAS's viewer makes an entity's `_render` when it first draws it.
        self._places = [(holder, name) for _, holder, name, _ in found if name != "_render"]
        holders = [holder for holder, _ in self._places if holder is not self._own]
        holders += [x for *_, x in found if isinstance(x, list | dict) and not x]
        self._holders = list({id(holder): holder for holder in holders}.values())
        self._record()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the scenario has other objects to watch."""
        return type(self), (self._scenario,), {"_changed": self.has_changed()}

    def has_changed(self) -> bool:
        if self._changed or self._is_as_recorded():
            return self._changed
        names = self._own.keys() - self._names - {"reward"}
        self._changed = (
            self._sizes != list(map(len, self._holders))
            or not all(is_plain(self._own[name]) for name in names)
            or any(not self._is_a_setting(at) for at in self._changed_places())
        )
        self._record()
        return self._changed

    def accept(self) -> None:
        """Take what has changed as the simulation's doing."""
        if not self._is_as_recorded():
            own = set(self._changed_places())
            self._places = [place for at, place in enumerate(self._places) if at not in own]
            self._record()

    def _record(self) -> None:
        self._places = [place for place in self._places if _value(*place) is not _GONE]
        self._containers, self._keys = ([x[part] for x in self._places] for part in (0, 1))
        self._values = list(map(getitem, self._containers, self._keys))
        self._stamps = list(map(_stamp, self._values))
        self._tensors: list[Any] = [x for x in self._values if isinstance(x, Tensor)]
        self._arrays = [x for x in self._values if isinstance(x, np.ndarray)]
        self._contents = self._contents_now()
        self._sizes, self._names = list(map(len, self._holders)), set(self._own)

    def _contents_now(self) -> list[Any]:
        return [*map(writes_to, self._tensors), *map(_stamp, self._arrays)]

    def _is_as_recorded(self) -> bool:
        """The quick look, which comes before and after every step."""
        return (
            self._names == self._own.keys()
            and self._sizes == list(map(len, self._holders))
            and self._contents == self._contents_now()
            and self._has_same_objects()
        )

    def _has_same_objects(self) -> bool:
        try:
            return all(map(is_, map(getitem, self._containers, self._keys), self._values))
        except LookupError:
            return False

    def _changed_places(self) -> list[int]:
        now = (_value(*place) for place in self._places)
        each = enumerate(zip(now, self._values, self._stamps, strict=True))
        return [at for at, (x, old, stamp) in each if x is not old or _stamp(x) != stamp]

    def _is_a_setting(self, at: int) -> bool:
        (holder, name), old = self._places[at], self._values[at]
        new = _value(holder, name)
        plain = is_plain(old) and is_plain(new)
        return (holder is self._own and (plain or name == "reward")) or (plain and old == new)


def _is_method(value: Any) -> bool:
    return callable(value) and not isinstance(value, type | staticmethod)


def _value(holder: Any, name: Any) -> Any:
    try:
        return holder[name]
    except LookupError:
        return _GONE


def _stamp(value: Any) -> Any:
    if isinstance(value, Tensor):
        return writes_to(value)
    return value.tobytes() if isinstance(value, np.ndarray) else None
