"""What an author declares, and the layout that follows from it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import torch
from torchrl.data import Composite, TensorSpec, Unbounded

from marl_envs.core import keys
from marl_envs.core.errors import InputError, suggest
from marl_envs.core.keys import ROOT, Key, as_key, is_under, nested_key, show, whole_number
from marl_envs.core.layout import Layout, Specs, flag_spec, flag_specs
from marl_envs.core.masks import Level
from marl_envs.env.sampling import mask_key, mask_shape
from marl_envs.env.specs import SpecReader

SPAWN = "spawn"  # the flag with which `on_step` asks for new lives
_RESERVED = (*keys.FLAGS, keys.STATE, keys.NEXT, keys.REWARD, keys.ACTION, "collector", "mask")


@dataclass(frozen=True)
class Group:
    """`n` agents that are stepped as one tensor, declared with one agent's specs.

    A spec may be a dict of specs. A list of `n` specs gives each agent its own.

    Args:
        n: the most agents that the group has at once.
        observation: what one agent sees.
        action: what one agent does.
        names: the agents' names in `env.group_map`; by default `red_0`, `red_1` and so on.
        info: further values per agent, which are not meant for the policy.
        respawn: dead agents start a new life, at once or when `on_step` says "spawn".
        joins_late: agents may be absent at the start, and enter when `on_step` says "spawn".
        takes_turns: `observe` gives "acting", and the other agents' actions are ignored.
        action_mask: `observe` gives the legal choices of the action, or of the parts named.
        reward: the spec of one agent's reward, if that is a vector of objectives.
        rewards_after_death: dead agents keep what `on_step` pays them, such as a team's reward.
    """

    n: int
    observation: Any
    action: Any
    _: KW_ONLY
    names: Sequence[str] | None = None
    info: Any = None
    respawn: bool = False
    joins_late: bool = False
    takes_turns: bool = False
    action_mask: bool | Sequence[str] = False
    reward: Any = None
    rewards_after_death: bool = False

    def __post_init__(self) -> None:
        whole_number("A group's n", self.n, 1)
        if self.names is not None and not len(set(self.names)) == len(self.names) == self.n:
            raise InputError(f"A group of {self.n} needs {self.n} different names: {self.names}.")


class Root(NamedTuple):
    """The specs of what belongs to a whole row. Each may be None."""

    state: Any
    reward: Any
    info: Any


def read_groups(groups: Any) -> dict[Key, Group]:
    if not isinstance(groups, Mapping) or not groups:
        raise InputError("groups must be a dict of at least one name and its Group.")
    paths = {as_key(name): group for name, group in groups.items()}
    for path, group in paths.items():
        if not isinstance(group, Group):
            raise InputError(f"{show(path)} must be a Group; got {type(group).__name__}.")
        if any(name in _RESERVED or str(name).startswith("_") for name in path):
            raise InputError(f"{show(path)} is a key of the env's data; rename the group.")
        if any(is_under(path, other) for other in paths if other != path):
            raise InputError(f"The group {show(path)} lies inside another group; rename one.")
    return paths


def layout_of(
    groups: dict[Key, Group], root: Root, batch_size: torch.Size, device: torch.device
) -> Layout:
    reader = SpecReader(batch_size)

    def declare(spec: Any, path: Key, size: Sequence[int]) -> Specs:
        spec = _as_spec(spec, path, device)
        return reader.read(spec.expand(torch.Size((*size, *spec.shape))), path)

    def per_agent(spec: Any, path: Key, name: str) -> Specs:
        size = reader.nodes[path]
        if not isinstance(spec, list | tuple):
            return declare(spec, (*path, name), size)
        if len(spec) != size[-1]:
            raise InputError(
                f"{show((*path, name))} lists {len(spec)} specs for {size[-1]} agents."
            )
        if len({type(own) for own in spec}) > 1:
            kinds = " and ".join(sorted({type(own).__name__ for own in spec}))
            raise InputError(
                f"{show((*path, name))} mixes {kinds}, which TorchRL can't stack. Use one kind of "
                "spec, or put these agents in groups of their own."
            )
        reader.agent_dims[path] = len(batch_size)
        reader.nodes.update({(*path, index): batch_size for index in range(len(spec))})
        specs = [declare(own, (*path, i, name), batch_size) for i, own in enumerate(spec)]
        _require_stackable(specs, path)
        return {key: leaf for own in specs for key, leaf in own.items()}

    observations = {} if root.state is None else declare(root.state, (keys.STATE,), batch_size)
    if root.info is not None:
        if any(path[0] == keys.INFO for path in groups):
            raise InputError("With info=, 'info' is a key of the env's data; rename the group.")
        observations.update(declare(root.info, (keys.INFO,), batch_size))
    flags = flag_specs(ROOT, (*batch_size, 1), device)
    rewards: Specs = {}
    actions: Specs = {}
    for path, group in groups.items():
        reader.nodes.update({path[:end]: batch_size for end in range(1, len(path))})
        reader.nodes[path] = torch.Size((*batch_size, group.n))
        shape = (*batch_size, group.n, 1)
        own_actions = per_agent(group.action, path, keys.ACTION)
        actions.update(own_actions)
        observations.update(per_agent(group.observation, path, keys.OBSERVATION))
        if group.info is not None:
            observations.update(per_agent(group.info, path, keys.INFO))
        for key in _masked_actions(group, path, own_actions):
            size = mask_shape(actions[key], len(batch_size) + 1)
            observations[mask_key(key)] = flag_spec(size or (), device)
            reader.nodes.update({mask_key(key[:n]): reader.nodes[key[:n]] for n in range(len(key))})
        present = [keys.ALIVE]
        present += [keys.SPAWNING] * (group.respawn or group.joins_late)
        present += [keys.ACTING] * group.takes_turns
        observations.update({(*path, name): flag_spec(shape, device) for name in present})
        flags.update(flag_specs(path, shape, device))
        rewards[(*path, keys.REWARD)] = _reward_spec(group.reward, path, shape[:-1], device)
    if root.reward is not None:
        rewards[(keys.REWARD,)] = _reward_spec(root.reward, ROOT, batch_size, device)
    return Layout(
        batch_size=batch_size,
        device=device,
        nodes=reader.nodes,
        observations=observations,
        flags=flags,
        rewards=rewards,
        actions=actions,
        agent_dims=reader.agent_dims,
        group_map={
            nested_key(path): list(group.names or (f"{path[-1]}_{i}" for i in range(group.n)))
            for path, group in groups.items()
        },
        spawning=frozenset(path for path, x in groups.items() if x.respawn or x.joins_late),
        rewards_after_death=frozenset(path for path, x in groups.items() if x.rewards_after_death),
    )


def _require_stackable(agents: list[Specs], group: Key) -> None:
    first: Specs = {}
    for key, spec in (item for own in agents for item in own.items()):
        other = first.setdefault(name := (*group, *key[len(group) + 1 :]), spec)
        if (spec.ndim, spec.dtype) != (other.ndim, other.dtype):
            raise InputError(
                f"The agents' {show(name)} differ in dtype or in their number of dimensions, which "
                "TorchRL can't stack. Make those alike, or put the agents in groups of their own."
            )


def _reward_spec(spec: Any, path: Key, size: Sequence[int], device: torch.device) -> TensorSpec:
    """Unbounded floats, since rewards are zeroed, scaled and summed on their way out."""
    if spec is None:
        return Unbounded(torch.Size((*size, 1)), device=device)
    is_one_spec = isinstance(spec, TensorSpec) and not isinstance(spec, Composite)
    if not is_one_spec or len(spec.shape) > 1 or not spec.shape.numel():
        got = f"the shape {tuple(spec.shape)}" if is_one_spec else type(spec).__name__
        raise InputError(
            f"{show((*path, keys.REWARD))} needs one spec: Unbounded(1) for a number, or "
            f"Unbounded(k) for k objectives; got {got}."
        )
    dtype = spec.dtype if spec.dtype is not None and spec.dtype.is_floating_point else None
    return Unbounded(torch.Size((*size, spec.shape.numel())), dtype=dtype, device=device)


def _as_spec(spec: Any, path: Key, device: torch.device) -> TensorSpec:
    """Leaves are moved one by one, since `Composite.to` fails on a key named "self"."""
    if type(spec) is Composite or (isinstance(spec, Mapping) and not isinstance(spec, TensorSpec)):
        for name in {"shape", "device"}.intersection(spec.keys()):
            raise InputError(f"A TorchRL spec can't have {show((*path, name))}; rename it.")
        parts = {
            name: _as_spec(x, (*path, name), device) for name, x in spec.items() if x is not None
        }
        return Composite(parts, shape=getattr(spec, "shape", ()), device=device)
    if not isinstance(spec, TensorSpec):
        raise InputError(
            f"{show(path)} needs a spec from torchrl.data, such as Unbounded(4) or "
            f"Categorical(5), or a dict of them; got {type(spec).__name__}."
        )
    return spec.to(device)


def _masked_actions(group: Group, path: Key, actions: Specs) -> list[Key]:
    discrete = [key for key, spec in actions.items() if mask_shape(spec) is not None]
    if isinstance(group.action_mask, bool):
        if group.action_mask and not discrete:
            raise InputError(f"{show(path)} has action_mask=True, but no discrete action.")
        return discrete if group.action_mask else []
    parts = [group.action_mask] if isinstance(group.action_mask, str) else group.action_mask
    names = [str(key[-1]) for key in discrete]
    for part in parts:
        if part not in names:
            raise InputError(
                f"{show(path)} has no discrete action {part!r}. {suggest(part, names)}"
            )
    return [key for key in discrete if key[-1] in parts]


def deciding_groups(layout: Layout, ends_when: Any) -> list[Level]:
    """The groups whose agents' endings end the episode."""
    groups = {level.path: level for level in layout.tree.below}
    if ends_when in (None, "all", "any"):
        return list(groups.values())
    if as_key(ends_when) not in groups:
        choices = ["all", "any", *(str(nested_key(path)) for path in groups)]
        raise InputError(f"Unknown ends_when {ends_when!r}. {suggest(ends_when, choices)}")
    return [groups[as_key(ends_when)]]
