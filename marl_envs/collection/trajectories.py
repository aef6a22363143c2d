"""Trajectory ids, numbered as TorchRL's collectors number them."""

from __future__ import annotations

from functools import reduce
from operator import or_

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from marl_envs.core.internals import entry, set_unchecked
from marl_envs.core.keys import NEXT, Key
from marl_envs.core.masks import align, can_look
from marl_envs.env.base import Env
from marl_envs.env.loop import Loop, Policy
from marl_envs.env.storage import Destination

COLLECTOR, IDS = "collector", "traj_ids"


def renumbered(ids: Tensor, flags: list[Tensor], counter: Tensor) -> Tensor:
    """`ids`, with new ones where any of the `flags` is set. It advances `counter`."""
    if len(flags) > 1 or flags[0].numel() != ids.numel():
        flags = [reduce(or_, (align(flag, torch.Size((*ids.shape, 1))) for flag in flags))]
    ended = flags[0]
    if can_look(ids):
        rows = ended.numpy().reshape(-1).nonzero()[0]
        if not len(rows):
            return ids
        count, numbers = counter.numpy(), ids.numpy().copy()
        first = int(count)
        numbers.reshape(-1)[rows] = np.arange(first, first + len(rows))
        count[()] = first + len(rows)
        return torch.from_numpy(numbers)
    ended = ended.reshape(-1)
    places = ended.cumsum(0)
    new = torch.where(ended, places + (counter - 1), ids.reshape(-1))
    counter += places[-1]
    return new.view(ids.shape)


class NumberingLoop(Loop):
    """Its input has the ids, if `counter` is given."""

    def __init__(
        self, env: Env, policy: Policy, data: TensorDictBase, counter: Tensor | None
    ) -> None:
        super().__init__(env, policy, data)
        self.counter = counter
        self._flags: list[Key] = [top.done for top in env._boundary.layout.tree.tops]

    def stepped(self, transition: TensorDictBase, out: Destination | None) -> None:
        if self.counter is not None:
            flags = [out.values(x) if out else transition.get((NEXT, *x)) for x in self._flags]
            own = entry(self.data, COLLECTOR)
            set_unchecked(own, IDS, renumbered(entry(own, IDS), flags, self.counter))
