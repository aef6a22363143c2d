"""An env's keys and shapes, worked out once."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor
from torchrl.data import Bounded, Categorical, NonTensor, TensorSpec, Unbounded

from marl_envs.core.errors import InputError
from marl_envs.core.keys import ALIVE, DEAD, DONE, FLAGS, NEXT, Key, TimeStep, show
from marl_envs.core.lazy import cached_property
from marl_envs.core.masks import DoneTree, Level
from marl_envs.core.rules import Flag, lives_on
from marl_envs.core.state import NotState

Specs = dict[Key, TensorSpec]
Agents = dict[str, list[str]]


def flag_spec(shape: Sequence[int], device: torch.device) -> TensorSpec:
    return Categorical(2, shape=torch.Size(shape), dtype=torch.bool, device=device)


def flag_specs(path: Key, shape: Sequence[int], device: torch.device) -> Specs:
    return {(*path, name): flag_spec(shape, device) for name in FLAGS}


@dataclass(frozen=True)
class Layout(NotState):
    """Flat specs, each with the batch dimensions, and what the env can do."""

    batch_size: torch.Size
    device: torch.device
    nodes: dict[Key, torch.Size]  # the batch size of each nested TensorDict, the root included
    observations: Specs
    flags: Specs  # all three, at every level
    rewards: Specs
    actions: Specs
    states: Specs = field(default_factory=dict)  # optional inputs: TorchRL's `state_spec`
    agent_dims: dict[Key, int] = field(default_factory=dict)  # groups of unlike agents
    group_map: dict[str, list[str]] = field(default_factory=dict)
    options: dict[str, tuple[torch.Size, torch.dtype]] = field(default_factory=dict)  # per row
    any_options: bool = False  # an outside simulator takes them all, as arrays of objects
    whole_rows_only: frozenset[Key] = frozenset()  # levels that can't be reset alone
    spawning: frozenset[Key] = frozenset()  # levels that start lives within an episode
    rewards_after_death: frozenset[Key] = frozenset()  # levels whose dead are paid
    unpaid_dead: tuple[int, ...] = ()  # but for the agents in these places of a padded group
    padded_infos: tuple[tuple[Key, bytes], ...] = ()  # with a byte for each element: 0 is padding
    bounded: frozenset[Key] = frozenset()  # continuous actions that must keep to their bounds
    signals: frozenset[Key] = frozenset()  # observations that TorchRL code lists as done keys
    classes: dict[Key, type] = field(default_factory=dict)  # of nested data that is a tensorclass
    lost: frozenset[Key] = frozenset()  # keys that a TorchRL transform has renamed or dropped
    regained: frozenset[Key] = frozenset()  # flags that such a transform would have dropped
    foreign: bool = False  # TorchRL code below may read any key of a step's input
    overridden: bool = False  # a subclass's public method below may change any row's values
    births_in_step: bool = False  # agents may come alive with no reset
    can_freeze: bool = True  # known to honour a false `_step` in any row
    can_wait: bool = True  # can step some rows while others have ended by its own flags
    stays_ended: bool = False  # the simulator can't go on after an ending that is cancelled
    seeds_episodes: bool = True  # `seed_episodes` has an effect, unless `rows_interact`
    rows_interact: str = ""  # how the simulator ties its rows together, if it does
    # For trainers that know a single agent, with one reward.
    agents_as_rows: int = 0  # if each row is an agent: how many neighbours share a simulation
    shared_by_rows: frozenset[Key] = frozenset()  # and the entries that are the simulation's
    shown_rewards: frozenset[Key] = frozenset()  # rewards that are listed as observations
    late_deaths: frozenset[Key] = frozenset()  # levels whose "alive" includes their "dead"

    @cached_property
    def tree(self) -> DoneTree:
        shapes = {key[:-1]: spec.shape for key, spec in self.flags.items() if key[-1] == DONE}
        levels = []
        for path, shape in shapes.items():
            above = (path[:end] for end in range(len(path) - 1, -1, -1))
            parent = next((p for p in above if p in shapes), None)
            alive = self.observations.get((*path, ALIVE))
            has_alive = alive is not None and (alive.shape, alive.dtype) == (shape, torch.bool)
            resettable = path not in self.whole_rows_only
            spawns, pays_dead = path in self.spawning, path in self.rewards_after_death
            levels.append(Level(path, shape, parent, has_alive, resettable, spawns, pays_dead))
        return DoneTree(levels, self.batch_size, self.agent_dims)

    @cached_property
    def observed(self) -> Specs:
        """What a reset returns."""
        return {**self.observations, **self.flags}

    @cached_property
    def outputs(self) -> Specs:
        """What a step returns."""
        return {**self.observed, **self.rewards}

    @cached_property
    def optional_inputs(self) -> Specs:
        """State, and the next state that a recurrent policy leaves under "next"."""
        ahead = {(NEXT, *k): spec for k, spec in self.states.items() if k in self.observations}
        return {**self.states, **ahead}

    @cached_property
    def step_mask_spec(self) -> TensorSpec:
        return flag_spec(self.tree.row_shape, self.device)

    @cached_property
    def no_rewards(self) -> TimeStep:
        """Zeros for all that a step pays."""
        shown = {key: x for key, x in self.observations.items() if key in self.shown_rewards}
        return zeros({**self.rewards, **shown})

    def pays_dead(self, level: Level) -> Flag:
        """Whether the dead of `level` are paid: one answer for all, or one for each agent."""
        return self._paid_places.get(level.path, level.rewards_after_death)

    @cached_property
    def _paid_places(self) -> dict[Key, Tensor]:
        padded = [x for x in self.tree.below if x.rewards_after_death and self.unpaid_dead]
        paid = {x.path: [[i not in self.unpaid_dead] for i in range(x.shape[-2])] for x in padded}
        return {path: torch.tensor(own, device=self.device) for path, own in paid.items()}

    def living(self, level: Level, time_step: TimeStep) -> Tensor | None:
        """The agents of `level` that are alive in the simulation; None if the env doesn't say."""
        alive = time_step.get(level.alive) if level.has_alive else None
        dead = time_step.get((*level.path, DEAD)) if level.path in self.late_deaths else None
        return alive if alive is None or dead is None else lives_on(alive, dead)

    def with_meanings_of(self, inner: Layout) -> Layout:
        """This layout, which was read from specs, with what they can't show of the env inside."""
        return replace(
            self,
            rewards_after_death=inner.rewards_after_death,
            unpaid_dead=inner.unpaid_dead,
            padded_infos=inner.padded_infos,
            stays_ended=inner.stays_ended,
            seeds_episodes=inner.seeds_episodes,
            agents_as_rows=inner.agents_as_rows,
            shared_by_rows=inner.shared_by_rows,
            shown_rewards=inner.shown_rewards,
            late_deaths=inner.late_deaths,
        )

    def stacked(self, layouts: Sequence[Layout], device: torch.device) -> Layout:
        """The layout of a batch of `layouts`, which must agree with this one."""
        for index, other in enumerate(layouts):
            self.require_same(other, index)
        count = len(layouts)

        def stack(role: str) -> Specs:
            own = [getattr(layout, role) for layout in layouts]
            return {
                key: _stack(key, [x[key].to(device) for x in own], role == "actions")
                for key in own[0]
            }

        return replace(
            self,
            batch_size=torch.Size((count, *self.batch_size)),
            device=device,
            nodes={path: torch.Size((count, *size)) for path, size in self.nodes.items()},
            observations=stack("observations"),
            flags=stack("flags"),
            rewards=stack("rewards"),
            actions=stack("actions"),
            states=stack("states"),
            agent_dims={path: dim + 1 for path, dim in self.agent_dims.items()},
            whole_rows_only=frozenset().union(*(x.whole_rows_only for x in layouts)),
            bounded=frozenset().union(*(x.bounded for x in layouts)),
            can_freeze=all(x.can_freeze for x in layouts),
            any_options=all(x.any_options for x in layouts),
            can_wait=all(x.can_wait for x in layouts),
            seeds_episodes=all(x.seeds_episodes for x in layouts),
            stays_ended=any(x.stays_ended for x in layouts),
            foreign=any(x.foreign for x in layouts),
            overridden=any(x.overridden for x in layouts),
            births_in_step=any(x.births_in_step for x in layouts),
        )

    def require_same(self, other: Layout, index: int) -> None:
        mine, theirs = self._outline, other._outline
        for name in {**mine, **theirs}:
            if mine.get(name) != theirs.get(name):
                raise InputError(
                    f"The envs of a batch must agree on {name}: env 0 has "
                    f"{mine.get(name, 'none')}, env {index} has {theirs.get(name, 'none')}. "
                    "Pad them to one form, or batch them apart."
                )
        for group, names, others in self.reordered(other.agents):
            warnings.warn(
                f"Env {index} of the batch has the agents of {group!r} in the order {others}, "
                f"and the batch names them as env 0 does, {names}. Give them one order.",
                stacklevel=1,
            )

    @property
    def agents(self) -> Agents:
        """`group_map` in plain text, as it is stored and compared."""
        return {str(group): [*map(str, names)] for group, names in self.group_map.items()}

    def reordered(self, other: Agents) -> Iterator[tuple[str, list[str], list[str]]]:
        """Each group whose agents have another order in `other`, with our order and that one."""
        for group, names in self.agents.items():
            if names != (others := other.get(group, [])) and sorted(names) == sorted(others):
                yield group, names, others

    @cached_property
    def _outline(self) -> dict[str, str]:
        specs = {**self.states, **self.actions, **self.outputs}
        return {
            "the batch size": str(tuple(self.batch_size)),
            **{show(key): f"shape {tuple(x.shape)} of {x.dtype}" for key, x in specs.items()},
            **{f"the reset option {name!r}": str(form) for name, form in self.options.items()},
            "the groups that spawn": str(sorted(map(show, self.spawning))),
            "rewards_after_death": str(sorted(map(show, self.rewards_after_death))),
        }


def zeros(specs: Specs) -> dict[Key, Tensor]:
    return {key: spec.zero() for key, spec in specs.items()}


def _stack(key: Key, specs: list[TensorSpec], is_action: bool) -> TensorSpec:
    """One spec for a batch, from specs of one shape and dtype."""
    first, shape = specs[0], torch.Size((len(specs), *specs[0].shape))
    if isinstance(first, NonTensor) or all(spec == first for spec in specs[1:]):
        return first.expand(shape)
    if all(isinstance(spec, Bounded) for spec in specs):
        low, high = (torch.stack([getattr(x, side) for x in specs]) for side in ("low", "high"))
        return type(first)(low, high, shape, dtype=first.dtype, device=first.device)
    if is_action:
        other = next(spec for spec in specs if spec != first)
        raise InputError(
            f"The envs of a batch must agree on {show(key)}: one has {first.space}, another "
            f"{other.space}. Give them the same choices, and mask the illegal ones."
        )
    if all(type(spec) is Categorical for spec in specs):
        return max(specs, key=lambda spec: spec.space.n).expand(shape)
    return Unbounded(shape, dtype=first.dtype, device=first.device)
