"""The layout of a simulator whose agents each have specs of their own."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torchrl.data import Composite, Unbounded

from marl_envs.adapters.base import batched
from marl_envs.adapters.vmas.agents import group_agents
from marl_envs.core.errors import InputError
from marl_envs.core.keys import (
    ACTING,
    ALIVE,
    FLAGS,
    NEXT,
    REWARD,
    ROOT,
    STATE,
    Key,
    nested_key,
    show,
)
from marl_envs.core.layout import Layout, Specs, flag_spec, flag_specs
from marl_envs.env.specs import SpecReader

Groups = dict[str, list[str]]


def groups_by_name(names: list[str], group_map: Any) -> Groups:
    """By default as TorchRL groups PettingZoo's agents: "red_0" joins "red", "boss" is alone."""
    groups: Groups = {}
    if group_map is not None:
        groups = group_agents(names, group_map)
    for name in names if group_map is None else ():
        group, _, number = name.rpartition("_")
        groups.setdefault((group or "agents") if number.isdigit() else name, []).append(name)
    for group in groups:
        if not isinstance(group, str) or group in (*FLAGS, NEXT, STATE):
            raise InputError(f"A group can't be named {group!r}. Pass a group_map that renames it.")
    return groups


def group_layout(
    size: torch.Size,
    device: torch.device,
    groups: Groups,
    observed: Mapping[str, Specs],
    actions: Mapping[str, Specs],
    shared: Specs,
    turn_based: bool = False,
    births_in_step: bool = False,
    objectives: Mapping[str, int] | None = None,
) -> Layout:
    """`observed` and `actions` are by agent, `shared` is at the root; all are for one row.

    `objectives` has the length of each agent's reward, which is 1 by default.
    """
    reader = SpecReader(size)
    reader.nodes.update({key[:end]: size for key in shared for end in range(len(key))})

    def read(specs: Mapping[str, Specs], group: str) -> Specs:
        _require_stackable(group, {name: specs[name] for name in groups[group]})
        own = [Composite({nested_key(k): x for k, x in specs[a].items()}) for a in groups[group]]
        found = reader.read_agents([x.expand(size) for x in own], len(size), (group,))
        return {key: spec.to(device) for key, spec in found.items()}

    observations, flags = batched(shared, size, device), flag_specs(ROOT, (*size, 1), device)
    rewards: Specs = {}
    inputs: Specs = {}
    for group, names in groups.items():
        shape = torch.Size((*size, len(names), 1))
        observations.update(read(observed, group))
        for name in (ALIVE, ACTING) if turn_based else (ALIVE,):
            observations[group, name] = flag_spec(shape, device)
        inputs.update(read(actions, group))
        lengths = {name: objectives[name] if objectives else 1 for name in names}
        if len(set(lengths.values())) > 1:
            raise InputError(
                f"In the group {group!r}, the rewards have the lengths {lengths}. Pass a group_map "
                "that puts unlike agents in different groups."
            )
        paid = torch.Size((*size, len(names), lengths[names[0]]))
        rewards[group, REWARD] = Unbounded(paid, dtype=torch.float32, device=device)
        flags.update(flag_specs((group,), shape, device))
    return Layout(
        batch_size=size,
        device=device,
        nodes=reader.nodes,
        observations=observations,
        flags=flags,
        rewards=rewards,
        actions=inputs,
        agent_dims=reader.agent_dims,
        group_map=groups,
        whole_rows_only=frozenset((group,) for group in groups),
        births_in_step=births_in_step,
    )


def slot(specs: Specs, group: str, place: int, key: Key) -> tuple[Key, Any]:
    """Where an agent's value is: a key, and the index that follows the row's."""
    return ((group, *key), place) if (group, *key) in specs else ((group, place, *key), ...)


def _require_stackable(group: str, agents: Mapping[str, Specs]) -> None:
    """Agents of a group may differ in sizes and bounds. TorchRL can't stack other differences."""
    kinds: dict[Key, tuple[str, str]] = {}
    for name, specs in agents.items():
        for key, spec in specs.items():
            kind = f"{type(spec).__name__} of {spec.dtype} in {spec.ndim} dimensions"
            found = [(key[:end], "nested") for end in range(1, len(key))] + [(key, kind)]
            for path, own in found:
                first, theirs = kinds.setdefault(path, (name, own))
                if own != theirs:
                    raise InputError(
                        f"In the group {group!r}, {show(path)} is {theirs} for {first!r} and {own} "
                        f"for {name!r}. Pass a group_map that puts them in different groups."
                    )
