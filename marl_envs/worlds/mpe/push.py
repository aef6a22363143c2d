"""`mpe/simple_push`: reach the goal, while an adversary pushes you off it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from marl_envs.worlds.mpe import physics, sight
from marl_envs.worlds.mpe.base import RED, Kind, ParticleEnv
from marl_envs.worlds.render import Colour

# The agent sees these. Its own colour tells which landmark is the goal.
LANDMARK_COLOURS = np.array([[0.1, 0.9, 0.1], [0.1, 0.1, 0.9]])
AGENT_COLOURS = np.array([[0.25, 0.75, 0.25], [0.25, 0.25, 0.75]])


class SimplePush(ParticleEnv):
    def __init__(self, batch_size: int | Sequence[int] = (), **settings: Any) -> None:
        sees = sight.Sight.take(settings, 2, 2)
        kinds = {
            "adversary": Kind(1, 2 + sees.width),
            "agent": Kind(1, 7 + sees.width + 3 * sees.landmarks.slots),
        }
        super().__init__(
            batch_size, kinds, 2, variables={"goal": 0}, constants=sees.constants, **settings
        )

    @staticmethod
    def on_reset(row: Any) -> None:
        row.goal = row.random.integers(0, 2)
        physics.scatter(row, 1.0)

    @staticmethod
    def on_step(row: Any) -> None:
        physics.steer(row.force, 0, row.adversary.action, physics.THRUST)
        physics.steer(row.force, 1, row.agent.action, physics.THRUST)
        physics.collide(row)
        physics.advance(row)
        gap = physics.distance(row.position, 1, row.landmarks, row.goal)
        row.adversary.reward[0] = gap - physics.distance(row.position, 0, row.landmarks, row.goal)
        row.agent.reward[0] = -gap

    @staticmethod
    def observe(row: Any) -> None:
        seen = row.adversary.observation[0]
        at = sight.put_all(seen, 0, row.velocity[0])
        sight.put_others(seen, sight.put_landmarks(seen, at, row, 0), row, 0)

        seen = row.agent.observation[0]
        at = sight.put_all(seen, 0, row.velocity[1])
        at = sight.put_offset(seen, at, row, 1, row.landmarks, row.goal)
        at = sight.put_all(seen, at, AGENT_COLOURS[row.goal])
        at = sight.put_landmarks(seen, at, row, 1)
        for j in range(2):
            slot = sight.slot_of(row, 1, row.landmarks, j, row.landmark_view, sight.NOBODY)
            if slot != sight.NOBODY:
                sight.put_all(seen, at + 3 * slot, LANDMARK_COLOURS[j])
        slots = row.landmark_view[2] if len(row.landmark_view) else 2
        sight.put_others(seen, at + 3 * slots, row, 1)

        at = sight.put_group(row.state, 0, row.adversary.observation)
        sight.put_group(row.state, at, row.agent.observation)

    def _colours(self, values: dict[str, Any]) -> list[Colour]:
        return [RED, AGENT_COLOURS[values["goal"]], *LANDMARK_COLOURS]
