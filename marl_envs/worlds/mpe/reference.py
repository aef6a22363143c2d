"""`mpe/simple_reference`: each of two agents knows where the other should go, and tells it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from marl_envs.worlds.mpe import physics, sight
from marl_envs.worlds.mpe.base import Kind, ParticleEnv
from marl_envs.worlds.options import share
from marl_envs.worlds.render import Colour

WORDS = 10
COLOURS = 0.25 + 0.5 * np.eye(3)  # of the landmarks


class SimpleReference(ParticleEnv):
    def __init__(
        self, batch_size: int | Sequence[int] = (), *, local_ratio: float = 0.5, **settings: Any
    ) -> None:
        super().__init__(
            batch_size,
            {"agent": Kind(2, 11 + WORDS, words=WORDS)},
            landmarks=3,
            # An agent's goal is the landmark to which it has to send the other.
            variables={"goal": np.zeros(2, np.int64), "message": np.zeros((2, WORDS), np.float32)},
            constants={"local_ratio": share("local_ratio", local_ratio)},
            **settings,
        )

    @staticmethod
    def on_reset(row: Any) -> None:
        for i in range(2):
            row.goal[i] = row.random.integers(0, 3)
        physics.scatter(row, 1.0)

    @staticmethod
    def on_step(row: Any) -> None:
        physics.steer(row.force, 0, row.agent.action, physics.THRUST)
        physics.advance(row)
        scores = _score(row, 0), _score(row, 1)
        shared = (scores[0] + scores[1]) / 2
        for i in range(2):
            physics.speak(row.message[i], row.agent.action, i, True)
            row.agent.reward[i] = shared * (1 - row.local_ratio) + scores[i] * row.local_ratio

    @staticmethod
    def observe(row: Any) -> None:
        for i in range(2):
            seen = row.agent.observation[i]
            at = sight.put_all(seen, 0, row.velocity[i])
            for j in range(3):
                at = sight.put_offset(seen, at, row, i, row.landmarks, j)
            at = sight.put_all(seen, at, COLOURS[row.goal[i]])
            sight.put_all(seen, at, row.message[1 - i])
        sight.put_group(row.state, 0, row.agent.observation)

    def _colours(self, values: dict[str, Any]) -> list[Colour]:
        return [*COLOURS[values["goal"][::-1]], *COLOURS]


def _score(row: Any, i: int) -> float:
    return -physics.distance(row.position, 1 - i, row.landmarks, row.goal[i])
