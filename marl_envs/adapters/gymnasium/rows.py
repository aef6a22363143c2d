"""Single Gymnasium envs, one for each row."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np

from marl_envs.adapters.arrays import Arrays
from marl_envs.adapters.base import arguments_by_row
from marl_envs.adapters.gymnasium.envs import SingleEnvs
from marl_envs.adapters.gymnasium.native import OneRow
from marl_envs.adapters.single_agent import SingleAgentEngine, common_spaces
from marl_envs.adapters.spaces import Array
from marl_envs.core.state import Rows, State
from marl_envs.env.render import Image


class RowsEngine(SingleEnvs, SingleAgentEngine):
    STATE: ClassVar = {"vector env": "_owner"}

    def __init__(
        self, envs: list[Any], size: tuple[int, ...], owner: Any = None, **settings: Any
    ) -> None:
        if owner is None:
            spaces = common_spaces((env.observation_space, env.action_space) for env in envs)
        else:
            spaces = owner.single_observation_space, owner.single_action_space
        super().__init__(size, spaces, **settings)
        self.hold(envs, size, owner)

    def settings(self) -> dict[str, Any]:
        return arguments_by_row(self._simulators())

    def state(self) -> State:
        state = super().state()
        seeds = [env.first_seed for env in self._envs if isinstance(env, OneRow)]
        state.objects.update({"envs": self._simulators(), "row seeds": seeds})
        return state

    def load_state(self, rows: Rows, objects: dict[str, Any]) -> None:
        super().load_state(rows, objects)
        for env, seed in zip(self._envs, objects["row seeds"], strict=False):
            env.first_seed = seed

    def _simulators(self) -> list[Any]:
        return [env.vector_env if isinstance(env, OneRow) else env for env in self._envs]

    def reset_rows(self, rows: Array) -> Arrays:
        arrays = self.observations()
        for row in rows.tolist():
            self.write_row(arrays, row, *self._envs[row].reset(**self.take_arguments(row)))
        return arrays

    def step_rows(self, rows: Array, actions: Arrays) -> Arrays:
        arrays, envs, leaf = self.observations(), self._envs, self.leaves[0]
        # The usual observation, one array of the declared form, is stored with no further call.
        array = np.ndarray
        plain = None if leaf.route or self.infos else array
        target, shape, dtype = arrays[leaf.key], leaf.shape, leaf.dtype
        chosen = self.actions.by_row(list(actions.values()))
        results: list[Any] = []
        for row in rows.tolist():
            seen, reward, terminated, truncated, info = envs[row].step(chosen[row])
            # At once, since envs may share or reuse their arrays.
            if type(seen) is plain and seen.shape == shape and seen.dtype is dtype:
                target[row] = seen
            else:
                self.write_row(arrays, row, seen, info)
            results += reward.copy() if type(reward) is array else reward, terminated, truncated
        return {**arrays, **self.results(rows, results[::3], results[1::3], results[2::3])}

    def render(self, row: int) -> Image:
        env = self._envs[row]
        return env.frame() if isinstance(env, OneRow) else super().render(row)
