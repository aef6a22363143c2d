"""Tries out a simulator, to learn what it doesn't declare, and takes the trial back."""

from __future__ import annotations

import datetime
import enum
import numbers
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from typing import Any

import numpy as np
import torch

from marl_envs.adapters.streams import PrivateStream
from marl_envs.core.state import NotState
from marl_envs.snapshot.objects import (
    children_of,
    contents_of,
    fixed_label,
    generator_state,
    kind_of,
    refill,
    set_generator,
)

Path = tuple[Any, ...]

_PLAIN = (
    *(type(None), int, float, str, bytes, enum.Enum, np.generic, torch.device, torch.dtype),
    *(np.ufunc, datetime.date, datetime.time, datetime.timedelta, numbers.Number),
)
_CONTAINERS = ("dict", "object", "list", "deque", "set")


def reachable(root: Any) -> Iterator[tuple[Path, str, Any]]:
    """Each value under `root`, with the way to it and its kind.

    The kinds are those of a snapshot's nodes; "plain"; "ours", for a part of one of our envs; and
    "hidden", for state that we can't look into.
    """
    seen: dict[int, Any] = {}
    queue: deque[tuple[Path, Any]] = deque([((), root)])
    while queue:
        path, value = queue.popleft()
        if isinstance(value, _PLAIN):
            yield path, "plain", value
        elif isinstance(value, NotState):
            yield path, "ours", value
        elif isinstance(value, tuple):
            queue.extend(((*path, at), part) for at, part in enumerate(value))
        elif not (id(value) in seen or isinstance(value, frozenset)) and fixed_label(value) is None:
            seen[id(value)], kind = value, kind_of(value) or "hidden"
            yield path, kind, value
            if kind in ("dict", "object", "list", "deque"):
                items = enumerate(children_of(contents_of(value)))
                queue.extend(((*path, k if type(k) is str else at), x) for at, (k, x) in items)


def can_be_undone(root: Any) -> bool:
    return not any(kind in ("hidden", "ours") for _, kind, _ in reachable(root))


def undo_for(root: Any) -> Callable[[], None]:
    """A function that gives every object now under `root` its present contents back."""
    saved = [(kind, x, _contents(kind, x)) for _, kind, x in reachable(root) if kind != "plain"]

    def undo() -> None:
        for kind, value, contents in saved:
            _put_back(kind, value, contents)

    return undo


@contextmanager
def trial(simulator: Any) -> Iterator[None]:
    """Within it, `simulator` may be stepped and reset. It must be reset before its real use.

    Its counters and generators are put back, unless some of its state is hidden.
    """
    undo = undo_for(simulator) if can_be_undone(simulator) else None
    try:
        with PrivateStream(0, torch.device("cpu")), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        # The trial may have started a process, whose handle must not be lost.
        if undo is not None and can_be_undone(simulator):
            undo()


def _contents(kind: str, value: Any) -> Any:
    if kind == "random":
        return generator_state(value)
    if kind == "tensor":
        return value.detach().clone()
    if kind in ("dict", "object"):
        return dict(contents_of(value))
    return copy(value) if kind == "numpy" else list(value) if kind in _CONTAINERS else None


def _put_back(kind: str, value: Any, contents: Any) -> None:
    """Only what has changed is written to: the rest may be read-only, or shared."""
    if kind == "random":
        set_generator(value, contents)
    elif kind in ("tensor", "numpy"):
        if value.shape == contents.shape and _has_changed(value, contents):
            (value.detach() if kind == "tensor" else value)[...] = contents
    elif kind in ("dict", "object"):
        own = contents_of(value)
        if _differ(own, contents) or _differ(own.values(), contents.values()):
            own.clear()
            own.update(contents)
    elif kind in _CONTAINERS and _differ(value, contents):
        refill(value, contents)


def _differ(one: Any, other: Any) -> bool:
    return len(one) != len(other) or any(x is not y for x, y in zip(one, other, strict=True))


def _has_changed(array: Any, old: Any) -> bool:
    return bool(((array != old) & ((array == array) | (old == old))).any())  # NaN stays NaN.
