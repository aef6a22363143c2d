"""Isaac Lab's kinds of env: their layouts, and their values as time steps."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor
from torchrl.data import Unbounded

from marl_envs.adapters.base import flat_layout
from marl_envs.adapters.groups import group_layout, groups_by_name, slot
from marl_envs.adapters.spaces import Actions, Leaf, leaves_of
from marl_envs.core import rules
from marl_envs.core.alignment import align
from marl_envs.core.engine import paid
from marl_envs.core.errors import ContractError
from marl_envs.core.keys import (
    ACTION,
    ALIVE,
    DONE,
    FLAGS,
    OBSERVATION,
    OBSERVATION_VALID,
    REWARD,
    STATE,
    TERMINATED,
    TRUNCATED,
    Key,
    TimeStep,
)
from marl_envs.core.layout import Layout, Specs, flag_spec, zeros
from marl_envs.core.masks import derived_ending, next_lives
from marl_envs.core.validation import conform
from marl_envs.env.base import default_device


class Task(ABC):
    """Every tensor that these methods return is new: Isaac Lab overwrites its own."""

    layout: Layout

    def __init__(self, base: Any) -> None:
        self.base = base
        self._size, self._device = torch.Size([base.num_envs]), default_device(base.device)
        self._valid: Specs = {(OBSERVATION_VALID,): flag_spec((1,), self._device)}

    @abstractmethod
    def actions(self, inputs: TimeStep, before: TimeStep) -> Any: ...

    @abstractmethod
    def observations(self, values: Any) -> TimeStep: ...

    @abstractmethod
    def results(self, values: list[Any], before: TimeStep, restarted: Tensor) -> TimeStep:
        """Rewards and flags, from the three middle results of a step."""

    @abstractmethod
    def restarted(self, values: list[Any]) -> Tensor:
        """The rows that Isaac Lab resets for the flags among the same three."""

    def _copy(self, value: Any, key: Key, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        form = torch.Size((*self._size, *shape)), dtype, self._device
        return conform(value, key, form, ContractError, "Isaac Lab's ").clone()

    def _read(self, leaf: Leaf, value: Any) -> Tensor:
        return self._copy(leaf.pick(value), leaf.key, leaf.shape, leaf.spec.dtype)

    def _results(self, reward: Any, terminated: Any, truncated: Any) -> dict[str, Tensor]:
        return {
            REWARD: self._copy(reward, (REWARD,), (1,), torch.float32),
            TERMINATED: self._copy(terminated, (TERMINATED,), (1,), torch.bool),
            TRUNCATED: self._copy(truncated, (TRUNCATED,), (1,), torch.bool),
        }


class SingleAgentTask(Task):
    def __init__(self, base: Any) -> None:
        super().__init__(base)
        self._leaves = leaves_of(base.single_observation_space, (OBSERVATION,))
        self._actions = Actions(base.single_action_space, (ACTION,))
        self.layout = flat_layout(
            self._size,
            self._device,
            {**_specs(self._leaves), **self._valid},
            {(REWARD,): Unbounded((1,), dtype=torch.float32)},
            _specs(self._actions.leaves),
        )

    def actions(self, inputs: TimeStep, before: TimeStep) -> Any:
        return self._actions.as_tensors([inputs[leaf.key] for leaf in self._actions.leaves])

    def observations(self, values: Any) -> TimeStep:
        return {leaf.key: self._read(leaf, values) for leaf in self._leaves}

    def restarted(self, values: list[Any]) -> Tensor:
        own = self._results(*values)
        done: Tensor = rules.is_done(own[TERMINATED], own[TRUNCATED])
        return done

    def results(self, values: list[Any], before: TimeStep, restarted: Tensor) -> TimeStep:
        own = self._results(*values)
        own[TRUNCATED] |= rules.implied_truncated(restarted, own[TERMINATED])
        own[DONE] = rules.is_done(own[TERMINATED], own[TRUNCATED])
        return {(name,): value for name, value in own.items()}


class MultiAgentTask(Task):
    def __init__(self, base: Any, group_map: Any) -> None:
        super().__init__(base)
        names = list(base.possible_agents)
        self._groups = groups_by_name(names, group_map)
        self._leaves = {x: leaves_of(base.observation_spaces[x], (OBSERVATION,)) for x in names}
        self._actions = {x: Actions(base.action_spaces[x], (ACTION,)) for x in names}
        space = base.cfg.state_space
        self._state = leaves_of(base.state_space, (STATE,)) if space else []
        self._state_is_observations = isinstance(space, int) and space < 0
        self.layout = group_layout(
            self._size,
            self._device,
            self._groups,
            {name: _specs(leaves) for name, leaves in self._leaves.items()},
            {name: _specs(actions.leaves) for name, actions in self._actions.items()},
            {**_specs(self._state), **self._valid},
        )
        self._idle = zeros(self.layout.actions)

    def actions(self, inputs: TimeStep, before: TimeStep) -> Any:
        """Isaac Lab needs an action for every agent, so those that have ended are given zeros."""
        actions = {}
        for group, names in self._groups.items():
            for place, name in enumerate(names):
                own = []
                for leaf in self._actions[name].leaves:
                    key, at = slot(self.layout.actions, group, place, leaf.key)
                    alive = align(before[group, ALIVE][:, place], inputs[key][:, at].shape)
                    own.append(torch.where(alive, inputs[key][:, at], self._idle[key][:, at]))
                actions[name] = self._actions[name].as_tensors(own)
        return {name: actions[name] for name in self._actions}

    def observations(self, values: Any) -> TimeStep:
        parts: dict[Key, list[Tensor]] = {}
        for group, names in self._groups.items():
            for place, name in enumerate(names):
                if name not in values:
                    raise ContractError(f"Isaac Lab returned no observation for {name!r}.")
                for leaf in self._leaves[name]:
                    key, _ = slot(self.layout.observations, group, place, leaf.key)
                    parts.setdefault(key, []).append(self._read(leaf, values[name]))
        time_step = {
            k: x[0] if isinstance(k[1], int) else torch.stack(x, 1) for k, x in parts.items()
        }
        state: Any
        if self._state_is_observations:  # `state()` would join the observations of the last step.
            state = torch.cat([values[x].reshape(*self._size, -1) for x in self._leaves], -1)
        else:
            state = self.base.state() if self._state else None
        return {**time_step, **{leaf.key: self._read(leaf, state) for leaf in self._state}}

    def restarted(self, values: list[Any]) -> Tensor:
        """None beside those that it is seen to reset: such an env always calls `_reset_idx`."""
        return torch.zeros((*self._size, 1), dtype=torch.bool, device=self._device)

    def results(self, values: list[Any], before: TimeStep, restarted: Tensor) -> TimeStep:
        time_step: TimeStep = {}
        for group, names in self._groups.items():
            agents = [self._results(*(value[name] for value in values)) for name in names]
            own = {name: torch.stack([agent[name] for agent in agents], 1) for name in agents[0]}
            own[TRUNCATED] |= rules.implied_truncated(restarted[:, None], own[TERMINATED])
            time_step[group, REWARD] = paid(self.layout, (group, REWARD), own[REWARD], before)
            level = self.layout.tree.levels[group,]
            time_step.update(next_lives(level, before, own[TERMINATED], own[TRUNCATED]))
        terminated, truncated = derived_ending(self.layout.tree.below, time_step, False, True)
        assert truncated is not None
        flags = rules.is_done(terminated, truncated), terminated, truncated
        return {**time_step, **{(name,): flag for name, flag in zip(FLAGS, flags, strict=True)}}


def _specs(leaves: list[Leaf]) -> Specs:
    return {leaf.key: leaf.spec for leaf in leaves}
