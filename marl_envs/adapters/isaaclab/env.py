"""`from_isaaclab`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from marl_envs.adapters.base import SimulatorEngine, SimulatorEnv, cannot_wait
from marl_envs.adapters.isaaclab.tasks import (
    OBSERVATION_VALID,
    MultiAgentTask,
    SingleAgentTask,
    Task,
)
from marl_envs.core.engine import NO_ARGS, ResetArgs, no_row_stepped
from marl_envs.core.errors import ContractError, InputError
from marl_envs.core.keys import DONE, ROOT, TimeStep
from marl_envs.core.layout import zeros
from marl_envs.core.masks import Masks, align, without_rows
from marl_envs.core.rules import and_not
from marl_envs.env.base import Env
from marl_envs.env.render import Image

# The wrappers that `gymnasium.make` adds, which change no data.
_PASSIVE = ("OrderEnforcing", "PassiveEnvChecker")


def from_isaaclab(
    env: Any, *, seed: int | None = None, group_map: Any = None, compute_final_obs: bool = False
) -> Env:
    """An Isaac Lab env, with batch size `(env.num_envs,)`, on its own device.

    Args:
        env: a `DirectRLEnv`, `ManagerBasedRLEnv` or `DirectMARLEnv`.
        seed: for Isaac Lab's `reset`, which seeds the global generators.
        group_map: for a `DirectMARLEnv`, as for `from_pettingzoo`.
        compute_final_obs: observe once more before each reset within a step, as the option of this
            name in newer configurations does. With neither, an episode's last observation is lost:
            it is NaN, and "observation_valid" is false.
    """
    base = getattr(env, "unwrapped", env)
    if not all(hasattr(base, name) for name in ("_reset_idx", "num_envs", "cfg")):
        raise InputError(
            "from_isaaclab takes a DirectRLEnv, ManagerBasedRLEnv or DirectMARLEnv; got "
            f"{type(base).__name__}."
        )
    layer = env
    while layer is not base:
        if type(layer).__name__ not in _PASSIVE:
            raise InputError(
                f"The wrapper {type(layer).__name__} would miss last observations and resets of "
                "some rows. Pass env.unwrapped, and use transforms."
            )
        layer = layer.env
    several = hasattr(base, "possible_agents")
    if group_map is not None and not several:
        raise InputError(f"group_map is for a DirectMARLEnv; {type(base).__name__} has one agent.")
    if compute_final_obs and hasattr(base.cfg, "compute_final_obs"):
        base.cfg.compute_final_obs = True
    task = MultiAgentTask(base, group_map) if several else SingleAgentTask(base)
    return SimulatorEnv(_IsaacEngine(task, seed, compute_final_obs))


class _IsaacEngine(SimulatorEngine):
    """Isaac Lab resets rows inside its step. Their first observations wait here for our reset."""

    def __init__(self, task: Task, seed: int | None, compute_final_obs: bool) -> None:
        ties = "its rows share a random stream"
        layout = replace(task.layout, can_freeze=False, can_wait=False, rows_interact=ties)
        super().__init__(layout, seed)
        self.simulator, self._task, self._compute = task.base, task, compute_final_obs
        self._running = zeros(layout.flags)
        self._restarted = self._nowhere = self._running[DONE,]
        self._running.update({x.alive: ~self._running[x.done] for x in layout.tree.below})
        self._running[OBSERVATION_VALID] = ~self._nowhere
        self._firsts: TimeStep = {}

    def reset(self, masks: Masks | None, args: ResetArgs = NO_ARGS) -> TimeStep:
        task = self._task
        if masks is None:
            values, _ = self.simulator.reset(seed=next(iter(self.take_seeds()), None))
            self._restarted = self._nowhere
            self.current = {**task.observations(values), **self._running}
        elif ROOT in masks.given:
            mask = masks.given[ROOT]
            fresh = self._firsts
            ids = and_not(mask, self._restarted)[:, 0].nonzero()[:, 0]
            if len(ids):
                fresh = task.observations(task.restart(ids))
                if self._firsts:
                    fresh = _mixed(self._restarted, self._firsts, fresh)
            self._restarted = and_not(self._restarted, mask)
            fresh = {**self.current, **fresh, **self._running}
            self.current = {
                key: masks.blend(key, fresh[key], self.current[key]) for key in self.layout.observed
            }
        return self.current

    def step(self, inputs: TimeStep, step_mask: Tensor | None) -> TimeStep:
        task, before = self._task, self.current
        if step_mask is not None and not step_mask.any():
            self.current = no_row_stepped(self.layout, before)
            return self.current
        waiting = ~without_rows(step_mask, before[DONE,])
        if waiting.any():
            row = int(waiting.nonzero()[0, 0])
            raise cannot_wait("Isaac Lab", row, ended=bool(before[DONE,][row]))
        restarted = self._nowhere.clone()
        finals: list[TimeStep] = []

        def before_reset(ids: Any) -> None:
            restarted[slice(None) if ids is None else ids] = True
            if not finals:
                finals.append(self._finals())

        with _watching_resets(self.simulator, before_reset):
            values, *results, _ = self.simulator.step(task.actions(inputs, before))
        self._restarted, self._firsts = restarted, task.observations(values)
        time_step = {**self._firsts, OBSERVATION_VALID: self._running[OBSERVATION_VALID]}
        if finals:
            last = finals[0] or {key: _unknown(value) for key, value in self._firsts.items()}
            time_step.update(_mixed(restarted, last, self._firsts))
            if not finals[0]:
                time_step[OBSERVATION_VALID] = ~restarted
        self.current = {**time_step, **task.results(results, before, restarted)}
        return self.current

    def render(self, row: int) -> Image:
        raise InputError(
            "Isaac Lab can't draw a single row: its camera shows the whole scene. Make the task "
            "with render_mode='rgb_array', and call env.simulator.render()."
        )

    def close(self) -> None:
        self.simulator.close()

    def _finals(self) -> TimeStep:
        """Copied on the way into the reset, which overwrites what the observations may alias."""
        task = self._task
        if getattr(self.simulator.cfg, "compute_final_obs", False):
            kept = task.kept_finals()
            if kept is None:
                raise ContractError("cfg.compute_final_obs is on, but extras has no 'final_obs'.")
            return task.observations(kept)
        return task.observations(task.sense()) if self._compute else {}


@contextmanager
def _watching_resets(base: Any, call: Callable[[Any], None]) -> Iterator[None]:
    reset, was_own = base._reset_idx, "_reset_idx" in vars(base)

    def watched(env_ids: Any, *args: Any, **kwargs: Any) -> Any:
        call(env_ids)
        return reset(env_ids, *args, **kwargs)

    base._reset_idx = watched
    try:
        yield
    finally:
        if was_own:
            base._reset_idx = reset
        else:
            del base._reset_idx


def _mixed(rows: Tensor, chosen: TimeStep, other: TimeStep) -> TimeStep:
    return {key: torch.where(align(rows, x.shape), chosen[key], x) for key, x in other.items()}


def _unknown(like: Tensor) -> Tensor:
    return torch.full_like(like, torch.nan if like.is_floating_point() else 0)
