"""`mpe/simple_speaker_listener`: one agent knows the goal, and only the other can move."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from marl_envs.worlds.mpe import physics, sight
from marl_envs.worlds.mpe.base import GREY, Kind, ParticleEnv
from marl_envs.worlds.render import Colour

WORDS = 3
COLOURS = 0.15 + 0.5 * np.eye(3)  # of the landmarks


class SimpleSpeakerListener(ParticleEnv):
    def __init__(self, batch_size: int | Sequence[int] = (), **settings: Any) -> None:
        kinds = {
            "speaker": Kind(1, 3, 0.075, moves=False, words=WORDS, figures=1),
            "listener": Kind(1, 8 + WORDS, 0.075, figures=1),
        }
        variables = {"goal": 0, "message": np.zeros(WORDS, np.float32)}
        super().__init__(batch_size, kinds, 3, 0.04, variables=variables, **settings)

    @staticmethod
    def on_reset(row: Any) -> None:
        row.goal = row.random.integers(0, 3)
        physics.scatter(row, 1.0)

    @staticmethod
    def on_step(row: Any) -> None:
        physics.steer(row.force, 1, row.listener.action, physics.THRUST)
        physics.advance(row)
        physics.speak(row.message, row.speaker.action, 0, False)
        row.speaker.reward[0] = row.listener.reward[0] = _score(row)

    @staticmethod
    def observe(row: Any) -> None:
        sight.put_all(row.speaker.observation[0], 0, COLOURS[row.goal])
        seen = row.listener.observation[0]
        at = sight.put_all(seen, 0, row.velocity[1])
        for j in range(3):
            at = sight.put_offset(seen, at, row, 1, row.landmarks, j)
        sight.put_all(seen, at, row.message)
        at = sight.put_group(row.state, 0, row.speaker.observation)
        sight.put_group(row.state, at, row.listener.observation)

    @staticmethod
    def benchmark(row: Any) -> None:
        row.speaker.info[0, 0] = row.listener.info[0, 0] = _score(row)

    def _colours(self, values: dict[str, Any]) -> list[Colour]:
        return [GREY, COLOURS[values["goal"]] + 0.3, *COLOURS]


def _score(row: Any) -> Any:
    return -physics.squared_distance(row.position, 1, row.landmarks, row.goal)
