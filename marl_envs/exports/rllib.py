"""`to_rllib`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torchrl.envs import EnvBase

from marl_envs.core.errors import ContractError
from marl_envs.exports.base import lost_if_interrupted, subclass
from marl_envs.exports.match import Match, MatchExport, Report, columns
from marl_envs.extras import require

ALL = "__all__"
_ENV_CHECK = 42, dict[str, Any]()  # the seed and options of the reset that checks each new env


def to_rllib(env: EnvBase, *, lives: int = 16) -> Any:
    """`env` as an RLlib `MultiAgentEnv`.

    Args:
        env: any `EnvBase` of one row.
        lives: the most lives in one episode of an agent that respawns. Each has a name of its own,
            and RLlib must know them all from the start.
    """
    theirs = require("ray.rllib.env.multi_agent_env", "rllib").MultiAgentEnv
    return subclass(RLlibEnv, theirs)(Match(env, lives, "observations"))


class RLlibEnv(MatchExport):
    """A marl_envs env as an RLlib env. Only agents that are to act or have ended are observed."""

    def __init__(self, match: Match) -> None:
        self._attach_match(match)
        self.agents, self._listed = list(match.roles), frozenset(match.names)
        self._is_new = True
        super().__init__()

    def reset(
        self, *, seed: int | None = None, options: Mapping[str, Any] | None = None
    ) -> tuple[dict[str, Any], ...]:
        if self._is_new and (seed, options) == _ENV_CHECK:
            seed = None  # Or, with no seed in the config, all runners would play the same starts.
        self._is_new = False
        reports = self._match.reset(seed, options)
        super().reset(seed=seed)
        self.agents = list(self._match.living)
        self._known = set(self._match.movers)  # the running lives that RLlib has observed
        self._held: dict[str, Report] = {}
        self._any_terminated = False
        return columns({x: reports[x] for x in self._match.movers}, "observation", "info")

    @lost_if_interrupted
    def step(self, action_dict: Mapping[str, Any]) -> tuple[dict[str, Any], ...]:
        match = self._match
        reports, held, self._held = match.step(action_dict), self._held, {}
        for name in reports.keys() - self._listed:
            raise ContractError(
                f"The life {name!r} has begun, but RLlib was told of no such agent. Pass a larger "
                "number as to_rllib(env, lives=...)."
            )
        if match.movers and not self._known & match.living.keys():
            # RLlib ends an episode once all the agents that it knows are done. So it meets the
            # newcomers first, and hears of these endings with the next step.
            self._held = {name: reports.pop(name) for name in list(reports) if reports[name].done}
        reports.update(held)
        self._known = self._known & match.living.keys() | set(match.movers)
        self.agents = [*reports, *self._held]
        ended = {name: report for name, report in reports.items() if report.done}
        self._any_terminated |= any(report.terminated for report in ended.values())
        seen = {name: x for name, x in reports.items() if x.done or name in match.movers}
        observations, infos = columns(seen, "observation", "info")
        rewards, terminated, truncated = columns(reports, "reward", "terminated", "truncated")
        # RLlib adds these to each agent's own flags, and "terminated" wins.
        terminated[ALL] = not match.movers and all(x.terminated for x in ended.values())
        cut = not terminated[ALL] or all(x.truncated for x in ended.values())
        truncated[ALL] = not match.movers and cut
        if truncated[ALL] and not terminated[ALL] and self._any_terminated:
            # If every agent had a flag of its own, RLlib would count them all as terminated.
            truncated = {x: flag for x, flag in truncated.items() if terminated[x] or x == ALL}
        return observations, rewards, terminated, truncated, infos
