"""Turns steps into one line of figures for each episode. `evaluate` and `EpisodeStats` share it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from marl_envs.core import rules
from marl_envs.core.errors import InputError
from marl_envs.core.keys import (
    INFO,
    INFO_VALID,
    NEXT,
    REWARD,
    TEAM_REWARD,
    Key,
    TimeStep,
    is_under,
    nested_key,
    show,
)
from marl_envs.core.layout import Layout
from marl_envs.core.masks import Level
from marl_envs.env.specs import groups_of
from marl_envs.episodes.results import Estimate, Evaluation, Score
from marl_envs.episodes.roster import POLICY, Roster, agent_names
from marl_envs.episodes.seating import NOBODY

Array = NDArray[Any]

_COUNTS = 4  # beside an agent's returns: its steps alive, its lives, those terminated and truncated
_LARGEST_INFO = 16  # numbers in one entry; a larger one is a picture or a state, and no statistic


class Steps:
    """Transitions as NumPy arrays with one line a step. `kept` chooses some of the `count`."""

    def __init__(self, data: TimeStep, count: int, kept: Array | None = None) -> None:
        self._data, self._count, self._kept = data, count, kept
        self._read: dict[Key, Array] = {}

    def __len__(self) -> int:
        return self._count if self._kept is None else len(self._kept)

    def __contains__(self, key: Key) -> bool:
        return key in self._data

    def __getitem__(self, key: Key) -> Array:
        if key not in self._read:
            if key not in self._data:
                fix = ", with no compact_obs" if key[0] == NEXT else ""
                raise InputError(f"The batch has no {show(key)}. Pass it as it was collected{fix}.")
            value = self._data[key]
            value = value.float() if value.dtype == torch.bfloat16 else value
            lines = value.numpy(force=True).reshape(self._count, -1)
            self._read[key] = lines if self._kept is None else lines[self._kept]
        return self._read[key]

    def done(self, level: Level, *prefix: str) -> Array:
        """A plain TorchRL env may show only some of a level's flags."""
        keys = [(*prefix, *key) for key in level.flags]
        done: Array = reduce(or_, (self[key] for key in [x for x in keys if x in self] or keys))
        return done

    def causes(self, level: Level, at: Array) -> tuple[Array, Array]:
        """The "terminated" and "truncated" that follow the steps `at`."""
        done = self.done(level, NEXT)[at]
        terminated, truncated = ((NEXT, *key) for key in level.causes)
        cut = self[truncated][at] if truncated in self else done & False
        ended = self[terminated][at] if terminated in self else rules.implied_terminated(done, cut)
        return ended, cut | rules.implied_truncated(done, ended)


@dataclass(frozen=True)
class _Account:
    """One reward of the env, and its columns in a line of sums."""

    key: Key
    name: str
    agents: list[str]
    objectives: int
    level: Level
    first: int

    @property
    def width(self) -> int:
        return len(self.agents) * (self.objectives + _COUNTS)

    @property
    def titles(self) -> list[str]:
        """Objectives are reported apart."""
        many = [f"{self.name}[{at}]" for at in range(self.objectives)]
        return many if self.objectives > 1 else [self.name]

    def part(self, sums: Array) -> Array:
        """A view, `[episode, agent, figure]`."""
        own = sums[:, self.first : self.first + self.width]
        return own.reshape(len(sums), len(self.agents), self.objectives + _COUNTS)

    def by_agent(self, flags: Array) -> Array:
        """Its level's flags, with a column for each of its agents, or one for them all."""
        have, want = flags.shape[1], len(self.agents)
        if have in (1, want):
            return flags
        for index in (part for part in self.key if isinstance(part, int)):
            return flags[:, index : index + 1]
        shared = math.gcd(have, want)
        either = flags.reshape(len(flags), shared, have // shared).any(2)
        return np.repeat(either, want // shared, 1)


class Ledger:
    """An episode has `sums`, which add up over its steps, and `finals`, from its last step.

    Column 0 of the sums is the length. With `seated`, the steps say which policy played each agent.
    """

    def __init__(self, layout: Layout, seated: bool) -> None:
        self._layout, self._accounts, self.width = layout, list[_Account](), 1
        named = [key for key in layout.rewards if REWARD in key or TEAM_REWARD in key]
        # Rewards by other names count only where there is none by these.
        unnamed = [x for x in groups_of(layout) if not any(is_under(key, x) for key in named)]
        others = [key for key in layout.rewards if any(is_under(key, x) for x in unnamed)]
        keys = named + others if named else list(layout.rewards)
        if not keys:
            raise InputError("The env declares no reward, so there is nothing to evaluate.")
        for key in keys:
            self._accounts.append(self._account(key, named or keys))
            self.width += self._accounts[-1].width
        self.groups = [title for account in self._accounts for title in account.titles]
        self._infos = self._info_columns()
        self._valid = {key: flag for key in self._infos if (flag := _validity(layout, key))}
        self._own = _own_elements(layout, self._infos)
        self._roster = Roster(layout) if seated else None
        infos = sum(len(names) for names, _ in self._infos.values())
        self.final_width = 2 + infos + (self._roster.size if self._roster else 0)

    def ended(self, steps: Steps) -> Array:
        ended: Array = reduce(or_, (steps.done(x, NEXT).any(1) for x in self._layout.tree.tops))
        return ended

    def sums(self, steps: Steps, ended: Array, starts: Array | None = None) -> Array:
        """A line for each run of steps that begins at one of `starts`; or for each step."""
        count = len(steps)
        sums = np.zeros((count if starts is None else len(starts), self.width))
        sums[:, 0] = 1 if starts is None else np.diff(starts, append=count)

        def total(values: Array) -> Array:
            if starts is None:
                return values
            with np.errstate(invalid="ignore"):
                return np.add.reduceat(values, starts, dtype=np.float64)

        for account in self._accounts:
            own, level, size = account.part(sums), account.level, account.objectives
            alive = steps[level.alive] if level.has_alive else ~steps.done(level)
            reward = steps[(NEXT, *account.key)].reshape(count, -1, size)
            if alive.all():
                own[..., size] = sums[:, :1]
            else:
                own[..., size] = total(account.by_agent(alive))
                paid = rules.is_paid(alive, steps.done(level), level.rewards_after_death)
                reward = np.where(account.by_agent(paid)[..., None], reward, 0)
            own[..., :size] = total(reward)

            # Few steps end a life, so the rest is worked out for those alone.
            done, last = steps.done(level, NEXT), ended.copy()
            last[np.flatnonzero(alive & done) // alive.shape[1]] = True
            if len(at := np.flatnonzero(last)):
                endings = self._endings(steps, level, at, alive[at], done[at])
                lives = np.stack([account.by_agent(x) for x in endings], -1).astype(np.float64)
                if starts is None:
                    own[at, :, size + 1 :] = lives
                else:
                    lines, firsts = np.unique(
                        np.searchsorted(starts, at, "right") - 1, return_index=True
                    )
                    own[lines, :, size + 1 :] = np.add.reduceat(lives, firsts)
        return sums

    def finals(self, steps: Steps, at: Array) -> Array:
        """A line for each of the steps `at`, which end episodes: the cause, the info, the seats."""
        columns = list(self._episode_causes(steps, at))
        for key, (names, agents) in self._infos.items():
            values = steps[(NEXT, *key)][at].reshape(len(at), agents, len(names))
            given = self._own[key]
            if key in self._valid:
                given = given & steps[(NEXT, *self._valid[key])][at].reshape(len(at), agents, 1)
            with np.errstate(invalid="ignore"):  # NaN where nobody has the entry
                columns.append(values.sum(1, np.float64, where=given) / given.sum(-2))
        for path, seats in self._roster.columns.items() if self._roster else ():
            unlike = path in self._layout.agent_dims
            places = [(*path, agent) for agent in range(len(seats))] if unlike else [path]
            columns += [steps[(*place, POLICY)][at] for place in places]
        return np.concatenate(columns, 1, dtype=np.float64)

    def evaluation(self, sums: Array, finals: Array, policies: Sequence[str] = ()) -> Evaluation:
        names = [name for own, _ in self._infos.values() for name in own]
        infos = dict(zip(names, finals[:, 2:].T, strict=False))
        optional = {name for key in self._valid for name in self._infos[key][0]}
        given = {k: x[~np.isnan(x)] if k in optional else x for k, x in infos.items()}
        seats = finals[:, 2 + len(names) :].astype(np.int64)
        groups, returns, seated = {}, {}, {}
        by_policy: dict[str, dict[str, Score]] = {name: {} for name in policies}
        for account in self._accounts:
            own, size = account.part(sums), account.objectives
            players = self._players(account, seats)
            for objective, name in enumerate(account.titles):
                figures = own[..., [objective, *range(size, size + _COUNTS)]]
                groups[name] = _group_score(figures, account.agents)
                returns[name] = torch.from_numpy(figures[..., 0].copy())
                if players.shape[2] == 1:
                    seated[name] = torch.from_numpy(players[..., 0].copy())
                for index in np.unique(players[players != NOBODY]).tolist():
                    played = (players == index).any(2)
                    by_policy[policies[index]][name] = _policy_score(
                        figures, account.agents, played
                    )
        return Evaluation(
            len(sums),
            Estimate.of(sums[:, 0]),
            float(finals[:, 0].mean()),
            float(finals[:, 1].mean()),
            groups,
            returns,
            torch.from_numpy(sums[:, 0].astype(np.int64)),
            {name: Estimate.of(values) for name, values in given.items() if len(values)},
            {name: torch.from_numpy(values.copy()) for name, values in infos.items()},
            {name: scores for name, scores in by_policy.items() if scores},
            seated,
        )

    def agent_returns(self, sums: Array, objective: int, team: bool) -> tuple[Array, Array]:
        """`[episode, seat]`, and the seats whose rewards all lack the objective.

        An agent that lacks it has that of the place above it. With `team`, all have the root's.
        """
        assert self._roster is not None
        returns = np.zeros((len(sums), self._roster.size))
        has_reward, has_objective = np.zeros((2, self._roster.size), bool)
        for account in sorted(self._accounts, key=lambda x: len(x.key)):
            seats = self._roster.under(account.key[:-1])
            if len(account.agents) in (1, len(seats)) and not (team and account.key[:-1]):
                has_reward[seats] = True
                if objective < account.objectives:
                    has_objective[seats] = True
                    returns[:, seats] = account.part(sums)[..., objective]
        return returns, has_reward & ~has_objective

    @property
    def objectives(self) -> int:
        return max(account.objectives for account in self._accounts)

    def _players(self, account: _Account, seats: Array) -> Array:
        """`[episode, agent, seat]`: who played for each agent. A team's reward has several."""
        columns = self._roster.under(account.key[:-1]) if self._roster else []
        own = seats[:, columns]
        if len(columns) == len(account.agents):
            return own[..., None]
        return np.broadcast_to(own[:, None], (len(own), len(account.agents), len(columns)))

    def _endings(
        self, steps: Steps, level: Level, at: Array, alive: Array, done: Array
    ) -> tuple[Array, Array, Array]:
        """The lives that end at the steps `at`. Survivors end as their episode does."""
        survivors = rules.lives_on(alive, done)
        terminated, truncated = (
            rules.end_flag(own & alive, survivors, episodes)
            for own, episodes in zip(
                steps.causes(level, at), self._episode_causes(steps, at), strict=True
            )
        )
        return rules.is_done(terminated, truncated), terminated, truncated

    def _episode_causes(self, steps: Steps, at: Array) -> list[Array]:
        causes = zip(*(steps.causes(top, at) for top in self._layout.tree.tops), strict=True)
        return [np.asarray(np.concatenate(flags, 1).any(1, keepdims=True)) for flags in causes]

    def _account(self, key: Key, rewards: list[Key]) -> _Account:
        layout, rank = self._layout, len(self._layout.batch_size)
        shape, level = layout.rewards[key].shape, layout.tree.owner(key) or layout.tree.tops[0]
        agents = shape[:-1] if shape[rank:][-1:] == (1,) else self._agent_dims(key, shape)
        path = key[:-1] if key[-1] in (REWARD, TEAM_REWARD) else key
        name = "/".join(map(str, path))
        if not name:
            shared = key == (TEAM_REWARD,) or any(len(other) > 1 for other in rewards)
            name = "agent" if not shared else str(key[0]) if ("team",) in layout.nodes else "team"
        names = agent_names(layout, path, name, agents[rank:].numel())
        return _Account(key, name, names, shape.numel() // agents.numel(), level, self.width)

    def _agent_dims(self, key: Key, shape: torch.Size) -> torch.Size:
        """The dimensions of the value at `key` that count rows and agents."""
        node, level = self._layout.nodes[key[:-1]], self._layout.tree.owner(key)
        flagged = level.shape[:-1] if level and nested_key(key) != key[-1] else node
        unlike = any(isinstance(part, int) for part in key)
        fits = len(flagged) > len(node) and shape[: len(flagged)] == flagged and not unlike
        return torch.Size(flagged if fits else node)

    def _info_columns(self) -> dict[Key, tuple[list[str], int]]:
        """For each entry of an "info": the names of its numbers, and how many agents have it."""
        layout, columns = self._layout, {}
        for key, spec in layout.observations.items():
            if INFO not in key or not isinstance(spec.zero(), Tensor):
                continue
            agents = self._agent_dims(key, spec.shape)
            size = spec.shape.numel() // agents.numel()
            parts = key[1:] if is_under(key, (INFO,)) and key[1:] else key
            name = "/".join(str(x) for x in parts if x != INFO or x == key[-1])
            if 0 < size <= _LARGEST_INFO:
                names = [name] if size == 1 else [f"{name}[{at}]" for at in range(size)]
                columns[key] = names, agents.numel() // layout.batch_size.numel()
        return columns


def _own_elements(layout: Layout, infos: dict[Key, tuple[list[str], int]]) -> dict[Key, Array]:
    """For each info, `[agent, number]`: false where `PaddedAgents` has filled in a zero."""
    own = {key: np.ones((agents, len(names)), bool) for key, (names, agents) in infos.items()}
    for key, marks in layout.padded_infos:
        if key in own and own[key].size == len(marks):
            own[key] = np.frombuffer(marks, bool).reshape(own[key].shape)
    return own


def _validity(layout: Layout, key: Key) -> Key | None:
    """The flag that says whether a simulator gave the info at `key`. One may serve a whole dict."""
    at = key.index(INFO)
    flags = ((*key[:at], INFO_VALID, *key[at + 1 : end]) for end in range(len(key), at + 1, -1))
    return next((flag for flag in flags if flag in layout.observations), None)


def _group_score(figures: Array, agents: list[str]) -> Score:
    own = {name: _score(figures[:, at], {}) for at, name in enumerate(agents)}
    return _score(np.einsum("eaf->ef", figures) / len(agents), own)


def _policy_score(figures: Array, agents: list[str], played: Array) -> Score:
    """Each episode in which the policy played counts once, with the mean of its agents."""
    own = {
        name: _score(figures[played[:, at], at], {})
        for at, name in enumerate(agents)
        if played[:, at].any()
    }
    count = played.sum(1)
    totals = np.einsum("eaf->ef", np.where(played[..., None], figures, 0))
    return _score(totals[count > 0] / count[count > 0, None], own)


def _score(figures: Array, agents: dict[str, Score]) -> Score:
    length, lives, terminated, truncated = (
        np.einsum("ef->f", figures[:, 1:]) / len(figures)
    ).tolist()
    shares = (count / lives if lives else 0.0 for count in (terminated, truncated))
    return Score(Estimate.of(figures[:, 0]), length, lives, next(shares), next(shares), agents)
