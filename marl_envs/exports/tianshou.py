"""`to_tianshou`."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from functools import reduce
from operator import getitem
from typing import Any

import numpy as np
from torchrl.envs import EnvBase

from marl_envs.adapters.spaces import Array
from marl_envs.core.errors import InputError
from marl_envs.core.keys import TimeStep
from marl_envs.exports.base import lost_if_interrupted, subclass
from marl_envs.exports.rows import RowsExport
from marl_envs.exports.values import Value, by_row, nested, object_array, rows_of
from marl_envs.extras import require


def to_tianshou(env: EnvBase) -> Any:
    """`env` as a Tianshou vector env, with a row for each agent of each simulation.

    Args:
        env: any `EnvBase` with a single agent, or with one group of like agents.
    """
    return subclass(TianshouEnv, require("tianshou.env", "tianshou").BaseVectorEnv)(env)


class TianshouEnv(RowsExport):
    """A marl_envs env as a Tianshou vector env. Rows that a call leaves out wait."""

    is_async = False

    def __init__(self, env: EnvBase) -> None:
        rows = self._attach_rows(env)
        role, self.env_num = rows.role, rows.count
        # Tianshou's policies look for a mask in the observation.
        masked = Value.of(obs=role.observation, mask=role.mask)
        seen = masked if role.mask else role.observation
        self.workers = [None] * rows.count
        self._seed: Any = None
        self._warned = False
        self._attributes = {
            "observation_space": seen.make_space(),
            "action_space": role.action.make_space(),
            "metadata": self._metadata,
            "spec": None,
        }

    @property
    def is_closed(self) -> bool:
        return self._driver.closed

    def reset(
        self, env_id: Any = None, *, seed: Any = None, options: Mapping[str, Any] | None = None
    ) -> tuple[Array, Array]:
        rows, ids = self._rows, self._ids(env_id)
        if env_id is None or not (self._driver.engine.current or self._driver.failed):
            first = rows.reset(None, self._seed if seed is None else seed, options)
            self._seed = None
        else:
            first = rows.reset(np.isin(np.arange(rows.count), ids), seed, options)
        return self._observations(first, ids), self._infos(rows.infos(first), ids)

    @lost_if_interrupted
    def step(self, action: Any, id: Any = None) -> tuple[Array, Array, Array, Array, Array]:
        rows, ids = self._rows, self._ids(id)
        step = rows.step(self._batched(action), ids)
        if not self._warned and step.absent[ids].any():
            self._warned = True
            warnings.warn(
                "Tianshou counts each step of a dead or absent agent as an episode of return 0. "
                "Leave out the steps whose info has 'absent', and score with marl_envs.evaluate.",
                stacklevel=2,
            )
        results = step.rewards[ids], step.terminated[ids], step.truncated[ids]
        infos = self._infos(rows.infos(step.after, step.absent), ids)
        return self._observations(step.after, ids), *results, infos

    def seed(self, seed: Any = None) -> list[None]:
        """It takes effect at the next `reset()` with no ids. Random actions are seeded at once."""
        self._seed = seed
        if seed is not None:
            self._attributes["action_space"].seed(int(np.ravel(seed)[0]))
        return [None] * self.env_num

    def render(self, **kwargs: Any) -> list[Array | None]:
        return self._pictures(self.env_num)

    def get_env_attr(self, key: str, id: Any = None) -> list[Any]:
        value = self._attributes[key] if key in self._attributes else getattr(self.base_env, key)
        return [value] * len(self._ids(id))

    def set_env_attr(self, key: str, value: Any, id: Any = None) -> None:
        if len(self._ids(id)) < self.env_num:
            raise InputError("All rows are one env, so set_env_attr can't pick some. Leave id out.")
        self._set_on_env(key, value)

    def _ids(self, given: Any) -> Array:
        count = self.env_num
        ids = np.arange(count) if given is None else np.atleast_1d(given)
        valid = ids.ndim == 1 and ids.dtype.kind in "iu" and ((ids >= 0) & (ids < count)).all()
        if not valid or len(np.unique(ids)) < len(ids):
            raise InputError(f"Row ids must be distinct, from 0 to {count - 1}; got {given!r}.")
        return ids.astype(np.int64)

    def _batched(self, action: Any) -> Any:
        """Dict actions come as a `Batch`, or as a dict for each row."""
        routes = self._rows.role.action.parts
        if () in routes or isinstance(action, Mapping):
            return action
        try:
            return nested((at, [reduce(getitem, at, own) for own in action]) for at in routes)
        except (KeyError, IndexError, TypeError):
            names = ["/".join(at) for at in routes]
            raise InputError(f"Each row's action must be a dict with {names}.") from None

    def _observations(self, time_step: TimeStep, ids: Array) -> Array:
        role = self._rows.role
        values = role.observation.read(time_step)
        if role.mask:  # Boolean, since Tianshou's random policy indexes with it.
            mask = role.mask.map(lambda part: part.array(time_step).astype(bool))
            values = {"obs": values, "mask": mask}
        values = rows_of(values, ids)
        return object_array(by_row(values, len(ids))) if isinstance(values, dict) else values

    def _infos(self, values: dict[str, Any], ids: Array) -> Array:
        return object_array(by_row({**rows_of(values, ids), "env_id": ids.tolist()}, len(ids)))
