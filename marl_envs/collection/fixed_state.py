"""Keeps an env's state at fixed addresses, which a graph needs.

A step binds its state to new tensors. `commit` copies those into the old ones, and binds the old
ones again.
"""

from __future__ import annotations

import pickle
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchrl.envs import EnvBase

from marl_envs.collection.internals import copy_all
from marl_envs.core.engine import Engine
from marl_envs.core.state import State
from marl_envs.snapshot import aliases
from marl_envs.snapshot.internals import writes_to
from marl_envs.snapshot.objects import generator_state
from marl_envs.snapshot.row_arrays import replace_array, walk

Place = tuple[Any, ...]


class FixedState:
    """The tensors that `layers` declare, and those that their objects and `others` lead to."""

    def __init__(self, layers: list[Engine], others: list[Any]) -> None:
        self._layers, self._others = layers, others
        self._buffers: dict[int, Tensor] = {}  # ours, by id
        self.begin()

    def begin(self) -> None:
        """Note where everything is, before a step."""
        self._hold(*self._read())

    @property
    def addresses(self) -> list[int]:
        return [x.data_ptr() for x in self._held.values()]

    def commit(self) -> str | None:
        """After a step. Returns what about it a graph would not repeat, if anything."""
        held, (now, plain) = self._held, self._read()
        # Places that had one tensor, and have one again, share a buffer.
        moves: dict[tuple[int, int], list[Place]] = {}
        for place, new in now.items():
            if new is not held.get(place):
                moves.setdefault((id(held.get(place)), id(new)), []).append(place)
        problem = self._plain_change(plain) or self._lost_view(now, moves)
        if problem is not None:
            self._hold(now, plain)
            return problem
        holders = [id(x) for x in held.values()]
        targets, sources, bound, fresh = [], [], {}, {}
        for (old_id, _), places in moves.items():
            old, new = self._buffers.get(old_id), now[places[0]]
            if (
                old is not None
                and _form(old) == _form(new)
                and holders.count(old_id) == len(places)
            ):
                targets.append(old)
                sources.append(new)
            else:
                old = new.clone(memory_format=torch.contiguous_format)
                fresh[id(old)], problem = old, f"{_name(places[0])} changes its shape"
            bound.update(dict.fromkeys(places, old))
        written = {x.untyped_storage().data_ptr() for x in targets}
        copy_all(
            targets,
            [x.clone() if x.untyped_storage().data_ptr() in written else x for x in sources],
        )
        self._bind(bound)
        self._hold({**now, **bound}, plain)
        kept = set(map(id, self._held.values()))
        self._buffers = {id: x for id, x in {**self._buffers, **fresh}.items() if id in kept}
        return problem

    def checkpoint(self, values: bool = True) -> Callable[[], None]:
        """A function that binds the present tensors again, with their present `values`."""
        held, states = self._held, self._states
        tensors = list(
            {id(x): x for x in held.values() if values and aliases.is_writable(x)}.values()
        )
        copies = list(map(torch.empty_like, tensors))
        copy_all(copies, tensors)

        def go_back() -> None:
            copy_all(tensors, copies)
            if not values:  # A capture that fails leaves the outermost layer with no time step.
                self._load(0, states[0], held)
            now, _ = self._read()
            self._bind({place: x for place, x in held.items() if now.get(place, x) is not x})

        return go_back

    def _hold(self, tensors: dict[Place, Tensor], plain: dict[Place, Any]) -> None:
        self._held, self._plain = tensors, plain
        self._writes = {place: writes_to(x) for place, x in tensors.items()}

    def _read(self) -> tuple[dict[Place, Tensor], dict[Place, Any]]:
        """The tensors, and the values that live in Python."""
        tensors: dict[Place, Tensor] = {}
        plain: dict[Place, Any] = {
            ("random",): random.getstate(),
            ("np.random",): pickle.dumps(np.random.get_state()),
        }
        self._states: list[State] = [layer.state() for layer in self._layers]
        self._containers: dict[Place, tuple[Any, Any]] = {}
        for at, state in enumerate(self._states):
            for name, own in state.rows.items():
                tensors.update({(at, name, key): x for key, x in own.items()})
        for place, container, name, value in self._attributes():
            if isinstance(value, Tensor):
                tensors[place], self._containers[place] = value, (container, name)
            elif isinstance(value, np.ndarray):
                plain[place] = value.tobytes()
            elif isinstance(value, int | float | str | np.number):
                plain[place] = repr(value)
            elif isinstance(value, random.SystemRandom):  # It has no state to compare.
                continue
            elif isinstance(value, random.Random | np.random.Generator | np.random.RandomState):
                plain[place] = pickle.dumps(generator_state(value))
        return tensors, plain

    def _attributes(self) -> Iterator[tuple[Place, Any, Any, Any]]:
        roots = [x for state in self._states for x in state.objects.values()] + self._others
        for at, root in enumerate(roots):
            owner = f"{type(root).__name__} {at}"
            for path, *found in walk(root, lambda x: isinstance(x, EnvBase), ("per_row", "shared")):
                yield (owner, *path), found[0], found[1], found[2]

    def _bind(self, values: dict[Place, Tensor]) -> None:
        for place in values.keys() & self._containers.keys():
            replace_array(*self._containers[place], values[place])
        for at in {place[0] for place in values.keys() - self._containers.keys()}:
            self._load(at, self._states[at], values)

    def _load(self, at: int, state: State, values: dict[Place, Tensor]) -> None:
        rows = {
            name: {key: values.get((at, name, key), x) for key, x in own.items()}
            for name, own in state.rows.items()
        }
        self._layers[at].load_state(rows, state.objects)

    def _plain_change(self, plain: dict[Place, Any]) -> str | None:
        for place, _ in plain.items() ^ self._plain.items():
            return f"{_name(place)} changes in a step, and is no tensor"
        return None

    def _lost_view(self, now: dict[Place, Tensor], moves: dict[Any, list[Place]]) -> str | None:
        """Each buffer is memory of its own, which matters only if the step writes in place."""
        moved = {id(now[x[0]]) for x in moves.values()}
        for place in moves.values():
            if isinstance(self._containers.get(place[0], (None,))[0], tuple):
                return f"{_name(place[0])} is in a tuple, which can't be changed"
        own = list({id(now[place]): place for place in self._containers}.values())
        for group in aliases.overlapping([now[place] for place in own]):
            places = [own[at] for at in group]
            rebound = any(id(now[place]) in moved for place in places)
            written = (x for x in places if x in self._held)
            if rebound and any(writes_to(self._held[x]) != self._writes[x] for x in written):
                return f"{_name(places[-1])} is a view that is made anew, and written in place"
        return None


def _form(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.device


def _name(place: Place) -> str:
    return ".".join([str(place[0]).partition(" ")[0], *map(str, place[1:])])
