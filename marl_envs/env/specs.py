"""Conversion between a `Layout` and TorchRL's nested specs."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, cast

import torch
from tensordict import TensorDictBase, is_tensorclass
from torchrl.data import Bounded, Composite, StackedComposite, TensorSpec

from marl_envs.core import internals
from marl_envs.core.errors import InputError
from marl_envs.core.keys import FLAGS, ROOT, Key, is_under, nested_key, show
from marl_envs.core.layout import Layout, Specs, flag_specs


class UnfitError(InputError):
    """An env that no `Layout` describes. Its arguments are the reason, and what to do about it."""

    def __str__(self) -> str:
        return ". ".join(self.args)


class SpecReader:
    """Flattens nested specs, and gathers the nested TensorDicts that they imply."""

    def __init__(self, batch_size: torch.Size) -> None:
        self.nodes: dict[Key, torch.Size] = {ROOT: batch_size}
        self.agent_dims: dict[Key, int] = {}
        self.classes: dict[Key, type] = {}

    def read(self, spec: TensorSpec | None, path: Key = ROOT) -> Specs:
        if spec is None:
            return {}
        if isinstance(spec, StackedComposite):
            return self.read_agents(internals.stacked_specs(spec), spec.dim, path)
        if not isinstance(spec, Composite):
            if -1 in spec.shape:
                raise UnfitError(
                    f"{show(path)} has the changing shape {tuple(spec.shape)}",
                    "Pad it to a fixed shape, or use TorchRL's SerialEnv or ParallelEnv.",
                )
            return {path: spec}
        self._add_node(path, spec.shape)
        if path and spec.data_cls is not None and is_tensorclass(spec.data_cls):
            self.classes[path] = spec.data_cls
        leaves: Specs = {}
        for name, child in spec.items():
            leaves.update(self.read(child, (*path, name)))
        return leaves

    def read_agents(self, agents: Sequence[Composite], dim: int, path: Key) -> Specs:
        """One group from its agents' specs. What all of them share stays one dense tensor."""
        if dim < len(self.nodes[ROOT]):
            raise UnfitError(
                f"The specs of {show(path) if path else 'the env'} differ from row to row",
                "Pad the rows to one form, or batch them apart.",
            )

        def with_agents(shape: Sequence[int]) -> torch.Size:
            return torch.Size((*shape[:dim], len(agents), *shape[dim:]))

        self._add_node(path, with_agents(agents[0].shape))
        readers = [SpecReader(agent.shape) for agent in agents]
        own = [reader.read(agent) for reader, agent in zip(readers, agents, strict=True)]
        shared = {k: spec for k, spec in own[0].items() if all(x.get(k) == spec for x in own)}
        leaves: Specs = {}
        for key, spec in shared.items():
            leaves[(*path, *key)] = spec.unsqueeze(dim).expand(with_agents(spec.shape))
            for end in range(1, len(key)):
                self._add_node((*path, *key[:end]), with_agents(readers[0].nodes[key[:end]]))
        for index, specs in enumerate(own):
            leaves.update({(*path, index, *k): x for k, x in specs.items() if k not in shared})
        if any(len(specs) > len(shared) for specs in own):
            self.agent_dims[path] = dim
            for index, reader in enumerate(readers):
                for node, size in reader.nodes.items():
                    self._add_node((*path, index, *node), size)
                self.agent_dims.update(
                    {(*path, index, *node): at for node, at in reader.agent_dims.items()}
                )
        return leaves

    def _add_node(self, path: Key, size: torch.Size) -> None:
        # Hand-written specs often give a group its agent dimension in only some of the specs.
        if path and (path not in self.nodes or len(size) > len(self.nodes[path])):
            outer = size if isinstance(path[-1], int) else self.nodes.get(path[:-1], size)
            self.nodes[path] = max(size, outer, key=len)


def read_layout(
    input_spec: Composite, output_spec: Composite, batch_size: torch.Size, device: Any
) -> Layout:
    """The layout of a TorchRL env with these specs."""
    reader = SpecReader(batch_size)
    observations = reader.read(output_spec["full_observation_spec"])
    rewards = reader.read(output_spec["full_reward_spec"])
    signals = reader.read(output_spec["full_done_spec"])
    actions = reader.read(input_spec["full_action_spec"])
    states = reader.read(input_spec["full_state_spec"])
    every = {**observations, **rewards, **signals, **actions, **states}
    device = torch.device(device or next((x.device for x in every.values() if x.device), "cpu"))

    shapes = {key[:-1]: spec.shape for key, spec in signals.items() if key[-1] in FLAGS}
    # Our own envs declare agents' flags beside the observations.
    for path in reader.nodes:
        found = [observations.get((*path, name)) for name in FLAGS]
        if all(spec is not None and spec.dtype == torch.bool for spec in found):
            shapes[path] = observations[(*path, FLAGS[0])].shape
    # To TorchRL, any entry of the done spec is a done flag, whatever its name.
    others = {k: x for k, x in signals.items() if k[-1] not in FLAGS and x.dtype == torch.bool}
    for key in sorted(others, key=len):
        if others[key].shape[-1:] == (1,) and not any(is_under(key, path) for path in shapes):
            shapes[key[:-1]] = others[key].shape
    if not shapes:
        raise UnfitError("The env declares no done flag", "Add 'done' to its done_spec.")
    flags: Specs = {}
    for path, shape in shapes.items():
        flags.update(flag_specs(path, shape, device))

    nodes = reader.nodes
    for key, spec in every.items():
        own = [at + 1 for at, part in enumerate(key) if isinstance(part, int)]
        for end in range(max(own, default=1), len(key)):
            while spec.shape[: len(nodes[key[:end]])] != nodes[key[:end]]:
                nodes[key[:end]] = nodes[key[:end]][:-1]

    _find_agent_dimensions(nodes, every, rewards | flags)

    def on_device(specs: Specs) -> Specs:
        return {key: spec.to(device) for key, spec in specs.items() if key not in flags}

    return Layout(
        batch_size=batch_size,
        device=device,
        nodes=nodes,
        # State that the env hands to itself travels with the observations.
        observations=on_device(
            {**{k: x for k, x in states.items() if k not in rewards}, **observations, **signals}
        ),
        flags=flags,
        rewards=on_device(rewards),
        actions=on_device(actions),
        states=on_device(states),
        agent_dims=reader.agent_dims,
        signals=frozenset(others),
        classes=reader.classes,
        foreign=True,
    )


def _find_agent_dimensions(nodes: dict[Key, torch.Size], every: Specs, per_agent: Specs) -> None:
    """A group whose spec leaves the agent dimension out shows it in its rewards or flags."""
    for key, spec in per_agent.items():
        path, size = key[:-1], spec.shape[:-1]
        under = [own.shape for name, own in every.items() if is_under(name, path)]
        wider = path and spec.shape[-1:] == (1,) and len(size) > len(nodes[path])
        if wider and all(shape[: len(size)] == size for shape in under):
            nodes.update({p: max(x, size, key=len) for p, x in nodes.items() if is_under(p, path)})


def top_signals(layout: Layout) -> list[Key]:
    """The done keys of other names that belong to a top level, and are shaped as its flags."""
    owners = ((key, layout.tree.owner(key)) for key in layout.observations if key in layout.signals)
    return [
        key
        for key, level in owners
        if level is not None and level.parent is None
        if layout.observations[key].shape == level.shape
    ]


def output_spec(layout: Layout) -> Composite:
    """TorchRL starts a new trajectory at any done key, so only the top levels' flags are such."""
    endings = {key: layout.flags[key] for top in layout.tree.tops for key in top.flags}
    endings.update({key: layout.observations[key] for key in top_signals(layout)})
    observed = {key: spec for key, spec in layout.observed.items() if key not in endings}
    return Composite(
        full_observation_spec=nest(layout, observed),
        full_done_spec=nest(layout, endings),
        full_reward_spec=nest(layout, layout.rewards),
        shape=layout.batch_size,
        device=layout.device,
    )


def input_spec(layout: Layout) -> Composite:
    return Composite(
        full_action_spec=nest(layout, layout.actions),
        full_state_spec=nest(layout, layout.states),
        shape=layout.batch_size,
        device=layout.device,
    )


def nest(layout: Layout, specs: Specs, path: Key = ROOT) -> TensorSpec:
    """Flat specs as one nested spec."""
    if path in specs:
        return specs[path].clone()
    under = {key: spec for key, spec in specs.items() if is_under(key, path)}
    names = dict.fromkeys(key[len(path)] for key in under)
    kind = layout.classes.get(path)
    size = layout.nodes[path]
    own = {name: nest(layout, under, (*path, name)) for name in names if isinstance(name, str)}
    bounded = {
        name: spec
        for name, spec in own.items()
        if isinstance(spec, Bounded)
        and (spec.device, spec.shape[: len(size)]) == (layout.device, size)
    }
    dense = Composite(
        {**own, **dict.fromkeys(bounded)},
        shape=size,
        device=layout.device,
        data_cls=kind if kind is not None and _has_fields(kind, names) else None,
    )
    for name, spec in bounded.items():
        internals.set_bounded(dense, name, spec)
    if not any(isinstance(name, int) for name in names):
        return dense
    dim = layout.agent_dims[path]
    agents = [agent.clone() for agent in dense.unbind(dim)]
    for index, agent in enumerate(agents):
        agent.update(nest(layout, under, (*path, index)))
    return StackedComposite(*agents, dim=dim)


def as_tensorclasses(data: TensorDictBase, classes: dict[Key, type]) -> TensorDictBase:
    """`data`, with each nested TensorDict as the class that its spec names."""
    for path in sorted(classes, key=len, reverse=True):
        node, kind = data.get(path, None), cast(Any, classes[path])
        # A transform may have added an entry for which the class has no field.
        if isinstance(node, TensorDictBase) and _has_fields(kind, node.keys()):
            data.set(path, kind.from_tensordict(node))
    return data


def _has_fields(kind: type, names: Iterable[Any]) -> bool:
    return {field.name for field in dataclasses.fields(kind)}.issuperset(names)


def groups_of(layout: Layout) -> list[Key]:
    """The places that hold agents: those with actions of their own, beside flags or a dimension."""
    groups: dict[Key, None] = {}
    for key in layout.actions:
        paths = [key[:end] for end in range(1, len(key))]
        flagged = [path for path in paths if path in layout.tree.levels]
        batched = [path for path in paths if len(layout.nodes[path]) > len(layout.batch_size)]
        if flagged or batched:
            groups[flagged[-1] if flagged else batched[0]] = None
    return list(groups)


def distinct_names(names: dict[Key, list[str]]) -> list[str]:
    """All groups' agents in order. A name that two groups use gets the group's in front."""
    uses = Counter(name for own in names.values() for name in own)
    return [
        name if uses[name] == 1 else "/".join(map(str, (*path, name)))
        for path, own in names.items()
        for name in own
    ]


def default_group_map(layout: Layout) -> dict[Any, list[str]]:
    rank = len(layout.batch_size)
    return {
        nested_key(path): [f"{path[-1]}_{i}" for i in range(layout.nodes[path][rank:].numel())]
        if len(layout.nodes[path]) > rank
        else [str(path[-1])]
        for path in groups_of(layout)
    }
