"""One row of a JaxMARL env under our rules, as functions for JAX to trace."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import torch
from torch.utils.dlpack import from_dlpack
from torchrl.data import Categorical, Unbounded

from marl_envs.adapters.groups import group_layout, groups_by_name, slot
from marl_envs.adapters.infos import info_entries
from marl_envs.adapters.jaxmarl.families import Transition, family_of
from marl_envs.adapters.jaxmarl.values import action_spec, by_leaf, leaves, of_agent, spec_like
from marl_envs.core import rules
from marl_envs.core.errors import InputError, suggest
from marl_envs.core.keys import (
    ACTING,
    ACTION,
    ALIVE,
    DONE,
    FLAGS,
    INFO,
    INFO_VALID,
    OBSERVATION,
    REWARD,
    STATE,
    TERMINATED,
    TRUNCATED,
    Key,
)
from marl_envs.core.layout import Layout, Specs
from marl_envs.env.base import default_device
from marl_envs.env.sampling import mask_key, mask_shape

ALL = "__all__"
_MASK = mask_key((ACTION,))
_ROOT = None  # in place of an agent's index

Arrays = dict[Key, Any]
# What each agent sees, by its index, and what lies at the root.
Seen = dict[int | None, Arrays]


class Row(NamedTuple):
    """All that a row's future depends on. The names are a part of the snapshot format."""

    episodes: Any  # the key from which the next episode's keys come
    key: Any  # for this episode's steps
    state: Any
    steps: Any
    dead: Any  # by agent
    idle: Any  # by agent: its first legal choice, which it is given once it is dead


class Game:
    """`reset` and `step` return arrays in the order of `layout.observed` and `layout.outputs`."""

    def __init__(
        self,
        env: Any,
        count: int,
        group_map: Any,
        info_keys: Any,
        limit: int | None,
        terminated: Callable[[Any], Any] | None,
    ) -> None:
        self.env, self.limit, self._terminated = env, limit, terminated
        self._family, self._agents = family_of(env), list(env.agents)
        self._spaces = [env.action_space(agent) for agent in self._agents]
        self._info_names = [entry.name for entry in info_entries(info_keys)]
        self._actions: list[Specs] = [{} for _ in self._agents]
        for space, own in zip(self._spaces, self._actions, strict=True):
            by_leaf(space, (ACTION,), lambda k, x, own=own: own.update({k: action_spec(k, x)}))  # type: ignore[misc]
        names = [str(agent) for agent in self._agents]
        if isinstance(group_map, Mapping):
            group_map = {group: [str(x) for x in own] for group, own in group_map.items()}
        groups = groups_by_name(names, group_map)
        self._members = {group: [names.index(x) for x in own] for group, own in groups.items()}
        self._places = {i: (x, at) for x, own in self._members.items() for at, i in enumerate(own)}
        self._forms: Seen = {}
        self._takes_turns = self._pays_team = False
        jax.eval_shape(self._learn_forms, jax.random.PRNGKey(0))
        self.layout = self._layout(count, names, groups)

    def reset(self, episodes: Any) -> tuple[Row, list[Any]]:
        episodes, start, key = jax.random.split(episodes, 3)
        observations, state = self.env.reset(start)
        seen, no = self._seen(observations, state, None), jnp.bool_(False)
        nobody = jnp.zeros(len(self._agents), bool)
        row = Row(episodes, key, state, jnp.int32(0), nobody, self._idle(seen))
        arrays = self._arrays(row, seen, no, no)
        return row, [arrays[key] for key in self.layout.observed]

    def step(self, row: Row, inputs: list[Any]) -> tuple[Row, list[Any]]:
        """`inputs` are in the order of `layout.actions`."""
        family, (key, use) = self._family, jax.random.split(row.key)
        actions = self._chosen(row, dict(zip(self.layout.actions, inputs, strict=True)))
        observations, state, rewards, dones, infos = self.env.step_env(
            use, row.state, family.actions(actions)
        )
        over = jnp.asarray(dones[ALL], bool).reshape(())
        own = jnp.stack([jnp.asarray(dones.get(x, over), bool).reshape(()) for x in self._agents])
        step = Transition(row.state, actions, state, own, over, row.steps + 1)
        dead = rules.end_flag(row.dead, ~row.dead, family.deaths(step))
        is_true = self._terminated(state) if self._terminated else family.terminated(step, dead)
        terminated = over & jnp.asarray(is_true, bool).reshape(())
        truncated = rules.implied_truncated(over, terminated) | (over & family.out_of_time(step))
        if self.limit is not None:
            truncated |= rules.out_of_time(step.steps, self.limit)
        seen = self._seen(observations, state, infos)
        row = Row(row.episodes, key, state, step.steps, dead, self._idle(seen))
        arrays = self._arrays(row, seen, terminated, truncated)
        for group, members in self._members.items():
            earned = [jnp.reshape(of_agent(rewards, self._agents[i], i), 1) for i in members]
            arrays[group, REWARD] = jnp.stack(earned).astype(jnp.float32)
        if self._pays_team:
            arrays[REWARD,] = jnp.reshape(rewards[ALL], 1).astype(jnp.float32)
        return row, [arrays[key] for key in self.layout.outputs]

    def _learn_forms(self, key: Any) -> None:
        """Traced, and never run."""
        observations, state = self.env.reset(key)
        first = self._seen(observations, state, None)
        zeros = [by_leaf(x, (), lambda _, y: jnp.zeros(y.shape, y.dtype)) for x in self._spaces]
        actions = self._family.actions(dict(zip(self._agents, zeros, strict=True)))
        observations, state, rewards, _, infos = self.env.step_env(key, state, actions)
        for owner, own in self._seen(observations, state, infos).items():
            self._forms[owner] = {
                k: jax.ShapeDtypeStruct(x.shape, jnp.result_type(x, first[owner].get(k, x)))
                for k, x in own.items()
            }
        self._takes_turns = self._family.acting(state) is not None
        self._pays_team = isinstance(rewards, Mapping) and ALL in rewards

    def _layout(self, count: int, names: list[str], groups: dict[str, list[str]]) -> Layout:
        size, device = torch.Size([count]), default_device(from_dlpack(jnp.zeros(1)).device)
        specs = {who: {k: spec_like(x) for k, x in own.items()} for who, own in self._forms.items()}
        layout = group_layout(
            size,
            device,
            groups,
            {name: specs[index] for index, name in enumerate(names)},
            dict(zip(names, self._actions, strict=True)),
            specs[_ROOT],
            turn_based=self._takes_turns,
        )
        team: Specs = {(REWARD,): Unbounded((count, 1), dtype=torch.float32, device=device)}
        return replace(
            layout,
            rewards={**layout.rewards, **(team if self._pays_team else {})},
            rewards_after_death=frozenset((group,) for group in groups),
        )

    def _chosen(self, row: Row, inputs: Arrays) -> dict[Any, Any]:
        def own(index: int, key: Key, space: Any) -> Any:
            found, at = slot(self.layout.actions, *self._places[index], key)
            action = inputs[found][at].astype(space.dtype)
            idle = row.idle[index] if key == (ACTION,) else 0
            return jnp.where(row.dead[index], jnp.asarray(idle, action.dtype), action)

        return {
            agent: by_leaf(self._spaces[i], (ACTION,), lambda k, x, i=i: own(i, k, x))  # type: ignore[misc]
            for i, agent in enumerate(self._agents)
        }

    def _idle(self, seen: Seen) -> Any:
        single = (type(own.get((ACTION,))) is Categorical for own in self._actions)
        masks = (seen[i].get(_MASK) if one else None for i, one in enumerate(single))
        return jnp.stack([jnp.int32(0 if mask is None else mask.argmax()) for mask in masks])

    def _seen(self, observations: Any, state: Any, infos: Any) -> Seen:
        """A reset has no `infos`."""
        seen: Seen = {_ROOT: {}}
        for entry in ("world_state", ALL) if isinstance(observations, Mapping) else ():
            if entry in observations and not seen[_ROOT]:
                seen[_ROOT] = leaves(observations[entry], (STATE,))
        masks = self._family.masks(state)
        for index, agent in enumerate(self._agents):
            seen[index] = leaves(of_agent(observations, agent, index), (OBSERVATION,))
            given = leaves(masks.get(agent), (ACTION,)) if isinstance(masks, Mapping) else {}
            for key, spec in self._actions[index].items():
                # Some envs give a mask that fits no action, as JaxNav does.
                shape = mask_shape(spec)
                if key in given and shape is not None and jnp.size(given[key]) == math.prod(shape):
                    seen[index][mask_key(key)] = jnp.reshape(given[key], tuple(shape)) != 0
        for name in () if infos is None else self._info_names:
            for owner, value in self._info(infos, name).items():
                seen[owner].update(leaves(jax.tree.map(jnp.atleast_1d, value), (INFO, *name)))
                seen[owner][(INFO_VALID, *name)] = jnp.ones(1, bool)
        return {who: {k: jnp.asarray(x) for k, x in own.items()} for who, own in seen.items()}

    def _info(self, infos: Any, name: Key) -> dict[int | None, Any]:
        for part in name:
            known = list(map(str, infos)) if isinstance(infos, Mapping) else []
            if part not in known:
                raise InputError(f"The env has no info {part!r}. {suggest(part, known)}")
            infos = infos[part]
        if isinstance(infos, Mapping) and all(agent in infos for agent in self._agents):
            return {index: infos[agent] for index, agent in enumerate(self._agents)}
        return {_ROOT: infos}

    def _arrays(self, row: Row, seen: Seen, terminated: Any, truncated: Any) -> Arrays:
        """The agents have only their own flags. The episode's reach them later, as in any env."""

        def value(owner: int | None, key: Key) -> Any:
            form = self._forms[owner][key]
            found = seen[owner].get(key, jnp.zeros(form.shape, form.dtype))
            return found.astype(form.dtype).reshape(form.shape)

        done = rules.is_done(terminated, truncated)
        arrays = {key: value(_ROOT, key) for key in self._forms[_ROOT]}
        arrays.update({(x,): flag[None] for x, flag in zip(FLAGS, (done, terminated, truncated))})  # noqa: B905
        lives = {ALIVE: ~row.dead, DONE: row.dead, TERMINATED: row.dead}
        lives[TRUNCATED] = jnp.zeros_like(row.dead)
        if self._takes_turns:
            playing = rules.lives_on(lives[ALIVE], done)
            lives[ACTING] = rules.acts(playing, self._family.acting(row.state))
        for group, members in self._members.items():
            arrays.update({(group, k): x[jnp.array(members), None] for k, x in lives.items()})
            for place, index in enumerate(members):
                for key in self._forms[index]:
                    found, _ = slot(self.layout.observations, group, place, key)
                    if isinstance(found[1], int):
                        arrays[found] = value(index, key)
                    elif found not in arrays:
                        arrays[found] = jnp.stack([value(member, key) for member in members])
        return arrays
