"""Vector envs that ignore `reset_mask`, and so need another way to reset one row."""

from __future__ import annotations

from collections.abc import Mapping
from copy import deepcopy
from typing import Any, ClassVar

import numpy as np

from marl_envs.adapters.arrays import Arrays
from marl_envs.adapters.base import arguments_of
from marl_envs.adapters.gymnasium.vector import final_observations, resets_in_step
from marl_envs.adapters.render import own_frame
from marl_envs.adapters.single_agent import SingleAgentEngine
from marl_envs.adapters.spaces import Array, leaves_of
from marl_envs.core.errors import InputError
from marl_envs.core.keys import ACTION, OBSERVATION
from marl_envs.core.seeding import checked_seed
from marl_envs.env.render import Image
from marl_envs.extras import require

_TRIAL_STEPS = 8


class CartPoleEngine(SingleAgentEngine):
    """`CartPoleVectorEnv`, through its state. A row starts as a single CartPole of its seed."""

    STATE: ClassVar = {"simulator": "simulator", "generators": "_generators"}
    takes_options = True

    def __init__(self, env: Any, **settings: Any) -> None:
        spaces = env.single_observation_space, env.single_action_space
        super().__init__((env.num_envs,), spaces, **settings)
        self.simulator = env
        if env.state is None:
            env.reset()
        self._generators = [env.np_random] * self.count

    def settings(self) -> dict[str, Any]:
        return {"arguments": arguments_of(self.simulator)}

    def reset_rows(self, rows: Array) -> Arrays:
        env = self.simulator
        for row in rows.tolist():
            if (seed := self.take_seed(row)) is not None:
                self._generators[row] = np.random.default_rng(seed)
            own = self.options.get(row, {})
            low, high = own.get("low", env.low), own.get("high", env.high)
            env.state[:, row] = self._generators[row].uniform(low, high, 4)
        env.steps[rows] = 0
        return self._from_state({})

    def step_rows(self, rows: Array, actions: Arrays) -> Arrays:
        env = self.simulator
        env.prev_done[:] = False  # Or it would spend this step on resets.
        state, steps = env.state.copy(), env.steps.copy()
        _, *results, info = env.step(actions[ACTION,].copy())
        if rows is not self.every_row:
            state[:, rows], steps[rows] = env.state[:, rows], env.steps[rows]
            env.state, env.steps = state, steps
            results = [values[rows] for values in results]
        return {**self._from_state(info), **self.results(rows, *results)}

    def render(self, row: int) -> Image:
        return own_frame(self.simulator, row)

    def close(self) -> None:
        self.simulator.close()

    def _from_state(self, info: Any) -> Arrays:
        return self.read_batch(self.simulator.state.T.astype(np.float32), info, self.count)


class OneRow:
    """A row of a private copy of a vector env, as a single env. The other rows are ignored."""

    def __init__(self, env: Any, row: int) -> None:
        try:
            self.vector_env = deepcopy(env)
        except Exception as error:
            raise InputError(
                f"{type(env.unwrapped).__name__} ignores reset_mask and can't be copied ({error}), "
                "so its rows can't be reset one by one. Pass a function that makes single envs, "
                "with num_envs=."
            ) from error
        self._row, self._same_step = row, resets_in_step(env)
        self.first_seed: int | None = checked_seed(None)  # The copies share a random state.

    def reset(self, seed: int | None, **options: Any) -> tuple[Any, Any]:
        seed = self.first_seed if seed is None else seed
        observations, info = self.vector_env.reset(seed=seed, **options)
        self.first_seed = None
        return self._own(observations), self._own(info)

    def step(self, action: Any) -> tuple[Any, ...]:
        *results, info = self.vector_env.step(self._for_all(action))
        observation, reward, terminated, truncated = map(self._own, results)
        if terminated or truncated:
            finals = final_observations(self.vector_env, self._same_step, info)
            if finals is not None:
                observation, info = self._own(finals), info.get("final_info", {})
        return observation, reward, terminated, truncated, self._own(info)

    def frame(self) -> Image:
        return own_frame(self.vector_env, self._row)

    def close(self) -> None:
        self.vector_env.close()

    def _own(self, values: Any) -> Any:
        if isinstance(values, Mapping):
            return {
                name: self._own(value)
                for name, value in values.items()
                if f"_{name}" not in values or values[f"_{name}"][self._row]
            }
        if isinstance(values, tuple):
            return tuple(map(self._own, values))
        return values[self._row] if np.ndim(values) else values

    def _for_all(self, action: Any) -> Any:
        if isinstance(action, Mapping):
            return {name: self._for_all(part) for name, part in action.items()}
        if isinstance(action, tuple):
            return tuple(map(self._for_all, action))
        return np.repeat(np.asarray(action)[None], self.vector_env.num_envs, 0)


def honours_reset_mask(env: Any) -> bool:
    """Whether a reset of row 0 is seen to leave the others where some steps have taken them."""
    leaves = leaves_of(env.single_observation_space, (OBSERVATION,))

    def others(observations: Any) -> list[bytes]:
        return [leaf.read(observations, (env.num_envs,))[1:].tobytes() for leaf in leaves]

    if env.num_envs == 1:
        return True
    actions = deepcopy(env.action_space)
    actions.seed(0)
    start = others(env.reset()[0])
    for _ in range(_TRIAL_STEPS):
        observations, _, terminated, truncated, _ = env.step(actions.sample())
        if (moved := others(observations)) != start:
            mask = np.arange(env.num_envs) == 0
            try:
                return others(env.reset(options={"reset_mask": mask})[0]) == moved
            except Exception:  # It refuses the option, or returns only some rows.
                return False
        if np.any(terminated) or np.any(truncated):
            break
    return False


def single_envs(env: Any) -> list[Any]:
    """New single envs like those of a vector env from `make_vec`."""
    spec = env.unwrapped.spec
    if env is not env.unwrapped or spec is None or spec.entry_point is None:
        raise InputError(
            f"{type(env.unwrapped).__name__} stalls all of its rows when one is reset. Pass a "
            "function that makes single envs, with num_envs=."
        )
    options = {k: x for k, x in spec.kwargs.items() if k not in ("num_envs", "vectorization_mode")}
    gymnasium = require("gymnasium", "gymnasium")
    return [gymnasium.make(spec.id, **options) for _ in range(env.num_envs)]
