"""The shared memory of a batch. It has no name, so it goes when its last user does."""

from __future__ import annotations

import math
import mmap
import os
import tempfile
from collections.abc import Callable, Collection
from typing import NamedTuple

import torch
from torch import Tensor
from torchrl.data import NonTensor

from marl_envs.batching.pages import LEAST_BYTES, PAGES_EACH, Paged, Role, ShardPages
from marl_envs.core.errors import InputError
from marl_envs.core.internals import put_rows
from marl_envs.core.keys import STEP, Key, TimeStep
from marl_envs.core.layout import Layout, Specs
from marl_envs.env.memory import CACHE_LINE, cloner, copies_of, copy_into


class Place(NamedTuple):
    offset: int
    shape: torch.Size
    dtype: torch.dtype

    @property
    def size(self) -> int:
        return self.shape.numel() * self.dtype.itemsize


class Plan(NamedTuple):
    """Where each tensor lies. From `present` on, bytes say which optional inputs each shard has."""

    actions: dict[Key, Place]
    optional: dict[Key, Place]
    after: dict[Key, Place]
    first: dict[Key, Place]
    present: int
    paged: list[Paged]
    reserved: int  # the bytes before the pages, which take memory only once they are used
    size: int


def plan_for(layout: Layout, with_pages: bool) -> Plan:
    end = 0

    def place(specs: Specs) -> dict[Key, Place]:
        nonlocal end
        places = {}
        for key, spec in specs.items():
            if not isinstance(spec, NonTensor):
                places[key] = Place(end, spec.shape, spec.dtype)
                end += _rounded_up(places[key].size, CACHE_LINE)
        return places

    optional = {**layout.optional_inputs, (STEP,): layout.step_mask_spec}
    actions, extra, after, first = map(
        place, (layout.actions, optional, layout.outputs, layout.observed)
    )
    large = [
        (role, key, x)
        for role, places in zip(Role, (after, first), strict=True)
        for key, x in places.items()
        if with_pages and x.size >= LEAST_BYTES
    ]
    present, marks = end, end + len(extra) * layout.batch_size[0]
    reserved = end = _rounded_up(marks + len(large), mmap.PAGESIZE)
    paged = []
    for mark, (role, key, x) in enumerate(large, marks):
        stride = _rounded_up(x.size, mmap.PAGESIZE)
        start, end = end, end + PAGES_EACH * stride
        paged.append(Paged(role, key, x.shape, x.dtype, mark, tuple(range(start, end, stride))))
    return Plan(actions, extra, after, first, present, paged, reserved, size=end)


def _rounded_up(size: int, unit: int) -> int:
    return math.ceil(size / unit) * unit


def allocate(plan: Plan) -> int:
    """A file descriptor for the plan's bytes. On Linux they don't count against /dev/shm."""
    size = plan.reserved
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("marl_envs")
    else:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    try:
        os.ftruncate(descriptor, plan.size)
        if hasattr(os, "posix_fallocate"):  # Fail now, and not with a bus error in some step.
            os.posix_fallocate(descriptor, 0, size)
    except OSError as error:
        os.close(descriptor)
        raise InputError(
            f"There is no room for the batch's {size / 2**20:.1f} MiB of shared memory "
            f"({error.strerror}). Use fewer rows or smaller observations."
        ) from error
    return descriptor


class Region:
    """Some tensors in shared memory. In a step, pages may stand in for those that are `paged`."""

    def __init__(
        self, memory: Tensor, places: dict[Key, Place], shard: int | None, paged: Collection[Key]
    ) -> None:
        self.views: TimeStep = {}
        for key, x in places.items():
            view = memory[x.offset : x.offset + x.size].view(x.dtype).view(x.shape)
            self.views[key] = view if shard is None else view[shard]
        self._targets, self._paged = tuple(self.views.values()), paged
        self.written: TimeStep = {}
        self._clone = cloner(view.shape for view in self._targets)

    def write(self, time_step: TimeStep, pages: TimeStep) -> None:
        """For a shard. Tensors never change, so repeats are skipped where no other side writes."""
        written, self.written = self.written, time_step
        for key, view in self.views.items():
            if time_step[key] is not written.get(key) or key in self._paged:
                pages.get(key, view).copy_(time_step[key])

    def read(self, pages: TimeStep) -> TimeStep:
        views, clone = self.views, self._clone
        values = copies_of(views, views | pages, pages, clone) if pages else clone(self._targets)
        return dict(zip(views, values, strict=True))


class Buffers:
    """The whole batch's tensors, or one shard's rows of them."""

    def __init__(self, memory: mmap.mmap, plan: Plan, shard: int | None = None) -> None:
        self.memory, whole = memory, torch.frombuffer(memory, dtype=torch.uint8)
        paged = {x.key for x in plan.paged}
        self._actions = Region(whole, plan.actions, shard, ()).views
        self.after = Region(whole, plan.after, shard, paged)
        # Each shard's current time step, but for the tensors that are on loan.
        self.first = Region(whole, plan.first, shard, paged)
        self._optional = Region(whole, plan.optional, shard, ()).views
        self._present = plan.present + (shard or 0) * len(plan.optional)
        self._shards = plan.optional[(STEP,)].shape[0]

    def write_inputs(self, inputs: TimeStep, shards: list[int] | None) -> None:
        """For `shards`, or for all. The others may be reading theirs."""
        present, start = bytes([key in inputs for key in self._optional]), self._present
        views = {**self._actions, **{key: x for key, x in self._optional.items() if key in inputs}}
        if shards is None:
            self.memory[start : start + len(present) * self._shards] = present * self._shards
            for key, view in views.items():
                copy_into(view, inputs[key])
            return
        for shard in shards:
            at = start + shard * len(present)
            self.memory[at : at + len(present)] = present
        index = torch.tensor(shards, dtype=torch.int64)
        for key, view in views.items():
            put_rows(view, index, inputs[key].cpu().index_select(0, index))

    def read_inputs(self) -> TimeStep:
        """Views, which the next step overwrites."""
        inputs = dict(self._actions)
        for at, (key, view) in enumerate(self._optional.items(), self._present):
            if self.memory[at]:
                inputs[key] = view
        return inputs


class ShardBuffers(Buffers):
    """What a worker reads and writes."""

    def __init__(self, memory: mmap.mmap, plan: Plan, shard: int) -> None:
        super().__init__(memory, plan, shard)
        self._pages = ShardPages(memory, plan.paged, shard)

    def write_results(self, after: TimeStep | None, first: TimeStep) -> None:
        if after is not None:
            self.after.write(after, self._pages.marked(Role.AFTER))
        self.first.write(first, self._pages.marked(Role.FIRST))

    def step_in_place(self, step: Callable[[TimeStep, TimeStep], bool | None]) -> bool | None:
        first = self.first.views | self._pages.marked(Role.FIRST)
        was_reset = step(self.after.views | self._pages.marked(Role.AFTER), first)
        if was_reset is not None:
            self.after.written, self.first.written = {}, {}
        return was_reset
