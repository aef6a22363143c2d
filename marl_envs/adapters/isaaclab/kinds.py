"""How each of Isaac Lab's kinds of env observes and resets. Its private methods are called here."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from marl_envs.adapters.isaaclab import histories
from marl_envs.core.errors import InputError


def kind_of(env: Any) -> Direct:
    if hasattr(getattr(env, "env", None), "possible_agents"):
        return Joined(env)
    if hasattr(env, "observation_manager"):
        return ManagerBased(env)
    if hasattr(env, "possible_agents"):
        return MultiAgent(env)
    return Warp(env) if "mask" in inspect.signature(env._reset_idx).parameters else Direct(env)


class Direct:
    """A `DirectRLEnv`. `env` is the one that does the resets."""

    def __init__(self, env: Any) -> None:
        self.env = env

    def ask_for_finals(self) -> None:
        # A task that resets by mask calls `_reset_idx` only while this is on.
        if hasattr(self.env.cfg, "compute_final_obs"):
            self.env.cfg.compute_final_obs = True

    @property
    def keeps_finals(self) -> bool:
        return bool(getattr(self.env.cfg, "compute_final_obs", False))

    def drop_finals(self) -> None:
        """They linger from step to step, and a reset from the viewer leaves no new ones."""
        self.env.extras.pop("final_obs", None)

    def kept_finals(self) -> Any:
        """What `compute_final_obs` has left in the extras on this step, if it can be trusted."""
        return self.env.extras.get("final_obs")

    def sense(self) -> Any:
        # Newer versions add their observation noise in a method of its own.
        return getattr(self.env, "_compute_observations", self.env._get_observations)()

    def restart(self, rows: Tensor) -> Any:
        """Reset the rows in this `(B, 1)` mask, and observe all."""
        env, ids = self.env, rows[:, 0].nonzero()[:, 0]
        env._reset_idx(ids.int() if hasattr(env, "_reset_envs_from_buffer") else ids)
        env.scene.write_data_to_sim()
        env.sim.forward()
        return self.sense()

    @contextmanager
    def watching_resets(self, call: Callable[[Any], None]) -> Iterator[None]:
        """`call` gets the ids of the rows that are about to be reset."""
        env = self.env
        reset, was_own = env._reset_idx, "_reset_idx" in vars(env)

        def watched(env_ids: Any, *args: Any, **kwargs: Any) -> Any:
            call(env_ids)
            return reset(env_ids, *args, **kwargs)

        env._reset_idx = watched
        try:
            yield
        finally:
            if was_own:
                env._reset_idx = reset
            else:
                del env._reset_idx


class ManagerBased(Direct):
    def ask_for_finals(self) -> None:
        """`sense` does all that the option would."""

    def kept_finals(self) -> Any:
        # Isaac Lab's have the history of the step before.
        return None if histories.has_memory(self.env.observation_manager) else super().kept_finals()

    def sense(self) -> Any:
        return histories.observe_aside(self.env.observation_manager)

    def restart(self, rows: Tensor) -> Any:
        with histories.other_rows_kept(self.env.observation_manager, rows):
            return self.env.reset(env_ids=rows[:, 0].nonzero()[:, 0])[0]


class MultiAgent(Direct):
    def drop_finals(self) -> None:
        for name in self.env.possible_agents:
            self.env.extras[name].pop("final_obs", None)

    def kept_finals(self) -> Any:
        finals = {name: self.env.extras[name].get("final_obs") for name in self.env.possible_agents}
        return None if any(final is None for final in finals.values()) else finals


class Joined(MultiAgent):
    """What `multi_agent_to_single_agent` returns. The env inside it does the resets."""

    def __init__(self, outer: Any) -> None:
        super().__init__(outer.env)
        # A negative size asks for the observations, which `state()` would take from the last step.
        space = self.env.cfg.state_space
        self._shows_state = outer._state_as_observation and not (type(space) is int and space < 0)

    def kept_finals(self) -> Any:
        finals = super().kept_finals()
        return None if finals is None else self._joined(finals)

    def sense(self) -> Any:
        return self._joined(super().sense())

    def _joined(self, seen: Any) -> Any:
        env = self.env
        if self._shows_state:
            return {"policy": env.state()}
        parts = [seen[name].reshape(env.num_envs, -1) for name in env.possible_agents]
        return {"policy": torch.cat(parts, -1)}


class Warp(Direct):
    """A `DirectRLEnvWarp`, whose resets are replayed in a CUDA graph, where no Python runs."""

    keeps_finals = False

    def ask_for_finals(self) -> None:
        raise InputError(
            "A Warp env resets inside a CUDA graph, where nothing can observe first. Leave "
            "compute_final_obs out: 'observation_valid' then marks the lost last observations."
        )

    def restart(self, rows: Tensor) -> Any:
        env, warp = self.env, import_module("warp")
        env._reset_idx(mask=warp.from_torch(rows[:, 0].contiguous(), dtype=warp.bool))
        env.scene.write_data_to_sim()
        env._get_observations()
        return {"policy": env.torch_obs_buf}

    @contextmanager
    def watching_resets(self, call: Callable[[Any], None]) -> Iterator[None]:
        yield
