"""Ids that differ between collectors."""

from __future__ import annotations

from tensordict import TensorDictBase

from marl_envs.core.errors import InputError
from marl_envs.core.keys import as_key, whole_number

_IDS = ("traj_ids", "life_id")


class DistinctIds:
    """The `postproc` of collector `index` of `count`, where each numbers its episodes from 0.

    It turns every "traj_ids" and "life_id" into `id * count + index`.
    """

    def __init__(self, index: int, count: int) -> None:
        self.index, self.count = whole_number("index", index, 0), whole_number("count", count, 1)
        if index >= count:
            raise InputError(f"index must be from 0 to {count - 1}; got {index}.")

    def __call__(self, batch: TensorDictBase) -> TensorDictBase:
        result = batch.copy()  # The collector goes on using its own.
        for key, ids in batch.items(True, True):
            if as_key(key)[-1] in _IDS:
                result.set(key, ids * self.count + self.index)
        return result
