"""An env as flat rows of NumPy arrays, one for each agent, as single-agent trainers take it."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torchrl.envs import EnvBase

from marl_envs.adapters.spaces import Array
from marl_envs.core.errors import CallOrderError, InputError
from marl_envs.core.keys import ACTION_MASK, ROOT, TimeStep
from marl_envs.core.masks import Masks, ended_rows, requested_masks, spawn_masks
from marl_envs.core.rules import and_not
from marl_envs.exports.base import Export
from marl_envs.exports.driver import Driver
from marl_envs.exports.roles import Role

ABSENT = "absent"


class Step(NamedTuple):
    """A step of every row. The arrays are new."""

    after: TimeStep  # with the true last observations
    first: TimeStep  # what the next actions are chosen from
    rewards: Array
    terminated: Array
    truncated: Array
    absent: Array  # no living agent took this step


class Rows:
    """Steps the rows by each of the three conventions that trainers have for resets."""

    def __init__(self, env: EnvBase) -> None:
        self.driver = driver = Driver(env, agent_rows=True)
        self.role = Role(driver.layout)
        self.count = driver.layout.batch_size.numel()
        self.per_sim = self.count // driver.sim_count
        self._warned = False

    def infos(self, time_step: TimeStep, absent: Array | None = None) -> dict[str, Any]:
        """New arrays. "absent" is about the step that led to `time_step`, or else the next."""
        role = self.role
        infos = role.infos(time_step)
        if role.mask:
            infos[ACTION_MASK] = role.mask.read(time_step)
        if role.may_be_absent:
            infos[ABSENT] = ~role.present(time_step) if absent is None else absent.copy()
        return infos

    def reset(
        self, rows: Array | None, seed: Any = None, options: Mapping[str, Any] | None = None
    ) -> TimeStep:
        """Reset the rows of a mask, or all. A list of seeds has one for each row."""
        if isinstance(seed, Sequence | np.ndarray):
            seed = self._seeds_by_sim(list(seed), rows)
        if rows is None or (not self.driver.started and rows.all()):
            return self.driver.restart(None, seed, options)
        masks = self._masks(rows)
        return self.driver.restart(masks, seed, options) if masks else self.driver.current

    def step_and_reset(self, action: Any) -> Step:
        """Ended rows are reset within the step."""
        before = self.driver.current
        after, first, _ = self.driver.step_and_reset_flat(self._actions(action))
        return self._step(before, after, first)

    def step(self, action: Any, ids: Array | None = None) -> Step:
        """The caller resets. With `ids`, `action` is for those rows, and the others wait."""
        driver, before, step_mask = self.driver, self.driver.current, None
        ended = self.role.done.column(before)
        if ids is not None:
            step_mask = np.zeros(self.count, bool)
            step_mask[ids] = True
            ended = ended & step_mask
            self._require_can_wait(before, step_mask)
        if ended.any():
            raise CallOrderError(f"Row {ended.argmax()} has ended. Reset it before its next step.")
        stepping = None if step_mask is None or step_mask.all() else driver.row_mask(step_mask)
        after = driver.step_flat(self._actions(action, ids), stepping)
        return self._step(before, after, after)

    def step_or_reset(self, action: Any) -> Step:
        """A row that has ended is reset in place of its next step.

        An empty place stays terminated until the step that shows its next life's first observation.
        """
        driver, before = self.driver, self.driver.current
        actions, waiting = self._actions(action), ~self.role.present(before)
        if not waiting.any():
            after = driver.step_flat(actions, None)
            return self._step(before, after, after)
        self._warn_of_late_spawns()
        over = self._ended_sims()
        after = driver.step_flat(actions, driver.row_mask(~over) if over.any() else None)
        # A simulation that has only just ended must show its last observations first.
        first = driver.reset_flat(self._masks(waiting & (over | ~self._ended_sims())))
        step = self._step(before, after, first)
        step.terminated[waiting] = ~self.role.present(first)[waiting]
        step.truncated[waiting] = False
        return step

    def require_can_freeze(self, what: str, way_out: str) -> None:
        layout = self.driver.sims.layout
        whole = [top.shape for top in layout.tree.tops] == [layout.tree.row_shape]
        if not (layout.can_freeze and whole):
            why = "isn't known to freeze rows" if whole else "has no done flag for a whole row"
            raise InputError(
                f"{what} needs rows that wait while others step, and this env {why}. {way_out}"
            )

    def _require_can_wait(self, time_step: TimeStep, step_mask: Array) -> None:
        if step_mask.all():
            return
        way_out = "Collect by n_step, or batch envs of one row each with SerialEnv."
        self.require_can_freeze("A step of only some rows", way_out)
        stepping = step_mask.reshape(-1, self.per_sim).any(1).repeat(self.per_sim)
        if (left_out := self.role.present(time_step) & and_not(stepping, step_mask)).any():
            raise InputError(
                f"Row {left_out.argmax()} is left out of a step, but it is a living agent of a "
                "simulation that steps. Collect by n_step; or, where agents end together, by an "
                f"n_episode that is a multiple of {self.per_sim}."
            )

    def _actions(self, action: Any, ids: Array | None = None) -> TimeStep:
        parts = self.role.action.actions(action, (self.count if ids is None else len(ids),))
        if ids is None:
            specs = self.driver.layout.actions
            return {part.key: x.reshape(specs[part.key].shape) for part, x in parts.items()}
        actions = self.driver.idle_actions()
        for part, values in parts.items():
            part.write(actions, values, torch.tensor(ids))
        return actions

    def _step(self, before: TimeStep, after: TimeStep, first: TimeStep) -> Step:
        role = self.role
        rewards = role.reward.column(after)
        rewards = rewards.astype(np.result_type(rewards, np.float32))
        terminated, truncated = role.terminated.column(after), role.truncated.column(after)
        return Step(
            after, first, rewards, terminated.copy(), truncated.copy(), ~role.present(before)
        )

    def _masks(self, rows: Array) -> Masks:
        return requested_masks(self.driver.layout.tree, {ROOT: self.driver.row_mask(rows)})

    def _ended_sims(self) -> Array:
        """For each row, whether its simulation's episode is over."""
        sims = self.driver.sims
        return ended_rows(sims.layout.tree, sims.current).numpy(force=True).repeat(self.per_sim)

    def _seeds_by_sim(self, seeds: list[Any], rows: Array | None) -> list[Any]:
        if len(seeds) != self.count:
            raise InputError(f"Give one seed, or a list of {self.count}; got {len(seeds)}.")
        by_sim = [None] * self.driver.sim_count
        for row in reversed(range(self.count)):
            if seeds[row] is not None and (rows is None or rows[row]):
                by_sim[row // self.per_sim] = seeds[row]
        return by_sim

    def _warn_of_late_spawns(self) -> None:
        sims = self.driver.sims
        if sims.layout.spawning and not self._warned:
            self._warned = bool(spawn_masks(sims.layout.tree, sims.current, sims.current))
            if self._warned:
                warnings.warn(
                    "In NEXT_STEP mode, an agent that respawns at once sits out one step of its "
                    "simulation, and earns nothing in it. SAME_STEP keeps the env's timing.",
                    stacklevel=4,
                )


class RowsExport(Export):
    """An export to a single-agent trainer."""

    def _attach_rows(self, env: EnvBase) -> Rows:
        self._rows = rows = Rows(env)
        self._attach(rows.driver)
        self.state_space = rows.role.state.make_space() if rows.role.state else None
        return rows

    def state(self) -> Any:
        """Each row's global state, to go with the latest observations."""
        return self._read_state(self._rows.role)

    def _set_on_env(self, name: str, value: Any) -> None:
        # Set on a wrapper, it would never reach the env that reads it.
        if name not in vars(self.base_env):
            raise InputError(
                f"{type(self.base_env).__name__} has no attribute {name!r} of its own to set. To "
                "reach an env in a wrapper or a worker, give it a method, and call that."
            )
        setattr(self.base_env, name, value)
