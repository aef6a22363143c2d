"""A pool's flat lists of arrays. Its public calls nest them, which costs as much as a small step.

Every private name of EnvPool that we use is here; `pyproject.toml` holds its version.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from marl_envs.adapters.infos import InfoEntry
from marl_envs.adapters.spaces import Array, Leaf
from marl_envs.core.errors import InputError, suggest


class Pool:
    """Seeds are fixed when a pool is made, so a new seed means a new pool, made when needed."""

    def __init__(self, pool: Any, **changes: Any) -> None:
        self.spec, self._kind = pool.spec, type(pool)
        self._config = {**self.spec.config._asdict(), **changes}
        self._pool = pool
        self.names = {name: at for at, name in enumerate(self.spec.state_array_spec)}
        self._actions = list(self.spec.action_array_spec.items())[2:]
        if changes:
            self.close()

    @property
    def made(self) -> Any:
        if self._pool is None:
            kind = type(self.spec)
            self._pool = self._kind(kind(kind.gen_config(**self._config)))
        return self._pool

    def reseed(self, seeds: list[int]) -> None:
        if seeds:
            self._config.update(seed=0, env_seed=seeds)
            self.close()

    def start_reset(self, rows: Array) -> None:
        self.made._reset(rows)

    def start_step(self, rows: Array, players: Array, actions: Any) -> None:
        """`players` has the row of each action. The pool keeps the arrays until it is done."""
        arrays = [rows, players]
        for name, spec in self._actions:
            value = actions
            for part in name.split(".") if len(self._actions) > 1 else ():
                value = value[part]
            arrays.append(np.ascontiguousarray(value, spec.dtype))
        self._pool._send(arrays)

    def receive(self) -> list[Array]:
        """New arrays, in the order of `names`."""
        state: list[Array] = self._pool._recv()
        return state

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
        if self._pool is not None:
            self._pool.close()
            self._pool = None
