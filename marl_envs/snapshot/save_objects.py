"""Writes down an object's state as tensors and plain values. See specs/snapshots.md."""

from __future__ import annotations

import enum
import warnings
from collections import defaultdict
from collections.abc import Container, Mapping
from typing import Any

import numpy as np
import torch

from marl_envs.core.errors import InputError
from marl_envs.core.state import DeclaresState
from marl_envs.snapshot.aliases import overlapping, views_of
from marl_envs.snapshot.internals import is_our_env
from marl_envs.snapshot.libraries import DRAWING, holds_sprites, module_of
from marl_envs.snapshot.objects import (
    class_name,
    fixed_label,
    generator_state,
    items_of,
    kind_of,
    owner_of,
    roles_of,
    seed_sequence,
)
from marl_envs.snapshot.settings import details_of, settings_of

Node = dict[str, Any]
DEFAULTS: dict[str, Any] = {x.__name__: x for x in (bool, int, float, str, list, dict, set)}


def describe(
    objects: dict[str, Any],
    ignored: Container[str],
    backup: bool = False,
    left_out: Mapping[int, Container[str]] | None = None,
) -> list[Node]:
    """The mutable values under `objects`, breadth first. One that is reached twice is one node.

    A `backup` only undoes a load. Older snapshots left sprites out, and so it may too.
    `left_out` has further names to ignore, by the id of the object that has them.
    """
    found: list[tuple[Any, str]] = [(objects, "")]
    numbers, owners = {id(objects): 0}, dict[int, Any]()

    def encode(value: Any, path: str) -> Any:
        if isinstance(value, enum.Enum):
            return ["enum", type(value).__module__, class_name(value), value.name]
        if isinstance(value, np.generic) and value.dtype.kind in "biufU":
            return ["number", value.dtype.str, value.item()]
        if value is None or type(value) in (bool, int, float, str):
            return value
        if isinstance(value, torch.device | torch.dtype):
            return [type(value).__name__, str(value).removeprefix("torch.")]
        if isinstance(value, bytes):
            return ["bytes", value.hex()]
        if isinstance(value, np.ndarray) and value.dtype.kind in "SU":
            return ["text array", value.dtype.str, list(value.shape), value.tobytes().hex()]
        if id(value) not in numbers and (label := fixed_label(value)) is not None:
            return ["fixed", label]
        if backup and holds_sprites(type(value)):
            return ["fixed", DRAWING]
        if isinstance(value, tuple | frozenset):
            parts = sorted(value, key=repr) if isinstance(value, frozenset) else value
            items = [encode(part, f"{path}[{at}]") for at, part in enumerate(parts)]
            return ["tuple", type(value).__module__, class_name(value), items]
        if id(value) not in numbers:
            numbers[id(value)] = len(found)
            found.append((value, path))
        return ["node", numbers[id(value)]]

    nodes: list[Node] = []
    for value, path in found:  # grows as it is read
        node: Node = {"kind": kind_of(value), "path": path, "class": class_name(value)}
        if node["kind"] is None:
            raise InputError(
                f"The env can't be saved: {path} is a {class_name(value)}, whose state lies "
                "outside Python's attributes, tensors and NumPy arrays of numbers. In an env of "
                "your own, keep it in those; or, if it is no state, name it in "
                "declare_state(ignored=...)."
            )
        if is_our_env(value) and not (backup or _has_own_layer(value, objects)):
            warnings.warn(
                f"{path} is a marl_envs env inside another. Its clocks, flags and random streams "
                "are not saved or copied with the outer one, so use its own state_dict() too. In "
                "a class of your own, then name it in declare_state(ignored=...).",
                stacklevel=1,
            )
        if node["kind"] == "tensor":
            node.update(data=value.detach().to("cpu", copy=True), on_cpu=value.is_cpu)
        elif node["kind"] == "numpy":
            node["data"] = torch.from_numpy(value.copy())
        elif node["kind"] == "random":
            node["state"] = _plain(generator_state(value))
            if sequence := seed_sequence(value):
                node["sequence"] = _plain(sequence)
        else:
            if not isinstance(value, DeclaresState):  # Those are never made anew.
                node["module"] = module_of(type(value))
            owner = owners.get(id(value))
            names = (left_out or {}).get(id(value if owner is None else owner), ())
            items = [x for x in items_of(value, ignored, owner=owner) if x[0] not in names]
            owners.update({id(item): value for key, item in items if owner_of(value, key) is value})
            node["items"] = [
                [encode(key, path), encode(item, _path(node, key, at, item))]
                for at, (key, item) in enumerate(items)
            ]
            if isinstance(value, defaultdict):
                factory = value.default_factory
                node["default"] = next((k for k, x in DEFAULTS.items() if x is factory), None)
            if node["kind"] == "deque":
                node["maxlen"] = value.maxlen
            if node["kind"] == "object" and roles_of(value):
                node["settings"] = settings_of(value)
                if details := details_of(value):
                    node["details"] = details
        nodes.append(node)
    numbered = [at for at, node in enumerate(nodes) if "data" in node]
    for group in overlapping([found[at][0] for at in numbered]):
        members = [numbered[at] for at in group]
        views = views_of([found[at][0] for at in members])
        for at, (offset, strides) in zip(members, views, strict=True):
            nodes[at]["view"] = [members[0], offset, list(strides)]
    return nodes


def _has_own_layer(env: Any, objects: dict[str, Any]) -> bool:
    """Whether `env` is this layer's own, or one that its transforms wrap."""
    wrappers = [x.container for x in objects.get("transforms", ())]
    wrapped = [part for x in wrappers if x is not None for part in x.modules()]
    return any(env is x for x in (*objects.values(), *wrapped))


def _path(holder: Node, key: Any, at: int, item: Any) -> str:
    """For messages. The layer's own objects go by their class."""
    if not holder["path"]:
        return class_name(item) if kind_of(item) == "object" else str(key)
    shown = key if isinstance(key, str | int | tuple) else at
    return f"{holder['path']}.{key}" if holder["kind"] == "object" else f"{holder['path']}[{shown}]"


def _plain(state: Any) -> Any:
    if isinstance(state, dict):
        return {name: _plain(part) for name, part in state.items()}
    if isinstance(state, list | tuple | range):
        return (tuple if isinstance(state, tuple) else list)(map(_plain, state))
    return state.tolist() if isinstance(state, np.ndarray | np.generic) else state
