"""`mpe/simple_adversary`: reach the goal, without showing an adversary which landmark it is."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from marl_envs.core.keys import whole_number
from marl_envs.worlds.mpe import physics, sight
from marl_envs.worlds.mpe.base import BLUE, GREEN, GREY, RED, Kind, ParticleEnv
from marl_envs.worlds.render import Colour


class SimpleAdversary(ParticleEnv):
    def __init__(
        self, batch_size: int | Sequence[int] = (), *, N: int = 2, **settings: Any
    ) -> None:
        n = whole_number("N", N, 1)
        sees = sight.Sight.take(settings, n + 1, n)
        kinds = {
            "adversary": Kind(1, sees.width, 0.15, figures=1),
            "agent": Kind(n, 2 + sees.width, 0.15, figures=n + 1),
        }
        super().__init__(
            batch_size, kinds, n, 0.08, variables={"goal": 0}, constants=sees.constants, **settings
        )

    @staticmethod
    def on_reset(row: Any) -> None:
        row.goal = row.random.integers(0, len(row.landmarks))
        physics.scatter(row, 1.0)

    @staticmethod
    def on_step(row: Any) -> None:
        physics.steer(row.force, 0, row.adversary.action, physics.THRUST)
        physics.steer(row.force, 1, row.agent.action, physics.THRUST)
        physics.advance(row)
        theirs, ours = physics.distance(row.position, 0, row.landmarks, row.goal), math.inf
        for i in range(1, len(row.position)):
            ours = min(ours, physics.distance(row.position, i, row.landmarks, row.goal))
        row.adversary.reward[0] = -theirs
        for k in range(len(row.agent.reward)):
            row.agent.reward[k] = theirs - ours

    @staticmethod
    def observe(row: Any) -> None:
        for i in range(len(row.position)):
            seen = row.agent.observation[i - 1] if i else row.adversary.observation[0]
            at = sight.put_offset(seen, 0, row, i, row.landmarks, row.goal) if i else 0
            sight.put_others(seen, sight.put_landmarks(seen, at, row, i), row, i)
        at = sight.put_group(row.state, 0, row.adversary.observation)
        sight.put_group(row.state, at, row.agent.observation)

    @staticmethod
    def benchmark(row: Any) -> None:
        for i in range(len(row.position)):
            info = row.agent.info[i - 1] if i else row.adversary.info[0]
            for j in range(len(info)):
                landmark = row.goal if j == len(info) - 1 else j
                info[j] = physics.squared_distance(row.position, i, row.landmarks, landmark)

    def _colours(self, values: dict[str, Any]) -> list[Colour]:
        count = len(values["landmarks"])
        landmarks = [GREEN if j == values["goal"] else GREY for j in range(count)]
        return [RED, *[BLUE] * count, *landmarks]
