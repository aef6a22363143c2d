"""Any env in the one form that BenchMARL's algorithms take."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torchrl.data import Bounded, Categorical, OneHot, TensorSpec, Unbounded

from marl_envs.core import keys
from marl_envs.core.engine import Engine, ResetArgs
from marl_envs.core.errors import InputError
from marl_envs.core.keys import INFO, ROOT, Key, TimeStep, is_under, show
from marl_envs.core.layout import Layout, Specs, flag_spec, zeros
from marl_envs.core.masks import Masks
from marl_envs.core.wrapper import Wrapper
from marl_envs.env.base import Env
from marl_envs.env.sampling import mask_key
from marl_envs.env.specs import groups_of
from marl_envs.exports.features import entries_under, features
from marl_envs.exports.roles import observed_entries
from marl_envs.views.flat_batch import FlatBatch, View
from marl_envs.views.padded_agents import PaddedAgents

_SINGLE: Key = ("agent",)
_AS_THEY_ARE = keys.ALIVE, keys.SPAWNING, keys.ACTING, keys.FAULTED

Source = Callable[[TimeStep], Tensor]


class BenchmarlView(View):
    """`env` with batch size `(rows,)`, and each group with batch size `(rows, agents)`.

    A group has float observations, one "action", one "reward", and if any group has one, an
    "action_mask". A single agent becomes the group "agent".
    """

    def __init__(self, env: Env, flatten: bool) -> None:
        if len(env.batch_size) != 1:
            env = FlatBatch(env)
        layout = env._boundary.layout
        dense = all(len(x) == 1 and len(layout.nodes[x]) == 2 for x in groups_of(layout))
        super().__init__(
            env if dense and not layout.agent_dims else PaddedAgents(env), _Form, flatten
        )


class _Form(Wrapper):
    def __init__(self, inner: Engine, flatten: bool) -> None:
        old = self._old = inner.layout
        if ROOT not in old.tree.levels:
            raise InputError("BenchMARL needs a 'done' flag at the root; this env has none.")
        groups = groups_of(old)
        self._places = {path: path for path in groups} or {_SINGLE: ROOT}
        self._sizes = {
            path: old.nodes[place] if place else torch.Size((*old.batch_size, 1))
            for path, place in self._places.items()
        }
        self._sources: dict[Key, Source] = {}
        self._action_keys = {path: self._only_action(place) for path, place in self._places.items()}
        actions = {(*path, keys.ACTION): self._action_spec(path) for path in self._places}
        masked = any(mask_key(key) in old.observations for key in self._action_keys.values())
        for path in self._places:
            self._add_observations(path, flatten)
            self._add_reward(path)
            if masked and isinstance(spec := actions[*path, keys.ACTION], Categorical):
                self._add_mask(path, spec.space.n)
        self._add_root_entries(groups)

        sample = {key: source(zeros(old.outputs)) for key, source in self._sources.items()}
        specs = {key: _spec_like(value) for key, value in sample.items()}
        rewards = {key: spec for key, spec in specs.items() if key[-1] == keys.REWARD}
        rewards = {key: spec for key, spec in rewards.items() if INFO not in key}
        kept = {k: x for k, x in old.observations.items() if k[-1] in _AS_THEY_ARE and len(k) < 3}
        nodes = {path: old.nodes[path] for path in old.tree.levels}
        for key in *specs, *kept, *actions:
            size = self._sizes.get(key[:1], old.batch_size)
            nodes.update({key[:end]: size for end in range(1, len(key))})
        layout = replace(
            old,
            nodes=nodes,
            observations={**kept, **{k: x for k, x in specs.items() if k not in rewards}},
            rewards=rewards,
            actions=actions,
            states={},
            group_map=old.group_map if groups else {"agent": ["agent_0"]},
            bounded=frozenset(),
            signals=frozenset(),
            classes={},
            foreign=False,
        )
        super().__init__(inner, layout)

    def inner_inputs(
        self, inputs: TimeStep, step_mask: Tensor | None
    ) -> tuple[TimeStep, Tensor | None]:
        given = {}
        for path, key in self._action_keys.items():
            action, spec = inputs[*path, keys.ACTION], self._old.actions[key]
            if isinstance(spec, OneHot):
                action = torch.nn.functional.one_hot(action, spec.space.n)
            action = action.reshape(spec.shape).to(spec.dtype)
            # Noise for exploration, or rounding in a tanh, may leave the bounds.
            given[key] = action.clamp(spec.low, spec.high) if isinstance(spec, Bounded) else action
        return given, step_mask

    def stepped(self, after: TimeStep, inputs: TimeStep, step_mask: Tensor | None) -> TimeStep:
        return self._formed(after, self.layout.outputs)

    def reset_inner(self, masks: Masks | None, args: ResetArgs) -> TimeStep:
        return self.inner.reset(masks and Masks(self._old.tree, masks.given))

    def masks_from_inner(self, masks: Masks, after: TimeStep) -> Masks:
        return Masks(self.layout.tree, masks.given)

    def restarted(self, first: TimeStep, masks: Masks | None, args: ResetArgs) -> TimeStep:
        return self._formed(first, self.layout.observed)

    def _formed(self, time_step: TimeStep, wanted: Specs) -> TimeStep:
        sources = self._sources
        return {k: sources[k](time_step) if k in sources else time_step[k] for k in wanted}

    def _only_action(self, place: Key) -> Key:
        found = [key for key in self._old.actions if is_under(key, place)]
        if len(found) != 1 or len(self._old.actions) != len(self._places):
            raise InputError(
                "BenchMARL takes one action for each group, and none beside them; this env has "
                f"{', '.join(map(show, self._old.actions))}."
            )
        return found[0]

    def _action_spec(self, path: Key) -> TensorSpec:
        key, size, device = self._action_keys[path], self._sizes[path], self._old.device
        spec = self._old.actions[key]
        if type(spec) in (Categorical, OneHot):
            each = spec.space.n if isinstance(spec, OneHot) else 1
            if spec.shape.numel() == size.numel() * each:
                return Categorical(spec.space.n, size, device=device)
        elif isinstance(spec, Bounded) and spec.dtype.is_floating_point:
            low, high = (x.reshape(*size, -1).float() for x in (spec.low, spec.high))
            return Bounded(low, high, low.shape, device=device)
        elif isinstance(spec, Unbounded) and spec.dtype.is_floating_point:
            return Unbounded((*size, spec.shape.numel() // size.numel()), device=device)
        raise InputError(
            f"BenchMARL takes one choice or one vector as an agent's action; {show(key)} is a "
            f"{type(spec).__name__} of shape {tuple(spec.shape)}."
        )

    def _add_observations(self, path: Key, flatten: bool) -> None:
        place, specs = self._places[path], self._old.observations
        entries = entries_under(specs, place)
        for route, key in observed_entries(entries).items():
            read = partial(_agents_features, key, specs[key], not place, flatten)
            self._sources[*path, keys.OBSERVATION, *route] = read
        if place:
            self._add_info(path, entries)

    def _add_info(self, path: Key, entries: dict[tuple[str, ...], Key]) -> None:
        """BenchMARL logs the mean of each entry of "info", and takes no nested ones."""
        for route, key in entries.items():
            if route[0] == INFO and route[1:]:
                self._sources[*path, INFO, "_".join(route[1:])] = partial(_entry, key)

    def _add_reward(self, path: Key) -> None:
        size, rewards = self._sizes[path], self._old.rewards
        own = [key for key in rewards if is_under(key, self._places[path])]
        own = own or [key for key in rewards if len(key) == 1]  # The team shares one.
        own = [key for key in own if key[-1] == keys.REWARD] or own
        if len(own) != 1 or rewards[own[0]].shape[1:].numel() != (size[1] if own[0][1:] else 1):
            raise InputError(
                f"BenchMARL takes one number as an agent's reward, which {show(path)} lacks. "
                "Register the env with a transform that makes one, such as LineariseRewards."
            )
        self._sources[*path, keys.REWARD] = partial(_reward, own[0], (*size, 1))

    def _add_mask(self, path: Key, choices: int) -> None:
        key, shape = mask_key(self._action_keys[path]), (*self._sizes[path], choices)
        everything = torch.ones(shape, dtype=torch.bool, device=self._old.device)
        self._sources[*path, keys.ACTION_MASK] = partial(_mask, key, everything)

    def _add_root_entries(self, groups: list[Key]) -> None:
        old = self._old
        self._add_info(ROOT, entries_under(old.observations, ROOT))
        state = {
            k: old.observations[k] for k in entries_under(old.observations, (keys.STATE,)).values()
        }
        if state:
            self._sources[keys.STATE,] = partial(_state, state)
        team = old.rewards.get((keys.REWARD,))
        if groups and team is not None and team.shape[1:].numel() == 1:
            self._sources[keys.REWARD,] = partial(_reward, (keys.REWARD,), (*old.batch_size, 1))


def _entry(key: Key, time_step: TimeStep) -> Tensor:
    return time_step[key]


def _agents_features(
    key: Key, spec: TensorSpec, single: bool, flat: bool, time_step: TimeStep
) -> Tensor:
    return features(time_step[key].unsqueeze(1) if single else time_step[key], spec, 2, flat)


def _state(parts: Specs, time_step: TimeStep) -> Tensor:
    return torch.cat([features(time_step[key], spec, 1) for key, spec in parts.items()], -1)


def _reward(key: Key, shape: tuple[int, ...], time_step: TimeStep) -> Tensor:
    reward = time_step[key].to(torch.float32)
    return reward.reshape(shape[0], -1, *shape[2:]).expand(shape).contiguous()


def _mask(key: Key, everything: Tensor, time_step: TimeStep) -> Tensor:
    """An agent with no legal choice is dead or waiting. It may take any, or it couldn't sample."""
    if key not in time_step:
        return everything
    mask = time_step[key].bool().reshape(everything.shape)
    return mask | ~mask.any(-1, keepdim=True)


def _spec_like(value: Tensor) -> TensorSpec:
    if value.dtype == torch.bool:
        return flag_spec(value.shape, value.device)
    return Unbounded(value.shape, dtype=value.dtype, device=value.device)


def is_discrete(layout: Layout) -> list[bool]:
    """For each group of a view, whether it chooses."""
    return [isinstance(spec, Categorical) for spec in layout.actions.values()]
