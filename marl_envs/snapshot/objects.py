"""What an object holds, and which of that is state. Every walk over objects asks here."""

from __future__ import annotations

import functools
import inspect
import logging
import pathlib
import random
import re
import threading
import types
import weakref
from collections import deque
from collections.abc import Container, Iterable, Mapping
from multiprocessing import synchronize
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torchrl.data import TensorSpec
from torchrl.envs import Transform, transforms

from marl_envs.core import internals
from marl_envs.core.state import ROLES, DeclaresState, NotState, Role, declared_roles

GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
DRAWING = "drawing"  # the label of a surface or the like, which an env may make only when it draws
_CODE = (type, types.FunctionType, types.MethodType, types.BuiltinFunctionType, types.ModuleType)
_NO_STATE = (
    NotState,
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
_ELSEWHERE = {"concurrent", "multiprocessing", "queue", "ray", "socket", "subprocess", "threading"}
_KINDS = (
    ("tensor", Tensor),
    ("dict", dict),
    ("list", list),
    ("deque", deque),
    ("set", set),
    ("random", GENERATORS),
)


class _Plain:
    pass


def class_name(value: Any) -> str:
    return str(type(value).__qualname__)


def fixed_label(value: Any) -> str | None:
    """For what is part of the program and not of its state: a label to recognise it by."""
    if isinstance(value, _BY_REPR):
        return repr(value)
    if isinstance(value, _CODE):
        return str(getattr(value, "__qualname__", "module"))
    package = type(value).__module__.partition(".")[0]
    if package in ("pygame", "pyglet"):
        return DRAWING
    lazy = isinstance(value, Tensor) and is_lazy(value)
    return "" if isinstance(value, _NO_STATE) or package == "numba" or lazy else None


def kind_of(value: Any) -> str | None:
    """The kind of node for a mutable value; None if its state can't be seen."""
    if isinstance(value, np.ndarray):
        return "numpy" if value.dtype.kind in "biufc" else None
    for kind, classes in _KINDS:
        if isinstance(value, classes):
            return kind
    # A larger instance has slots, or fields in C.
    plain = hasattr(value, "__dict__") and type(value).__basicsize__ <= _Plain.__basicsize__
    elsewhere = type(value).__module__.partition(".")[0] in _ELSEWHERE
    return "object" if plain and not elsewhere else None


def roles_of(holder: Any) -> Mapping[str, Role]:
    """The attributes that are declared. For TorchRL's transforms, their signature declares them."""
    if isinstance(holder, DeclaresState):
        return declared_roles(holder)
    if not isinstance(holder, Transform):
        return {}
    own, roles = vars(holder), dict[str, Role]()
    for name in stock_arguments(holder) & own.keys():
        if own[name] is None or type(own[name]) in (bool, int, float, str):
            roles[name] = "settings"
    buffers = {name for name, _ in holder.named_buffers(recurse=False)}
    if not isinstance(holder, transforms.RewardScaling):
        buffers -= {"loc", "scale"}  # A normaliser may have measured them.
    roles.update(dict.fromkeys(sorted(buffers & _arguments(type(holder).__mro__)), "settings"))
    if isinstance(holder, transforms.VecNorm | transforms.VecNormV2):
        roles["frozen"] = "ignored"
    return roles


def stock_arguments(holder: Any) -> set[str]:
    """The parameters of the TorchRL transform that `holder` is, if it is one."""
    is_stock = isinstance(holder, Transform) and not isinstance(holder, DeclaresState)
    return _arguments(type(holder).__mro__) if is_stock else set()


@functools.cache
def _arguments(classes: tuple[type, ...]) -> set[str]:
    stock = next(x for x in classes if getattr(transforms, x.__name__, None) is x)
    return set(inspect.signature(vars(stock).get("__init__", stock)).parameters) - {"device"}


def items_of(value: Any, ignored: Container[str] = ()) -> Iterable[tuple[Any, Any]]:
    """The entries of a container, or the attributes of an object that are state."""
    if isinstance(value, dict):
        return value.items()
    if isinstance(value, list | deque | set):
        return enumerate(sorted(value, key=repr) if isinstance(value, set) else value)
    roles = roles_of(value)
    return [
        (name, x)
        for name, x in vars(value).items()
        if roles.get(name) not in ("settings", "ignored")
        and not (name == ROLES or name in ignored or internals.is_bookkeeping(value, name))
    ]
