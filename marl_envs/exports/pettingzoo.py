"""`to_pettingzoo`."""

from __future__ import annotations

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np
from torchrl.envs import EnvBase

from marl_envs.core.errors import InputError
from marl_envs.core.keys import OBSERVATION, TEAM_REWARD
from marl_envs.exports.base import lost_if_interrupted, subclass
from marl_envs.exports.match import Match, MatchExport, Report, columns
from marl_envs.extras import require


def to_pettingzoo(env: EnvBase, *, lives: int = 1) -> Any:
    """`env` as a PettingZoo `ParallelEnv`; or as an `AECEnv`, if its agents take turns.

    Args:
        env: any `EnvBase` of one row.
        lives: how many lives of an agent that respawns are in `possible_agents` from the start.
            Each life has a name of its own, and further ones are added as they begin.
    """
    pettingzoo = require("pettingzoo", "pettingzoo")
    match = Match(env, lives, OBSERVATION)
    if match.takes_turns:
        return subclass(PettingZooAECEnv, pettingzoo.AECEnv)(match)
    return subclass(PettingZooParallelEnv, pettingzoo.ParallelEnv)(match)


class _PettingZooEnv(MatchExport):
    def __init__(self, match: Match) -> None:
        self._attach_match(match)

    def observation_space(self, agent: str) -> Any:
        return self.observation_spaces[agent]

    def action_space(self, agent: str) -> Any:
        return self.action_spaces[agent]


class PettingZooParallelEnv(_PettingZooEnv):
    """A marl_envs env as a PettingZoo env in which all agents act at once."""

    def reset(
        self, seed: int | None = None, options: Mapping[str, Any] | None = None
    ) -> tuple[dict[str, Any], ...]:
        reports = self._match.reset(seed, options)
        self.agents = list(self._match.living)
        return columns({x: reports[x] for x in self.agents}, "observation", "info")

    @lost_if_interrupted
    def step(self, actions: Mapping[str, Any]) -> tuple[dict[str, Any], ...]:
        reports = self._match.step(actions)
        self.agents = list(self._match.living)
        return columns(reports, "observation", "reward", "terminated", "truncated", "info")


class PettingZooAECEnv(_PettingZooEnv):
    """A marl_envs env as a PettingZoo env of turns. Agents that act together are asked in order."""

    def reset(self, seed: int | None = None, options: Mapping[str, Any] | None = None) -> None:
        reports = self._match.reset(seed, options)
        self._reports: dict[str, Report] = {}  # of every agent that has not had its last turn
        self._cumulative_rewards: dict[str, float] = {}
        self._team_sums: dict[str, Any] = {}  # since each agent's last turn, as its reward is
        self._chosen: dict[str, Any] = {}
        # PettingZoo lets nobody be done after a reset, so such endings come with the first move.
        self._early = {name: x for name, x in reports.items() if x.done}
        self._show({k: replace(x, terminated=False, truncated=False) for k, x in reports.items()})

    def observe(self, agent: str) -> Any:
        report = self._reports.get(agent)
        return None if report is None else deepcopy(report.observation)

    @lost_if_interrupted
    def step(self, action: Any) -> None:
        match, reports = self._match, {}
        if not self.agents:
            match.require_running()
        name = self.agent_selection
        if self._reports[name].done:
            if action is not None:
                raise InputError(f"{name!r} has ended, so its action must be None; got {action!r}.")
            del self._reports[name], self._cumulative_rewards[name]
        else:
            chosen = {**self._chosen, name: deepcopy(action)}
            if len(chosen) < len(match.movers):
                match.driver.check_actions(match.as_frame(chosen))
            else:
                reports, chosen = match.step(chosen), {}
                self._reports.update(self._early)
                self._early = {}
            self._chosen, self._cumulative_rewards[name] = chosen, 0.0
        self._team_sums.pop(name, None)
        self._show(reports)

    def _show(self, new: dict[str, Report]) -> None:
        reports, totals = self._reports, self._cumulative_rewards
        reports.update(new)
        self.agents = list(reports)
        self.rewards = {name: new[name].reward if name in new else 0.0 for name in reports}
        totals.update({name: totals.get(name, 0.0) + x for name, x in self.rewards.items()})
        self.terminations, self.truncations, self.infos = columns(
            reports, "terminated", "truncated", "info"
        )
        if self._match.has_team_reward:
            self._sum_team_rewards(new)
        # Those that have ended get their last turn before the game goes on.
        waiting = [name for name, report in reports.items() if report.done]
        waiting += [name for name in self._match.movers if name not in self._chosen]
        if waiting:
            self.agent_selection: str = waiting[0]

    def _sum_team_rewards(self, new: dict[str, Report]) -> None:
        sums = self._team_sums
        sums.update({name: sums.get(name, 0) + x.info[TEAM_REWARD] for name, x in new.items()})
        for name, info in self.infos.items():
            own = sums.get(name, np.zeros_like(info[TEAM_REWARD]))
            self.infos[name] = {**info, TEAM_REWARD: own.copy()}
