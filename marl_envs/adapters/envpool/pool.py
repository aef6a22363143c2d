"""A pool's flat lists of arrays. Its public calls nest them, which costs as much as a small step.

Every private name of EnvPool that we use is here; `pyproject.toml` holds its version.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from marl_envs.adapters.arrays import Arrays
from marl_envs.adapters.envpool.opengl import require_opengl
from marl_envs.adapters.infos import InfoEntry
from marl_envs.adapters.space_specs import spaces
from marl_envs.adapters.spaces import Array, Leaf
from marl_envs.core import rules
from marl_envs.core.errors import InputError, suggest
from marl_envs.core.keys import DONE, TERMINATED, TRUNCATED


class Pool:
    """Seeds are fixed when a pool is made, so new seeds mean a new pool.

    A row moves to it with its next reset, and plays out its episode in the old one until then.
    """

    def __init__(self, pool: Any, **changes: Any) -> None:
        self.spec, self._kind = pool.spec, type(pool)
        self.names = {name: at for at, name in enumerate(self.spec.state_array_spec)}
        self._config = {**self.spec.config._asdict(), **changes}
        self._actions = list(self.spec.action_array_spec.items())[2:]
        self._one_by_one = self._config["max_num_players"] > 1
        self._newest = None if changes else pool
        self._view = pool._render_config()[2:]  # width, height and camera
        self._older: dict[int, Any] = {}  # by row
        self._asked: list[tuple[Any, int]] = []  # each pool that is at work, and on how many rows

    @property
    def newest(self) -> Any:
        if self._newest is None:
            kind = type(self.spec)
            self._newest = self._kind(kind(kind.gen_config(**self._config)))
        return self._newest

    def reseed(self, seeds: list[int]) -> None:
        self._config.update(seed=0, env_seed=seeds)
        if self._newest is not None:
            self._older = {row: self._older.get(row, self._newest) for row in range(len(seeds))}
            self._newest = None

    def waits_for_seed(self, rows: Array) -> Array:
        return np.isin(rows, list(self._older))

    def start_reset(self, rows: Array) -> None:
        if self._asked:  # After an interrupt, the pool may still hold the answer to that call.
            self.close()
        for row in rows.tolist() if self._older else ():
            self._older.pop(row, None)
        self._asked = [(self.newest, len(rows))]
        self.newest._reset(rows)

    def start_step(self, rows: Array, players: Array, actions: Any) -> None:
        """`players` has the row of each action. The pool reads the arrays until it is done."""
        arrays = [players]
        for name, spec in self._actions:
            value = actions
            for part in name.split(".") if len(self._actions) > 1 else ():
                value = value[part]
            arrays.append(np.ascontiguousarray(value, spec.dtype))
        if not self._older:
            self._asked = [(self.newest, len(rows))]
            self.newest._send([rows, *arrays])
            return
        pools: dict[int, Any] = {row: self._older.get(row, self._newest) for row in rows.tolist()}
        for pool in {id(pool): pool for pool in pools.values()}.values():
            own = np.array([row for row in pools if pools[row] is pool], np.int32)
            self._asked.append((pool, len(own)))
            pool._send([own, *(array[np.isin(players, own)] for array in arrays)])

    def receive(self) -> list[Array]:
        """New arrays, in the order of `names`, with the rows in rising order."""
        answers: list[list[Array]] = [
            pool._recv()
            for pool, count in self._asked
            for _ in range(count if self._one_by_one else 1)
        ]
        self._asked = []
        if len(answers) == 1:
            return answers[0]
        ids = self.names["info:env_id"]
        answers.sort(key=lambda answer: answer[ids][0])
        state = [np.concatenate(parts) for parts in zip(*answers, strict=True)]
        return state if self._one_by_one else [x[state[ids].argsort()] for x in state]

    def frame(self, row: int) -> Array:
        """The public `render` needs a mode, which a pool that we made again doesn't have."""
        pool = self._older.get(row) or self.newest
        if any(kind.__module__.startswith("envpool.mujoco.") for kind in type(pool).__mro__):
            require_opengl()
        frame: Array = pool._render(np.array([row], np.int32), *self._view)[0]
        return frame

    def spaces(self) -> tuple[Any, Any]:
        """One player's, for observations and for actions."""
        spec = self.spec
        return _opened(spec.gymnasium_observation_space), _opened(spec.gymnasium_action_space)

    def flags(self, state: list[Array]) -> Arrays:
        """Where a pool has no "terminated", an ending on the limit's step is only truncated."""
        done, truncated = (state[self.names[name]][:, None] for name in ("done", "trunc"))
        at = self.names.get("terminated")
        terminated = rules.implied_terminated(done, truncated) if at is None else state[at][:, None]
        return {(DONE,): done, (TERMINATED,): terminated, (TRUNCATED,): truncated}

    def places(self, leaves: list[Leaf]) -> list[int]:
        """Where each leaf of the observation is."""
        names = [name for name in self.names if name.startswith("obs")]
        if len(names) > 1:
            names = [f"obs:{'.'.join(leaf.route)}" for leaf in leaves]
        return [self.names[name] for name in names]

    def info_places(self, entries: list[InfoEntry]) -> dict[str, int]:
        known = {x.removeprefix("info:"): at for x, at in self.names.items() if "info:" in x}
        known["elapsed_step"] = self.names["elapsed_step"]
        names = [".".join(map(str, entry.name)) for entry in entries]
        for name, entry in zip(names, entries, strict=True):
            if name not in known or len(entry.name) > 1:
                raise InputError(f"The pool has no info {name!r}. {suggest(name, known)}")
        return {name: known[name] for name in names}

    def close(self) -> None:
        """A pool's threads end with its last reference."""
        if self._newest is not None:
            self._newest.close()
        self._newest, self._older, self._asked = None, {}, []


def _opened(space: Any) -> Any:
    """EnvPool's mark for no bounds is the smallest positive float, with the largest."""
    kinds = spaces()
    if isinstance(space, kinds.Dict):
        return kinds.Dict([(name, _opened(part)) for name, part in space.items()])
    if not isinstance(space, kinds.Box) or space.dtype.kind != "f":
        return space
    limits = np.finfo(space.dtype)
    low = np.where(space.low == limits.tiny, -np.inf, space.low).astype(space.dtype)
    high = np.where(space.high == limits.max, np.inf, space.high).astype(space.dtype)
    return kinds.Box(low, high, space.shape, space.dtype)
