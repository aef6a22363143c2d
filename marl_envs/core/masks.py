"""The reset rule: how done flags and `_reset` masks decide what ends and what restarts.

This applies the functions of `rules` over the tree of levels. Nothing here writes to a tensor.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import and_, or_
from typing import TypeVar

import torch
from torch import Tensor

from marl_envs.core import rules
from marl_envs.core.alignment import Mapped, align, applied, can_look, expand, may_be_set, pick
from marl_envs.core.keys import (
    ALIVE,
    DONE,
    FAULTED,
    SPAWNING,
    TERMINATED,
    TRUNCATED,
    Key,
    TimeStep,
    is_under,
)
from marl_envs.core.lazy import cached_property
from marl_envs.core.rules import and_not

_Rows = TypeVar("_Rows", Tensor, Tensor | None)


@dataclass(frozen=True)
class Level:
    """A place in the data that has done flags: the root, a team, a group."""

    path: Key
    shape: torch.Size
    parent: Key | None  # the nearest level above
    has_alive: bool = False
    resettable: bool = True  # can be reset without the level above
    spawns: bool = False  # asks for new lives through its "spawning" flag
    rewards_after_death: bool = False  # its dead keep what the env pays them

    @cached_property
    def flags(self) -> tuple[Key, Key, Key]:
        return (*self.path, DONE), (*self.path, TERMINATED), (*self.path, TRUNCATED)

    @cached_property
    def done(self) -> Key:
        return (*self.path, DONE)

    @cached_property
    def terminated(self) -> Key:
        return (*self.path, TERMINATED)

    @cached_property
    def truncated(self) -> Key:
        return (*self.path, TRUNCATED)

    @cached_property
    def causes(self) -> tuple[Key, Key]:
        return self.terminated, self.truncated

    @cached_property
    def alive(self) -> Key:
        return (*self.path, ALIVE)

    @cached_property
    def spawning(self) -> Key:
        return (*self.path, SPAWNING)


class DoneTree:
    """The levels of one env, parents first."""

    def __init__(
        self, levels: Iterable[Level], batch_size: torch.Size, agent_dims: dict[Key, int]
    ) -> None:
        self.levels = {level.path: level for level in sorted(levels, key=lambda x: len(x.path))}
        self.row_shape = torch.Size((*batch_size, 1))
        # Only the top levels end episodes. With a root done, that is the root alone.
        self.tops = [level for level in self.levels.values() if level.parent is None]
        self.below = [level for level in self.levels.values() if level.parent is not None]
        # Levels in the middle can be done, and pass that down, with no reset to follow.
        self.has_middle = any(x.parent not in [top.path for top in self.tops] for x in self.below)
        self.triggers = {top.path: top.done for top in self.tops}
        self.triggers.update({level.path: level.spawning for level in self.below if level.spawns})
        self.nothing = Masks(self, {})
        self._agent_dims = agent_dims
        self._owners: dict[Key, Level | None] = {}
        self._views: dict[tuple[Key, torch.Size], int] = {}
        self._kinds: dict[object, int] = {}

    def owner(self, key: Key) -> Level | None:
        """The nearest level at or above `key`."""
        if key not in self._owners:
            above = (key[:end] for end in range(len(key), -1, -1))
            self._owners[key] = next((self.levels[p] for p in above if p in self.levels), None)
        return self._owners[key]

    def view_of(self, key: Key, shape: torch.Size) -> int:
        """A number that is the same for values over which any mask is fitted in the same way."""
        if view := self._views.get((key, shape)):
            return view
        level = self.owner(key)
        agents = tuple(key[: at + 1] for at, part in enumerate(key) if isinstance(part, int))
        lead = shape[: len(level.shape if level else self.row_shape) - 1]
        exact = agents or level is None or level.shape != (*lead, 1)
        kind = level and level.path, agents, shape if exact else (lead, len(shape))
        view = self._views[key, shape] = self._kinds.setdefault(kind, len(self._kinds) + 1)
        return view

    def top(self, key: Key) -> Level | None:
        """The level whose episodes `key` belongs to."""
        return next((top for top in self.tops if is_under(key, top.path)), None)

    def fit(self, mask: Tensor, key: Key, shape: torch.Size) -> Tensor:
        """`mask`, made to broadcast over the tensor at `key`, which may be a single agent's."""
        if self._agent_dims:
            for at, part in enumerate(key):
                if isinstance(part, int) and mask.ndim > self._agent_dims[key[:at]] + 1:
                    mask = mask.select(self._agent_dims[key[:at]], part)
        return align(mask, shape)


class Masks:
    """What one reset covers. `given` has a mask for some levels; each goes down the tree.

    Masks that cover nothing are false. Where None may stand for masks, it means everything.
    """

    __slots__ = ("_views", "given", "tree")

    def __init__(self, tree: DoneTree, given: dict[Key, Tensor]) -> None:
        self.tree = tree
        self.given = given
        self._views: dict[int, Tensor | None] = {}

    def __bool__(self) -> bool:
        return len(self.given) > 0  # torch 2.11 can't compile `bool` of a dict.

    def covering(self, path: Key) -> Tensor | None:
        """A level's own mask joined with those above it; None if there is none."""
        own = self.given.get(path)
        parent = self.tree.levels[path].parent
        above = None if parent is None else self.covering(parent)
        if own is None or above is None:
            return above if own is None else own
        return own | align(above, own.shape)

    def resolved(self) -> dict[Key, Tensor]:
        """Every level's mask, in the shape of its flags."""
        nothing = torch.zeros_like(self.rows())
        masks = {path: self.covering(path) for path in self.tree.levels}
        return {
            path: expand(nothing if mask is None else mask, self.tree.levels[path].shape)
            for path, mask in masks.items()
        }

    def rows(self) -> Tensor:
        """The rows in which anything is reset, as `(*B, 1)`."""
        return reduce(or_, (align(mask, self.tree.row_shape) for mask in self.given.values()))

    def whole_rows(self) -> Tensor:
        """The rows in which everything is reset, as `(*B, 1)`."""
        resolved, shape = self.resolved(), self.tree.row_shape
        return ~reduce(or_, (align(~resolved[top.path], shape) for top in self.tree.tops))

    def over(self, key: Key, shape: torch.Size) -> Tensor | None:
        """Where the value at `key` starts afresh, ready to broadcast over `shape`."""
        view = self.tree.view_of(key, shape)
        if view not in self._views:
            level = self.tree.owner(key)
            mask = self.rows() if level is None else self.covering(level.path)
            self._views[view] = None if mask is None else self.tree.fit(mask, key, shape)
        return self._views[view]

    def blend(self, key: Key, fresh: Tensor | Mapped, old: Tensor) -> Tensor:
        """`fresh` where the value at `key` is reset, and `old`, bit for bit, elsewhere."""
        mask = None if fresh is old else self.over(key, old.shape)
        return old if mask is None else pick(mask, fresh, old)

    def ends_episodes(self) -> bool:
        return any(top.path in self.given for top in self.tree.tops)

    def alone(self, path: Key) -> Tensor:
        """The part of a level's own mask that no level above covers."""
        own, parent = self.given[path], self.tree.levels[path].parent
        above = None if parent is None else self.covering(parent)
        return own if above is None else and_not(own, align(above, own.shape))

    def covers_everything(self) -> bool:
        return all(
            top.path in self.given and bool(self.given[top.path].all()) for top in self.tree.tops
        )

    def without(self, other: Masks) -> Masks:
        """What is left to do once `other` has been reset."""
        if not other:
            return self
        left = {}
        for path, mask in self.given.items():
            served = other.covering(path)
            left[path] = mask if served is None else and_not(mask, align(served, mask.shape))
        return masks_of(self.tree, left)

    def joined(self, other: Masks) -> Masks:
        given = dict(self.given)
        for path, mask in other.given.items():
            given[path] = given[path] | mask if path in given else mask
        return Masks(self.tree, given)


def masks_of(tree: DoneTree, given: dict[Key, Tensor]) -> Masks:
    given = {path: mask for path, mask in given.items() if may_be_set(mask)}
    return Masks(tree, given) if given else tree.nothing


def requested_masks(tree: DoneTree, requests: dict[Key, Tensor]) -> Masks:
    """Resolve a caller's masks. One at a place with no flags passes to the levels under it."""
    given: dict[Key, Tensor] = {}
    for path, mask in requests.items():
        for level in tree.levels.values():
            if is_under(level.path, path) and (
                level.parent is None or not is_under(level.parent, path)
            ):
                full = expand(mask, level.shape)
                given[level.path] = given[level.path] | full if level.path in given else full
    return masks_of(tree, given)


def automatic_masks(tree: DoneTree, time_step: TimeStep, step_mask: Tensor | None = None) -> Masks:
    """What a step's flags reset: ended episodes, and agents due to spawn. No frozen row."""
    given = {}
    for path, key in tree.triggers.items():
        mask = time_step[key]
        if step_mask is not None:
            mask = rules.autoresets(align(step_mask, mask.shape), mask)
        if may_be_set(mask):
            given[path] = mask
    return Masks(tree, given) if given else tree.nothing


def spawn_masks(
    tree: DoneTree, due: TimeStep, time_step: TimeStep, step_mask: Tensor | None = None
) -> Masks:
    """The agents that were `due` to spawn, in rows whose episode goes on in `time_step`."""
    ended, given = ended_rows(tree, time_step), {}
    for level in tree.below:
        if level.spawns:
            mask = rules.spawns(due[level.spawning], align(ended, level.shape))
            if step_mask is not None:
                mask = rules.autoresets(align(step_mask, level.shape), mask)
            given[level.path] = mask
    return masks_of(tree, given)


def birth_masks(tree: DoneTree, before: TimeStep, after: TimeStep) -> Masks:
    """The agents that came alive within a step, as they may in an env that is not ours."""
    levels = [level for level in tree.below if level.has_alive]
    return masks_of(tree, {x.path: and_not(after[x.alive], before[x.alive]) for x in levels})


def finished_starts(tree: DoneTree, time_step: TimeStep, masks: Masks | None) -> Masks:
    """The episodes that `masks` has just started and that are over already."""
    given = {}
    for top in tree.tops:
        done = time_step[top.done]
        started = done if masks is None else masks.covering(top.path)
        if started is not None and bool((done & started).any()):
            given[top.path] = done & started
    return Masks(tree, given) if given else tree.nothing


def still_ended(masks: Masks, time_step: TimeStep) -> bool:
    """Whether `time_step` shows all that `masks` has reset as done. Unchecked off the CPU."""
    ended = [
        (masks.given[x.path], time_step[x.done]) for x in masks.tree.tops if x.path in masks.given
    ]
    return not any(can_look(mask) and and_not(mask, done).any() for mask, done in ended)


def ended_rows(tree: DoneTree, time_step: TimeStep) -> Tensor:
    """The rows that would call `_reset`, as `(*B, 1)`."""
    return reduce(or_, (align(time_step[top.done], tree.row_shape) for top in tree.tops))


def finished_rows(tree: DoneTree, time_step: TimeStep) -> Tensor:
    """The rows that wait for a reset, as `(*B, 1)`: those in which every top flag is true."""
    shape = tree.row_shape
    flags = [time_step[top.done] for top in tree.tops]
    return reduce(and_, [x if x.shape == shape else ~align(~x, shape) for x in flags])


def without_rows(step_mask: Tensor | None, ended: Tensor) -> Tensor:
    """The rows that take a step: those in `step_mask`, or all, that have not `ended`."""
    stepping: Tensor = ~ended if step_mask is None else rules.takes_step(step_mask, ended)
    return stepping


def with_faulted(step_mask: _Rows, after: TimeStep) -> _Rows:
    """The rows that show a step's result. A worker's fault also ends those that were frozen."""
    faulted = after.get((FAULTED,))
    if step_mask is None or faulted is None:
        return step_mask
    return step_mask | faulted.to(step_mask.device)


def complete_flags(
    done: Tensor | None, terminated: Tensor | None, truncated: Tensor | None, false: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """All three flags from those that an env gave. No ending is lost."""
    if terminated is None:
        terminated = false if done is None else done
        if done is not None and truncated is not None:
            terminated = rules.implied_terminated(done, truncated)
    elif done is not None:
        unexplained = rules.implied_truncated(done, terminated)
        truncated = unexplained if truncated is None else truncated | unexplained
    if truncated is None:
        return terminated, terminated, false
    return rules.is_done(terminated, truncated), terminated, truncated


def keep_cancelled(level: Level, before: TimeStep, after: TimeStep) -> None:
    """A transform that clears `done` cancels the ending, whatever it left in the other flags."""
    if level.done in before and level.done in after:
        cancelled = and_not(before[level.done], after[level.done])
        after.update({k: and_not(after[k], cancelled) for k in level.causes if k in after})


def cut_short(tree: DoneTree, time_step: TimeStep) -> TimeStep:
    """`time_step`, with every episode truncated."""
    result = dict(time_step)
    for top in tree.tops:
        result[top.done] = result[top.truncated] = true = torch.ones_like(time_step[top.done])
        if top.has_alive:
            result[top.alive] = ~true
    return result


def derived_ending(
    groups: Sequence[Level], time_step: TimeStep, any_agent: bool, may_truncate: bool
) -> tuple[Tensor, Tensor | None]:
    """The root's `terminated` and `truncated`, from the flags of the groups that decide."""
    if any_agent:
        ended = reduce(or_, (time_step[group.done].any(-2) for group in groups))
    else:
        present = (
            rules.keeps_episode_open(time_step[x.alive], time_step[x.spawning], time_step[x.done])
            if x.spawns
            else time_step[x.alive]
            for x in groups
        )
        ended = ~reduce(or_, (agents.any(-2) for agents in present))
    if not may_truncate:
        return ended, None
    cut = (
        rules.implied_truncated(time_step[x.done], time_step[x.terminated]).any(-2) for x in groups
    )
    return rules.derived_ending(ended, reduce(or_, cut))


def next_lives(level: Level, before: TimeStep, terminated: Tensor, truncated: Tensor) -> TimeStep:
    """A level's flags and `alive`, once the living have ended as the last two arguments say."""
    done, own_terminated, own_truncated = level.flags
    alive, new = before[level.alive] if level.has_alive else ~before[done], {}
    for key, cause in (own_terminated, terminated), (own_truncated, truncated):
        new[key] = before[key]
        if may_be_set(cause):  # If not, the result is the same, and on a large batch is slow.
            new[key] = applied(rules.end_flag, before[key], alive, align(cause, level.shape))
    new[done] = applied(rules.is_done, new[own_terminated], new[own_truncated])
    if level.has_alive:
        new[level.alive] = applied(rules.lives_on, alive, new[done])
    return new


def passed_down(tree: DoneTree, time_step: TimeStep) -> TimeStep:
    """New flags for the lower levels: whoever still runs gets those of the level above.

    Frames carry each level's own flags, and this is applied last. So an ending that a transform
    adds or cancels reaches the agents just as the env's own do.
    """
    new: TimeStep = {}
    for level in tree.below:
        assert level.parent is not None
        done, terminated, truncated = tree.levels[level.parent].flags
        above = new if terminated in new else time_step
        new.update(next_lives(level, time_step, above[terminated], above[truncated]))
        if level.spawns:
            over = align(above[done], level.shape)
            new[level.spawning] = applied(rules.spawns, time_step[level.spawning], over)
    return new


def with_endings(tree: DoneTree, time_step: TimeStep) -> TimeStep:
    """`time_step` as callers see it: with each level's ending passed down."""
    return {**time_step, **passed_down(tree, time_step)}
