"""One simulation as named agents that come and go, as multi-agent libraries take it."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from torchrl.envs import EnvBase

from marl_envs.adapters.space_specs import spaces
from marl_envs.core.errors import CallOrderError, ContractError, InputError, suggest
from marl_envs.core.keys import ACTION_MASK, TEAM_REWARD, TimeStep, whole_number
from marl_envs.core.masks import ended_rows, spawn_masks
from marl_envs.exports.base import Export
from marl_envs.exports.driver import Driver
from marl_envs.exports.roles import Role, roles_by_name
from marl_envs.exports.values import Value, nested, rows_of

MOST_IDLE_STEPS = 10_000


@dataclass
class Report:
    """What a life has come to, and what it has earned since its last report."""

    observation: Any
    info: dict[str, Any]
    reward: float
    terminated: bool
    truncated: bool

    @property
    def done(self) -> bool:
        return self.terminated or self.truncated


class Match:
    """Each life has a name: the agent's for its first, then "red_0:2", "red_0:3" and so on.

    Steps on which nobody is to act are taken here, and their rewards summed. An observation with a
    mask is a dict of `observation_key` and "action_mask".
    """

    def __init__(self, env: EnvBase, lives: int, observation_key: str) -> None:
        self.driver = driver = Driver(env, agent_rows=False)
        tree = driver.layout.tree
        if driver.sim_count != 1:
            raise InputError(
                f"This export takes one simulation; the env has {driver.sim_count}. Make it with "
                "num_envs=1. For a batch, use to_gymnasium, to_sb3, to_skrl or to_tianshou."
            )
        if [top.shape for top in tree.tops] != [tree.row_shape]:
            raise InputError(
                "This export needs episodes that end for all agents at once, and the env has no "
                "done flag at its root. Declare one."
            )
        self.roles = roles_by_name(driver.layout)
        self.has_team_reward = all((TEAM_REWARD,) in x.info.parts for x in self.roles.values())
        self.takes_turns = any(role.acting is not None for role in self.roles.values())
        self._observed = {
            agent: Value.of(**{observation_key: x.observation, ACTION_MASK: x.mask})
            if _is_one_choice(x)
            else x.observation
            for agent, x in self.roles.items()
        }
        self.names: list[str] = []  # of every life that is listed or has been seen
        self.observation_spaces: dict[str, Any] = {}
        self.action_spaces: dict[str, Any] = {}
        may_revive = driver.layout.births_in_step and driver.layout.foreign
        for life in range(1, whole_number("lives", lives, 1) + 1):
            for agent, role in self.roles.items():
                if life == 1 or role.spawns or may_revive:
                    self._list(agent, life)
        self.living: dict[str, str] = {}  # each life's name, with its agent's
        self.movers: list[str] = []
        self._lives: dict[str, int] = {}

    def reset(self, seed: Any, options: Mapping[str, Any] | None) -> dict[str, Report]:
        """Reports on the lives up to the first move. Some may have ended before it."""
        options, known = dict(options or {}), self.driver.layout.options
        for name in [x for x in options if x not in known and not self.driver.layout.any_options]:
            # PettingZoo's API lets callers pass any option, so this can't be an error.
            warnings.warn(
                f"Ignoring the reset option {name!r}. {suggest(name, known)}", stacklevel=3
            )
            del options[name]
        time_step = self.driver.restart(None, seed, options)
        for _ in range(MOST_IDLE_STEPS):
            self.living, self._lives = {}, dict.fromkeys(self.roles, 0)
            reports: dict[str, Report] = {}
            self._admit(time_step, reports)
            self._idle(reports)
            if self.movers:
                return reports
            warnings.warn(
                "An episode ended before any agent was to act. The export can't show it, and draws "
                "another, so returns will differ from the env's own. Give an agent a move first.",
                stacklevel=1,
            )
            time_step = self.driver.restart()
        raise ContractError(f"No agent was to act in {MOST_IDLE_STEPS} episodes in a row.")

    def step(self, actions: Mapping[str, Any]) -> dict[str, Report]:
        """Reports on the lives that took part, and on those that have begun."""
        self.require_running()
        if not isinstance(actions, Mapping):
            raise InputError(f"Actions are a dict by agent; got {type(actions).__name__}.")
        for name in actions.keys() - self.action_spaces.keys():
            raise InputError(f"There is no agent {name!r}. {suggest(name, self.movers)}")
        for name in self.movers:
            if name not in actions:
                raise InputError(f"{name!r} has no action. These agents must act: {self.movers}.")
        reports: dict[str, Report] = {}
        self._advance(self.as_frame({name: actions[name] for name in self.movers}), reports)
        self._idle(reports)
        return reports

    def require_running(self) -> None:
        if self.driver.current and not self.movers:
            raise CallOrderError("The episode is over. Call reset().")

    def as_frame(self, actions: Mapping[str, Any]) -> TimeStep:
        time_step = self.driver.idle_actions()
        for name, action in actions.items():
            parts = self.roles[self.living[name]].action.actions(action, (), f"For {name!r}, ")
            for part, values in parts.items():
                part.write(time_step, values, slice(None))
        return time_step

    def _is_over(self) -> bool:
        return bool(ended_rows(self.driver.layout.tree, self.driver.current))

    def _idle(self, reports: dict[str, Report]) -> None:
        for _ in range(MOST_IDLE_STEPS):
            if self.movers or self._is_over():
                return
            self._advance(self.driver.idle_actions(), reports)
        raise ContractError(
            f"No agent was to act for {MOST_IDLE_STEPS} steps, and the episode has not ended. "
            "Give the env a time limit."
        )

    def _advance(self, actions: TimeStep, reports: dict[str, Report]) -> None:
        driver = self.driver
        after = driver.step_flat(actions, None)
        shown = driver.shown(after)
        for name, agent in list(self.living.items()):
            earned = self.roles[agent].reward.column(after).item()
            report, earlier = self._report(agent, shown, earned), reports.get(name)
            if earlier is not None:
                report.reward += earlier.reward
                if self.has_team_reward:
                    report.info[TEAM_REWARD] += earlier.info[TEAM_REWARD]
            reports[name] = report
            if reports[name].done:
                del self.living[name]
        due = spawn_masks(driver.layout.tree, after, after) if driver.layout.spawning else None
        self._admit(driver.shown(driver.reset_flat(due)) if due else shown, reports)

    def _admit(self, time_step: TimeStep, reports: dict[str, Report]) -> None:
        """Start the lives that are new in `time_step`, and see who is to act."""
        known = set(self.living.values())
        for agent, role in self.roles.items():
            if agent not in known and role.present(time_step).item():
                self._lives[agent] += 1
                name = self._list(agent, self._lives[agent])
                self.living[name], reports[name] = agent, self._report(agent, time_step, 0.0)
                if self.has_team_reward:  # The last step's came before this life.
                    reports[name].info[TEAM_REWARD] = np.zeros_like(reports[name].info[TEAM_REWARD])
        self.movers = [
            name
            for name, agent in self.living.items()
            if (acting := self.roles[agent].acting) is None or acting.column(time_step).item()
        ]

    def _list(self, agent: str, life: int) -> str:
        name = agent if life == 1 else f"{agent}:{life}"
        if name not in self.action_spaces:
            self.names.append(name)
            self.observation_spaces[name] = self._observed[agent].make_space()
            self.action_spaces[name] = self.roles[agent].action.make_space()
        return name

    def _report(self, agent: str, time_step: TimeStep, reward: float) -> Report:
        role = self.roles[agent]
        info = rows_of(role.infos(time_step), 0)
        if role.mask and not _is_one_choice(role):
            info[ACTION_MASK] = _sampling_mask(role, time_step)
        flags = (bool(part.column(time_step).item()) for part in (role.terminated, role.truncated))
        return Report(rows_of(self._observed[agent].read(time_step), 0), info, reward, *flags)


class MatchExport(Export):
    """An export of one simulation to a multi-agent library."""

    def _attach_match(self, match: Match) -> None:
        self._match = match
        self._attach(match.driver)
        self.metadata = self._metadata
        self.agents: list[str] = []
        self.possible_agents = match.names
        self.observation_spaces, self.action_spaces = match.observation_spaces, match.action_spaces
        self._any_role = role = next(iter(match.roles.values()))
        if role.state:
            self.state_space = role.state.make_space()

    def state(self) -> Any:
        """The global state, to go with the latest observations."""
        return rows_of(self._read_state(self._any_role), 0)

    def render(self) -> Any:
        return self._pictures(1)[0]


def columns(reports: Mapping[str, Report], *fields: str) -> tuple[dict[str, Any], ...]:
    """For each field, its values by name."""
    return tuple({name: getattr(x, field) for name, x in reports.items()} for field in fields)


def _is_one_choice(role: Role) -> bool:
    """Whether the action is a masked `Discrete`, the only kind whose mask is one plain array."""
    return () in role.mask.parts and isinstance(role.action.parts[()].space, spaces().Discrete)


def _sampling_mask(role: Role, time_step: TimeStep) -> Any:
    """The mask as the action space's `sample` takes it. One over combinations stays whole."""

    def split(mask: Any, counts: Any) -> Any:
        if not np.ndim(counts):
            return mask
        ends = np.cumsum([np.sum(own) for own in counts])[:-1]
        return tuple(map(split, np.split(mask, ends), counts))

    masks = dict.fromkeys(role.action.parts)
    for at, part in role.mask.parts.items():
        counts = getattr(role.action.parts[at].space, "nvec", 0)
        mask = part.array(time_step)[0]
        masks[at] = mask if role.has_joint_mask(at) else split(mask.reshape(-1), counts)
    return nested(masks.items())
