"""Simulators with one agent and Gymnasium's spaces, under TorchRL's flat keys."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torchrl.data import Unbounded

from marl_envs.adapters.arrays import ArrayEngine, Arrays
from marl_envs.adapters.base import flat_layout
from marl_envs.adapters.infos import info_entries
from marl_envs.adapters.rewards import fitted_reward
from marl_envs.adapters.spaces import Actions, Array, fitted, leaves_of
from marl_envs.core import rules
from marl_envs.core.errors import InputError
from marl_envs.core.keys import ACTION, DONE, OBSERVATION, REWARD, TERMINATED, TRUNCATED
from marl_envs.env.base import default_device

_FLOAT, _BOOL = np.dtype(np.float32), np.dtype(np.bool_)
_FOR_AGENTS = (
    " For one for each agent, give the env Tuple spaces, and use from_gymnasium(function, "
    "tuple_as_agents=True)."
)


class SingleAgentEngine(ArrayEngine):
    """`spaces` are one row's, for observations and for actions."""

    def __init__(
        self,
        size: Sequence[int],
        spaces: tuple[Any, Any],
        seed: int | None,
        info_keys: Any,
        device: Any = None,
        objectives: int = 1,
    ) -> None:
        self._objectives = objectives
        self.leaves = leaves_of(spaces[0], (OBSERVATION,))
        self.actions = Actions(spaces[1], (ACTION,))
        self.infos = info_entries(info_keys)
        observed = {leaf.key: leaf.spec for leaf in self.leaves}
        for entry in self.infos:
            observed.update(entry.specs)
        layout = flat_layout(
            torch.Size(size),
            default_device(device),
            observed,
            {(REWARD,): Unbounded((objectives,), dtype=torch.float32)},
            {leaf.key: leaf.spec for leaf in self.actions.leaves},
        )
        super().__init__(layout, seed)

    def write_row(self, arrays: Arrays, row: int, observation: Any, info: Any) -> None:
        for leaf in self.leaves:
            arrays[leaf.key][row] = leaf.read(observation)
        for entry in self.infos:
            for key, value in entry.of_row(info).items():
                arrays[key][row] = value

    def read_batch(self, observations: Any, infos: Any, count: int) -> Arrays:
        """New arrays from the results of `count` rows."""
        arrays = {leaf.key: leaf.read(observations, (count,)).copy() for leaf in self.leaves}
        for entry in self.infos:
            arrays.update(entry.of_batch(infos, count))
        return arrays

    def results(self, rows: Array, rewards: Any, terminated: Any, truncated: Any) -> Arrays:
        """Whole arrays of rewards and flags, from those of `rows`."""
        done = terminated = _column(terminated, TERMINATED, len(rows), _BOOL)
        if rows is self.every_row and type(truncated) is list and not any(truncated):
            truncated = self.blank[TRUNCATED,]
        else:
            truncated = _column(truncated, TRUNCATED, len(rows), _BOOL)
            done = rules.is_done(terminated, truncated)
        new: Arrays = {
            (DONE,): done,
            (TERMINATED,): terminated,
            (TRUNCATED,): truncated,
            (REWARD,): self._rewards(rewards, len(rows)),
        }
        return self.placed(rows, new)

    def _rewards(self, rewards: Any, count: int) -> Array:
        shape = (self._objectives,)
        if self._objectives == 1 and (column := _plain_column(rewards, count, _FLOAT)) is not None:
            return column
        if isinstance(rewards, list):
            return np.stack([fitted_reward(x, (REWARD,), shape, _FOR_AGENTS) for x in rewards])
        return fitted_reward(rewards, (REWARD,), (count, *shape), _FOR_AGENTS)


def common_spaces(spaces: Iterable[Any]) -> Any:
    """The spaces that every row must have."""
    first, *others = spaces
    for row, own in enumerate(others, 1):
        if own != first:
            raise InputError(
                f"The envs of a batch must have the same spaces: env 0 has {first}, env {row} has "
                f"{own}. Pad them to one form, or batch them apart."
            )
    return first


def _column(values: Any, name: str, count: int, dtype: np.dtype[Any]) -> Array:
    if (column := _plain_column(values, count, dtype)) is not None:
        return column
    advice = f"Return one bool.{_FOR_AGENTS}"
    if isinstance(values, list):
        return np.stack([fitted(value, (name,), (1,), dtype, advice) for value in values])
    return fitted(values, (name,), (count, 1), dtype, advice)


def _plain_column(values: Any, count: int, dtype: np.dtype[Any]) -> Array | None:
    if isinstance(values, list):
        try:
            values = np.array(values)
        except ValueError:  # Some are numbers, and some arrays.
            return None
    if type(values) is np.ndarray and values.shape == (count,) and values.dtype.kind in "biuf":
        return values.astype(dtype)[:, None]
    return None
