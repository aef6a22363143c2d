"""Plays whole episodes in a batch. Which ones count is settled when they start."""

from __future__ import annotations

import contextlib
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torchrl.envs import EnvBase

from marl_envs import limits
from marl_envs.core import rules
from marl_envs.core.errors import ContractError, InputError, suggest
from marl_envs.core.keys import FAULTED, TimeStep, as_key, whole_number
from marl_envs.core.masks import ended_rows, requested_masks, spawn_masks
from marl_envs.core.rules import and_not
from marl_envs.env.base import Env, require_env
from marl_envs.env.loop import Loop, Transition
from marl_envs.env.loop import Policy as Policy
from marl_envs.env.threads import others_draw
from marl_envs.episodes.idle_policies import require_own_group, warn_of_idle, watched
from marl_envs.episodes.parts import in_sequence
from marl_envs.transforms.env import TransformedEnv

DEFAULT_MAX_STEPS = 10_000
IDLE = -1

Numbers = NDArray[np.int64]


class ByEpisode(ABC):
    """A policy that is told which episodes start, and that writes which of its `names` play."""

    @property
    @abstractmethod
    def names(self) -> list[str]: ...

    @abstractmethod
    def _for_episodes(self, env: Env, seed: int | None) -> tuple[Policy, Callable[[Numbers], None]]:
        """The policy for one play, and what to call with each row's new episode, or `IDLE`."""


@dataclass(frozen=True)
class Quota:
    """How much to play: a number of episodes, or of steps."""

    episodes: int | None
    min_steps: int | None
    max_steps: int
    in_turn: bool = False  # row `j % rows` plays episode `j`; otherwise the first that is free does
    starts: int | None = None  # episodes that are this many apart have the same start

    @classmethod
    def of(cls, episodes: Any, min_steps: Any, max_steps: Any) -> Quota:
        if (episodes is None) == (min_steps is None):
            raise InputError("Give either episodes or min_steps, and not both.")
        if episodes is not None:
            episodes = limits.EPISODES.check(whole_number("episodes", episodes, 1))
        else:
            min_steps = limits.STEPS.check(whole_number("min_steps", min_steps, 1))
        return cls(episodes, min_steps, whole_number("max_steps", max_steps, 1))

    @classmethod
    def shared(cls, episodes: Any, max_steps: Any) -> Quota:
        """Each row plays its share, so rows with short episodes weigh no more than the others."""
        return replace(cls.of(whole_number("episodes", episodes, 1), None, max_steps), in_turn=True)

    def still_to_start(self, started: int, steps: int, running: int) -> int:
        if self.episodes is not None:
            return self.episodes - started
        # Each episode under way has at least one more step to give.
        return max(0, (self.min_steps or 0) - steps - running)


class Moment(NamedTuple):
    """One step of the batch. The arrays have one entry for each row, by flat index."""

    before: TimeStep  # the env's own flags. A policy may have written to those in the transition.
    transition: Transition
    episode: NDArray[np.int64]  # numbered from 0; IDLE where none counts
    time: NDArray[np.int64]
    ended: NDArray[np.bool_]
    spoilt: NDArray[np.int64]  # episodes that a worker's fault has cut short; they start again
    running: int  # the episodes that count


def as_ours(env: EnvBase) -> Env:
    is_ours = isinstance(env, Env) and env._stand_in() is None
    ours = cast(Env, env) if is_ours else TransformedEnv(require_env(env, "env"))
    if any(top.has_alive and not top.path for top in ours._boundary.layout.tree.tops):
        raise InputError(
            "The rows of this env are agents, which can't start episodes on their own. Collect "
            "from the env inside, and use split_lives."
        )
    return ours


def play(
    env: Env,
    policy: Any,
    quota: Quota,
    seed: int | None,
    first_episode: int = 0,
    on_start: Callable[[torch.Tensor], None] | None = None,
    on_reset: Callable[[], None] | None = None,
) -> Iterator[Moment]:
    """With a seed, episode `j` starts from stream `first_episode + j`, whichever row plays it.

    `on_start` gets the streams of the rows that are about to be reset, `(*B, 1)`, with `IDLE` for
    the others. `on_reset` follows the start of episode 0, and each new start after a fault.
    """
    boundary = env._boundary
    if isinstance(policy, Mapping):
        policy = watched(boundary.layout, policy)
    act, seat = (
        policy._for_episodes(env, seed)
        if isinstance(policy, ByEpisode)
        else (actor(env, policy), None)
    )
    layout, tree, rows = boundary.layout, boundary.layout.tree, env.batch_size.numel()
    episode, time = np.full(rows, IDLE), np.zeros(rows, dtype=np.int64)
    started, steps, calls, waits, turn = 0, 0, 0, 0, np.arange(rows)
    row_shape, on_cpu = tuple(tree.row_shape), layout.device.type == "cpu"

    def shaped(values: NDArray[Any]) -> torch.Tensor:
        tensor = torch.from_numpy(values.reshape(row_shape))
        return tensor if on_cpu else tensor.to(layout.device)

    def flat(mask: torch.Tensor) -> NDArray[np.bool_]:
        return mask.numpy(force=not on_cpu).reshape(-1)

    def stepping(counted: NDArray[np.bool_], running: int) -> torch.Tensor | None:
        return shaped(counted) if layout.can_freeze and running < rows else None

    def start_in(free: NDArray[np.bool_], running: int) -> tuple[NDArray[np.bool_], int]:
        """The rows that start an episode, and how many are under way then."""
        nonlocal started
        if quota.in_turn:
            (chosen,) = (free & (turn < (quota.episodes or 0))).nonzero()
            episode[chosen] = turn[chosen]
            turn[chosen] += rows
        else:
            chosen = free.nonzero()[0][: quota.still_to_start(started, steps, running)]
            episode[chosen] = np.arange(started, started + len(chosen))
        started += len(chosen)
        starting = np.zeros(rows, bool)
        starting[chosen] = True
        seed_starts(starting)
        return starting, running + len(chosen)

    def seed_starts(starting: NDArray[np.bool_]) -> None:
        if not (seat or on_start or seed is not None) or not _count(starting):
            return
        numbers = first_episode + episode
        if seat:
            seat(np.where(starting, numbers, IDLE))
        if seed is not None or on_start:
            streams = shaped(np.where(starting, numbers % (quota.starts or 2**62), IDLE))
            if seed is not None:
                boundary.engine.seed_episodes(seed, streams)
            if on_start:
                on_start(streams)

    if seed is not None and first_episode == 0:
        env.set_seed(seed)
    counted, running = start_in(episode == IDLE, 0)
    loop = Loop(env, act, env.reset())
    if on_reset:
        on_reset()
    nobody, none_ended, step_mask = episode[:0], np.zeros(rows, bool), stepping(counted, running)
    while running:
        before = boundary.engine.at_hand
        (transition, some_ended), current = loop.step(step_mask), boundary.engine.current
        ended = flat(ended_rows(tree, current)) if some_ended else none_ended
        moved, shown, moving = counted, episode, running
        if transition.chosen is not None:  # A step that the policy froze doesn't count.
            moved = counted & (flat(transition.chosen) | ended)
            shown, moving = np.where(moved, episode, IDLE), _count(moved)
        waits = 0 if moving else waits + 1
        masks = spawn_masks(tree, current, current, step_mask) if layout.spawning else tree.nothing
        steps, first_is_lost = steps + moving, False
        ending = ended & counted if some_ended else ended
        if not some_ended or not _count(ending if layout.can_freeze else ended):
            yield Moment(before, transition, shown, time, ending, nobody, moving)
            time = time + moved
        else:
            may_fault = (FAULTED,) in current
            faulted = flat(current[(FAULTED,)]) if may_fault else none_ended
            lost = counted & faulted
            finished = and_not(ending, lost)
            yield Moment(before, transition, shown, time, finished, episode[lost], moving)
            episode = episode.copy()  # The moment has the old one.
            episode[finished] = IDLE
            if may_fault:
                steps -= int(lost @ (time + 1))
                seed_starts(lost)
                first_is_lost = 0 in episode[lost]
            time = (time + moved) * rules.takes_step(counted, ended)
            starting, running = start_in(finished, running - _count(finished))
            # Rows that can't wait play on, and their steps are dropped.
            restart = starting | (faulted if layout.can_freeze else ended)
            masks = requested_masks(tree, {(): shaped(restart)}).joined(masks)
            counted = episode != IDLE
            step_mask = stepping(counted, running)
        calls += 1
        if calls >= quota.max_steps and time[longest := time.argmax()] >= quota.max_steps:
            raise ContractError(
                f"Episode {episode[longest]} has not ended after {quota.max_steps} steps. "
                "Give the env a time limit, or raise max_steps."
            )
        if waits >= quota.max_steps:
            raise ContractError(
                f"The policy's '_step' has frozen every row that still plays for {waits} steps. "
                "Have it let them move, or raise max_steps."
            )
        loop.reset(masks, step_mask is not None or tree.has_middle)
        if on_reset and first_is_lost:
            on_reset()
    boundary.mark_played_out()
    if isinstance(policy, Mapping):
        warn_of_idle(policy)


def _count(flags: NDArray[np.bool_]) -> int:
    """Several times faster than `sum` or `any`, for a batch's rows."""
    return int(np.count_nonzero(flags))


@contextlib.contextmanager
def policy_seeded(seed: int | None) -> Iterator[None]:
    """No gradients; and with a seed, the same draws each time, with torch's own state kept."""
    if seed is not None and others_draw():
        warnings.warn(
            "A seed sets and then rewinds the global generators, so another thread that draws "
            "meanwhile repeats its draws, and changes this run's. Use a process; or call "
            "env.set_seed first, and leave the seed out here.",
            stacklevel=1,
        )
    with torch.no_grad(), torch.random.fork_rng(enabled=seed is not None):
        if seed is not None:
            torch.manual_seed(seed)
        yield


def policies_in(policy: Any) -> list[Any]:
    return list(policy.values()) if isinstance(policy, Mapping) else [policy]


def actor(env: Env, policy: Any) -> Policy:
    """`policy` is None for random actions, one policy, or one for each group that isn't random."""
    if isinstance(policy, Mapping):
        for group in policy.keys() - env.group_map.keys():
            hint = suggest(group, map(str, env.group_map))
            raise InputError(f"There is a policy for {group!r}, but no such group. {hint}")
        for group, own in policy.items():
            require_own_group(env._boundary.layout, group, own)
        parts = [(x, [as_key(group)]) for group, x in policy.items() if x is not None]
        if others := [as_key(group) for group in env.group_map if policy.get(group) is None]:
            parts.insert(0, (env.rand_action, others))
        return in_sequence(parts)
    return in_sequence([(env.rand_action if policy is None else policy, [])])
