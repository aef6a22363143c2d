"""Puts what `save_objects` wrote down back into live objects, in place where it can."""

from __future__ import annotations

import enum
import random
import sys
import warnings
from collections import defaultdict, deque
from collections.abc import Container
from copy import copy
from functools import cached_property, reduce
from inspect import getattr_static
from typing import Any

import numpy as np
import torch
from torch import Tensor

from marl_envs.core.errors import InputError
from marl_envs.core.state import DeclaresState
from marl_envs.snapshot import aliases
from marl_envs.snapshot.constants import is_as_saved, is_frozen, parts_of
from marl_envs.snapshot.libraries import DRAWING, container_kind, holds_sprites, module_of
from marl_envs.snapshot.objects import (
    class_name,
    fixed_label,
    items_of,
    kind_of,
    owner_of,
    refill,
    roles_of,
    set_generator,
)
from marl_envs.snapshot.row_arrays import find_arrays
from marl_envs.snapshot.save_objects import DEFAULTS, Node
from marl_envs.snapshot.settings import (
    details_of,
    plain_settings,
    require_same,
    settings_of,
    warn_of_other_details,
)

Item = tuple[Any, Any, Any, bool]  # a saved key and value, the live value, and whether it is shared
_MISSING: Any = object()
_BARE_CONTAINERS = "dict", "OrderedDict", "Counter", "_StringOnlyDict", "list", "set"
_DTYPES = {name: x for name, x in vars(torch).items() if isinstance(x, torch.dtype)}


class Restorer:
    """Each saved node goes into the live object that the same path leads to, or into a new one.

    A subclass may adapt arrays and plain values on the way.
    """

    def __init__(
        self,
        nodes: list[Node],
        objects: dict[str, Any],
        ignored: Container[str],
        device: torch.device,
        constants: list[Any],
    ) -> None:
        self.nodes, self._ignored, self._device = nodes, ignored, device
        self._constants = list(constants)  # arrays that must not be written to
        self._settings: set[int] = set()  # likewise, the ids of containers and dataclasses
        self._live: dict[int, Any] = {0: objects}
        self._claimed = {id(objects)}
        self._reached, self._is_reached = [0], {0}
        self._owners: dict[int, Any] = {}  # of the dicts in which torch keeps their attributes
        self.shared: set[int] = set()  # nodes under attributes that are declared as shared
        self._unlike: list[tuple[Node, str]] = []
        self._targets: dict[int, Any] = {}

    def data(self, number: int, live: Any) -> Tensor:
        data: Tensor = self.nodes[number]["data"]
        return data

    def views(self, numbers: list[int], values: list[Any]) -> list[aliases.View] | None:
        """How the arrays of one group lie in their memory."""
        return [(self.nodes[at]["view"][1], tuple(self.nodes[at]["view"][2])) for at in numbers]

    def plain(self, saved: Any, live: Any, path: str, is_shared: bool) -> Any:
        return saved

    def run(self) -> None:
        paired = {at: self._paired_items(at) for at in self._reached}  # It grows as it is read.
        classes = {class_name(live) for live in self._live.values()}
        for node, name in (pair for pair in self._unlike if pair[0]["class"] not in classes):
            place = "" if node["path"] == node["class"] else f" at {node['path']}"
            raise InputError(f"The snapshot is of a {node['class']}, not a {name}{place}.")
        for at in paired:
            if "data" not in self.nodes[at]:
                live = self._live.get(at, _MISSING)
                self._targets[at] = self._new(self.nodes[at]) if live is _MISSING else live
        with torch.no_grad():
            self._restore_arrays([at for at in paired if "data" in self.nodes[at]])
        # What hashes by its values must have them before it goes into a set, or becomes a key.
        for at in reversed(list(paired)):
            hashing: object = type(self._targets[at]).__hash__
            if hashing not in (None, object.__hash__) and self.nodes[at]["kind"] == "object":
                _fill(self.nodes[at], self._targets[at], self._decoded(at, paired.pop(at)), False)
        contents = {at: self._decoded(at, items) for at, items in paired.items()}
        for at, items in contents.items():
            _fill(self.nodes[at], self._targets[at], items, at in self._owners)

    def _decoded(self, number: int, items: list[Item]) -> list[tuple[Any, Any]]:
        node = self.nodes[number]
        return [
            (self._decode(key, _MISSING, node, False), self._decode(item, live, node, is_shared))
            for key, item, live, is_shared in items
        ]

    def _paired_items(self, number: int) -> list[Item]:
        node, holder = self.nodes[number], self._live.get(number, _MISSING)
        own = {} if holder is _MISSING or "items" not in node else dict(items_of(holder))
        in_order, paired, roles = list(own.values()), [], roles_of(holder)
        items = self._state_items(node, holder)
        if isinstance(owner := self._owners.get(number), DeclaresState):
            roles, items = roles_of(owner), list(items_of(dict(items), self._ignored, owner=owner))
        for at, (key, item) in enumerate(items):
            by_position = in_order[at] if at < len(in_order) else _MISSING
            live = by_position if isinstance(key, list) else own.get(key, _MISSING)
            is_shared = (bool(roles) and roles.get(key) == "shared") or number in self.shared
            self._pair(key, _MISSING, False)
            self._pair(item, live, is_shared)
            if owner_of(holder, key) is not None:
                self._owners[item[1]] = holder
            paired.append((key, item, live, is_shared))
        return paired

    def _state_items(self, node: Node, holder: Any) -> list[Any]:
        """The node's items without what the live object declares as no state. Checks settings."""
        if node["kind"] != "object":
            return list(node.get("items", ()))
        roles, items, saved = roles_of(holder), [], dict(node.get("settings", {}))
        for name, item in node["items"]:
            role = "ignored" if name in self._ignored else roles.get(name)
            if role == "settings" and not isinstance(item, list):
                saved.update(plain_settings({name: item}))
            elif role != "ignored" and not (
                role == "settings" and isinstance(holder, DeclaresState)
            ):
                items.append((name, item))
        if roles:
            require_same(saved, settings_of(holder), node["class"])
            warn_of_other_details(node.get("details", {}), details_of(holder), node["class"])
            fixed = [getattr(holder, x) for x, role in roles.items() if role == "settings"]
            self._constants += [array for _, array in find_arrays(fixed, torch.Size())]
            self._settings.update(map(id, parts_of(fixed)))
        return items

    def _pair(self, saved: Any, live: Any, shared: bool) -> None:
        if isinstance(saved, list) and saved[0] == "tuple":
            for part, own in zip(saved[3], _parts(live, len(saved[3])), strict=True):
                self._pair(part, own, shared)
        elif isinstance(saved, list) and saved[0] == "node" and saved[1] not in self._live:
            node = self.nodes[saved[1]]
            if saved[1] not in self._is_reached:
                self._is_reached.add(saved[1])
                self._reached.append(saved[1])
                self.shared.update([saved[1]] * shared)
            alike = (kind_of(live), class_name(live)) == (node["kind"], node["class"])
            if not alike and node["kind"] == "object" == kind_of(live) and live is not _MISSING:
                self._unlike.append((node, class_name(live)))
            if alike and id(live) not in self._claimed and fixed_label(live) is None:
                is_constant = is_frozen(live) or id(live) in self._settings
                if is_constant and not is_as_saved(live, self.nodes, saved[1], self._ignored):
                    live = copy(live)
                self._live[saved[1]] = live
                self._claimed.add(id(live))

    def _restore_arrays(self, numbers: list[int]) -> None:
        """In place only where the live arrays share memory just as the saved ones did."""
        values = {at: self._value(at) for at in numbers}
        lives = {at: self._live[at] for at in numbers if at in self._live}
        order = [*lives, *[-1] * len(self._constants)]
        shared_with = {at: [at] for at in lives}
        for group in aliases.overlapping([*lives.values(), *self._constants]):
            shared_with.update({order[x]: sorted(order[y] for y in group) for x in group})
        groups: dict[int, list[int]] = {}
        for at in sorted(numbers):
            view = self.nodes[at].get("view")
            groups.setdefault(view[0] if view else at, []).append(at)
        for group in groups.values():
            own, first = [values[at] for at in group], group[0]
            fits = all(at in lives and _form(lives[at]) == _form(values[at]) for at in group)
            # Format 1 doesn't say which arrays shared memory.
            unknown = self.nodes[first].get("view", ()) is None
            fits = fits and (
                shared_with[first] == group or (unknown and shared_with[first][0] >= 0)
            )
            if len(group) > 1:
                views, arrays = self.views(group, own), [lives.get(at) for at in group]
                if fits and views in (None, aliases.views_of(arrays)):
                    own = aliases.written(arrays, own)
                else:
                    own = aliases.laid_out(own, views) if views else list(map(aliases.copy_of, own))
            elif fits and (
                aliases.is_writable(lives[first]) or isinstance(lives[first], torch.nn.Parameter)
            ):
                lives[first][...] = own[0]
                own = [lives[first]]
            else:
                own = [aliases.copy_of(own[0])]
            self._targets.update(zip(group, own, strict=True))

    def _value(self, number: int) -> Any:
        node, data = self.nodes[number], self.data(number, self._live.get(number))
        if node["kind"] == "numpy":
            return data.numpy()
        if number in self._live:  # An env saved on the CPU can't say what belongs on a GPU.
            return data.to(self._live[number].device)
        return data.to("cpu" if node["on_cpu"] else self._device)

    def _new(self, node: Node) -> Any:
        kind, name = node["kind"], node["class"]
        if kind == "random":
            if isinstance(node["state"], Tensor):
                return torch.Generator("cpu" if len(node["state"]) > 64 else self._device)
            if name == "Generator":
                bits = node["state"]["bit_generator"]
                return np.random.Generator(
                    _find_class("numpy.random", bits, np.random.BitGenerator, node)()
                )
            return np.random.RandomState() if name == "RandomState" else random.Random()
        if kind == "deque":
            return deque(maxlen=node["maxlen"])
        if name == "defaultdict" and node.get("default"):
            return defaultdict(DEFAULTS[node["default"]])
        if kind != "object" and name in _BARE_CONTAINERS:
            return _find_class(node["module"], name, (dict, list, set), node)()
        if kind == "list" and node["module"].partition(".")[0] == "pygame":
            vector: Any = _find_class(node["module"], name, object, node)
            if container_kind(vector):
                return vector(*[0] * len(node["items"]))
        # Only classes of the packages that the env is made of, and none of their code is run.
        packages = {module_of(type(x)).partition(".")[0] for x in self._live.values()}
        packages.add("tensordict")
        if kind != "object" or node.get("module", "").partition(".")[0] not in packages:
            raise _cannot_rebuild(node)
        return object.__new__(_find_class(node["module"], name, object, node))

    def _decode(self, saved: Any, live: Any, node: Node, is_shared: bool) -> Any:
        if not isinstance(saved, list):
            return self.plain(saved, live, node["path"], is_shared)
        tag, *rest = saved
        if tag == "node":
            return self._targets[rest[0]]
        if tag == "number":
            return self.plain(np.dtype(rest[0]).type(rest[1]), live, node["path"], True)
        if tag == "bytes":
            return bytes.fromhex(rest[0])
        if tag == "text array":
            return np.frombuffer(bytearray.fromhex(rest[2]), rest[0]).reshape(rest[1])
        if tag == "device":  # The loading env may be on another.
            return live if isinstance(live, torch.device) else torch.device(rest[0])
        if tag == "dtype":
            return _DTYPES[rest[0]]
        if tag == "fixed" and (container_kind(live.__class__) or holds_sprites(live.__class__)):
            warnings.warn(
                f"The snapshot is of an earlier release, which left out a {class_name(live)} in "
                f"{node['path']}. If the run depends on that, it won't go on as it did.",
                stacklevel=1,
            )
        if saved == ["fixed", DRAWING]:
            return None if live is _MISSING else live
        if tag == "fixed":
            if live is _MISSING or (rest[0] and fixed_label(live) != rest[0]):
                raise _cannot_rebuild(node)
            return live
        bases = enum.Enum if tag == "enum" else (tuple, frozenset)
        module, name = rest[:2]
        kind = type(live) if class_name(live) == name else _find_class(module, name, bases, node)
        if tag == "enum":
            return kind[rest[2]]
        pairs = zip(rest[2], _parts(live, len(rest[2])), strict=True)
        parts = [self._decode(part, own, node, is_shared) for part, own in pairs]
        whole = kind(*parts) if hasattr(kind, "_fields") else kind(parts)
        return self.plain(whole, live, node["path"], True)


def _form(array: Any) -> tuple[Any, ...]:
    return tuple(array.shape), array.dtype


def _parts(live: Any, count: int) -> Any:
    return live if isinstance(live, tuple) and len(live) == count else [_MISSING] * count


def _find_class(module: str, name: str, bases: Any, node: Node) -> Any:
    """Among the modules that are loaded already; a snapshot imports nothing."""
    found = reduce(lambda x, part: getattr(x, part, None), name.split("."), sys.modules.get(module))
    if not isinstance(found, type) or not issubclass(found, bases):
        raise _cannot_rebuild(node)
    return found


def _cannot_rebuild(node: Node) -> InputError:
    return InputError(
        f"The snapshot's {node['path']} holds an object that this env lacks and that can't be "
        "rebuilt. Load it into an env that was made with the same arguments, and has been reset."
    )


def _fill(node: Node, target: Any, items: list[tuple[Any, Any]], are_attributes: bool) -> None:
    """Attributes that the snapshot lacks stay, but for caches: a later class may need them."""
    kind = node["kind"]
    if kind == "random":
        set_generator(target, node["state"], node.get("sequence"))
    elif kind == "object":
        for name, _ in list(items_of(target)):
            if isinstance(getattr_static(type(target), name, None), cached_property):
                del vars(target)[name]
        vars(target).update(items)
    elif kind == "dict":
        if not are_attributes:
            target.clear()
        target.update(dict(items))  # A Counter would count the pairs.
    elif "items" in node:
        refill(target, [item for _, item in items])
