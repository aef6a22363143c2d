"""Trajectory ids, numbered as TorchRL's collectors number them."""

from __future__ import annotations

from functools import reduce
from operator import or_

import numpy as np
import torch
from numpy.typing import NDArray
from tensordict import TensorDictBase
from torch import Tensor

from marl_envs.core.alignment import align, can_look
from marl_envs.core.internals import entry, set_unchecked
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

    def stepped(self, transition: TensorDictBase, out: Destination | None) -> None:
        if self.counter is None:
            return
        own = entry(self.data, COLLECTOR)
        ids = entry(own, IDS)
        if out is not None and can_look(ids):
            ended = reduce(or_, map(out.rows_with, self._flags))
            ids = _renumbered_rows(ids, ended.nonzero()[0], self.counter)
        else:
            flags = (out.values(x) if out else transition.get((NEXT, *x)) for x in self._flags)
            shape = torch.Size((*ids.shape, 1))
            ids = _renumbered(ids, reduce(or_, (align(x, shape) for x in flags)), self.counter)
        set_unchecked(own, IDS, ids)


def renumber(data: TensorDictBase, rows: NDArray[np.bool_], counter: Tensor) -> None:
    """Start new trajectories in those rows of a next input."""
    ids, chosen = data[COLLECTOR, IDS], torch.as_tensor(rows, device=counter.device)
    data[COLLECTOR, IDS] = _renumbered(ids.to(counter.device), chosen, counter).to(ids.device)


def _renumbered(ids: Tensor, ended: Tensor, counter: Tensor) -> Tensor:
    """`ids`, with new ones for the rows that have `ended`. It advances `counter`."""
    ended = ended.reshape(-1)
    places = ended.cumsum(0)
    new = torch.where(ended, places + (counter - 1), ids.reshape(-1))
    counter += places[-1]
    return new.view(ids.shape)


def _renumbered_rows(ids: Tensor, rows: NDArray[np.intp], counter: Tensor) -> Tensor:
    """The same for flat indices, in a third of the time."""
    if not len(rows):
        return ids
    count, numbers = counter.numpy(), ids.numpy().copy()
    first = count.item()
    numbers.put(rows, np.arange(first, first + len(rows)))
    count.fill(first + len(rows))
    return torch.from_numpy(numbers)
