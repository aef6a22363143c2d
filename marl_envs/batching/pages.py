"""Shared memory that the batch lends to its caller, so that large results need no copy there.

Each large tensor of a step has a few pages. Before the step the batch marks one that nothing refers
to, and the workers write to it. If all are in use, the tensor is copied as small ones are.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import threading
import weakref
from collections.abc import Collection
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from marl_envs.core.keys import Key, TimeStep
from marl_envs.env.memory import copy_into

LEAST_BYTES = 2**18  # Below this, a copy costs no more than a loan.
PAGES_EACH = 4  # A loop holds three steps at most. Unused pages take no memory.
_MAP_FIXED = 0x10  # on Linux and macOS; Python has no name for it


class Role(IntEnum):
    AFTER = 0  # the step's result
    FIRST = 1  # the next input


class Paged(NamedTuple):
    """One large tensor. The byte at `mark` is its page in this step, from 1, or 0 for none."""

    role: Role
    key: Key
    shape: torch.Size
    dtype: torch.dtype
    mark: int
    offsets: tuple[int, ...]

    def on_page(self, memory: mmap.mmap, page: int) -> tuple[Tensor, NDArray[np.uint8]]:
        """The tensor, and an array that lives for as long as anything refers to its values."""
        size = self.shape.numel() * self.dtype.itemsize
        lease = np.frombuffer(memory, np.uint8, size, self.offsets[page - 1])
        return torch.from_numpy(lease).view(self.dtype).view(self.shape).detach(), lease


class ShardPages:
    """A worker's rows of the pages."""

    def __init__(self, memory: mmap.mmap, plan: list[Paged], shard: int) -> None:
        self._map = memory
        self._own: list[list[tuple[Paged, list[Tensor]]]] = [[] for _ in Role]
        for paged in plan:
            views = [paged.on_page(memory, at + 1)[0][shard] for at in range(PAGES_EACH)]
            self._own[paged.role].append((paged, views))

    def marked(self, role: Role) -> TimeStep:
        marks, own = self._map, self._own[role]
        return {x.key: views[marks[x.mark] - 1] for x, views in own if marks[x.mark]}


class Lender:
    """The batch's side. No worker may be busy while it changes the marks."""

    def __init__(self, memory: mmap.mmap, plan: list[Paged]) -> None:
        self._map, self._plan = memory, plan
        self._leases = [_Leases() for _ in plan]  # by page
        self._lent: dict[Role, TimeStep] = {}
        weakref.finalize(self, _wind_up, memory, plan, self._leases, os.getpid()).atexit = False

    @property
    def has_loan(self) -> bool:
        return bool(self._lent)

    def lend(self) -> None:
        """Choose the pages of a step that every shard takes."""
        self._lent = lent = {paged.role: TimeStep() for paged in self._plan}
        for paged, leases in zip(self._plan, self._leases, strict=True):
            page = next((at for at in range(1, PAGES_EACH + 1) if at not in leases), 0)
            if page:
                tensor, lease = paged.on_page(self._map, page)
                lent[paged.role][paged.key] = tensor
                leases[page] = _shared[tensor.data_ptr()] = lease
            self._map[paged.mark] = page

    def take(self, role: Role) -> TimeStep:
        """The step's tensors. Those of the current time step are also kept, for `recall`."""
        lent = self._lent.get(role, {})
        if lent and role is not Role.FIRST:
            self._lent[role] = {}
        return lent

    def let_go(self, keys: Collection[Key]) -> None:
        """Keep these of the current time step no longer, so that `recall` leaves them out."""
        kept = self._lent.get(Role.FIRST, {})
        self._lent[Role.FIRST] = {key: x for key, x in kept.items() if key not in keys}

    def recall(self, home: TimeStep) -> None:
        """Put the current time step back in `home`, where calls of only some shards expect it."""
        for key, value in self.take(Role.FIRST).items():
            copy_into(home[key], value)
        for paged in self._plan:
            self._map[paged.mark] = 0
        self._lent = {}


def _wind_up(memory: mmap.mmap, plan: list[Paged], leases: list[_Leases], owner: int) -> None:
    """With the batch gone, a tensor that is kept holds its own page, and not all the others."""

    def discard(start: int, size: int) -> None:
        if os.getpid() == owner and hasattr(mmap, "MADV_REMOVE"):
            memory.madvise(mmap.MADV_REMOVE, start, size)

    discard(0, plan[0].offsets[0])
    for paged, own in zip(plan, leases, strict=True):
        size = paged.offsets[1] - paged.offsets[0]
        for page, start in enumerate(paged.offsets, 1):
            if (lease := own.get(page)) is None:
                discard(start, size)
            else:
                weakref.finalize(lease, discard, start, size).atexit = False


_Leases = weakref.WeakValueDictionary[int, NDArray[np.uint8]]
_shared = _Leases()  # all that this process has on loan, by address
_forking = threading.local()


def _copy_before_fork() -> None:
    """A forked process expects tensors of its own, and the batch will write to these again."""
    leases = (reference() for reference in _shared.valuerefs())
    _forking.copies = [(lease, lease.copy()) for lease in leases if lease is not None]


def _make_private_in_child() -> None:
    flags = _MAP_FIXED | mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    for lease, values in vars(_forking).pop("copies", ()):
        address, size = ctypes.c_void_p(lease.ctypes.data), ctypes.c_size_t(lease.nbytes)
        ctypes.CDLL(None).mmap(
            address, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, ctypes.c_long(0)
        )
        lease[:] = values
    _shared.clear()


os.register_at_fork(
    before=_copy_before_fork,
    after_in_parent=lambda: vars(_forking).clear(),
    after_in_child=_make_private_in_child,
)
