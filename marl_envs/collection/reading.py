"""Finds all that a step may change: the tensors, and the values that live in Python."""

from __future__ import annotations

import itertools
import pickle
import random
from collections import deque
from collections.abc import Iterable
from functools import partial
from types import MethodType
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torchrl.envs import EnvBase

from marl_envs.core.alignment import is_strided
from marl_envs.core.state import DeclaresState, Rows, State, declared_roles
from marl_envs.snapshot.objects import STATE, generator_state
from marl_envs.snapshot.row_arrays import can_rebind, replace_array, walk

Place = tuple[Any, ...]
_BY_REPR = int, float, str, np.number, itertools.count
_GENERATORS = random.Random, np.random.Generator, np.random.RandomState


class Layer(Protocol):
    def state(self) -> State: ...
    def load_state(self, rows: Rows, objects: dict[str, Any]) -> None: ...


class Reading:
    """What `layers` declare, and what is held by their objects, `carried` and `policy`."""

    def __init__(self, layers: list[Layer], carried: Any, policy: Any) -> None:
        self.tensors: dict[Place, Tensor] = {}
        self.plain: dict[Place, Any] = {
            ("random",): random.getstate(),
            ("np.random",): pickle.dumps(np.random.get_state()),
        }
        self.containers: dict[Place, tuple[Any, Any]] = {}  # of the tensors that are attributes
        self.aside: set[Place] = set()  # those that are no state, and may be large
        self._layers = layers
        self._states: list[State] = [layer.state() for layer in layers]
        for at, state in enumerate(self._states):
            for name, own in state.rows.items():
                self.tensors.update({(at, name, key): x for key, x in own.items()})
        roots = [*(x for state in self._states for x in state.objects.values()), carried]
        if isinstance(policy, torch.nn.Module):
            roots.append(policy)
        elif not _is_env(owner := _owner_of(policy)):
            own = getattr(owner, "__dict__", {})
            self._glance((type(owner).__name__,), own, own)
        for at, root in enumerate(roots):
            self._search((f"{type(root).__name__} {at}",), root)

    def can_bind(self, place: Place) -> bool:
        return place not in self.containers or can_rebind(*self.containers[place])

    def bind(self, values: dict[Place, Tensor]) -> None:
        for place in values.keys() & self.containers.keys():
            replace_array(*self.containers[place], values[place])
        self.tensors.update(values)
        for at in {place[0] for place in values.keys() - self.containers.keys()}:
            self._load(at)

    def load_all(self) -> None:
        """Give each layer the tensors that this reading has for it."""
        for at in range(len(self._layers)):
            self._load(at)

    def _load(self, at: int) -> None:
        state = self._states[at]
        rows = {
            name: {key: self.tensors[at, name, key] for key in own}
            for name, own in state.rows.items()
        }
        self._layers[at].load_state(rows, state.objects)

    def _search(self, start: Place, root: Any) -> None:
        self._glance_at_ignored(start, root)
        for path, container, name, value in walk(root, _is_env, STATE):
            place = (*start, *path)
            if isinstance(value, np.ndarray):
                self.plain[place] = value.tobytes()
            else:
                self._note(place, container, name, value)
                self._glance_at_ignored(place, value)

    def _glance_at_ignored(self, place: Place, holder: Any) -> None:
        if isinstance(holder, DeclaresState):
            names = [name for name, role in declared_roles(holder).items() if role == "ignored"]
            self._glance(place, vars(holder), names)

    def _glance(self, start: Place, attributes: dict[str, Any], names: Iterable[str]) -> None:
        """These may lead to a data set, or to a logger's threads, so they aren't searched."""
        for name in names:
            if isinstance(value := attributes.get(name), list | dict | set | deque):
                self.plain[*start, name] = len(value)
            else:
                self._note((*start, name), attributes, name, value)
                self.aside.add((*start, name))

    def _note(self, place: Place, container: Any, name: Any, value: Any) -> None:
        if isinstance(value, Tensor):
            # The audit refuses a step that uses any other.
            if not is_lazy(value) and is_strided(value):
                self.tensors[place], self.containers[place] = value, (container, name)
        elif isinstance(value, _BY_REPR):
            self.plain[place] = repr(value)
        elif isinstance(value, _GENERATORS) and not isinstance(value, random.SystemRandom):
            self.plain[place] = pickle.dumps(generator_state(value))


def name_of(place: Place) -> str:
    return ".".join([str(place[0]).partition(" ")[0], *map(str, place[1:])])


def _owner_of(policy: Any) -> Any:
    if isinstance(policy, partial):
        return _owner_of(policy.func)
    return policy.__self__ if isinstance(policy, MethodType) else policy


def _is_env(value: Any) -> bool:
    return isinstance(value, EnvBase)
