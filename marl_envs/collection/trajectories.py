"""Trajectory ids, numbered as TorchRL's collectors number them."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from operator import or_
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from tensordict import TensorDictBase
from torch import Tensor

from marl_envs.core.alignment import align, can_look
from marl_envs.core.internals import entry, exactly_like, set_unchecked
from marl_envs.core.keys import NEXT, Key
from marl_envs.env.base import Env
from marl_envs.env.loop import Loop, Policy
from marl_envs.env.storage import Destination

COLLECTOR, IDS = "collector", "traj_ids"


class NumberingLoop(Loop):
    """Its input has the ids, if `counter` is given."""

    def __init__(
        self, env: Env, policy: Policy, data: TensorDictBase, counter: Tensor | None
    ) -> None:
        super().__init__(env, policy, data)
        self.counter = counter
        self._flags: list[Key] = [top.done for top in env._boundary.layout.tree.tops]
        self._quick: tuple[Destination, Callable[..., bool], Callable[..., Tensor]] | None = None

    def stepped(self, transition: TensorDictBase, out: Destination | None) -> None:
        if self.counter is None:
            return
        own = entry(self.data, COLLECTOR)
        ids = entry(own, IDS)
        if (quick := self._quick) and quick[0] is out and quick[1](ids):
            ids = quick[2](out.at, ids)
        elif out is not None and can_look(ids):
            if not out.at:
                self._prepare(out, self.counter)
            ended = reduce(or_, map(out.rows_with, self._flags))
            ids = _renumbered_rows(ids, ended.nonzero()[0], self.counter)
        else:
            flags = (out.values(x) if out else transition.get((NEXT, *x)) for x in self._flags)
            shape = torch.Size((*ids.shape, 1))
            ids = _renumbered(ids, reduce(or_, (align(x, shape) for x in flags)), self.counter)
        set_unchecked(own, IDS, ids)

    def _prepare(self, out: Destination, counter: Tensor) -> None:
        """Machine code serves an env that has one flag for each row."""
        size, ended, scatter = self.env.batch_size, out.column(self._flags[0]), out.scatter
        is_plain = len(self._flags) == 1 and ended.shape == (*size, out.length, 1)
        if scatter and is_plain and counter.dtype == torch.int64:
            fits = exactly_like([counter.new_empty(size)])
            self._quick = out, fits, scatter.renumberer(ended, size.numel(), out.length, counter)


class SharedNumberingLoop(NumberingLoop):
    """Other processes advance its counter too, so that stays on the CPU, behind their lock."""

    def __init__(
        self, env: Env, policy: Policy, data: TensorDictBase, counter: Tensor, lock: Any
    ) -> None:
        super().__init__(env, policy, data, counter)
        self._lock = lock

    def stepped(self, transition: TensorDictBase, out: Destination | None) -> None:
        with self._lock:
            super().stepped(transition, out)


def renumber(data: TensorDictBase, rows: NDArray[np.bool_], counter: Tensor) -> None:
    """Start new trajectories in those rows of a next input."""
    data[COLLECTOR, IDS] = _renumbered(data[COLLECTOR, IDS], torch.from_numpy(rows), counter)


def _renumbered(ids: Tensor, ended: Tensor, counter: Tensor) -> Tensor:
    """`ids`, with new ones for the rows that have `ended`. It advances `counter`."""
    ended = ended.reshape(-1).to(counter.device)
    places = ended.cumsum(0)
    new = torch.where(ended, places + (counter - 1), ids.reshape(-1).to(counter.device))
    counter += places[-1]
    return new.view(ids.shape).to(ids.device)


def _renumbered_rows(ids: Tensor, rows: NDArray[np.intp], counter: Tensor) -> Tensor:
    """The same for flat indices, in a third of the time."""
    if not len(rows):
        return ids
    count, numbers = counter.numpy(), ids.numpy().copy()
    first = count.item()
    numbers.put(rows, np.arange(first, first + len(rows)))
    count.fill(first + len(rows))
    return torch.from_numpy(numbers)
