"""ALE's vector env."""

from __future__ import annotations

import re
from copy import deepcopy
from typing import Any

import numpy as np

from marl_envs.adapters.arrays import Arrays
from marl_envs.adapters.gymnasium.vector import VectorEngine
from marl_envs.adapters.spaces import Array
from marl_envs.core.errors import ContractError, InputError
from marl_envs.core.keys import TERMINATED, TRUNCATED
from marl_envs.env.render import Image
from marl_envs.extras import install_command, require

_MOST_TRIAL_STEPS = 5000


class AtariEngine(VectorEngine):
    """With `life_loss_info`, a lost life ends an episode, and the next goes on with the game."""

    takes_options = False

    def __init__(self, env: Any, **settings: Any) -> None:
        base, version = env.unwrapped, require("ale_py", "atari").__version__
        if base.batch_size != base.num_envs:
            raise InputError(
                "This AtariVectorEnv is asynchronous: each call returns whichever rows are ready, "
                "and a step here is of all rows. Leave batch_size out."
            )
        if base.num_envs > 1 and [int(x) for x in re.findall(r"\d+", version)[:3]] < [0, 12, 1]:
            raise InputError(
                f"The vector env of ale-py {version} hangs when only some rows are reset. Get "
                f"0.12.1 or later with: {install_command('atari')}"
            )
        super().__init__(env, **settings)
        self._outlives_endings = not self._same_step and _goes_on_after_a_lost_life(base)
        self._games, self._lives = np.zeros((2, self.count), np.int64)

    def render(self, row: int) -> Image:
        raise InputError(
            "AtariVectorEnv can't draw. Use single envs, as make('gymnasium/ALE/Pong-v5') does."
        )

    def seed_for(self, rows: Array) -> Any:
        return np.array([self.seeds.pop(row, -1) for row in rows.tolist()])

    def reset_simulator(self, rows: Array, **arguments: Any) -> tuple[Any, Any]:
        observations, info = super().reset_simulator(rows, **arguments)
        self._games[rows], self._lives[rows] = _games(info)[rows], info["lives"][rows]
        return observations, info

    def last_observations(self, arrays: Arrays, flags: Arrays, info: Any) -> Arrays:
        same_game, lives = _games(info) == self._games, np.array(info["lives"], np.int64)
        terminated, truncated = flags[TERMINATED,][:, 0], flags[TRUNCATED,][:, 0]
        lost_life = terminated & ~truncated & (lives > 0) & (lives < self._lives)
        self._games, self._lives = _games(info), lives
        if self._same_step:
            # ALE has reset only the games that are over, and has a "final_obs" only for those.
            ended = terminated | truncated
            if not ended.any():
                return arrays
            self._restarted, self._firsts = ended, arrays
            return self.with_finals(ended & ~same_game, info["final_obs"], None)
        if not same_game.all():
            raise ContractError(
                "A game ended with lives to spare, which looks like a lost life in NEXT_STEP mode. "
                "Make the AtariVectorEnv with autoreset_mode='SameStep'."
            )
        if self._outlives_endings:
            self._restarted, self._firsts = lost_life, arrays
        return arrays


def _games(info: Any) -> Array:
    """The frame on which each row's game began."""
    return np.array(info["frame_number"] - info["episode_frame_number"], np.int64)


def _goes_on_after_a_lost_life(env: Any) -> bool:
    """The env keeps no record of `life_loss_info`, so it is played until a life is lost."""
    actions = deepcopy(env.action_space)
    actions.seed(0)
    info = env.reset()[1]
    for _ in range(_MOST_TRIAL_STEPS if info["lives"].any() else 0):
        before = info["lives"].copy()
        _, _, terminated, truncated, info = env.step(actions.sample())
        lost = ~truncated & (info["lives"] > 0) & (info["lives"] < before)
        if lost.any():
            games = _games(info)
            return bool(
                (lost & terminated & (_games(env.step(actions.sample())[4]) == games)).any()
            )
    return False
