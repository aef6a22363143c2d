"""Writes down an object's state as tensors and plain values. See specs/snapshots.md."""

from __future__ import annotations

import enum
import functools
import logging
import pathlib
import random
import re
import threading
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from multiprocessing import synchronize
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torchrl.data import TensorSpec

from marl_envs.core import internals
from marl_envs.core.errors import InputError

Node = dict[str, Any]
Skip = Callable[[Any], bool]

GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_CODE = (type, types.FunctionType, types.MethodType, types.BuiltinFunctionType, types.ModuleType)
_SETTINGS = (
    functools.partial,
    weakref.ref,
    logging.Logger,
    re.Pattern,
    pathlib.PurePath,
    TensorSpec,
    synchronize.SemLock,
    type(threading.Lock()),
    type(threading.RLock()),
)
_BY_REPR = (np.dtype, slice, range)
DRAWING = "drawing"  # the label of a surface or the like, which an env may make only when it draws
_ELSEWHERE = {"concurrent", "multiprocessing", "queue", "ray", "socket", "subprocess", "threading"}


class _Plain:
    pass


def class_name(value: Any) -> str:
    return str(type(value).__qualname__)


def fixed_label(value: Any, skip: Skip) -> str | None:
    """For what is part of the program and not of its state: a label to recognise it by."""
    if isinstance(value, _BY_REPR):
        return repr(value)
    if isinstance(value, _CODE):
        return str(getattr(value, "__qualname__", "module"))
    package = type(value).__module__.partition(".")[0]
    if package in ("pygame", "pyglet"):
        return DRAWING
    lazy = isinstance(value, Tensor) and is_lazy(value)
    if isinstance(value, _SETTINGS) or package == "numba" or lazy or skip(value):
        return ""
    return None


def kind_of(value: Any) -> str | None:
    """The kind of node for a mutable value; None if its state can't be seen."""
    if isinstance(value, np.ndarray):
        return "numpy" if value.dtype.kind in "biufc" else None
    for kind, classes in (
        ("tensor", Tensor),
        ("dict", dict),
        ("list", list),
        ("deque", deque),
        ("set", set),
        ("random", GENERATORS),
    ):
        if isinstance(value, classes):
            return kind
    # A larger instance has slots, or fields in C.
    plain = hasattr(value, "__dict__") and type(value).__basicsize__ <= _Plain.__basicsize__
    return (
        "object" if plain and type(value).__module__.partition(".")[0] not in _ELSEWHERE else None
    )


def items_of(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, dict):
        return value.items()
    if isinstance(value, list | deque | set):
        return enumerate(sorted(value, key=repr) if isinstance(value, set) else value)
    return [
        (name, x) for name, x in vars(value).items() if not internals.is_bookkeeping(value, name)
    ]


def describe(root: Any, skip: Skip) -> list[Node]:
    """The mutable objects under `root`, breadth first. One that is reached twice is one node."""
    found: list[tuple[Any, str]] = [(root, class_name(root))]
    numbers = {id(root): 0}

    def encode(value: Any, path: str) -> Any:
        if isinstance(value, enum.Enum):
            return ["enum", type(value).__module__, class_name(value), value.name]
        if isinstance(value, np.generic) and value.dtype.kind in "biuf":
            return ["number", value.dtype.str, value.item()]
        if value is None or type(value) in (bool, int, float, str):
            return value
        if isinstance(value, torch.device | torch.dtype):
            return [type(value).__name__, str(value).removeprefix("torch.")]
        if isinstance(value, bytes):
            return ["bytes", value.hex()]
        if id(value) not in numbers and (label := fixed_label(value, skip)) is not None:
            return ["fixed", label]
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
                "outside Python's attributes, tensors and NumPy arrays."
            )
        if node["kind"] == "tensor":
            node.update(data=value.detach().to("cpu", copy=True), on_cpu=value.is_cpu)
        elif node["kind"] == "numpy":
            node["data"] = torch.from_numpy(value.copy())
        elif node["kind"] == "random":
            node["state"] = _generator_state(value)
        else:
            step = "{}.{}" if node["kind"] == "object" else "{}[{}]"
            node["module"] = type(value).__module__
            node["items"] = [
                [encode(key, path), encode(item, step.format(path, _shown(key, at)))]
                for at, (key, item) in enumerate(items_of(value))
            ]
            if node["kind"] == "deque":
                node["maxlen"] = value.maxlen
        nodes.append(node)
    return nodes


def _shown(key: Any, at: int) -> Any:
    return key if isinstance(key, str | int | tuple) else at


def _generator_state(generator: Any) -> Any:
    def plain(state: Any) -> Any:
        if isinstance(state, dict):
            return {name: plain(part) for name, part in state.items()}
        return state.tolist() if isinstance(state, np.ndarray) else state

    if isinstance(generator, np.random.Generator):
        return plain(generator.bit_generator.state)
    if isinstance(generator, np.random.RandomState):
        return plain(generator.get_state(legacy=False))
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()
