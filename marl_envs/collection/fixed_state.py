"""A step binds its state to new tensors, and a graph needs it at fixed addresses.

So a graph works on buffers, which are copied in before its replays and out after them. Eager steps
never see a buffer, and users find their tensors as those steps would leave them.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from marl_envs.collection.audit import Audit, base_of
from marl_envs.collection.internals import copy_all
from marl_envs.collection.reading import Place, Reading, name_of
from marl_envs.core.internals import clone_all
from marl_envs.snapshot import aliases
from marl_envs.snapshot.internals import writes_to

Buffers = dict[Place, Tensor]


class HalfAStep(Exception):
    """A capture has failed at a point where it can't be undone. Its text names what has changed."""


class FixedState:
    def __init__(self, read: Callable[[], Reading]) -> None:
        self._read = read
        self._moved: dict[Place, Tensor] = {}  # what the last eager step has bound anew

    def begin(self) -> None:
        """Note where everything is, before a batch."""
        self._hold(self._read())

    @property
    def labels(self) -> dict[int, Any]:
        """For memory that only moving state holds: what holds it, which is alike in every step."""
        found: dict[int, list[Any]] = {}
        for place, x in self._held.tensors.items():
            found.setdefault(base_of(x), []).append((place, x.storage_offset(), x.stride()))
        return {base: own for base, own in found.items() if all(x[0] in self._moved for x in own)}

    def survey(self, audit: Audit) -> str | None:
        """After an eager step. Returns what about it a graph would not repeat, if anything."""
        now = self._read()
        before, self._moved = self._moved, self._moved_in(now)
        problem = next(self._problems(now, before), None)
        self._hold(now)
        audit.note_use(list(self._moved), list(self._moved.values()))
        audit.trace.append([x.data_ptr() for x in self._staying()])  # A kernel's reads are unseen.
        return problem

    def new_buffers(self) -> Buffers:
        """Places that have one tensor share a buffer."""
        copies = _copies_of(self._moved)
        return {place: copies[id(x)] for place, x in self._moved.items()}

    @contextmanager
    def capturing(self, buffers: Buffers) -> Iterator[None]:
        """Within this, the buffers are bound. Afterwards all is as before, or else this raises."""
        held, eager = self._held, dict(self._held.tensors)
        held.bind(buffers)
        try:
            yield
        except BaseException as error:
            now = self._put_back(eager)
            for place in (*(now.tensors.keys() ^ eager.keys()), *_plain_changes(held, now)):
                raise HalfAStep(name_of(place)) from error
            raise
        self._put_back(eager)

    def commit(self, buffers: Buffers) -> None:
        """The end of a graph's step: its new state goes into the buffers."""
        now = self._read()
        if not self._moved_in(now).keys() <= buffers.keys() <= now.tensors.keys():
            raise RuntimeError("it binds other tensors in a capture")
        pairs = {id(x): (x, now.tensors[place]) for place, x in buffers.items()}
        moves = [(x, new) for x, new in pairs.values() if _where(x) != _where(new)]
        written = {base_of(x) for x, _ in moves}
        sources = [new.clone() if base_of(new) in written else new for _, new in moves]
        copy_all([x for x, _ in moves], sources)

    @contextmanager
    def replaying(self, buffers: Buffers) -> Iterator[None]:
        own = {id(x): place for place, x in buffers.items()}.values()
        copy_all([buffers[place] for place in own], [self._moved[place] for place in own])
        try:
            yield
        finally:
            self._bind_copies(buffers)

    def renew(self) -> None:
        """Bind copies of what has moved, so that a trace shows a read through a hidden alias."""
        self._bind_copies(self._moved)

    def checkpoint(self) -> Callable[[], None]:
        """A function that undoes the replays that follow."""
        tensors = list({id(x): x for x in self._staying() if aliases.is_writable(x)}.values())
        copies = list(map(torch.empty_like, tensors))
        copy_all(copies, tensors)

        def go_back() -> None:
            copy_all(tensors, copies)
            self._held.bind(self._moved)

        return go_back

    def _hold(self, reading: Reading) -> None:
        self._held = reading
        self._writes = {place: writes_to(x) for place, x in reading.tensors.items()}

    def _put_back(self, tensors: dict[Place, Tensor]) -> Reading:
        self._held.tensors = tensors
        self._held.load_all()  # A step that fails leaves layers with no time step.
        now = self._read()
        changed = (at for at, x in tensors.items() if now.tensors.get(at, x) is not x)
        now.bind({at: tensors[at] for at in changed if now.can_bind(at)})
        self._hold(now)
        return now

    def _bind_copies(self, values: dict[Place, Tensor]) -> None:
        """They are views of each other just as the last eager step's tensors are."""
        copies = _copies_of(values)
        for group in self._views(self._held):
            parts = [values[place] for place in group]
            views = aliases.views_of([self._moved[place] for place in group])
            copies.update(zip(map(id, parts), aliases.laid_out(parts, views), strict=True))
        self._held.bind({place: copies[id(x)] for place, x in values.items()})
        self._hold(self._held)

    def _staying(self) -> Iterator[Tensor]:
        held = self._held
        return (
            x for at, x in held.tensors.items() if at not in self._moved and at not in held.aside
        )

    def _moved_in(self, now: Reading) -> dict[Place, Tensor]:
        held = self._held.tensors
        return {
            place: x
            for place, x in now.tensors.items()
            if place not in held or (x is not held[place] and _where(x) != _where(held[place]))
        }

    def _views(self, reading: Reading) -> list[list[Place]]:
        """The groups of moved attributes that are views of each other."""
        own = list(
            {id(x): at for at, x in self._moved.items() if at in reading.containers}.values()
        )
        groups = aliases.overlapping([self._moved[place] for place in own])
        return [[own[at] for at in group] for group in groups]

    def _problems(self, now: Reading, before: Container[Place]) -> Iterator[str]:
        """Each buffer is memory of its own, so it is cut off from whatever shared that memory."""
        held = self._held
        for place in _plain_changes(held, now):
            yield f"{name_of(place)} changes in a step, and is no tensor"
        for group in self._views(now):
            known = filter(held.tensors.__contains__, group)
            if any(writes_to(held.tensors[x]) != self._writes[x] for x in known):
                yield f"{name_of(group[-1])} is a view that is made anew, and written in place"
        staying = {base_of(x) for at, x in now.tensors.items() if at not in self._moved}
        for place, new in self._moved.items():
            if not now.can_bind(place):
                yield f"{name_of(place)} is a Parameter, or in a tuple or a locked TensorDict"
            if new.numel() and base_of(new) in staying:
                yield f"{name_of(place)} becomes another part of some tensor in each step"
            if place not in before:  # Perhaps it is a cache, which must stay what it is.
                yield f"{name_of(place)} is replaced in some steps only"


def _plain_changes(before: Reading, after: Reading) -> list[Place]:
    return [place for place, _ in before.plain.items() ^ after.plain.items()]


def _copies_of(values: dict[Place, Tensor]) -> dict[int, Tensor]:
    """By the id of each tensor. A slice stays one, or `contiguous()` would no longer copy it."""
    own = {id(x): x for x in values.values()}
    copies = dict(zip(own, clone_all(tuple(own.values())), strict=True))
    for key, x in own.items():
        if copies[key].stride() != x.stride() and aliases.is_writable(x):
            copies[key] = x.new_empty_strided(x.shape, x.stride()).copy_(x)
    return copies


def _where(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.stride(), tensor.shape, tensor.dtype, tensor.device
