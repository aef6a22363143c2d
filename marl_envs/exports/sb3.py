"""`to_sb3`."""

from __future__ import annotations

import time
from typing import Any

import numpy as np
from torchrl.envs import EnvBase

from marl_envs.adapters.space_specs import spaces
from marl_envs.adapters.spaces import Array
from marl_envs.core.errors import InputError
from marl_envs.core.keys import ACTING, ACTION_MASK, TimeStep, show
from marl_envs.core.rules import and_not
from marl_envs.exports.base import lost_if_interrupted, subclass
from marl_envs.exports.roles import Role
from marl_envs.exports.rows import ABSENT, RowsExport, Step
from marl_envs.exports.values import Value, by_row, rows_of
from marl_envs.extras import require

_CUT, _EPISODE = "TimeLimit.truncated", "episode"


def to_sb3(env: EnvBase) -> Any:
    """`env` as a Stable-Baselines3 `VecEnv`, with a row for each agent of each simulation.

    Args:
        env: any `EnvBase` with a single agent, or with one group of like agents.
    """
    return subclass(SB3Env, require("stable_baselines3.common.vec_env", "sb3").VecEnv)(env)


class SB3Env(RowsExport):
    """A marl_envs env as a Stable-Baselines3 vector env. It is its own `Monitor`."""

    def __init__(self, env: EnvBase) -> None:
        rows = self._attach_rows(env)
        _require_supported(rows.role)
        # SB3 takes dicts of arrays, but no dicts of dicts.
        parts = rows.role.observation.parts.items()
        self._observation = Value({("/".join(at),) if at else at: part for at, part in parts})
        self._returns, self._lengths = np.zeros(rows.count), np.zeros(rows.count, np.int64)
        self._has_entries = bool(rows.role.info or rows.role.mask)
        self._start = time.time()
        self.num_envs = rows.count
        super().__init__(rows.count, self._observation.make_space(), rows.role.action.make_space())

    def reset(self) -> Any:
        first = self._rows.reset(None, self._seeds[0], self._options_by_sim())
        self._reset_seeds()
        self._reset_options()
        self._returns[:] = self._lengths[:] = 0
        self.reset_infos = by_row(self._entries(first), self.num_envs)
        return self._observation.read(first)

    def step_async(self, actions: Array) -> None:
        self._actions = actions

    @lost_if_interrupted
    def step_wait(self) -> tuple[Any, Array, Array, list[dict[str, Any]]]:
        step = self._rows.step_and_reset(self._actions)
        done, infos = step.terminated | step.truncated, self._infos(step)
        self._returns += step.rewards
        self._lengths += 1
        if done.any():
            self._note_endings(step, np.flatnonzero(done), infos)
        rewards = step.rewards.astype(np.float32, copy=False)
        return self._observation.read(step.first), rewards, done, infos

    def action_masks(self) -> Array:
        """The legal choices of each row, as sb3-contrib's MaskablePPO asks for them."""
        if not self._rows.role.mask:
            raise AttributeError("This env has no action masks.")
        if self._rows.role.has_joint_mask(()):
            raise InputError(
                "This env masks combinations of choices, and MaskablePPO masks each part alone. "
                "Make the action one Discrete."
            )
        masks: Array = self._rows.role.mask.read(self._driver.current)
        return masks.reshape(self.num_envs, -1).astype(bool)

    def get_images(self) -> list[Array | None]:
        return self._pictures(self.num_envs)

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        own = attr_name == "render_mode" or (attr_name == "action_masks" and self._rows.role.mask)
        value = getattr(self if own else self.base_env, attr_name)
        return [value for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: Any = None) -> None:
        self._require_all("set_attr", indices)
        self._set_on_env(attr_name, value)

    def env_method(self, method_name: str, *args: Any, indices: Any = None, **kwargs: Any) -> Any:
        if method_name == "action_masks":
            return list(self.action_masks()[list(self._get_indices(indices))])
        self._require_all("env_method", indices)
        return [getattr(self.base_env, method_name)(*args, **kwargs)] * self.num_envs

    def env_is_wrapped(self, wrapper_class: type, indices: Any = None) -> list[bool]:
        monitor = require("stable_baselines3.common.monitor", "sb3").Monitor
        return [wrapper_class is monitor for _ in self._get_indices(indices)]

    def _entries(self, time_step: TimeStep) -> dict[str, Any]:
        """The env's own infos. "absent" goes only into the dicts in which it is true."""
        infos = self._rows.infos(time_step)
        infos.pop(ABSENT, None)
        if _EPISODE in infos:  # SB3 would log it as an episode on every step.
            infos[f"own_{_EPISODE}"] = infos.pop(_EPISODE)
        return infos

    def _infos(self, step: Step) -> list[dict[str, Any]]:
        if self._has_entries:
            entries = self._entries(step.after)
            return by_row({**entries, _CUT: [False] * self.num_envs}, self.num_envs)
        return [{_CUT: False} for _ in range(self.num_envs)]

    def _note_endings(self, step: Step, ended: Array, infos: list[dict[str, Any]]) -> None:
        last = by_row(rows_of(self._observation.read(step.after), ended), len(ended))
        cut, absent = and_not(step.truncated, step.terminated)[ended], step.absent[ended]
        faulted = self._rows.role.faulted
        lost = faulted.column(step.after)[ended] if faulted else np.zeros(len(ended), bool)
        columns = ended, cut, absent, lost, self._returns[ended], self._lengths[ended]
        elapsed = round(time.time() - self._start, 6)
        for observation, row, is_cut, is_absent, is_lost, total, length in zip(
            last, *(column.tolist() for column in columns), strict=True
        ):
            info = infos[row]
            info["terminal_observation"], info[_CUT] = observation, is_cut
            if is_absent:
                info[ABSENT] = True
            elif not is_lost:
                info[_EPISODE] = {"r": total, "l": length, "t": elapsed}
        self._returns[ended] = self._lengths[ended] = 0
        if self._has_entries:
            firsts = by_row(rows_of(self._entries(step.first), ended), len(ended))
            for row, info in zip(ended.tolist(), firsts, strict=True):
                self.reset_infos[row] = info
                # These are about the next action, which answers the new observation.
                infos[row].update({x: info[x] for x in (ACTING, ACTION_MASK) if x in info})

    def _options_by_sim(self) -> dict[str, Any]:
        given = self._options
        if len(given) != self.num_envs or any(x.keys() != given[0].keys() for x in given):
            raise InputError(
                f"set_options takes one dict, or a list of {self.num_envs} with the same keys."
            )
        values = {name: [x[name] for x in given[:: self._rows.per_sim]] for name in given[0]}
        if self._driver.sims.layout.any_options:  # There, a list would be one value for all.
            return {name: np.fromiter(own, object) for name, own in values.items()}
        return values

    def _require_all(self, call: str, indices: Any) -> None:
        if set(self._get_indices(indices)) != set(range(self.num_envs)):
            raise InputError(f"All rows are one env, so {call} can't pick some. Leave indices out.")


def _require_supported(role: Role) -> None:
    action = role.action.parts.get(())
    if action is None:
        raise InputError(
            "Stable-Baselines3 takes no dict of actions. Join them into one spec, such as a "
            "MultiCategorical, or use to_skrl or to_rllib."
        )
    if isinstance(action.space, spaces().Box) and not action.space.is_bounded():
        raise InputError(
            f"Stable-Baselines3 needs finite bounds on {show(action.key)}. Declare it as Bounded."
        )
    for part in (action, *role.observation.parts.values()):
        if isinstance(part.space, spaces().MultiDiscrete) and len(part.space.shape) > 1:
            raise InputError(
                f"Stable-Baselines3 takes choices in one dimension; {show(part.key)} has the shape "
                f"{part.space.shape}. Flatten it."
            )
