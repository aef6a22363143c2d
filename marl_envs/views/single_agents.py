"""A team's data, for code that knows only each agent's own entries, and only while it lives."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from marl_envs.core.engine import Engine, ResetArgs, paid
from marl_envs.core.keys import ACTING, DEAD, INFO, REWARD, TEAM_REWARD, Key, TimeStep, is_under
from marl_envs.core.layout import Layout, flag_spec
from marl_envs.core.masks import Masks
from marl_envs.core.rules import and_not
from marl_envs.core.wrapper import Wrapper
from marl_envs.env.sampling import masked_actions, never_empty
from marl_envs.env.specs import groups_of

TEAM_INFO = "team_info"


def for_single_agents(engine: Engine) -> Engine:
    """`engine`, under those of the two layers that it needs."""
    if any(x.rewards_after_death and x.has_alive for x in engine.layout.tree.below):
        engine = _LateDeaths(engine)
    names = _new_names(engine.layout)
    return _RootRenamed(engine, names) if names else engine


def name_beside(key: Key, own: Iterable[Key]) -> Key | None:
    """The name of a root entry among an agent's `own`; None if one of those hides it."""
    if not any(is_under(key, other) or is_under(other, key) for other in own):
        return key
    if key == (REWARD,):
        return (TEAM_REWARD,)
    return (TEAM_INFO, *key[1:]) if key[0] == INFO else None


def _new_names(layout: Layout) -> dict[Key, Key]:
    groups = groups_of(layout)
    own = [
        tuple(part for part in key[len(path) :] if isinstance(part, str))
        for key in layout.outputs
        for path in groups
        if is_under(key, path)
    ]
    root = [key for key in layout.outputs if not any(is_under(key, path) for path in groups)]
    names = {key: name_beside(key, own) for key in root}
    return {key: name for key, name in names.items() if name and name not in layout.outputs}


class _RootRenamed(Wrapper):
    """Renames the root's entries that an agent's own would hide.

    The team's reward becomes an observation, which is 0 at an episode's start, so that an agent
    still has one reward.
    """

    def __init__(self, inner: Engine, names: dict[Key, Key]) -> None:
        old, self._names = inner.layout, names
        observations = {key: x for key, x in old.observations.items() if key not in names}
        observations.update({name: old.outputs[key] for key, name in names.items()})
        nodes = dict(old.nodes)
        for key, name in names.items():
            nodes.update({name[:end]: old.nodes[key[:end]] for end in range(len(key))})
        used = {key[:end] for key in observations for end in range(len(key))}
        emptied = {key[:end] for key in names for end in range(1, len(key))} - used
        layout = replace(
            old,
            nodes={path: size for path, size in nodes.items() if path not in emptied},
            observations=observations,
            rewards={key: spec for key, spec in old.rewards.items() if key not in names},
            shown_rewards=frozenset(names[key] for key in old.rewards if key in names),
        )
        super().__init__(inner, layout)

    def stepped(self, after: TimeStep, inputs: TimeStep, step_mask: Tensor | None) -> TimeStep:
        return {self._names.get(key, key): value for key, value in after.items()}

    def restarted(self, first: TimeStep, masks: Masks | None, args: ResetArgs) -> TimeStep:
        time_step = self.stepped(first, {}, None)
        if (key := self._names.get((REWARD,))) is not None:
            zero = self.inner.layout.no_rewards[(REWARD,)]
            time_step[key] = zero if masks is None else masks.blend(key, zero, self.current[key])
        return time_step


class _LateDeaths(Wrapper):
    """An agent that is paid after its death stays until its episode ends or its next life is due.

    Meanwhile it is "dead", never has the turn, and has an action to choose, which has no effect.
    """

    def __init__(self, inner: Engine) -> None:
        old = inner.layout
        self._levels = [x for x in old.tree.below if x.rewards_after_death and x.has_alive]
        self._masked = masked_actions(old)
        dead = {(*x.path, DEAD): flag_spec(x.shape, old.device) for x in self._levels}
        layout = replace(
            old,
            observations={**old.observations, **dead},
            rewards_after_death=frozenset(),
            unpaid_dead=(),
            late_deaths=frozenset(x.path for x in self._levels),
        )
        super().__init__(inner, layout)

    def stepped(self, after: TimeStep, inputs: TimeStep, step_mask: Tensor | None) -> TimeStep:
        time_step = self._deferred(after)
        for key in self.layout.rewards:
            time_step[key] = paid(self.layout, key, time_step[key], self.current)
        return time_step

    def restarted(self, first: TimeStep, masks: Masks | None, args: ResetArgs) -> TimeStep:
        return self._deferred(first)

    def _deferred(self, time_step: TimeStep) -> TimeStep:
        shown, tree = dict(time_step), self.layout.tree
        for level in self._levels:
            paid_dead = time_step[level.done] & self.inner.layout.pays_dead(level)
            stays = shown[(*level.path, DEAD)] = paid_dead
            if level.spawning in time_step:
                stays = and_not(stays, time_step[level.spawning])
            shown[level.alive] = time_step[level.alive] | stays
            for key in *level.flags, (*level.path, ACTING):
                if key in time_step:
                    shown[key] = and_not(time_step[key], stays)
            for key, action in self._masked.items():
                if tree.owner(key) is tree.levels[level.path]:
                    mask = time_step[key]
                    dead = tree.fit(stays, key, mask.shape)
                    shown[key] = torch.where(dead, never_empty(action, mask), mask)
        return shown
