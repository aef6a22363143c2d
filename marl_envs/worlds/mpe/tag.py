"""`mpe/simple_tag`: slow hunters chase fast prey around obstacles."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from marl_envs.core.keys import whole_number
from marl_envs.worlds.mpe import physics, sight
from marl_envs.worlds.mpe.base import GREEN, GREY, RED, Kind, ParticleEnv
from marl_envs.worlds.options import switch
from marl_envs.worlds.render import Colour

HUNTER_SIZE, HUNTER_THRUST, HUNTER_SPEED = 0.075, 3.0, 1.0
PREY_SIZE, PREY_THRUST, PREY_SPEED = 0.05, 4.0, 1.3
OBSTACLE_SIZE, CATCH, LAST_STAGE = 0.2, 10.0, 2


class SimpleTag(ParticleEnv):
    def __init__(
        self,
        batch_size: int | Sequence[int] = (),
        *,
        num_good: int = 1,
        num_adversaries: int = 3,
        num_obstacles: int = 2,
        curriculum: bool = False,
        terminate_on_success: bool = False,
        **settings: Any,
    ) -> None:
        prey = whole_number("num_good", num_good, 1)
        hunters = whole_number("num_adversaries", num_adversaries, 1)
        obstacles = whole_number("num_obstacles", num_obstacles, 0)
        sees = sight.Sight.take(settings, hunters + prey, obstacles)

        def width(other_prey: int) -> int:
            compact = sees.agents.mode == sight.COMPACT
            return 4 + sees.width + 2 * (sees.agents.slots if compact else other_prey)

        super().__init__(
            batch_size,
            {
                "adversary": Kind(hunters, width(prey), HUNTER_SIZE, figures=1),
                "agent": Kind(prey, width(prey - 1), PREY_SIZE, figures=1),
            },
            obstacles,
            OBSTACLE_SIZE,
            constants={
                **sees.constants,
                "ends_on_success": switch("terminate_on_success", terminate_on_success),
            },
            options={"curriculum_stage": 0 if switch("curriculum", curriculum) else LAST_STAGE},
            flags=["terminated"],
            **settings,
        )
        self._palette: list[Colour] = [*[RED] * hunters, *[GREEN] * prey, *[GREY] * obstacles]
        self.declare_state(ignored=["_palette"])

    @staticmethod
    def on_reset(row: Any) -> None:
        physics.scatter(row, 0.9)

    @staticmethod
    def on_step(row: Any) -> None:
        hunters, everyone = len(row.adversary.alive), len(row.position)
        pace = 0.5 + 0.25 * min(max(row.options.curriculum_stage, 0), LAST_STAGE)
        physics.steer(row.force, 0, row.adversary.action, HUNTER_THRUST)
        physics.steer(row.force, hunters, row.agent.action, PREY_THRUST * pace)
        physics.collide(row)
        for i in range(everyone):
            for j in range(len(row.landmarks)):
                x, y = physics.contact(
                    row.position, i, row.landmarks, j, row.size[i] + OBSTACLE_SIZE
                )
                row.force[i, 0] += x
                row.force[i, 1] += y
        physics.advance(row)
        for i in range(everyone):
            _limit(row.velocity[i], HUNTER_SPEED if i < hunters else PREY_SPEED * pace)

        catches, all_caught = 0, True
        for i in range(hunters, everyone):
            own = _touches(row, i, 0, hunters)
            straying = _straying(row.position[i, 0]) + _straying(row.position[i, 1])
            row.agent.reward[i - hunters] = -CATCH * own - straying
            catches, all_caught = catches + own, all_caught and own > 0
        for i in range(hunters):
            row.adversary.reward[i] = CATCH * catches
        row.terminated = row.ends_on_success and all_caught

    @staticmethod
    def observe(row: Any) -> None:
        hunters, everyone = len(row.adversary.alive), len(row.position)
        for i in range(everyone):
            seen = (
                row.adversary.observation[i] if i < hunters else row.agent.observation[i - hunters]
            )
            at = sight.put_all(seen, 0, row.velocity[i])
            at = sight.put_all(seen, at, row.position[i])
            at = sight.put_others(seen, sight.put_landmarks(seen, at, row, i), row, i)
            for j in range(hunters, everyone):  # Only prey show their velocity.
                slot = sight.slot_of(row, i, row.position, j, row.agent_view, i)
                if j != i and slot != sight.NOBODY:
                    if len(row.agent_view) == 0 or row.agent_view[0] == sight.MASKED:
                        slot = j - hunters - int(hunters <= i < j)
                    sight.put_all(seen, at + 2 * slot, row.velocity[j])
        at = sight.put_group(row.state, 0, row.adversary.observation)
        sight.put_group(row.state, at, row.agent.observation)

    @staticmethod
    def benchmark(row: Any) -> None:
        hunters, everyone = len(row.adversary.alive), len(row.position)
        for i in range(hunters):
            row.adversary.info[i, 0] = _touches(row, i, hunters, everyone)

    def _colours(self, values: dict[str, Any]) -> list[Colour]:
        return self._palette


def _limit(velocity: Any, most: float) -> None:
    speed = math.sqrt(velocity[0] * velocity[0] + velocity[1] * velocity[1])
    if speed > most:
        velocity[0] *= most / speed
        velocity[1] *= most / speed


def _touches(row: Any, i: int, start: int, stop: int) -> int:
    count = 0
    for j in range(start, stop):
        count += int(physics.touching(row, i, j))
    return count


def _straying(coordinate: float) -> float:
    """The cost of nearing or passing the edge, which keeps the prey from running away for good."""
    out = abs(coordinate)
    if out < 1.0:
        return max(out - 0.9, 0.0) * 10
    return min(math.exp(min(2 * out - 2, 3.0)), 10.0)
