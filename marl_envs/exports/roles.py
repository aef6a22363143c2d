"""Which entries of an env are an agent's observation, action, reward, flags and infos."""

from __future__ import annotations

from typing import Any

import numpy as np
from torchrl.data import Binary, NonTensor

from marl_envs.adapters.spaces import Array
from marl_envs.core import keys, rules
from marl_envs.core.errors import InputError
from marl_envs.core.keys import INFO, INFO_VALID, ROOT, Key, TimeStep, is_under, nested_key, show
from marl_envs.core.layout import Layout, Specs
from marl_envs.env.sampling import mask_key, mask_shape
from marl_envs.env.specs import default_group_map, groups_of
from marl_envs.exports.values import Column, Route, Value
from marl_envs.views.single_agents import name_beside

# What the exports show in other ways than as infos.
_CONVEYED = {keys.ALIVE, keys.SPAWNING, keys.STATE, keys.ACTION_MASK}
# What is no part of the observation, in an env that has no entry of that name.
_BOOKKEEPING = {
    *_CONVEYED,
    *(INFO, INFO_VALID, keys.OBSERVATION_VALID, "observation_mask", keys.ACTING, keys.FAULTED),
    *("is_init", "step_count", "episode_reward", "life_id", keys.TEAM_REWARD),
}


class Role:
    """The agent at `place` in the group at `path`; by default, each row of a single-agent env."""

    def __init__(self, layout: Layout, path: Key = ROOT, place: int | None = None) -> None:
        self._layout, self._path, self._place = layout, path, place
        tree, entries = layout.tree, self._entries(layout.observations)
        level = tree.owner(path) or tree.tops[0]
        if not is_under(path, level.path) and (len(tree.tops) > 1 or level.shape != tree.row_shape):
            raise InputError(
                f"No done flag ends the episodes of {show(path) if path else 'this env'}. Declare "
                "one there, or at the root."
            )
        self.done, self.terminated, self.truncated = (self._part(key) for key in level.flags)
        self.alive = self._part(level.alive) if level.has_alive else None
        self.acting = self._part(entries[keys.ACTING,]) if (keys.ACTING,) in entries else None
        self.faulted = self._part(entries[keys.FAULTED,]) if (keys.FAULTED,) in entries else None
        self.spawns = level.spawns
        self.may_be_absent = level.has_alive or level.parent is not None
        self.reward = self._reward()

        actions = _without_prefix(self._entries(layout.actions), keys.ACTION)
        self.action = Value({at: self._part(key, action=True) for at, key in actions.items()})
        masks = {at: mask_key(key) for at, key in actions.items() if self._is_masked(key)}
        self.mask = Value({at: self._part(key, binary=True) for at, key in masks.items()})

        seen = observed_entries(entries)
        self.observation = self._value(seen)
        self.state = self._value(_under(entries, keys.STATE))
        infos = {
            at[1:] if at[0] == INFO and at[1:] else at: at
            for at, key in entries.items()
            if at[0] not in _CONVEYED
            and key not in seen.values()
            and not isinstance(layout.observations[key], NonTensor)
        }
        self.info = self._value({name: entries[at] for name, at in infos.items()})
        # For each info that comes and goes, whether the simulator gave it.
        self.info_valid = self._value(
            {
                name: key
                for name, at in infos.items()
                for flag, key in _under(entries, INFO_VALID).items()
                if is_under(at, (INFO, *flag))
            }
        )

    def present(self, time_step: TimeStep) -> Array:
        """In which rows there is an agent, whose next step counts."""
        done = self.done.column(time_step)
        return ~done if self.alive is None else rules.lives_on(self.alive.column(time_step), done)

    def infos(self, time_step: TimeStep) -> dict[str, Any]:
        """New arrays."""
        infos: dict[str, Any] = self.info.read(time_step)
        if self.acting is not None:  # A turn may fall on the dead, or follow the last move.
            infos[keys.ACTING][~self.present(time_step)] = False
        return infos

    def has_joint_mask(self, at: Route) -> bool:
        """Whether that part's mask has an entry for each combination of its choices."""
        counts = tuple(np.ravel(getattr(self.action.parts[at].space, "nvec", ())).tolist())
        return len(counts) > 1 and self.mask.parts[at].space.shape == counts

    def _entries(self, specs: Specs) -> dict[Route, Key]:
        """The agent's own entries by name, and those of the root that they don't hide."""
        path, groups = self._path, groups_of(self._layout)
        root = {_route(key): key for key in specs if not any(is_under(key, x) for x in groups)}
        own = {}
        for key in specs:
            rest = key[len(path) :]
            if is_under(key, path) and (isinstance(rest[0], str) or rest[0] == self._place):
                own[_route(rest)] = key
        both = root | own
        return {at: key for at, key in both.items() if at in own or name_beside(at, own) == at}

    def _value(self, found: dict[Route, Key]) -> Value:
        return Value({at: self._part(key) for at, key in found.items()})

    def _part(self, key: Key, action: bool = False, binary: bool = False) -> Column:
        layout, path = self._layout, self._path
        spec = layout.actions[key] if action else layout.outputs[key]
        if binary:
            spec = Binary(shape=spec.shape, device=spec.device)
        if is_under(key, path) and isinstance(key[len(path)], str):
            return Column(key, spec, len(layout.nodes[path]), self._place, action)
        return Column(key, spec, len(layout.batch_size), None, action)

    def _is_masked(self, action: Key) -> bool:
        layout = self._layout
        discrete = mask_shape(layout.actions[action]) is not None
        return discrete and mask_key(action) in layout.observations

    def _reward(self) -> Column:
        found = self._entries(self._layout.rewards)
        chosen = [found[keys.REWARD,]] if (keys.REWARD,) in found else list(found.values())
        parts = [self._part(key) for key in chosen]
        if len(parts) != 1 or parts[0].space.shape not in ((), (1,)):
            got = ", ".join(f"{show(x.key)} of shape {x.space.shape}" for x in parts) or "none"
            raise InputError(
                f"A trainer takes one number as an agent's reward; this env has {got}. Combine "
                "them into 'reward' with a transform, such as TorchRL's LineariseRewards."
            )
        return parts[0]


def roles_by_name(layout: Layout) -> dict[str, Role]:
    """Every agent of an env with one batch dimension. A single-agent env has "agent_0"."""
    groups, roles = groups_of(layout), {}
    if not groups:
        return {"agent_0": Role(layout)}
    for key in layout.actions:
        if not any(is_under(key, path) for path in groups):
            raise InputError(f"{show(key)} is no agent's action. Move it into a group.")
    for path, numbered in zip(groups, default_group_map(layout).values(), strict=True):
        names = layout.group_map.get(nested_key(path), [])
        for place, name in enumerate(names if len(names) == len(numbered) else numbered):
            if name in roles:
                raise InputError(f"Two agents are named {name!r}. Give each a name of its own.")
            roles[name] = Role(layout, path, place)
    return roles


def _route(key: Key) -> Route:
    return tuple(part for part in key if isinstance(part, str))


def _under(entries: dict[Route, Key], name: str) -> dict[Route, Key]:
    return {at[1:]: key for at, key in entries.items() if at[0] == name}


def _without_prefix(entries: dict[Route, Key], name: str) -> dict[Route, Key]:
    if len(under := _under(entries, name)) == len(entries):
        return under
    return {(): next(iter(entries.values()))} if len(entries) == 1 else entries


def observed_entries(entries: dict[Route, Key]) -> dict[Route, Key]:
    """Those of an agent's `entries` that a trainer observes, by their routes in the observation."""
    others = {at: key for at, key in entries.items() if at[0] not in _BOOKKEEPING}
    seen = (
        _under(entries, keys.OBSERVATION)
        or _without_prefix(others, keys.OBSERVATION)
        or _under(entries, keys.STATE)
    )
    if not seen:
        raise InputError("The env declares no observation. Give it an 'observation' entry.")
    return seen
