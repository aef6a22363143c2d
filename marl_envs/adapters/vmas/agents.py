"""VMAS's lists by agent, as groups."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torchrl.data import (
    Bounded,
    Categorical,
    Composite,
    MultiCategorical,
    MultiOneHot,
    OneHot,
    TensorSpec,
    Unbounded,
)
from torchrl.envs import MarlGroupMapType

from marl_envs.adapters.base import cloned
from marl_envs.core.errors import InputError
from marl_envs.core.keys import ACTION, ALIVE, OBSERVATION, REWARD, ROOT, TimeStep
from marl_envs.core.layout import Layout, Specs, flag_spec, flag_specs
from marl_envs.env.specs import SpecReader


def group_agents(names: list[str], group_map: Any) -> dict[str, list[str]]:
    """By default as TorchRL does: "red_0" joins "red", unless a name doesn't end in a number."""
    if isinstance(group_map, MarlGroupMapType):
        group_map = group_map.get_group_map(names)
    if group_map is not None:
        members = group_map.values() if isinstance(group_map, Mapping) else [[]]
        if not all(members) or sorted(x for group in members for x in group) != sorted(names):
            raise InputError(f"group_map must put each of {names} in one group; got {group_map}.")
        return {group: list(agents) for group, agents in group_map.items()}
    groups: dict[str, list[str]] = {}
    for name in names:
        group, separator, number = name.rpartition("_")
        if not (separator and number.isdigit()):
            return {"agents": list(names)}
        groups.setdefault(group, []).append(name)
    return {"agents": list(names)} if list(groups) == ["agent"] else groups


class Agents:
    """The layout of a VMAS env, and the way between it and VMAS's lists."""

    def __init__(self, simulator: Any, group_map: Any, one_hot: bool) -> None:
        names = [agent.name for agent in simulator.agents]
        groups = group_agents(names, group_map)
        self._members = {group: [names.index(x) for x in own] for group, own in groups.items()}
        spaces = [simulator.get_agent_action_space(agent) for agent in simulator.agents]
        # For each agent whose action is one-hot, the number of choices in each part of it.
        self._choices = [_choices(space) if one_hot else [] for space in spaces]
        size, device = torch.Size([simulator.num_envs]), simulator.world.device
        seen = self._per_agent(*sense(simulator.scenario))
        reader = SpecReader(size)
        self._sensed: Specs = {}
        actions: Specs = {}
        rewards: Specs = {}
        alive: Specs = {}
        flags = flag_specs(ROOT, (*size, 1), device)
        for group, members in self._members.items():
            path, shape = (group,), torch.Size((*size, len(members), 1))
            specs = [_action_spec(spaces[i], device, one_hot) for i in members]
            own = [Composite({ACTION: spec}).expand(size) for spec in specs]
            actions.update(reader.read_agents(own, 1, path))
            self._sensed.update(
                reader.read_agents([_spec(seen[i], size) for i in members], 1, path)
            )
            rewards[(group, REWARD)] = Unbounded(shape, device=device)
            alive[(group, ALIVE)] = flag_spec(shape, device)
            flags.update(flag_specs(path, shape, device))
        self.layout = Layout(
            batch_size=size,
            device=device,
            nodes=reader.nodes,
            observations={key: x.to(device) for key, x in {**self._sensed, **alive}.items()},
            flags=flags,
            rewards=rewards,
            actions=actions,
            agent_dims=reader.agent_dims,
            group_map=groups,
            whole_rows_only=frozenset((group,) for group in groups),
            bounded=frozenset(() if simulator.clamp_action else actions),
        )

    def observations(self, observations: Sequence[Any], infos: Sequence[Any]) -> TimeStep:
        """New tensors, which the scenario doesn't hold."""
        seen, time_step = self._per_agent(observations, infos), {}
        for key, spec in self._sensed.items():
            members = self._members[str(key[0])]
            if isinstance(key[1], int):
                value = _at(seen[members[key[1]]], key[2:]).clone()
            else:
                value = torch.stack([_at(seen[index], key[1:]) for index in members], 1)
            time_step[key] = value.reshape(spec.shape).to(spec.dtype)
        return time_step

    def rewards(self, rewards: Sequence[Tensor]) -> TimeStep:
        return {
            (group, REWARD): torch.stack([rewards[i].reshape(-1, 1).float() for i in members], 1)
            for group, members in self._members.items()
        }

    def actions(self, inputs: TimeStep) -> list[Tensor]:
        actions = {}
        for group, members in self._members.items():
            dense = inputs.get((group, ACTION))
            for place, index in enumerate(members):
                own = inputs[(group, place, ACTION)] if dense is None else dense[:, place]
                if choices := self._choices[index]:
                    own = torch.stack([x.argmax(-1) for x in torch.split(own, choices, -1)], -1)
                actions[index] = own.reshape(len(own), -1)
        return [actions[index] for index in range(len(actions))]

    @staticmethod
    def _per_agent(observations: Sequence[Any], infos: Sequence[Any]) -> list[dict[str, Any]]:
        return [
            {OBSERVATION: observation, **({"info": info} if info else {})}
            for observation, info in zip(observations, infos, strict=True)
        ]


def sense(scenario: Any) -> tuple[list[Any], list[Any]]:
    """Observations and infos, with no call to `reward()`, which changes state."""
    agents = scenario.world.policy_agents
    observations = [cloned(scenario.observation(agent)) for agent in agents]
    return observations, [cloned(scenario.info(agent)) for agent in agents]


def _at(value: Any, names: Sequence[Any]) -> Any:
    for name in names:
        value = value[name]
    return value


def _spec(value: Any, size: torch.Size) -> TensorSpec:
    if isinstance(value, Tensor):
        return Unbounded(torch.Size((*size, *(value.shape[1:] or (1,)))), dtype=torch.float32)
    return Composite({name: _spec(part, size) for name, part in value.items()}, shape=size)


def _choices(space: Any) -> list[int]:
    if hasattr(space, "nvec"):
        return [int(count) for count in space.nvec]
    return [int(space.n)] if hasattr(space, "n") else []


def _action_spec(space: Any, device: torch.device, one_hot: bool) -> TensorSpec:
    if hasattr(space, "nvec"):
        kind = MultiOneHot if one_hot else MultiCategorical
        return kind(_choices(space), device=device, dtype=torch.int64)
    if hasattr(space, "n"):
        return (OneHot if one_hot else Categorical)(int(space.n), device=device, dtype=torch.int64)
    low, high = torch.tensor(space.low), torch.tensor(space.high)
    return Bounded(low, high, low.shape, dtype=torch.float32, device=device)
