"""Vector envs that honour `reset_mask`, in any autoreset mode."""

from __future__ import annotations

from contextlib import closing
from copy import deepcopy
from dataclasses import replace
from typing import Any, ClassVar

import cloudpickle
import numpy as np

from marl_envs.adapters.arrays import Arrays
from marl_envs.adapters.base import arguments_of, cannot_wait
from marl_envs.adapters.gymnasium.single import single_env_reseeds
from marl_envs.adapters.infos import info_entries
from marl_envs.adapters.render import own_frame, require_rgb_mode
from marl_envs.adapters.single_agent import SingleAgentEngine
from marl_envs.adapters.spaces import Array, leaves_of
from marl_envs.core.errors import ContractError, InputError
from marl_envs.core.keys import DONE, OBSERVATION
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


def check_stock(base: Any, info_keys: Any) -> None:
    """Refuse the two set-ups in which Gymnasium's own vector envs give wrong data."""
    name = type(base).__name__
    if base.autoreset_mode.name == "NEXT_STEP" and not getattr(base, "shared_memory", True):
        raise InputError(
            f"{name}(shared_memory=False) in NEXT_STEP mode resets a row again after each reset. "
            "Set shared_memory=True, or autoreset_mode=AutoresetMode.DISABLED."
        )
    if base.autoreset_mode.name == "SAME_STEP" and (what := _overwritten(base, info_keys)):
        raise InputError(
            f"These envs reuse their {what}s, so {name} in SAME_STEP mode overwrites each last "
            f"{what} with the next first one. Choose another autoreset_mode."
        )


def _overwritten(base: Any, info_keys: Any) -> str | None:
    """Which of a step's results the reset after it writes over, if any."""
    env = base.env_fns[0]()
    leaves = leaves_of(base.single_observation_space, (OBSERVATION,))
    # SyncVectorEnv reads the last info before the reset.
    entries = [] if hasattr(base, "envs") else info_entries(info_keys)

    def copies(observation: Any, info: Any) -> dict[str, list[Any]]:
        infos = [np.copy(x) for entry in entries for x in entry.of_row(info).values()]
        return {"observation": [np.copy(leaf.pick(observation)) for leaf in leaves], "info": infos}

    try:
        env.reset()
        last, *_, info = env.step(deepcopy(env.action_space).sample())
        before, first = copies(last, info), env.reset()[0]
        # One step may not have changed the values.
        if (isinstance(last, dict | list) and last is first) or any(
            np.may_share_memory(leaf.pick(last), leaf.pick(first)) for leaf in leaves
        ):
            return "observation"
        for what, values in copies(last, info).items():
            if any(x.tobytes() != y.tobytes() for x, y in zip(values, before[what], strict=True)):
                return what
        return None
    finally:
        if not any(env is own for own in getattr(base, "envs", ())):
            env.close()


class VectorEngine(SingleAgentEngine):
    """For `SyncVectorEnv` and `AsyncVectorEnv`, which take a list of seeds."""

    STATE: ClassVar = {"simulator": "simulator", "restarted": "_restarted", "firsts": "_firsts"}
    takes_options = True

    def __init__(self, env: Any, **settings: Any) -> None:
        spaces = env.single_observation_space, env.single_action_space
        shape = getattr(getattr(env, "reward_space", None), "shape", None) or (1,)
        super().__init__((env.num_envs,), spaces, objectives=shape[-1], **settings)
        self.simulator, self.layout = env, replace(self.layout, can_freeze=False, can_wait=False)
        self._same_step = resets_in_step(env)
        # The rows that the env has reset by itself, and what they observed then.
        self._restarted = np.zeros(self.count, bool)
        self._firsts: Arrays = {}

    def seed_for(self, rows: Array) -> Any:
        """The `seed` argument of a reset of `rows`."""
        seeds = {row: self.take_seed(row) for row in rows.tolist()}
        return [seeds.get(row) for row in range(self.count)]

    def waits_for_seed(self, row: int) -> bool:
        return row in self.seeds

    def settings(self) -> dict[str, Any]:
        return {"arguments": arguments_of(self.simulator)}

    def reseeds_itself(self, row: int) -> bool:
        base = self.simulator.unwrapped
        if hasattr(base, "envs"):
            return single_env_reseeds(base.envs[row], self.options_for(row))
        with closing(base.env_fns[row]()) as env:  # The real one is in another process.
            return single_env_reseeds(env, self.options_for(row))

    def reset_simulator(self, rows: Array, **arguments: Any) -> tuple[Any, Any]:
        if rows is not self.every_row:
            mask = np.isin(self.every_row, rows)
            arguments["options"] = {**arguments.get("options", {}), "reset_mask": mask}
        observations, info = self.simulator.reset(**arguments)
        return observations, info

    def reset_rows(self, rows: Array) -> Arrays:
        if rows is self.every_row:
            self._restarted[:] = False
            return self._reset_in_parts(rows)
        arrays = self.observations()
        # The env's own reset within a step takes no seed and no options.
        waits = [self.waits_for_seed(x) or bool(self.options.get(x)) for x in rows.tolist()]
        ready = self._restarted[rows] & ~np.array(waits)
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
        return {**self.last_observations(arrays, flags, info), **flags}

    def last_observations(self, arrays: Arrays, flags: Arrays, info: Any) -> Arrays:
        """A step's `arrays`, without the first observations of rows that the env has reset."""
        ended = flags[DONE,][:, 0]
        finals = final_observations(self.simulator, self._same_step, info) if ended.any() else None
        if finals is None:
            return arrays
        self._restarted, self._firsts = ended.copy(), arrays
        return self.with_finals(ended, finals, info.get("final_info"))

    def render(self, row: int) -> Image:
        env = self.simulator
        # The mode can't be lent to envs that may be in other processes.
        require_rgb_mode(type(env.unwrapped).__name__, env.render_mode)
        return own_frame(env, row)

    def close(self) -> None:
        self.simulator.close()

    def _masked_reset(self, rows: Array) -> Arrays:
        return self._reset_in_parts(rows)

    def _reset_in_parts(self, rows: Array) -> Arrays:
        """One call takes one set of options, so rows that have others get a call of their own."""
        parts: dict[bytes, list[int]] = {}
        for row in rows.tolist() if self.options else ():
            parts.setdefault(cloudpickle.dumps(self.options.get(row, {})), []).append(row)
        # The first call may have to reach every row, and an env may keep the options that it gets.
        groups = sorted(parts.values(), key=lambda own: len(self.options.get(own[0], ())))
        first, *others = [np.array(own) for own in groups] or [rows]
        seeds = self.seed_for(rows)

        def reset(chosen: Array, like: int) -> Arrays:
            seed = seeds if isinstance(seeds, list) or chosen is first else None
            results = self.reset_simulator(chosen, seed=seed, **self.options_for(like))
            return self.read_batch(*results, self.count)

        like = int(first[0])
        # A mask needs a whole reset before it, and so does a seed for all rows.
        takes_masks = bool(self.current) and not isinstance(seeds, int)
        if rows is self.every_row and not (others and takes_masks):
            first = rows
        arrays = reset(first, like)
        for chosen in others:
            for key, array in reset(chosen, int(chosen[0])).items():
                arrays[key][chosen] = array[chosen]
        return arrays

    def with_finals(self, ended: Array, finals: Any, info: Any) -> Arrays:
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
