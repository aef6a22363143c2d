"""The shared memory of a batch. It has no name, so it goes when its last user does."""

from __future__ import annotations

import math
import mmap
import os
import tempfile
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torchrl.data import NonTensor

from marl_envs.core.errors import InputError
from marl_envs.core.keys import STEP, Key, TimeStep
from marl_envs.core.layout import Layout, Specs
from marl_envs.env.memory import CACHE_LINE, cloner


class Place(NamedTuple):
    offset: int
    shape: torch.Size
    dtype: torch.dtype


class Plan(NamedTuple):
    """Where each tensor lies. From `present` on, bytes say which optional inputs each shard has."""

    actions: dict[Key, Place]
    optional: dict[Key, Place]
    after: dict[Key, Place]
    first: dict[Key, Place]
    present: int
    size: int


def plan_for(layout: Layout) -> Plan:
    end = 0

    def place(specs: Specs) -> dict[Key, Place]:
        nonlocal end
        places = {}
        for key, spec in specs.items():
            if not isinstance(spec, NonTensor):
                places[key] = Place(end, spec.shape, spec.dtype)
                size = spec.shape.numel() * spec.dtype.itemsize
                end += math.ceil(size / CACHE_LINE) * CACHE_LINE
        return places

    optional = {**layout.optional_inputs, (STEP,): layout.step_mask_spec}
    actions, extra, after, first = map(
        place, (layout.actions, optional, layout.outputs, layout.observed)
    )
    size = end + len(extra) * layout.batch_size[0]
    return Plan(actions, extra, after, first, present=end, size=size)


def allocate(size: int) -> int:
    """A file descriptor for `size` bytes. On Linux they don't count against /dev/shm."""
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("marl_envs")
    else:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    try:
        os.ftruncate(descriptor, size)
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
    """Some tensors in shared memory."""

    def __init__(self, memory: Tensor, places: dict[Key, Place], shard: int | None) -> None:
        self.views: TimeStep = {}
        for key, (offset, shape, dtype) in places.items():
            view = memory[offset : offset + shape.numel() * dtype.itemsize].view(dtype).view(shape)
            self.views[key] = view if shard is None else view[shard]
        self._targets = tuple(self.views.values())
        self.written: TimeStep = {}
        self._clone = cloner(view.shape for view in self._targets)

    def write(self, time_step: TimeStep) -> None:
        """For a region's only writer. Tensors never change, so repeats are skipped."""
        written, self.written = self.written, time_step
        for key, view in self.views.items():
            if time_step[key] is not written.get(key):
                view.copy_(time_step[key])

    def read(self) -> TimeStep:
        return dict(zip(self.views, self._clone(self._targets), strict=True))


class Buffers:
    """The whole batch's tensors, or one shard's rows of them."""

    def __init__(self, memory: mmap.mmap, plan: Plan, shard: int | None = None) -> None:
        self._map, whole = memory, torch.frombuffer(memory, dtype=torch.uint8)
        self._actions = Region(whole, plan.actions, shard).views
        self.after = Region(whole, plan.after, shard)
        self.first = Region(whole, plan.first, shard)  # always each shard's current time step
        self._optional = Region(whole, plan.optional, shard).views
        self._present = plan.present + (shard or 0) * len(plan.optional)
        self._shards = (plan.size - plan.present) // len(plan.optional)

    def write_inputs(self, inputs: TimeStep, shards: list[int] | None) -> None:
        """For `shards`, or for all. The others may be reading theirs."""
        present, start = bytes([key in inputs for key in self._optional]), self._present
        views = {**self._actions, **{key: x for key, x in self._optional.items() if key in inputs}}
        if shards is None:
            self._map[start:] = present * self._shards
            for key, view in views.items():
                view.copy_(inputs[key])
            return
        for shard in shards:
            self._map[start + shard * len(present) : start + (shard + 1) * len(present)] = present
        index = torch.tensor(shards, dtype=torch.int64)
        for key, view in views.items():
            view.index_copy_(0, index, inputs[key].cpu().index_select(0, index))

    def read_inputs(self) -> TimeStep:
        """Views, which the next step overwrites."""
        inputs = dict(self._actions)
        for at, (key, view) in enumerate(self._optional.items(), self._present):
            if self._map[at]:
                inputs[key] = view
        return inputs

    def write_results(self, after: TimeStep | None, first: TimeStep) -> None:
        if after is not None:
            self.after.write(after)
        self.first.write(first)

    def step_in_place(self, step: Callable[[TimeStep, TimeStep], bool | None]) -> bool | None:
        was_reset = step(self.after.views, self.first.views)
        if was_reset is not None:
            self.after.written, self.first.written = {}, {}
        return was_reset
