"""`mpe/simple_spread`: cover every landmark, and don't collide."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from marl_envs.core.keys import whole_number
from marl_envs.worlds.mpe import physics, sight
from marl_envs.worlds.mpe.base import BLUE, GREY, Kind, ParticleEnv
from marl_envs.worlds.options import share, switch
from marl_envs.worlds.render import Colour

SIZE, COVERED = 0.15, 0.1


class SimpleSpread(ParticleEnv):
    def __init__(
        self,
        batch_size: int | Sequence[int] = (),
        *,
        N: int = 3,
        local_ratio: float = 0.5,
        curriculum: bool = False,
        terminate_on_success: bool = False,
        **settings: Any,
    ) -> None:
        n = whole_number("N", N, 1)
        sees = sight.Sight.take(settings, n, n)
        width = 4 + sees.width + 2 * sees.agents.slots  # It ends in messages that are always 0.
        super().__init__(
            batch_size,
            {"agent": Kind(n, width, SIZE, figures=4)},
            landmarks=n,
            constants={
                **sees.constants,
                "local_ratio": share("local_ratio", local_ratio),
                "ends_on_success": switch("terminate_on_success", terminate_on_success),
            },
            options={"curriculum_stage": 0 if switch("curriculum", curriculum) else 1},
            flags=["terminated"],
            **settings,
        )

    @staticmethod
    def on_reset(row: Any) -> None:
        physics.scatter(row, 1.0)

    @staticmethod
    def on_step(row: Any) -> None:
        physics.steer(row.force, 0, row.agent.action, physics.THRUST)
        physics.collide(row)
        physics.advance(row)
        gaps, covered = _cover(row)
        penalty = row.local_ratio if row.options.curriculum_stage > 0 else 0.0
        for i in range(len(row.position)):
            row.agent.reward[i] = -gaps * (1 - row.local_ratio) - _collisions(row, i) * penalty
        row.terminated = row.ends_on_success and covered == len(row.landmarks)

    @staticmethod
    def observe(row: Any) -> None:
        for i in range(len(row.position)):
            seen = row.agent.observation[i]
            at = sight.put_all(seen, 0, row.velocity[i])
            at = sight.put_all(seen, at, row.position[i])
            sight.put_others(seen, sight.put_landmarks(seen, at, row, i), row, i)
        sight.put_group(row.state, 0, row.agent.observation)

    @staticmethod
    def benchmark(row: Any) -> None:
        gaps, covered = _cover(row)
        for i in range(len(row.position)):
            hits, info = _collisions(row, i), row.agent.info[i]
            info[0], info[1], info[2], info[3] = -gaps - hits, hits, gaps, covered

    def _colours(self, values: dict[str, Any]) -> list[Colour]:
        return [colour for colour in (BLUE, GREY) for _ in values["position"]]


def _cover(row: Any) -> tuple[float, int]:
    """The sum of each landmark's distance to its nearest agent, and how many are covered."""
    gaps, covered = 0.0, 0
    for j in range(len(row.landmarks)):
        nearest = math.inf
        for i in range(len(row.position)):
            nearest = min(nearest, physics.squared_distance(row.position, i, row.landmarks, j))
        gaps += math.sqrt(nearest)
        covered += int(nearest < COVERED * COVERED)
    return gaps, covered


def _collisions(row: Any, i: int) -> int:
    count = 0
    for j in range(len(row.position)):
        count += int(j != i and physics.touching(row, i, j))
    return count
