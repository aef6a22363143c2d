"""Gymnasium envs of several agents, with a Tuple of spaces and a reward for each."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch

from marl_envs.adapters.agent import Agent
from marl_envs.adapters.arrays import Arrays
from marl_envs.adapters.groups import group_layout, groups_by_name
from marl_envs.adapters.gymnasium.envs import SingleEnvs
from marl_envs.adapters.gymnasium.single import spaces_by_agent
from marl_envs.adapters.infos import info_entries
from marl_envs.adapters.single_agent import common_spaces
from marl_envs.adapters.spaces import Array
from marl_envs.core import rules
from marl_envs.core.errors import ContractError
from marl_envs.core.keys import ALIVE, FLAGS, REWARD, TERMINATED, TRUNCATED
from marl_envs.core.masks import derived_ending, next_lives
from marl_envs.env.base import default_device
from marl_envs.extras import require


class AgentsEngine(SingleEnvs):
    """A reward or a flag is one for each agent, or one for all. The env's info is the row's."""

    STATE: ClassVar = {"envs": "_envs", "vector env": "_owner"}

    def __init__(
        self,
        envs: list[Any],
        size: tuple[int, ...],
        owner: Any,
        seed: int | None,
        info_keys: Any,
        group_map: Any,
        objectives: int,
        device: Any = None,
    ) -> None:
        spaces = common_spaces(map(spaces_by_agent, envs))
        self._agents = [Agent(f"agent_{at}", own, objectives) for at, own in enumerate(spaces)]
        named = {agent.id: agent for agent in self._agents}
        groups = groups_by_name(list(named), group_map or {"agents": list(named)})
        self._infos = info_entries(info_keys)
        layout = group_layout(
            torch.Size(size),
            default_device(device),
            groups,
            {name: agent.observed for name, agent in named.items()},
            {name: agent.action_specs for name, agent in named.items()},
            {key: spec for entry in self._infos for key, spec in entry.specs.items()},
            objectives=dict.fromkeys(named, objectives),
        )
        super().__init__(layout, seed)
        self.hold(envs, size, owner)
        for group, members in groups.items():
            for place, name in enumerate(members):
                named[name].join(layout, group, place)
        self._members = {x: [list(named).index(name) for name in own] for x, own in groups.items()}
        for env in envs:
            _quieten_checker(env)

    def reset_rows(self, rows: Array) -> Arrays:
        arrays, everyone = self.copies(rewards=False), [True] * len(self._agents)
        for key in self.layout.flags:
            arrays[key][rows] = False
        for group in self._members:
            arrays[group, ALIVE][rows] = True
        for row in rows.tolist():
            seen, info = self._envs[row].reset(**self.take_arguments(row))
            self._write(arrays, row, seen, info, everyone)
        return arrays

    def step_rows(self, rows: Array, actions: Arrays) -> Arrays:
        agents, arrays = self._agents, self.copies(rewards=True)
        chosen = list(zip(*(agent.chosen(actions) for agent in agents), strict=True))
        alive = np.stack([self.shown[x.group, ALIVE][:, x.place, 0] for x in agents], 1).tolist()
        flags = np.zeros((2, self.count, len(agents)), bool)
        for row in rows.tolist():
            own, living = chosen[row], alive[row]
            if not all(living):  # The env takes an action for every agent.
                each = zip(own, living, agents, strict=True)
                own = tuple(x if lives else agent.actions.idle() for x, lives, agent in each)
            seen, rewards, terminated, truncated, info = self._envs[row].step(own)
            self._write(arrays, row, seen, info, living)
            for agent, reward, lives in zip(agents, self._each(rewards, REWARD), living):  # noqa: B905
                if lives:
                    arrays[agent.reward][row, agent.place] = agent.earned(reward)
            flags[0, row] = self._each(terminated, TERMINATED)
            flags[1, row] = self._each(truncated, TRUNCATED)
        return {**arrays, **self._endings(flags)} if flags.any() else arrays

    def _write(self, arrays: Arrays, row: int, seen: Any, info: Any, living: list[bool]) -> None:
        if len(seen) != len(self._agents):
            raise ContractError(
                f"The env has spaces for {len(self._agents)} agents, but gave {len(seen)} "
                "observations. Return one for each, alive or not."
            )
        for agent, observation, lives in zip(self._agents, seen, living, strict=True):
            if lives:
                agent.write(arrays, row, observation, None, True)
        for entry in self._infos:
            for key, value in entry.of_row(info).items():
                arrays[key][row] = value

    def _each(self, value: Any, name: str) -> Any:
        count = len(self._agents)
        if not isinstance(value, list | tuple) and np.ndim(value) == 0:
            return [value] * count
        if len(value) != count:
            raise ContractError(
                f"The env's {name!r} must be one value, or one for each of its {count} agents; got "
                f"{len(value)}."
            )
        return value

    def _endings(self, flags: Array) -> Arrays:
        levels, new = self.layout.tree.below, {}
        for level in levels:
            before = {key: torch.from_numpy(self.shown[key]) for key in (*level.flags, level.alive)}
            own = torch.from_numpy(flags[:, :, self._members[str(level.path[0])], None])
            flat = replace(level, shape=own.shape[1:])  # Arrays have rows, even with no batch.
            new.update(next_lives(flat, before, own[0], own[1]))
        terminated, truncated = derived_ending(levels, new, False, may_truncate=True)
        assert truncated is not None
        root = rules.is_done(terminated, truncated), terminated, truncated
        new.update({(name,): flag for name, flag in zip(FLAGS, root, strict=True)})
        return {key: value.numpy() for key, value in new.items()}


def _quieten_checker(env: Any) -> None:
    """The checker that `gymnasium.make` adds would warn of a reward that is no number."""
    checker = require("gymnasium.wrappers", "gymnasium").PassiveEnvChecker
    while env is not env.unwrapped:
        if isinstance(env, checker):
            env.checked_step = True
        env = env.env
