"""Keeps an env's state at fixed addresses during a batch, which a graph needs.

A step binds its state to new tensors. `commit` copies those into buffers, and binds the buffers.
Between batches nobody else holds a buffer, so users find their tensors as eager steps leave them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from marl_envs.collection.audit import base_of
from marl_envs.collection.internals import copy_all
from marl_envs.collection.reading import Place, Reading, name_of
from marl_envs.core.internals import clone_all
from marl_envs.snapshot import aliases
from marl_envs.snapshot.internals import writes_to


class FixedState:
    def __init__(self, read: Callable[[], Reading]) -> None:
        self._read = read
        self._buffers: dict[Place, Tensor] = {}
        self._views: list[tuple[list[Place], list[aliases.View]]] = []  # what the buffers split

    def begin(self) -> None:
        """Note where everything is, before a batch."""
        self._hold(self._read())
        self._moved: set[Place] = set()  # in the last step

    @property
    def addresses(self) -> list[int]:
        return [x.data_ptr() for x in self._held.tensors.values()]

    @property
    def stand_ins(self) -> dict[int, int]:
        """For the memory of state that has a buffer: that buffer's, which a graph reads instead."""
        found: dict[int, int] = {}
        for place, x in self._held.tensors.items():
            own, buffer = base_of(x), base_of(self._buffers.get(place, x))
            found[own] = buffer if found.get(own, buffer) == buffer else own
        return found

    def commit(self) -> str | None:
        """After a step. Returns what about it a graph would not repeat, if anything."""
        now = self._read()
        moved = [place for place, x in now.tensors.items() if self._has_moved(place, x)]
        groups = _overlapping(now, moved)
        problems = self._unfit(now, moved, groups)
        # A copy would be cut off from whatever stays in the same memory.
        others = (now.tensors.keys() - moved) | problems.keys()
        staying = {base_of(now.tensors[place]) for place in others} - {0}
        for place in moved:
            if base_of(now.tensors[place]) in staying:
                problems.setdefault(place, "becomes another part of some tensor in each step")
        found = [
            f"{name_of(place)} changes in a step, and is no tensor"
            for place, _ in now.plain.items() ^ self._held.plain.items()
        ]
        problems |= self._into_buffers(now, [x for x in moved if x not in problems], staying)
        self._views = [
            (places, aliases.views_of([*map(own.__getitem__, places)]))
            for own in groups
            if self._buffers.keys() >= {*(places := list(own))}
        ]
        self._moved = set(moved)
        self._hold(now)
        found += (f"{name_of(place)} {problem}" for place, problem in problems.items())
        return next(iter(found), None)

    def release(self) -> None:
        """Bind copies in the buffers' places."""
        buffers = {id(x): x for x in self._buffers.values()}
        copies = dict(zip(buffers, clone_all(tuple(buffers.values())), strict=True))
        for places, views in self._views:
            own = [self._buffers[place] for place in places]
            copies.update(zip(map(id, own), aliases.laid_out(own, views), strict=True))
        self._held.bind({place: copies[id(x)] for place, x in self._buffers.items()})

    def abandon(self) -> None:
        """After an error. The buffers are left to whoever holds them."""
        self._buffers, self._views = {}, []

    def checkpoint(self, values: bool = True) -> Callable[[], None]:
        """A function that binds the present tensors again, with their present `values`."""
        held, buffers, views = self._held, self._buffers, self._views
        wanted = (x for x in held.tensors.values() if values and aliases.is_writable(x))
        tensors = list({id(x): x for x in wanted}.values())
        copies = list(map(torch.empty_like, tensors))
        copy_all(copies, tensors)

        def go_back() -> None:
            copy_all(tensors, copies)
            if not values:  # A capture that fails leaves the outermost layer with no time step.
                held.load(0)
            now = self._read()
            now.bind({at: x for at, x in held.tensors.items() if now.tensors.get(at, x) is not x})
            self._buffers = {at: x for at, x in buffers.items() if at in now.tensors}
            self._views = [x for x in views if self._buffers.keys() >= {*x[0]}]
            self._hold(now)

        return go_back

    def _hold(self, reading: Reading) -> None:
        self._held = reading
        self._writes = {place: writes_to(x) for place, x in reading.tensors.items()}

    def _has_moved(self, place: Place, new: Tensor) -> bool:
        if (old := self._held.tensors.get(place)) is None or new is old:
            return old is None
        return old is self._buffers.get(place) or _where(new) != _where(old)

    def _unfit(
        self, now: Reading, moved: list[Place], groups: list[dict[Place, Tensor]]
    ) -> dict[Place, str]:
        """Why some of the places that have moved can't have a buffer."""
        problems, held = {}, self._held.tensors
        for group in groups:  # Each buffer is memory of its own.
            if any(writes_to(held[x]) != self._writes[x] for x in group.keys() & held.keys()):
                problems[list(group)[-1]] = "is a view that is made anew, and written in place"
        for place in moved:
            if not now.can_bind(place):
                problems[place] = "is a Parameter, or in a tuple or a locked TensorDict"
            elif place not in self._moved and place not in self._buffers:
                problems.setdefault(place, "is replaced in some steps only")  # as a cache is
        return problems

    def _into_buffers(
        self, now: Reading, places: list[Place], staying: set[int]
    ) -> dict[Place, str]:
        """Returns those that needed a new one. Places that have one tensor share a buffer."""
        chosen: dict[int, Tensor] = {}  # by the id of the new tensor
        targets, sources, problems, taken = [], [], {}, set[int]()
        for place in places:
            new, old = now.tensors[place], self._buffers.get(place)
            if id(new) in chosen:
                continue
            is_free = old is not None and base_of(old) not in staying and id(old) not in taken
            if old is not None and is_free and _form(old) == _form(new):
                targets.append(old)
                sources.append(new)
                taken.add(id(old))
            else:
                old = new.clone(memory_format=torch.contiguous_format)
                problems[place] = "changes its shape"
            chosen[id(new)] = old
        written = set(map(base_of, targets))
        copy_all(targets, [x.clone() if base_of(x) in written else x for x in sources])
        self._buffers = {place: chosen[id(now.tensors[place])] for place in places}
        now.bind(self._buffers)
        return problems


def _overlapping(now: Reading, moved: list[Place]) -> list[dict[Place, Tensor]]:
    """The groups of attributes that have become views of each other."""
    own = list({id(now.tensors[x]): x for x in moved if x in now.containers}.values())
    groups = aliases.overlapping([now.tensors[place] for place in own])
    return [{own[at]: now.tensors[own[at]] for at in group} for group in groups]


def _form(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.device


def _where(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.stride(), *_form(tensor)
