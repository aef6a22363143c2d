"""The `[rows, time]` tensors of a batch, and the ways to write a step into them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from marl_envs.core.engine import Scatter
from marl_envs.core.internals import copy_each, exactly_like
from marl_envs.core.lazy import cached_property
from marl_envs.env.memory import Memory
from marl_envs.env.modes import outside_inference

_MOST_STAGED = 2**14  # bytes of one value in one step
_MOST_SCATTERED = 2**20  # bytes of one step. Torch shares larger copies among its threads.


class Room(NamedTuple):
    """Where a batch's tensors come from, and the quickest way into them."""

    memory: Memory
    scatter: Scatter | None = None


class Like(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


class Columns:
    """A `[rows, time, ...]` tensor for each of some values.

    With no scatter, small values that `may_wait` lie with time first until `finish`. Torch's copy
    into scattered rows costs several times as much as one into a single block.
    """

    @outside_inference
    def __init__(
        self, likes: list[Like], rank: int, length: int, room: Room, may_wait: bool = False
    ) -> None:
        self._likes, self._rank, self._length, self._memory = likes, rank, length, room.memory
        self.all = [
            room.memory.new((*x.shape[:rank], length, *x.shape[rank:]), x.dtype, x.device)
            for x in likes
        ]
        is_small = 0 < sum(x.nbytes for x in self.all) <= _MOST_SCATTERED * length
        self._scatter = room.scatter if is_small and all(x.is_cpu for x in self.all) else None
        self._may_wait = may_wait and self._scatter is None
        self._staged: dict[int, Tensor] = {}

    def try_scatter(self, at: int, values: list[Any]) -> bool:
        """Write the values in one call, if they are just what that takes."""
        if self._scatter is None:
            return False
        assert at < self._length
        fits, scatter = self._quick
        if done := fits(*values):
            scatter(at, values)
        return done

    def write(self, at: int, values: list[Any]) -> None:
        copy_each(self.steps[at], values)

    @cached_property
    @outside_inference
    def steps(self) -> list[tuple[Tensor, ...]]:
        """Where each step's values go."""
        columns, most = [], _MOST_STAGED * min(self._length, 256)
        for at, (like, column) in enumerate(zip(self._likes, self.all, strict=True)):
            if self._may_wait and column.is_cpu and column.nbytes <= most:
                self._staged[at], steps = self._memory.stage(at, like, self._length)
            else:
                steps = column.unbind(self._rank)
            columns.append(steps)
        return list(zip(*columns, strict=True)) or [()] * self._length

    def finish(self) -> list[Tensor]:
        for at, staged in self._staged.items():
            self.all[at].copy_(staged.movedim(0, self._rank))
        return self.all

    @cached_property
    def _quick(self) -> tuple[Callable[..., bool], Callable[[int, list[Any]], None]]:
        assert self._scatter is not None
        likes = [torch.empty(x.shape, dtype=x.dtype, device=x.device) for x in self._likes]
        rows = likes[0].shape[: self._rank].numel()
        return exactly_like(likes), self._scatter.copier(self.all, rows, self._length)
