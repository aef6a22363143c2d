"""`to_skrl`."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchrl.envs import EnvBase

from marl_envs.adapters.space_specs import spaces
from marl_envs.core.alignment import align
from marl_envs.core.errors import InputError
from marl_envs.core.keys import ACTING, ACTION, ACTION_MASK, FAULTED, TEAM_REWARD, TimeStep
from marl_envs.core.masks import ended_rows
from marl_envs.core.rules import and_not
from marl_envs.core.validation import conform
from marl_envs.env.specs import groups_of
from marl_envs.exports.base import Export, lost_if_interrupted, subclass
from marl_envs.exports.driver import Driver
from marl_envs.exports.roles import Role, roles_by_name
from marl_envs.exports.rows import ABSENT
from marl_envs.exports.values import Column, Value, nested
from marl_envs.extras import require


def to_skrl(env: EnvBase) -> Any:
    """`env` as skrl's trainers take it, on the env's device. It needs no `wrap_env`.

    Args:
        env: any `EnvBase`. One with groups is for skrl's multi-agent algorithms. A single-agent
            env or an `AgentsAsBatch` is for the others.
    """
    wrappers = require("skrl.envs.wrappers.torch", "skrl")
    driver = Driver(env, agent_rows=False)
    if groups_of(driver.layout):
        return subclass(SkrlMultiAgentEnv, wrappers.MultiAgentEnvWrapper)(driver)
    return subclass(SkrlEnv, wrappers.Wrapper)(Driver(env, agent_rows=True))


class _SkrlEnv(Export):
    """All that is the same for one agent and for many. Here every value is a dict by agent."""

    def __init__(self, driver: Driver, roles: dict[str, Role]) -> None:
        self._env = self._unwrapped = driver.env
        self._device = driver.layout.device
        self._attach(driver)
        self._roles, self._count = roles, driver.layout.batch_size.numel()
        self._observation_spaces = {x: _space(role.observation) for x, role in roles.items()}
        self._action_spaces = {x: _space(role.action) for x, role in roles.items()}
        self._state_spaces = {x: _space(role.state) for x, role in roles.items()}
        self._last: TimeStep | None = None  # an ending that is shown until the trainer's reset

    @property
    def num_envs(self) -> int:
        return self._count

    def render(self, *args: Any, **kwargs: Any) -> Any:
        """The first simulation."""
        try:
            return self._pictures(1)[0]
        except InputError as error:  # The trainers draw unasked, which must not end a run.
            warnings.warn(f"Nothing will be drawn. {error}", stacklevel=2)
            self.render_mode = None
            return None

    def _reset(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Only the first call resets: rows do that by themselves, and must not be disturbed."""
        driver, self._last = self._driver, None
        if not driver.started:
            # The key is 0 unless skrl's set_seed was called, and then the env's own seed stays.
            driver.restart(seed=require("skrl", "skrl").config.torch.key or None)
        first, roles = driver.current, self._roles.items()
        observations = {name: _flat(role.observation, first) for name, role in roles}
        return observations, {name: _infos(role, first, first) for name, role in roles}

    @lost_if_interrupted
    def _step(self, given: Mapping[str, Any]) -> list[dict[str, Any]]:
        driver = self._driver
        before = driver.shown(driver.current)
        after, first, _ = driver.step_and_reset_flat(self._actions(given))
        after, results = driver.shown(after), {}
        # With one row, the trainer asks for the next episode itself, so it can be shown the end.
        ends = self._count == 1 and ended_rows(driver.layout.tree, after)
        self._last, shown = (after, after) if ends else (None, first)
        for name, role in self._roles.items():
            infos = _infos(role, shown, before)
            if role.info:
                last = infos["final_info"] = _own_infos(role, after)
                # These are about the step, and not about what is shown next.
                infos.update({key: last[key] for key in (FAULTED, TEAM_REWARD) if key in last})
            infos["final_obs"] = _flat(role.observation, after)
            infos["final_state"] = _flat(role.state, after)
            reward, terminated, truncated = (
                _column(part, after) for part in (role.reward, role.terminated, role.truncated)
            )
            # An empty place ends on every step, so that nothing is carried into the next life.
            there = _present(role, before)
            results[name] = (
                _flat(role.observation, shown),
                torch.where(there, reward.float(), 0),
                terminated | ~there,
                # It bootstraps wherever this is set, even on a true ending.
                and_not(truncated & there, terminated),
                infos,
            )
        return [dict(zip(results, x, strict=True)) for x in zip(*results.values(), strict=True)]

    def _states(self) -> dict[str, Tensor | None]:
        time_step = self._last or self._driver.current
        return {name: _flat(role.state, time_step) for name, role in self._roles.items()}

    def _actions(self, given: Mapping[str, Any]) -> TimeStep:
        if not isinstance(given, Mapping) or given.keys() != self._roles.keys():
            got = list(given) if isinstance(given, Mapping) else type(given).__name__
            raise InputError(f"Actions are a dict for the agents {list(self._roles)}; got {got}.")
        actions = self._driver.idle_actions()
        for name, role in self._roles.items():
            source = f"For {name!r}, " * (len(self._roles) > 1)
            action = _unflattened(role.action, given[name], self._count, source)
            for part, values in role.action.actions(action, (self._count,), source).items():
                part.write(actions, values, slice(None))
        return actions


class SkrlEnv(_SkrlEnv):
    """A marl_envs env for skrl's single-agent algorithms."""

    num_agents = 1

    def __init__(self, driver: Driver) -> None:
        super().__init__(driver, {"": Role(driver.layout)})

    @property
    def observation_space(self) -> Any:
        return self._observation_spaces[""]

    @property
    def action_space(self) -> Any:
        return self._action_spaces[""]

    @property
    def state_space(self) -> Any:
        return self._state_spaces[""]

    def reset(self) -> tuple[Any, ...]:
        return tuple(values[""] for values in self._reset())

    def step(self, actions: Tensor) -> tuple[Any, ...]:
        return tuple(values[""] for values in self._step({"": actions}))

    def state(self) -> Tensor | None:
        return self._states()[""]


class SkrlMultiAgentEnv(_SkrlEnv):
    """A marl_envs env for skrl's multi-agent algorithms."""

    def __init__(self, driver: Driver) -> None:
        super().__init__(driver, roles_by_name(driver.layout))

    @property
    def possible_agents(self) -> list[str]:
        return list(self._roles)

    @property
    def agents(self) -> list[str]:
        return [] if self._last else list(self._roles)

    @property
    def num_agents(self) -> int:
        return len(self._roles)

    max_num_agents = num_agents

    @property
    def observation_spaces(self) -> dict[str, Any]:
        return self._observation_spaces

    @property
    def action_spaces(self) -> dict[str, Any]:
        return self._action_spaces

    @property
    def state_spaces(self) -> dict[str, Any]:
        return self._state_spaces

    def reset(self) -> tuple[Any, ...]:
        return self._reset()

    def step(self, actions: Mapping[str, Tensor]) -> tuple[Any, ...]:
        return tuple(self._step(actions))

    def state(self) -> dict[str, Tensor | None]:
        return self._states()


def _space(value: Value) -> Any:
    def known_to_skrl(space: Any) -> Any:
        """It has no MultiBinary, and counts a MultiDiscrete's first dimension only."""
        kinds = spaces()
        if isinstance(space, kinds.MultiBinary):
            return kinds.MultiDiscrete(np.full(math.prod(space.shape), 2))
        is_choices = isinstance(space, kinds.MultiDiscrete)
        return kinds.MultiDiscrete(space.nvec.ravel()) if is_choices else space

    return value.make_space(known_to_skrl) if value else None


def _flat(value: Value, time_step: TimeStep) -> Tensor | None:
    """A new `(rows, size)` tensor, with the parts in skrl's order."""
    tensors = [value.parts[at].tensor(time_step) for at in sorted(value.parts)]
    return torch.cat([x.reshape(len(x), -1).float() for x in tensors], 1) if tensors else None


def _unflattened(value: Value, action: Any, count: int, source: str) -> Any:
    shapes = {at: value.parts[at].space.shape for at in sorted(value.parts)}
    sizes = [math.prod(shape) for shape in shapes.values()]
    flat = torch.as_tensor(action)
    form = torch.Size((count, sum(sizes))), flat.dtype, flat.device
    pieces = torch.split(conform(flat, (ACTION,), form, InputError, source), sizes, 1)
    return nested((at, x.reshape(count, *shapes[at])) for at, x in zip(shapes, pieces, strict=True))


def _column(part: Column, time_step: TimeStep) -> Tensor:
    return part.tensor(time_step).reshape(-1, 1)


def _present(role: Role, time_step: TimeStep) -> Tensor:
    running = ~_column(role.done, time_step)
    return running if role.alive is None else running & _column(role.alive, time_step)


def _own_infos(role: Role, time_step: TimeStep) -> dict[str, Any]:
    infos: dict[str, Any] = role.info.map(lambda part: part.tensor(time_step).clone())
    if role.acting is not None:
        infos[ACTING].masked_fill_(~align(_present(role, time_step), infos[ACTING].shape), False)
    return infos


def _infos(role: Role, time_step: TimeStep, before: TimeStep) -> dict[str, Any]:
    infos = _own_infos(role, time_step)
    if role.mask:
        infos[ACTION_MASK] = role.mask.map(lambda part: part.tensor(time_step).clone())
    if role.may_be_absent:
        infos[ABSENT] = ~_present(role, before)
    return infos
