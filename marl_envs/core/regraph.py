"""Puts what `graph.describe` wrote down back into live objects, in place where it can."""

from __future__ import annotations

import enum
import random
import sys
from collections import deque
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from marl_envs.core.errors import InputError
from marl_envs.core.graph import DRAWING, Node, Skip, class_name, fixed_label, items_of, kind_of
from marl_envs.core.row_state import is_writable

_MISSING: Any = object()
_DTYPES = {name: x for name, x in vars(torch).items() if isinstance(x, torch.dtype)}


class Restorer:
    """Each saved node goes into the live object that the same path leads to, or into a new one.

    A subclass may adapt arrays and plain values on the way.
    """

    def __init__(
        self, nodes: list[Node], root: Any, skip: Skip, device: torch.device, constants: Any
    ) -> None:
        self.nodes, self._root, self._skip, self._device = nodes, root, skip, device
        self._live: dict[int, Any] = {0: root}
        self._claimed = {id(root), *map(id, constants)}
        self._unlike: list[tuple[Node, str]] = []
        self._targets: list[Any] = []

    def data(self, number: int, live: Any) -> Tensor:
        data: Tensor = self.nodes[number]["data"]
        return data

    def plain(self, saved: Any, live: Any, path: str) -> Any:
        return saved

    def run(self) -> None:
        if self.nodes[0]["class"] != class_name(self._root):
            raise InputError(
                f"The snapshot is of a {self.nodes[0]['class']}, not a {class_name(self._root)}."
            )
        paired = [self._paired_items(number, node) for number, node in enumerate(self.nodes)]
        classes = {class_name(live) for live in self._live.values()}
        for node, name in (pair for pair in self._unlike if pair[0]["class"] not in classes):
            raise InputError(
                f"The snapshot is of another env: {node['path']} is a {node['class']} there, and "
                f"a {name} here."
            )
        made = [self._target(number, node) for number, node in enumerate(self.nodes)]
        self._targets = [target for target, _ in made]
        contents = [
            [
                (self._decode(key, _MISSING, node), self._decode(item, live, node))
                for key, item, live in items
            ]
            for node, items in zip(self.nodes, paired, strict=True)
        ]
        for node, (target, data), items in zip(self.nodes, made, contents, strict=True):
            _fill(node, target, data, items)

    def _paired_items(self, number: int, node: Node) -> list[tuple[Any, Any, Any]]:
        holder = self._live.get(number, _MISSING)
        own = {} if holder is _MISSING or "items" not in node else dict(items_of(holder))
        in_order, paired = list(own.values()), []
        for at, (key, item) in enumerate(node.get("items", ())):
            by_position = in_order[at] if at < len(in_order) else _MISSING
            live = by_position if isinstance(key, list) else own.get(key, _MISSING)
            self._pair(item, live)
            paired.append((key, item, live))
        return paired

    def _pair(self, saved: Any, live: Any) -> None:
        if isinstance(saved, list) and saved[0] == "tuple":
            for part, own in zip(saved[3], _parts(live, len(saved[3])), strict=True):
                self._pair(part, own)
        elif isinstance(saved, list) and saved[0] == "node" and saved[1] not in self._live:
            node = self.nodes[saved[1]]
            alike = (kind_of(live), class_name(live)) == (node["kind"], node["class"])
            if not alike and node["kind"] == "object" == kind_of(live) and live is not _MISSING:
                self._unlike.append((node, class_name(live)))
            if alike and id(live) not in self._claimed and fixed_label(live, self._skip) is None:
                self._live[saved[1]] = live
                self._claimed.add(id(live))

    def _target(self, number: int, node: Node) -> tuple[Any, Any]:
        live, kind = self._live.get(number, _MISSING), node["kind"]
        if kind in ("tensor", "numpy"):
            data: Any = self.data(number, None if live is _MISSING else live)
            data = (
                data.numpy()
                if kind == "numpy"
                else data.to("cpu" if node["on_cpu"] else self._device)
            )
            fits = live is not _MISSING and (live.shape, live.dtype) == (data.shape, data.dtype)
            if fits and (is_writable(live) or isinstance(live, torch.nn.Parameter)):
                return live, data
            return (data.copy() if kind == "numpy" else data.clone()), None
        return (self._new(node) if live is _MISSING else live), None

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
        if kind != "object" and name in ("dict", "OrderedDict", "_StringOnlyDict", "list", "set"):
            return _find_class(node["module"], name, (dict, list, set), node)()
        # Only classes of the packages that the env is made of, and none of their code is run.
        packages = {type(x).__module__.partition(".")[0] for x in self._live.values()}
        packages.add("tensordict")
        if kind != "object" or node["module"].partition(".")[0] not in packages:
            raise _cannot_rebuild(node)
        return object.__new__(_find_class(node["module"], name, object, node))

    def _decode(self, saved: Any, live: Any, node: Node) -> Any:
        if not isinstance(saved, list):
            return saved if live is _MISSING else self.plain(saved, live, node["path"])
        tag, *rest = saved
        if tag == "node":
            return self._targets[rest[0]]
        if tag == "number":
            return np.dtype(rest[0]).type(rest[1])
        if tag == "bytes":
            return bytes.fromhex(rest[0])
        if tag == "device":  # The loading env may be on another.
            return live if isinstance(live, torch.device) else torch.device(rest[0])
        if tag == "dtype":
            return _DTYPES[rest[0]]
        if saved == ["fixed", DRAWING]:
            return None if live is _MISSING else live
        if tag == "fixed":
            if live is _MISSING or (rest[0] and fixed_label(live, self._skip) != rest[0]):
                raise _cannot_rebuild(node)
            return live
        bases = enum.Enum if tag == "enum" else (tuple, frozenset)
        module, name = rest[:2]
        kind = type(live) if class_name(live) == name else _find_class(module, name, bases, node)
        if tag == "enum":
            return kind[rest[2]]
        pairs = zip(rest[2], _parts(live, len(rest[2])), strict=True)
        parts = [self._decode(part, own, node) for part, own in pairs]
        return kind(*parts) if hasattr(kind, "_fields") else kind(parts)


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


def _fill(node: Node, target: Any, data: Any, items: list[tuple[Any, Any]]) -> None:
    kind = node["kind"]
    if kind == "random":
        _set_generator(target, node["state"])
    elif kind == "object":
        for name in dict(items_of(target)).keys() - dict(items).keys():
            del vars(target)[name]
        vars(target).update(items)
    elif "items" in node:
        target.clear()
        values = [item for _, item in items]
        add = target.extend if kind in ("list", "deque") else target.update
        add(items if kind == "dict" else values)
    elif data is not None:
        with torch.no_grad():
            target[...] = data


def _set_generator(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)
