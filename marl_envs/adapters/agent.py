"""One agent with Gymnasium's spaces: its specs, and where its values lie in its group."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any

import numpy as np

from marl_envs.adapters.action_masks import ActionMasks, is_maskable
from marl_envs.adapters.arrays import Arrays
from marl_envs.adapters.groups import slot
from marl_envs.adapters.infos import InfoEntry
from marl_envs.adapters.rewards import fitted_reward
from marl_envs.adapters.spaces import Actions, leaves_of
from marl_envs.core.keys import ACTION, ACTION_MASK, OBSERVATION, REWARD, Key
from marl_envs.core.layout import Layout, Specs

_NUMBERS = float, int, np.floating, np.integer


class Agent:
    """`spaces` are for observations and actions. `first_info` shows if infos have a mask."""

    def __init__(
        self,
        id: Any,
        spaces: tuple[Any, Any],
        objectives: int = 1,
        infos: Sequence[InfoEntry] = (),
        first_info: Mapping[str, Any] | None = None,
    ) -> None:
        self.id, self.objectives, self._infos = id, objectives, infos
        space, self.actions = spaces[0], Actions(spaces[1], (ACTION,))
        self.action_specs: Specs = {leaf.key: leaf.spec for leaf in self.actions.leaves}
        maskable = is_maskable(self.actions)
        parts = dict(space) if isinstance(space, Mapping) and maskable else {}
        declared = parts.pop(ACTION_MASK, None)
        self._mask_observed, self._masks = declared is not None, None
        if declared is not None:
            self._masks = ActionMasks(self.actions, deepcopy(declared).sample())
        elif maskable and first_info and ACTION_MASK in first_info:
            self._masks = ActionMasks(self.actions, first_info[ACTION_MASK])
        if declared is None:
            self._leaves = leaves_of(space, (OBSERVATION,))
        elif list(parts) == [OBSERVATION]:
            self._leaves = leaves_of(parts[OBSERVATION], (OBSERVATION,), (OBSERVATION,))
        else:
            self._leaves = [
                leaf
                for name, part in parts.items()
                for leaf in leaves_of(part, (OBSERVATION, str(name)), (name,))
            ]
        self.observed: Specs = {leaf.key: leaf.spec for leaf in self._leaves}
        self.observed.update(self._masks.specs if self._masks else {})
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

    def earned(self, reward: Any) -> Any:
        """`reward` as a number, or as a new array of the agent's objectives."""
        if self.objectives == 1 and isinstance(reward, _NUMBERS):
            return reward
        array = fitted_reward(reward, self.reward, (self.objectives,))
        return array if self.objectives > 1 else array[0]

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
        if self._masks:
            holder = observation if self._mask_observed else info or {}
            values = self._masks.read(holder.get(ACTION_MASK), acts)
        for entry in self._infos:
            values.update(entry.of_row(info))
        for name, value in values.items():
            key, at = self._slots[name]
            arrays[key][row, at] = value
