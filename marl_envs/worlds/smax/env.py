"""`smax/...`: the teams, their rewards and their endings."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torchrl.data import Binary, Categorical, Unbounded

from marl_envs.authoring.group import Group
from marl_envs.authoring.kernel.env import KernelEnv
from marl_envs.core.errors import InputError, suggest
from marl_envs.core.keys import whole_number
from marl_envs.env.render import Image
from marl_envs.worlds.options import finite, switch
from marl_envs.worlds.render import one_row
from marl_envs.worlds.smax.armies import ARMIES, UNITS, Unit
from marl_envs.worlds.smax.battle import ATTACK, STOP, allies_in, deploy, fight, strength
from marl_envs.worlds.smax.picture import picture
from marl_envs.worlds.smax.script import choose_order, set_goals
from marl_envs.worlds.smax.sight import OTHER, OWN, TRAITS, look, work_out_traits, write_state

TIME_LIMIT, SMALLEST_MAP = 100, 12
_ATTACK_MODES = "closest", "random"


class Smax(KernelEnv):
    """The agents are the allies, and a script commands their enemies.

    Observation: `(13 * units - 3,)` float32. For each other unit in sight: health, offset, last
        move, last target, cooldown and kind. Then one's own health, position, cooldown and kind.
    Action: north, east, south, west, stop, or an attack on one enemy. `action_mask` has the
        enemies in reach, and only stop for the dead.
    Reward: to the whole team, dead or alive: the mean share of their health that the enemies have
        lost on this step, and 1 for a win. The root's reward is the same.
    Ending: a life is terminated by death. The episode is terminated when a team is dead, and
        truncated after `max_steps`, 100 by default. The root's info has "won" and "lost".
    State: `(12 * units,)` float32: each unit's health, position, cooldown and kind; then their
        teams, and their kinds as numbers.
    Options:
        scenario: the armies, by their standard name.
        map_width, map_height: the size of the field.
        walls_cause_death: a unit that touches the edge dies.
        see_enemy_actions: observations have the other team's last moves and targets.
        won_battle_bonus: the reward for a win.
        use_self_play_reward: only the bonus counts, and the losers pay it.
        enemy_shoots: the script attacks, as well as chasing.
        attack_mode: the script's new target is the "closest" in reach, or a "random" one.
        scripted_enemy: for `make`. False gives the enemies to a second group of agents.
    """

    teams: tuple[str, ...] = ("ally",)

    def __init__(
        self,
        batch_size: int | Sequence[int] = (),
        *,
        scenario: str = "2s3z",
        map_width: int = 32,
        map_height: int = 32,
        walls_cause_death: bool = True,
        see_enemy_actions: bool = True,
        won_battle_bonus: float = 1.0,
        use_self_play_reward: bool = False,
        enemy_shoots: bool = True,
        attack_mode: str = "closest",
        max_steps: int | None = None,
        **settings: Any,
    ) -> None:
        if scenario not in ARMIES:
            raise InputError(f"Unknown scenario {scenario!r}. {suggest(scenario, ARMIES)}")
        if attack_mode not in _ATTACK_MODES:
            hint = suggest(attack_mode, _ATTACK_MODES)
            raise InputError(f"Unknown attack_mode {attack_mode!r}. {hint}")
        armies = ARMIES[scenario]
        allies, enemies = len(armies.allies), len(armies.enemies)
        units, sides = allies + enemies, {"map_width": map_width, "map_height": map_height}
        field = [whole_number(name, x, SMALLEST_MAP) for name, x in sides.items()]

        def team(own: int, foes: int) -> Group:
            seen = Unbounded(OTHER * (units - 1) + OWN, dtype=torch.float32)
            orders = Categorical(ATTACK + foes)
            return Group(own, seen, orders, action_mask=True, rewards_after_death=True)

        def floats(*shape: int) -> Any:
            return np.zeros(shape, np.float32)

        groups = {"ally": team(allies, enemies), "enemy": team(enemies, allies)}
        figures = np.array(list(UNITS.values()), np.float32)
        super().__init__(
            {name: groups[name] for name in self.teams},
            batch_size,
            variables={
                "kind": np.array(armies.allies + armies.enemies, np.uint8),
                "position": floats(units, 2),
                "health": floats(units),
                "cooldown": floats(units),  # seconds until a unit can shoot; it falls below 0
                "order": np.full(units, STOP, np.int16),  # each unit's last action
                "goal": floats(enemies, 2),  # where the script goes while it sees nobody
            },
            constants={
                **dict(zip(Unit._fields, figures.T, strict=True)),
                "drawn": armies.drawn,
                "field": np.array(field, np.float32),
                "walls_kill": switch("walls_cause_death", walls_cause_death),
                "sees_enemy_orders": switch("see_enemy_actions", see_enemy_actions),
                "bonus": finite("won_battle_bonus", won_battle_bonus),
                "zero_sum": switch("use_self_play_reward", use_self_play_reward),
                "enemy_shoots": switch("enemy_shoots", enemy_shoots),
                "attacks_any": attack_mode == "random",
            },
            scratch={
                "wounds": floats(units),
                "push": floats(units, 2),
                "near": np.zeros(allies, bool),
                "traits": floats(units, TRAITS),
            },
            flags=["terminated", *((name, "terminated") for name in self.teams)],
            state=Unbounded((OWN + 2) * units, dtype=torch.float32),
            reward=Unbounded(1, dtype=torch.float32) if len(self.teams) == 1 else None,
            info={name: Binary(1, dtype=torch.bool) for name in ("won", "lost")},
            max_steps=TIME_LIMIT if max_steps is None else max_steps,
            **settings,
        )
        self._field = field
        self.declare_state(ignored=["_field"])  # only for pictures

    @staticmethod
    def on_reset(row: Any) -> None:
        deploy(row)
        set_goals(row)

    @staticmethod
    def on_step(row: Any) -> None:
        _take_orders(row, 0, row.ally)
        for i in range(allies_in(row), len(row.health)):
            row.order[i] = choose_order(row, i) if row.health[i] > 0 else STOP
        reward = row.reward[0] = _play(row)[0]
        _report(row, 0, row.ally, reward)

    @staticmethod
    def observe(row: Any) -> None:
        work_out_traits(row)
        look(row, 0, row.ally)
        write_state(row)
        row.info.won[0], row.info.lost[0] = _outcome(*_strengths(row))

    def render(self, row: int = 0) -> Image:
        """The row with this flat index, as RGB bytes. The allies are blue, and north is up."""
        return picture(self._field, one_row(self, self.variables, row))


class TwoTeamSmax(Smax):
    """The enemies are agents too, and there is no root reward. "won" is still the allies'.

    Enemies count all units backwards, so that their own team comes first in what they see.
    """

    teams = "ally", "enemy"

    @staticmethod
    def on_step(row: Any) -> None:
        _take_orders(row, 0, row.ally)
        _take_orders(row, allies_in(row), row.enemy)
        rewards = _play(row)
        _report(row, 0, row.ally, rewards[0])
        _report(row, allies_in(row), row.enemy, rewards[1])

    @staticmethod
    def observe(row: Any) -> None:
        Smax.observe(row)
        look(row, allies_in(row), row.enemy)


def smax(*args: Any, scripted_enemy: bool = True, **options: Any) -> Smax:
    if switch("scripted_enemy", scripted_enemy):
        return Smax(*args, **options)
    if unused := " and ".join(x for x in ("enemy_shoots", "attack_mode") if x in options):
        raise InputError(f"With scripted_enemy=False there is no script, so leave out {unused}.")
    return TwoTeamSmax(*args, **options)


def _take_orders(row: Any, first: int, team: Any) -> None:
    for k in range(len(team.action)):
        row.order[first + k] = team.action[k] if team.alive[k] else STOP


def _strengths(row: Any) -> tuple[float, float]:
    return strength(row, 0, allies_in(row)), strength(row, allies_in(row), len(row.health))


def _outcome(allies: float, enemies: float) -> tuple[int, int]:
    """Whether the allies have won, and whether they have lost. A draw is neither."""
    return int(allies > 0 and enemies == 0), int(enemies > 0 and allies == 0)


def _play(row: Any) -> tuple[float, float]:
    """Returns the allies' reward and the enemies'."""
    before = _strengths(row)
    fight(row)
    allies, enemies = _strengths(row)
    row.terminated = allies == 0 or enemies == 0
    won, lost = _outcome(allies, enemies)
    if row.zero_sum:
        return row.bonus * (won - lost), row.bonus * (lost - won)
    return before[1] - enemies + row.bonus * won, before[0] - allies + row.bonus * lost


def _report(row: Any, first: int, team: Any, reward: float) -> None:
    for k in range(len(team.reward)):
        team.reward[k], team.terminated[k] = reward, row.health[first + k] == 0
