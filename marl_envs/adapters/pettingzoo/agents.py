"""One PettingZoo agent: its specs, and where its values lie in its group."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from marl_envs.adapters.arrays import Arrays
from marl_envs.adapters.groups import slot
from marl_envs.adapters.infos import InfoEntry
from marl_envs.adapters.spaces import Actions, fitted, leaves_of
from marl_envs.core.keys import ACTION, ACTION_MASK, OBSERVATION, REWARD, Key
from marl_envs.core.layout import Layout, Specs, flag_spec
from marl_envs.env.sampling import mask_key, mask_shape

_BOOL = np.dtype(np.bool_)


class Agent:
    def __init__(self, env: Any, id: Any, infos: list[InfoEntry], masks_in_infos: bool) -> None:
        self.id, self._infos = id, infos
        self.actions = Actions(env.action_space(id), (ACTION,))
        space = env.observation_space(id)
        self._masks = [
            (mask_key(leaf.key), leaf, tuple(shape))
            for leaf in self.actions.leaves
            if (shape := mask_shape(leaf.spec)) is not None
        ]
        parts = dict(space) if isinstance(space, Mapping) and self._masks else {}
        self._mask_observed = parts.pop(ACTION_MASK, None) is not None
        if not self._mask_observed:
            self._leaves = leaves_of(space, (OBSERVATION,))
            self._masks = self._masks if masks_in_infos else []
        elif list(parts) == [OBSERVATION]:
            self._leaves = leaves_of(parts[OBSERVATION], (OBSERVATION,), (OBSERVATION,))
        else:
            self._leaves = [
                leaf
                for name, part in parts.items()
                for leaf in leaves_of(part, (OBSERVATION, str(name)), (name,))
            ]
        self.observed: Specs = {leaf.key: leaf.spec for leaf in self._leaves}
        self.observed.update({k: flag_spec(x, torch.device("cpu")) for k, _, x in self._masks})
        for entry in infos:
            self.observed.update(entry.specs)

    def join(self, layout: Layout, group: str, place: int) -> None:
        self.group, self.place = group, place
        self._slots = {key: slot(layout.observations, group, place, key) for key in self.observed}
        self._targets = [(leaf, *self._slots[leaf.key]) for leaf in self._leaves]
        self.reward: Key = (group, REWARD)
        self._inputs = [slot(layout.actions, group, place, x.key) for x in self.actions.leaves]

    def chosen(self, actions: Arrays) -> list[Any]:
        """This agent's action in each row."""
        return self.actions.by_row([actions[key][:, at] for key, at in self._inputs])

    def write(self, arrays: Arrays, row: int, observation: Any, info: Any, acts: bool) -> None:
        """An agent that `acts` and was given no mask may do anything."""
        for leaf, key, at in self._targets:
            value = leaf.pick(observation) if leaf.route else observation
            ready = type(value) is np.ndarray and (value.shape, value.dtype) == leaf.form
            arrays[key][row, at] = value if ready else leaf.fit(value, ())
        if self._masks or self._infos:
            self._write_more(arrays, row, observation, info, acts)

    def _write_more(
        self, arrays: Arrays, row: int, observation: Any, info: Any, acts: bool
    ) -> None:
        values: dict[Key, Any] = {}
        for key, leaf, shape in self._masks:
            given = observation[ACTION_MASK] if self._mask_observed else info.get(ACTION_MASK)
            mask = None if given is None else leaf.pick(given)
            if isinstance(mask, tuple) and np.ndim(mask[0]):  # A MultiDiscrete's, part by part.
                mask = np.concatenate(mask)
            values[key] = acts if mask is None else fitted(mask, key, shape, _BOOL)
        for entry in self._infos:
            values.update(entry.of_row(info))
        for name, value in values.items():
            key, at = self._slots[name]
            arrays[key][row, at] = value
