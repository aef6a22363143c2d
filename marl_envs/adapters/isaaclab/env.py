"""`from_isaaclab`."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from marl_envs.adapters.base import SimulatorEngine, SimulatorEnv, cannot_wait
from marl_envs.adapters.isaaclab.kinds import kind_of
from marl_envs.adapters.isaaclab.tasks import (
    MultiAgentTask,
    SingleAgentTask,
    Task,
)
from marl_envs.core.alignment import align
from marl_envs.core.engine import NO_ARGS, ResetArgs, no_row_stepped
from marl_envs.core.errors import InputError
from marl_envs.core.keys import DONE, OBSERVATION_VALID, ROOT, TimeStep
from marl_envs.core.layout import zeros
from marl_envs.core.masks import Masks, without_rows
from marl_envs.core.rules import and_not
from marl_envs.core.state import State
from marl_envs.env.base import Env
from marl_envs.env.packing import copied
from marl_envs.env.render import Image
from marl_envs.extras import require


def from_isaaclab(
    env: Any, *, seed: int | None = None, group_map: Any = None, compute_final_obs: bool = False
) -> Env:
    """An Isaac Lab env, with batch size `(env.num_envs,)`, on its own device.

    Args:
        env: a `DirectRLEnv`, `ManagerBasedRLEnv` or `DirectMARLEnv`; a Warp form of the first two;
            or what `multi_agent_to_single_agent` returns.
        seed: for Isaac Lab's `reset`, which seeds the global generators.
        group_map: for a `DirectMARLEnv`, as for `from_pettingzoo`.
        compute_final_obs: observe once more before each reset within a step, as the option of this
            name in newer configurations does. With neither, an episode's last observation is lost:
            it is NaN, or 0 for whole numbers, and "observation_valid" is false.
    """
    base = getattr(env, "unwrapped", env)
    if not all(hasattr(base, name) for name in ("_reset_idx", "num_envs", "cfg")):
        raise InputError(
            "from_isaaclab takes a DirectRLEnv, ManagerBasedRLEnv or DirectMARLEnv; got "
            f"{type(base).__name__}."
        )
    layer = env
    while layer is not base:
        if not _is_passive(layer):
            raise InputError(
                f"The wrapper {type(layer).__name__} would miss last observations and resets of "
                "some rows. Pass env.unwrapped, and use transforms."
            )
        layer = layer.env
    several = hasattr(base, "possible_agents")
    if group_map is not None and not several:
        raise InputError(f"group_map is for a DirectMARLEnv; {type(base).__name__} has one agent.")
    task = MultiAgentTask(base, group_map) if several else SingleAgentTask(base)
    return SimulatorEnv(_IsaacEngine(task, seed, compute_final_obs))


def _is_passive(layer: Any) -> bool:
    """`gymnasium.make` adds these wrappers, which change no data."""
    wrappers = require("gymnasium", "gymnasium").wrappers
    return type(layer) in (wrappers.OrderEnforcing, wrappers.PassiveEnvChecker)


class _IsaacEngine(SimulatorEngine):
    """Isaac Lab resets rows inside its step. Their first observations wait here for our reset."""

    # Isaac Sim's physics lies in C, which a save finds and refuses. A task in torch alone is saved.
    STATE: ClassVar = {"simulator": "simulator", "restarted": "_restarted", "firsts": "_firsts"}

    def __init__(self, task: Task, seed: int | None, compute_final_obs: bool) -> None:
        ties = "its rows share a random stream"
        layout = replace(task.layout, can_freeze=False, can_wait=False, rows_interact=ties)
        super().__init__(layout, seed)
        self.simulator, self._task, self._compute = task.base, task, compute_final_obs
        self._kind = kind_of(task.base)
        if compute_final_obs:
            self._kind.ask_for_finals()
        self._running = zeros(layout.flags)
        self._restarted = self._nowhere = self._running[DONE,]
        self._running.update({x.alive: ~self._running[x.done] for x in layout.tree.below})
        self._running[(OBSERVATION_VALID,)] = ~self._nowhere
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
            if (running := and_not(mask, self._restarted)).any():
                fresh = task.observations(self._kind.restart(running))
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
        kind, restarted = self._kind, self._nowhere.clone()
        finals: list[TimeStep] = []

        def before_reset(ids: Any) -> None:
            """The reset overwrites what the observations may alias, so they are copied now."""
            restarted[slice(None) if ids is None else ids] = True
            if not finals and (self._compute or kind.keeps_finals):
                finals.append(task.observations(kind.kept_finals() or kind.sense()))

        kind.drop_finals()
        with kind.watching_resets(before_reset):
            values, *results, _ = self.simulator.step(task.actions(inputs, before))
        # A task may reset rows by a way of its own, which only the flags show.
        unseen = and_not(task.restarted(results), restarted)
        restarted |= unseen
        self._restarted, self._firsts = restarted, task.observations(values)
        lost = unseen if finals else restarted
        if not finals and (kept := kind.kept_finals()):
            finals, lost = [task.observations(kept)], self._nowhere
        time_step = _mixed(restarted, finals[0], self._firsts) if finals else self._firsts
        if lost.any():
            time_step = _mixed(lost, {k: _unknown(x) for k, x in time_step.items()}, time_step)
        time_step = {**time_step, (OBSERVATION_VALID,): ~lost}
        self.current = {**time_step, **task.results(results, before, restarted)}
        return self.current

    def settings(self) -> dict[str, Any]:
        return {"compute_final_obs": bool(self._compute or self._kind.keeps_finals)}

    def state(self) -> State:
        """A load writes in place, and time steps share these tensors."""
        state = super().state()
        state.objects.update(restarted=self._restarted.clone(), firsts=copied(self._firsts))
        return state

    def render(self, row: int) -> Image:
        raise InputError(
            "Isaac Lab can't draw a single row: its camera shows the whole scene. Make the task "
            "with render_mode='rgb_array', and call env.simulator.render()."
        )

    def close(self) -> None:
        self.simulator.close()


def _mixed(rows: Tensor, chosen: TimeStep, other: TimeStep) -> TimeStep:
    return {key: torch.where(align(rows, x.shape), chosen[key], x) for key, x in other.items()}


def _unknown(like: Tensor) -> Tensor:
    return torch.full_like(like, torch.nan if like.is_floating_point() else 0)
