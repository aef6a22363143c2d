"""`to_gymnasium`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torchrl.envs import EnvBase

from marl_envs.adapters.spaces import Array
from marl_envs.core.errors import InputError
from marl_envs.core.keys import STATE, TimeStep
from marl_envs.env.inputs import read_mask
from marl_envs.exports.base import lost_if_interrupted, subclass
from marl_envs.exports.rows import RowsExport, Step
from marl_envs.exports.values import by_row, object_array, rows_of
from marl_envs.extras import require


def to_gymnasium(env: EnvBase, autoreset_mode: Any = "NextStep") -> Any:
    """`env` as a `gymnasium.vector.VectorEnv`, with a row for each agent of each simulation.

    Args:
        env: any `EnvBase` with a single agent, or with one group of like agents.
        autoreset_mode: a `gymnasium.vector.AutoresetMode`, or its name or value.
    """
    vector = require("gymnasium.vector", "gymnasium")
    for mode in vector.AutoresetMode:
        if autoreset_mode in (mode, mode.value, mode.name, mode.name.lower()):
            return subclass(GymnasiumEnv, vector.VectorEnv)(env, mode)
    names = ", ".join(mode.name for mode in vector.AutoresetMode)
    raise InputError(f"autoreset_mode must be one of {names}; got {autoreset_mode!r}.")


class GymnasiumEnv(RowsExport):
    """A marl_envs env as a Gymnasium vector env."""

    def __init__(self, env: EnvBase, mode: Any) -> None:
        rows = self._attach_rows(env)
        if mode.name == "NEXT_STEP":
            rows.require_can_freeze("NEXT_STEP mode", "Choose SAME_STEP or DISABLED.")
        self.autoreset_mode, self.num_envs = mode, rows.count
        self.metadata = {**self._metadata, "autoreset_mode": mode, "honours_reset_mask": True}
        self.single_observation_space = rows.role.observation.make_space()
        self.single_action_space = rows.role.action.make_space()
        batch_space = require("gymnasium.vector.utils", "gymnasium").batch_space
        self.observation_space = batch_space(self.single_observation_space, rows.count)
        self.action_space = batch_space(self.single_action_space, rows.count)

    def reset(
        self, *, seed: Any = None, options: Mapping[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        rows, options, mask = self._rows, dict(options or {}), None
        if "reset_mask" in options:
            form = torch.Size([rows.count]), torch.device("cpu")
            mask = read_mask(options.pop("reset_mask"), ("reset_mask",), *form).numpy()
        first = rows.reset(mask, seed, options)
        super().reset(seed=seed if isinstance(seed, int) else None)
        return rows.role.observation.read(first), self._infos(first)

    @lost_if_interrupted
    def step(self, actions: Any) -> tuple[Any, Array, Array, Array, dict[str, Any]]:
        rows, mode = self._rows, self.autoreset_mode.name
        if mode == "SAME_STEP":
            step = rows.step_and_reset(actions)
        else:
            step = rows.step_or_reset(actions) if mode == "NEXT_STEP" else rows.step(actions)
        infos = self._infos(step.first, step.absent)
        if mode == "SAME_STEP" and step.first is not step.after:
            infos.update(self._finals(step))
        observations = rows.role.observation.read(step.first)
        return observations, step.rewards, step.terminated, step.truncated, infos

    def render(self) -> tuple[Array | None, ...]:
        return tuple(self._pictures(self.num_envs))

    def close(self, **kwargs: Any) -> None:
        super().close()
        self.closed = True

    def _finals(self, step: Step) -> dict[str, Any]:
        role, ended = self._rows.role, step.terminated | step.truncated
        if not (count := int(ended.sum())):
            return {}
        last = np.full(len(ended), None, object)
        last[ended] = object_array(by_row(rows_of(role.observation.read(step.after), ended), count))
        infos = self._rows.infos(step.after, step.absent)
        if role.state:
            infos[STATE] = role.state.read(step.after)
        given = role.info_valid.read(step.after)
        return {
            "final_obs": last,
            "_final_obs": ended,
            "final_info": _marked(infos, given, ended),
            "_final_info": ended.copy(),
        }

    def _infos(self, time_step: TimeStep, absent: Array | None = None) -> dict[str, Any]:
        infos = self._rows.infos(time_step, absent)
        if not infos:
            return infos
        given = self._rows.role.info_valid.read(time_step)
        return _marked(infos, given, np.ones(self.num_envs, bool))


def _marked(infos: dict[str, Any], given: dict[str, Any], rows: Array) -> dict[str, Any]:
    """`infos`, and beside each entry the mask of those `rows` that have it.

    `given` says, for the entries that come and go, where the simulator gave them.
    """
    marked: dict[str, Any] = {}
    for name, value in infos.items():
        if isinstance(value, dict):
            marked[name] = inner = _marked(value, given.get(name, {}), rows)
            marked[f"_{name}"] = np.any([inner[f"_{part}"] for part in value], 0)
        else:
            marked[name] = value
            marked[f"_{name}"] = rows & given[name].reshape(-1) if name in given else rows.copy()
    return marked
