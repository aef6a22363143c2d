"""What an object holds, and which of that is state. Every walk over objects asks here."""

from __future__ import annotations

import ctypes
import enum
import functools
import inspect
import logging
import pathlib
import random
import re
import threading
import types
import weakref
from collections import UserDict, deque
from collections.abc import Container, Iterable, Mapping
from multiprocessing import synchronize
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor
from torch.nn.parameter import is_lazy
from torchrl.data import TensorSpec
from torchrl.envs import Transform, transforms

from marl_envs.core.state import ROLES, DeclaresState, NotState, Role, declared_roles
from marl_envs.snapshot import internals, libraries

GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
STATE: tuple[Role, ...] = ("per_row", "shared")
_LEAVES = (str, bytes, int, float, Tensor, np.ndarray, enum.Enum, set)
_CONTAINERS = (dict, list, tuple, deque, set)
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
_KINDS = (
    ("tensor", Tensor),
    ("dict", dict),
    ("list", list),
    ("deque", deque),
    ("set", set),
    ("random", GENERATORS),
)


def class_name(value: Any) -> str:
    return str(type(value).__qualname__)


def fixed_label(value: Any) -> str | None:
    """For what is part of the program and not of its state: a label to recognise it by."""
    if isinstance(value, _BY_REPR):
        return repr(value)
    if isinstance(value, _CODE):
        return str(getattr(value, "__qualname__", "module"))
    lazy = isinstance(value, Tensor) and is_lazy(value)
    return "" if lazy or isinstance(value, _NO_STATE) else libraries.label_of(value)


def kind_of(value: Any) -> str | None:
    """The kind of node for a mutable value; None if its state can't be seen."""
    if isinstance(value, np.ndarray):
        return "numpy" if value.dtype.kind in "biufc" else None
    for kind, classes in _KINDS:
        if isinstance(value, classes):
            return kind
    own: type = type(value)
    plain = hasattr(value, "__dict__") and not _has_fields(own)
    is_object = plain and not libraries.is_out_of_reach(own)
    return libraries.container_kind(own) or ("object" if is_object else None)


def _has_fields(kind: type) -> bool:
    """Slots, or fields in C. Pythons differ in where they keep the two standard pointers."""
    pointers = (kind.__dictoffset__ > 0) + (kind.__weakrefoffset__ > 0)
    return kind.__basicsize__ > object.__basicsize__ + pointers * ctypes.sizeof(ctypes.c_void_p)


def roles_of(holder: Any) -> Mapping[str, Role]:
    """The attributes that are declared. For TorchRL's transforms, their signature declares them."""
    if isinstance(holder, DeclaresState):
        return declared_roles(holder)
    if learned := internals.learned_by(holder):  # A layer may be as wide as the batch.
        return dict.fromkeys(learned, "shared")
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
    if isinstance(holder, getattr(transforms, "PolicyVersion", ())):  # Older TorchRL has none.
        roles["version_history"] = "ignored"  # a log, with times of day
    return roles


def stock_arguments(holder: Any) -> set[str]:
    """The parameters of the TorchRL transform that `holder` is, if it is one."""
    is_stock = isinstance(holder, Transform) and not isinstance(holder, DeclaresState)
    return _arguments(type(holder).__mro__) if is_stock else set()


@functools.cache
def _arguments(classes: tuple[type, ...]) -> set[str]:
    stock = next(x for x in classes if getattr(transforms, x.__name__, None) is x)
    return set(inspect.signature(vars(stock).get("__init__", stock)).parameters) - {"device"}


def contents_of(holder: Any, by_key: bool = False) -> Any:
    """Where `holder` keeps its children: in itself if it is a container, or else in attributes.

    A snapshot needs a TensorDict's attributes, to rebuild it. With `by_key` it is a container,
    since only then does a lazy stack show its rows.
    """
    kind: type = type(holder)
    if _is_container(kind, by_key):
        return holder
    return _Slots(holder) if _has_only_slots(kind) else vars(holder)


class _Slots(UserDict[str, Any]):
    """The attributes of an object that has no `__dict__`, as they are when they are read."""

    def __init__(self, holder: Any) -> None:
        self._holder = holder

    @property
    def data(self) -> dict[str, Any]:  # type: ignore[override]
        kind: type = type(self._holder)
        names = _slot_names(kind)
        return {x: getattr(self._holder, x) for x in names if hasattr(self._holder, x)}

    def __setitem__(self, name: str, value: Any) -> None:
        object.__setattr__(self._holder, name, value)  # A frozen dataclass would refuse.


@functools.lru_cache(1024)
def _slot_names(kind: type) -> list[str]:
    members = (vars(x).items() for x in kind.__mro__ if "__slots__" in vars(x))
    return [name for own in members for name, x in own if inspect.ismemberdescriptor(x)]


def _has_only_slots(kind: type) -> bool:
    return not kind.__dictoffset__ and bool(_slot_names(kind))


@functools.lru_cache(1024)
def _is_container(kind: type, by_key: bool) -> bool:
    if libraries.container_kind(kind):
        return True
    return issubclass(kind, _CONTAINERS) or (by_key and issubclass(kind, TensorDictBase))


def children_of(contents: Any) -> Iterable[tuple[Any, Any]]:
    """Each value in what `contents_of` gave, with its key or its position."""
    if isinstance(contents, (dict, Mapping)):
        return contents.items()
    return enumerate(sorted(contents, key=repr) if isinstance(contents, set) else contents)


def owner_of(holder: Any, name: Any) -> Any:
    """`holder`, if its child `name` is a dict in which torch keeps some of its attributes."""
    is_torchs = isinstance(holder, torch.nn.Module) and name in internals.MODULE_CONTENTS
    return holder if is_torchs else None


def items_of(
    holder: Any,
    ignored: Container[str] = (),
    wanted: Container[Role] = STATE,
    by_key: bool = False,
    owner: Any = None,
) -> Iterable[tuple[Any, Any]]:
    """The children that are state: all of a container's, and the attributes of a `wanted` role.

    `owner` is what `owner_of` gave on the way to `holder`.
    """
    contents = contents_of(holder, by_key)
    if contents is holder and not isinstance(owner, DeclaresState):
        return children_of(contents)
    roles = roles_of(holder if owner is None else owner)
    return [
        (name, x)
        for name, x in children_of(contents)
        if roles.get(name, "per_row") in wanted
        and not (name == ROLES or name in ignored or internals.is_bookkeeping(holder, name, x))
    ]


def has_places(value: Any) -> bool:
    """Whether it has children that are state, and can be looked up again, as a set's can't."""
    kind: type = type(value)
    if value is None or isinstance(value, _LEAVES) or fixed_label(value) is not None:
        return False
    return _is_container(kind, True) or hasattr(value, "__dict__") or _has_only_slots(kind)


def refill(container: Any, values: list[Any]) -> None:
    """Give a list, a deque or a set other contents."""
    if hasattr(container, "clear"):
        container.clear()
        add = container.add if isinstance(container, set) else container.append
        for value in values:
            add(value)
    else:  # Its length is fixed.
        for at, value in enumerate(values):
            container[at] = value


def generator_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def seed_sequence(generator: Any) -> dict[str, Any] | None:
    """What a NumPy generator's `spawn` draws on, which is no part of its state."""
    if not isinstance(generator, np.random.Generator):
        return None
    own = generator.bit_generator.seed_seq
    return dict(own.state) if isinstance(own, np.random.SeedSequence) else None


def set_generator(generator: Any, state: Any, sequence: dict[str, Any] | None = None) -> None:
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        if sequence:  # It is read-only, but for the constructor.
            type(bits).__init__(bits, np.random.SeedSequence(**sequence))
        bits.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)
