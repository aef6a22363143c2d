"""Pools of one player and of several. An ended row is reset by id, so no filler step is taken."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from marl_envs.adapters.arrays import ArrayEngine, Arrays
from marl_envs.adapters.envpool.pool import Pool
from marl_envs.adapters.groups import group_layout
from marl_envs.adapters.infos import info_entries
from marl_envs.adapters.render import guarded_frame
from marl_envs.adapters.single_agent import SingleAgentEngine
from marl_envs.adapters.spaces import Actions, Array, leaves_of
from marl_envs.core import rules
from marl_envs.core.engine import Outcome
from marl_envs.core.errors import ContractError
from marl_envs.core.keys import (
    ACTING,
    ACTION,
    ACTION_MASK,
    ALIVE,
    DONE,
    OBSERVATION,
    REWARD,
    TimeStep,
)
from marl_envs.core.layout import flag_spec
from marl_envs.core.masks import automatic_masks
from marl_envs.core.seeding import Seeding, digest
from marl_envs.env.base import default_device
from marl_envs.env.render import Image

_GROUP = "player"


class _PoolEngine(ArrayEngine):
    _pool: Pool
    seeds_episodes = False  # It would take a new pool for each episode.

    @property
    def simulator(self) -> Any:
        return self._pool.newest

    def seed(self, seeding: Seeding) -> None:
        if seeding.first_row and seeding.seed is None and self._seed is None:
            # Every pool has a seed, 42 by default, so the pools of a batch would be all alike.
            config = self._pool.spec.config
            self._seed = digest(config.seed, config.env_seed) % 2**31
        super().seed(seeding)
        if self.seeds:
            self._pool.reseed(self.take_seeds())

    def render(self, row: int) -> Image:
        return guarded_frame("This pool", lambda: self._pool.frame(row))

    def close(self) -> None:
        self._pool.close()


class OnePlayerEngine(_PoolEngine, SingleAgentEngine):
    def __init__(self, pool: Any, **settings: Any) -> None:
        self._pool, spec = Pool(pool), pool.spec
        super().__init__((spec.config.num_envs,), self._pool.spaces(), **settings)
        self._observed = list(zip(self.leaves, self._pool.places(self.leaves), strict=True))
        self._info_places = self._pool.info_places(self.infos)
        self._on_cpu = self.layout.device.type == "cpu"
        self._episodic_life = getattr(spec.config, "episodic_life", False)

    def reset_rows(self, rows: Array) -> Arrays:
        pool, ids = self._pool, rows.astype(np.int32)
        if (
            self._episodic_life
            and (ended := self.shown[DONE,][rows, 0] & ~pool.waits_for_seed(rows)).any()
        ):
            # After a lost life, the pool's own reset goes on with the game; one by id doesn't.
            idle = np.zeros(np.count_nonzero(ended), np.int32)
            pool.start_step(ids[ended], ids[ended], idle)
            firsts = self._started(rows[ended])
            if ended.all():
                return firsts
            self.show({**self.shown, **firsts})
            rows, ids = rows[~ended], ids[~ended]
        pool.start_reset(ids)
        return self._started(rows)

    def step_rows(self, rows: Array, actions: Arrays) -> Arrays:
        ids, chosen = rows, list(actions.values())
        if rows is not self.every_row:
            ids, chosen = rows.astype(np.int32), [array[rows] for array in chosen]
        self._pool.start_step(ids, ids, self.actions.batched(chosen))
        state = self._pool.receive()
        arrays = self._read(state, len(rows))
        arrays[REWARD,] = state[self._pool.names["reward"]][:, None]
        arrays.update(self._pool.flags(state))
        return self.placed(rows, arrays)

    def step_and_reset(self, inputs: TimeStep, step_mask: Tensor | None) -> Outcome:
        """As the base class's, but with our share of the work done while the pool resets."""
        if step_mask is not None or self._episodic_life:
            return super().step_and_reset(inputs, step_mask)
        arrays = self.stepped(inputs, None)
        rows = arrays[DONE,].nonzero()[0]
        if not len(rows):
            after = self.show(arrays)
            return Outcome(after, after, self.layout.tree.nothing)
        self._pool.start_reset(rows.astype(np.int32))
        after, firsts = self.show(arrays), self.observations()
        masks, first = automatic_masks(self.layout.tree, after), self.show_firsts(rows, firsts)
        for key, values in self._read(self._pool.receive(), len(rows)).items():
            firsts[key][rows] = values
        # On the CPU, the tensors share their memory with `firsts`.
        return Outcome(after, first if self._on_cpu else self.show(self.shown), masks)

    def _started(self, rows: Array) -> Arrays:
        return self.placed(rows, self._read(self._pool.receive(), len(rows)))

    def _read(self, state: list[Array], count: int) -> Arrays:
        arrays = {leaf.key: leaf.fit(state[at], (count,)) for leaf, at in self._observed}
        for entry in self.infos:
            info = {name: state[at] for name, at in self._info_places.items()}
            arrays.update(entry.of_batch(info, count))
        return arrays


class PlayersEngine(_PoolEngine):
    """Such a pool answers in any order, and hangs until it has a whole batch of answers.

    So it is made again with a batch size of 1, which lets any rows step or reset.
    """

    def __init__(self, pool: Any, seed: int | None, info_keys: Any, device: Any = None) -> None:
        self._pool, spec = Pool(pool, batch_size=1), pool.spec
        self._players, names = spec.config.max_num_players, self._pool.names
        self._turns = "info:current_player" in names
        spaces = self._pool.spaces()
        leaves = leaves_of(spaces[0], (OBSERVATION,))
        self._observed = list(zip(leaves, self._pool.places(leaves), strict=True))
        self._actions = Actions(spaces[1], (ACTION,))
        self._infos = info_entries(info_keys)
        self._info_places = self._pool.info_places(self._infos)
        observed = {leaf.key: leaf.spec for leaf in leaves}
        if self._turns:
            shape = spec.state_array_spec["info:legal_action_mask"].shape
            observed[ACTION_MASK,] = flag_spec(shape, torch.device("cpu"))
        actions = {leaf.key: leaf.spec for leaf in self._actions.leaves}
        players = [f"{_GROUP}_{index}" for index in range(self._players)]
        layout = group_layout(
            torch.Size([spec.config.num_envs]),
            default_device(device),
            {_GROUP: players},
            dict.fromkeys(players, observed),
            dict.fromkeys(players, actions),
            {key: x for entry in self._infos for key, x in entry.specs.items()},
            turn_based=self._turns,
        )
        super().__init__(layout, seed)

    def reset_rows(self, rows: Array) -> Arrays:
        self._pool.start_reset(rows.astype(np.int32))
        return self._collect(len(rows), rewards=False)

    def step_rows(self, rows: Array, actions: Arrays) -> Arrays:
        ids = rows.astype(np.int32)
        if self._turns:
            players, movers = ids, self.shown[_GROUP, ACTING][rows, :, 0].argmax(1)
            chosen = [array[rows, movers] for array in actions.values()]
        else:
            players = ids.repeat(self._players)
            chosen = [array[rows].reshape(-1, *array.shape[2:]) for array in actions.values()]
        self._pool.start_step(ids, players, self._actions.batched(chosen))
        return self._collect(len(rows), rewards=True)

    def _collect(self, count: int, rewards: bool) -> Arrays:
        names, arrays = self._pool.names, self.copies(rewards)
        state = self._pool.receive()
        rows, lead = state[names["info:env_id"]], (count, self._players)
        if not np.array_equal(state[names["info:players.env_id"]], rows.repeat(self._players)):
            raise ContractError(
                f"The pool must answer for all {self._players} players of each row. Set "
                "max_num_players to the number that play."
            )
        for leaf, at in self._observed:
            arrays[(_GROUP, *leaf.key)][rows] = state[at].reshape(*lead, *leaf.shape)
        flags = self._pool.flags(state)
        for key, flag in flags.items():
            arrays[key][rows] = flag
        arrays[_GROUP, ALIVE][rows] = True
        if rewards:
            arrays[_GROUP, REWARD][rows] = state[names["reward"]].reshape(*lead, 1)
        if self._turns:
            movers = state[names["info:current_player"]][:, None]
            acting = rules.lives_on(movers == np.arange(self._players), flags[DONE,])[:, :, None]
            arrays[_GROUP, ACTING][rows] = acting
            legal = state[names["info:legal_action_mask"]]
            arrays[_GROUP, ACTION_MASK][rows] = legal[:, None] & acting
        info = {name: state[at] for name, at in self._info_places.items()}
        for entry in self._infos:
            for key, values in entry.of_batch(info, count).items():
                arrays[key][rows] = values
        return arrays
