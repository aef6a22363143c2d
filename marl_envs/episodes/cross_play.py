"""`cross_play`."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchrl.envs import EnvBase

from marl_envs import limits
from marl_envs.core.errors import InputError
from marl_envs.core.keys import LIFE_ID, REWARD, whole_number
from marl_envs.env.base import Env
from marl_envs.episodes.evaluate import Tally, evaluating
from marl_envs.episodes.ledger import Ledger
from marl_envs.episodes.pairings import CrossPlay
from marl_envs.episodes.play import DEFAULT_MAX_STEPS, Numbers, Quota, as_ours
from marl_envs.episodes.roster import Roster
from marl_envs.episodes.seats import Seats


def cross_play(
    env: EnvBase,
    policies: Mapping[str, Any],
    episodes: int = 100,
    seed: int = 0,
    *,
    sides: Sequence[Any] | None = None,
    objective: int | None = None,
    deterministic: bool = False,
    max_steps: int = DEFAULT_MAX_STEPS,
    progress: bool | None = None,
    options: Mapping[str, Any] | None = None,
    team_reward: bool = False,
) -> CrossPlay:
    """Play each policy with each, itself included, on both sides and from the same starts.

    All pairings share the env's rows, so `len(policies) ** 2 * episodes` rows play the whole table
    at once. The env is left as a seeded `evaluate` leaves it, which also has the other arguments.

    Args:
        policies: by name, as for `Seats`.
        episodes: for each pairing on each side.
        sides: two groups or agents, or two lists of them. By default the env's two groups, or the
            two agents of its one group.
        objective: which one to compare, if rewards are vectors.
        deterministic: off by default, since a game with one start would repeat a single episode.
        team_reward: compare the root's reward, and not the agents' own.
    """
    ours, seed = as_ours(env), whole_number("seed", seed, 0)
    layout, quota = ours._boundary.layout, Quota.shared(episodes, max_steps)
    second = _second_side(Roster(layout), sides)
    chosen = _objective(Ledger(layout, seated=False), objective)
    if team_reward and (REWARD,) not in layout.rewards:
        raise InputError("This env has no reward at its root. Leave team_reward out.")
    seats = _Pairings(env, policies, second, episodes)
    names = seats.names
    total = limits.EPISODES.check(len(names) ** 2 * episodes)
    sums = []
    with evaluating(env, ours, seats, seed, deterministic, options) as playing:
        size = (
            total
            if _starts_follow_the_episode(ours, seed, playing.keywords["on_start"])
            else episodes
        )
        for seats.first in range(0, total, size):
            tally = Tally(layout, size, progress, names)
            for _ in tally.watch(playing(replace(quota, episodes=size, starts=episodes))):
                pass
            sums.append(tally.sums)
    returns = partial(tally.ledger.agent_returns, np.concatenate(sums), chosen)
    by_agent, lacking = returns(team_reward)
    if lacking.any():
        warnings.warn(
            f"The rewards of {lacking.sum()} agents have no objective {chosen}, so those agents "
            "count as earning 0. Choose an objective that all have.",
            stacklevel=2,
        )
    elif not by_agent.any() and returns(True)[0].any():
        warnings.warn(
            "The agents' own rewards are all 0, and the team's are not. Pass team_reward=True.",
            stacklevel=2,
        )
    by_side = np.stack([by_agent[:, ~second].mean(1), by_agent[:, second].mean(1)], -1)
    return CrossPlay.of(names, by_side.reshape(len(names), len(names), episodes, 2))


class _Pairings(Seats):
    """Episodes go through the starts, then the second side's policies, then the first side's."""

    def __init__(self, env: EnvBase, policies: Any, second: Any, starts: int) -> None:
        super().__init__(env, policies, record=())
        self._second, self._starts = second, starts
        self.first = 0  # the number of the play's first episode

    def _draw(self, seed: int, episodes: Numbers) -> Numbers:
        one, other = np.divmod((self.first + episodes) // self._starts, len(self.names))
        return np.where(self._second, other[:, None], one[:, None])


def _second_side(roster: Roster, sides: Any) -> Any:
    """A mask over the seats."""
    given = roster.sides() if sides is None else sides
    if isinstance(given, list | tuple) and len(given) == 2:
        one, other = (
            [x for name in (side if isinstance(side, list) else [side]) for x in roster.named(name)]
            for side in given
        )
        if one and other and sorted(one + other) == list(range(roster.size)):
            return np.isin(np.arange(roster.size), other)
    if roster.size == 1:
        raise InputError("cross_play needs two sides, and the env has one agent. Use evaluate.")
    example = roster.sides()[:1], roster.sides()[1:]
    raise InputError(
        f"cross_play needs two sides that have each agent once, such as sides={example}; "
        f"{'the env has' if sides is None else 'got'} {given!r}."
    )


def _objective(ledger: Ledger, objective: Any) -> int:
    if objective is None and ledger.objectives == 1:
        return 0
    if objective is None or whole_number("objective", objective, 0) >= ledger.objectives:
        raise InputError(
            f"Choose the reward's objective to compare, from objective=0 to "
            f"{ledger.objectives - 1}; got {objective}."
        )
    return int(objective)


def _starts_follow_the_episode(env: Env, seed: int, on_start: Any) -> bool:
    """Whether all rows show one start, twice, when they are given one stream.

    If not, the simulator draws for its whole batch, as VMAS does, or the rows are unlike. Only a
    play of its own, from the same seed, then gives each pairing the same starts.
    """
    boundary = env._boundary
    layout, engine, rows = boundary.layout, boundary.engine, env.batch_size.numel()
    starts = []
    for _ in range(2):
        engine.seed_episodes(seed, streams := layout.step_mask_spec.zero().long())
        if on_start:  # It sets the options, which may differ by row.
            on_start(streams)
        starts.append(boundary.packer.unpack(env.reset()))
    for key in layout.observations:
        if isinstance(starts[0][key], Tensor) and key[-1] != LIFE_ID:
            values = torch.cat([start[key].reshape(rows, -1) for start in starts])
            if not torch.equal(values, values[:1].expand_as(values)):
                return False
    return True
