"""Vector envs that honour `reset_mask`, in any autoreset mode."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from marl_envs.adapters.arrays import Arrays
from marl_envs.adapters.base import arguments_of, cannot_wait
from marl_envs.adapters.render import own_frame, require_rgb_mode
from marl_envs.adapters.single_agent import SingleAgentEngine
from marl_envs.adapters.spaces import Array
from marl_envs.core.errors import ContractError, InputError
from marl_envs.core.keys import DONE
from marl_envs.env.render import Image
from marl_envs.extras import require


def resets_in_step(env: Any) -> bool:
    """Whether the mode is SAME_STEP. In the other two, a masked reset replaces the env's own."""
    vector = require("gymnasium.vector", "gymnasium")
    # ALE writes its mode into the base class's metadata, which other envs may inherit.
    metadata = {} if env.metadata is vector.VectorEnv.metadata else env.metadata
    mode = getattr(env.unwrapped, "autoreset_mode", metadata.get("autoreset_mode"))
    return mode is not None and vector.AutoresetMode(mode) is vector.AutoresetMode.SAME_STEP


def final_observations(env: Any, same_step: bool, info: Any) -> Any:
    """The last observations of a step on which a row ended, if the env has reset that row."""
    if same_step != ("final_obs" in info):
        raise ContractError(
            f"{type(env.unwrapped).__name__} ended an episode with{'out' * same_step} "
            f"info['final_obs'], but its metadata['autoreset_mode'] is {'not ' * (not same_step)}"
            "SAME_STEP. Declare the mode that it follows."
        )
    return info.get("final_obs")


class VectorEngine(SingleAgentEngine):
    """For `SyncVectorEnv` and `AsyncVectorEnv`, which take a list of seeds."""

    STATE: ClassVar = {"simulator": "simulator", "restarted": "_restarted", "firsts": "_firsts"}

    def __init__(self, env: Any, **settings: Any) -> None:
        spaces = env.single_observation_space, env.single_action_space
        super().__init__((env.num_envs,), spaces, **settings)
        self.simulator, self.layout = env, replace(self.layout, can_freeze=False, can_wait=False)
        self._same_step = resets_in_step(env)
        # The rows that the env has reset by itself, and what they observed then.
        self._restarted = np.zeros(self.count, bool)
        self._firsts: Arrays = {}

    def seed_for(self, rows: Array) -> Any:
        """The `seed` argument of a reset of `rows`."""
        seeds = {row: self.seeds.pop(row, None) for row in rows.tolist()}
        return [seeds.get(row) for row in range(self.count)]

    def waits_for_seed(self, row: int) -> bool:
        return row in self.seeds

    def settings(self) -> dict[str, Any]:
        return {"arguments": arguments_of(self.simulator)}

    def reset_rows(self, rows: Array) -> Arrays:
        if rows is self.every_row:
            observations, info = self.simulator.reset(seed=self.seed_for(rows))
            self._restarted[:] = False
            return self.read_batch(observations, info, self.count)
        arrays = self.observations()
        ready = np.array([self._restarted[x] and not self.waits_for_seed(x) for x in rows.tolist()])
        sources = [(rows[ready], self._firsts)] if ready.any() else []
        if not ready.all():
            sources.append((rows[~ready], self._masked_reset(rows[~ready])))
        for chosen, source in sources:
            for key, array in arrays.items():
                array[chosen] = source[key][chosen]
        self._restarted[rows] = False
        return arrays

    def step_rows(self, rows: Array, actions: Arrays) -> Arrays:
        env = self.simulator
        if rows is not self.every_row:
            row = int(np.setdiff1d(self.every_row, rows)[0])
            way_out = " With from_gymnasium(factory, num_envs=...), rows can wait."
            ended = bool(self.shown[DONE,][row, 0])
            raise cannot_wait(type(env.unwrapped).__name__, row, ended, way_out)
        observations, *results, info = env.step(self.actions.batched(list(actions.values())))
        arrays, flags = (
            self.read_batch(observations, info, self.count),
            self.results(rows, *results),
        )
        ended_rows = flags[DONE,][:, 0]
        if ended_rows.any():
            finals = final_observations(env, self._same_step, info)
            if finals is not None:
                self._restarted, self._firsts = ended_rows.copy(), arrays
                arrays = self._with_finals(ended_rows, finals, info.get("final_info"))
        return {**arrays, **flags}

    def render(self, row: int) -> Image:
        env = self.simulator
        # The mode can't be lent to envs that may be in other processes.
        require_rgb_mode(type(env.unwrapped).__name__, env.render_mode)
        return own_frame(env, row)

    def close(self) -> None:
        self.simulator.close()

    def _masked_reset(self, rows: Array) -> Arrays:
        mask = np.zeros(self.count, bool)
        mask[rows] = True
        observations, info = self.simulator.reset(
            seed=self.seed_for(rows), options={"reset_mask": mask}
        )
        return self.read_batch(observations, info, self.count)

    def _with_finals(self, ended: Array, finals: Any, info: Any) -> Arrays:
        arrays = {key: array.copy() for key, array in self._firsts.items()}
        by_row = getattr(finals, "dtype", None) == np.dtype(object)
        for leaf in self.leaves:
            arrays[leaf.key][ended] = (
                [leaf.read(final) for final in finals[ended]]
                if by_row
                else leaf.read(finals, (self.count,))[ended]
            )
        for entry in self.infos:
            for key, array in entry.of_batch(info, self.count).items():
                arrays[key][ended] = array[ended]
        return arrays


class AtariEngine(VectorEngine):
    def render(self, row: int) -> Image:
        raise InputError(
            "AtariVectorEnv can't draw. Use single envs, as make('gymnasium/ALE/Pong-v5') does."
        )

    def seed_for(self, rows: Array) -> Any:
        return np.array([self.seeds.pop(row, -1) for row in rows.tolist()])


class UnknownVectorEngine(VectorEngine):
    """For an env that honoured `reset_mask` in a trial, which is no proof that it always will."""

    def __init__(self, env: Any, **settings: Any) -> None:
        super().__init__(env, **settings)
        self.layout = replace(self.layout, rows_interact="it takes one seed for all of its rows")

    def seed_for(self, rows: Array) -> Any:
        return next(iter(self.take_seeds()), None) if rows is self.every_row else None

    def waits_for_seed(self, row: int) -> bool:
        return False

    def _masked_reset(self, rows: Array) -> Arrays:
        arrays = super()._masked_reset(rows)
        others = ~self._restarted
        others[rows] = False
        for leaf in self.leaves:
            now, before = arrays[leaf.key][others], self.shown[leaf.key][others]
            if not np.array_equal(now, before, equal_nan=True):
                raise ContractError(
                    f"{type(self.simulator.unwrapped).__name__} changed rows outside its "
                    "reset_mask. Pass a function that makes single envs, with num_envs=."
                )
        return arrays
