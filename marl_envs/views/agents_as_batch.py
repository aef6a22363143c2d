"""`AgentsAsBatch`."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor
from torchrl.envs import EnvBase

from marl_envs.core import rules
from marl_envs.core.alignment import align, expand, may_be_set
from marl_envs.core.engine import NO_KEYS, Engine, ResetArgs, paid, with_frozen_rows
from marl_envs.core.errors import InputError
from marl_envs.core.keys import (
    ALIVE,
    DONE,
    FAULTED,
    FLAGS,
    NEXT,
    ROOT,
    SPAWNING,
    Key,
    TimeStep,
    is_under,
    show,
)
from marl_envs.core.layout import Layout, Specs, flag_spec, flag_specs
from marl_envs.core.masks import (
    DoneTree,
    Level,
    Masks,
    automatic_masks,
    masks_of,
    with_endings,
    with_faulted,
)
from marl_envs.core.rules import and_not
from marl_envs.core.seeding import Seeding
from marl_envs.core.wrapper import Wrapper
from marl_envs.env.specs import groups_of
from marl_envs.views.flat_batch import View
from marl_envs.views.single_agents import for_single_agents, name_beside


class AgentsAsBatch(View):
    """An env of one group as a single-agent env, with the agents as the last batch dimension.

    A row's episode is an agent's life. While there is no living agent in its place, "alive" is
    false, and each step earns 0 and is done. The root's other entries are repeated for each agent,
    and its reward is "team_reward". With `rewards_after_death`, a row goes on after its agent's
    death, with "dead" true, until the simulation ends or the next life is due.
    """

    def __init__(self, env: EnvBase) -> None:
        super().__init__(env, AgentRows)


class AgentRows(Wrapper):
    """The view's engine, which the exports to single-agent trainers use as well."""

    def __init__(self, inner: Engine) -> None:
        inner = for_single_agents(inner)
        old = inner.layout
        self._group = group = _only_group(old)
        self._size = size = old.nodes[group]
        self._rank = len(old.batch_size)
        level = old.tree.owner(group)
        assert level is not None
        self._level, self._shape = level, torch.Size((*size, 1))
        self._sources: dict[Key, Key] = {}
        # The root's entries, with the two shapes that repeat them for each agent.
        self._shared: dict[Key, tuple[tuple[int, ...], tuple[int, ...]]] = {}

        def lifted(specs: Specs) -> Specs:
            lifted, own = {}, [self._name(key) for key in specs if is_under(key, group)]
            for key in sorted(specs, key=lambda key: is_under(key, group)):
                spec, name = specs[key], self._name(key)
                if not is_under(key, group):
                    if name_beside(key, own) != key:
                        continue
                    widened, repeated = self._widened(spec.shape), self._repeated(spec.shape)
                    self._shared[key] = tuple(widened), tuple(repeated)
                    spec = spec.reshape(widened).expand(repeated)
                if name not in ((ALIVE,), (SPAWNING,)):
                    lifted[name], self._sources[name] = spec, key
            return lifted

        observations, rewards = lifted(old.observations), lifted(old.rewards)
        states = {self._name(k): spec for k, spec in old.states.items() if is_under(k, group)}
        # The root's state is listed so that what a policy leaves for it under "next" is seen.
        self._root_states = [
            key for key in observations if key in old.states and self._sources[key] in self._shared
        ]
        states.update({key: observations[key] for key in self._root_states})
        nodes = {
            self._name(path): own if is_under(path, group) else self._repeated(own)
            for path, own in old.nodes.items()
            if not any(is_under(self._name(path), key) for key in observations)
        }
        layout = replace(
            old,
            batch_size=size,
            nodes=nodes,
            observations={**observations, (ALIVE,): flag_spec(self._shape, old.device)},
            flags=flag_specs(ROOT, self._shape, old.device),
            rewards=rewards,
            actions={self._name(key): spec for key, spec in old.actions.items()},
            states=states,
            bounded=frozenset(map(self._name, old.bounded)),
            group_map={},
            options={},
            any_options=False,
            whole_rows_only=frozenset(),
            spawning=frozenset(),
            births_in_step=False,
            can_freeze=False,
            rows_interact="its rows are agents, which share simulations",
            agents_as_rows=size[self._rank :].numel(),
            shared_by_rows=frozenset(k for k, x in self._sources.items() if x in self._shared),
            shown_rewards=frozenset(k for k, x in self._sources.items() if x in old.shown_rewards),
            late_deaths=frozenset([ROOT] if level.path in old.late_deaths else []),
        )
        super().__init__(inner, layout)
        of_root = {*self._root_states, *((NEXT, *key) for key in self._root_states)}
        known = {**layout.actions, **layout.optional_inputs}
        self._inner_keys = {key: self._inner_key(key) for key in known if key not in of_root}
        self._false = layout.flags[(FLAGS[0],)].zero()
        unshared = inner.spare - self._shared.keys()
        self.spare = frozenset(key for key, x in self._sources.items() if x in unshared)

    def inner_inputs(
        self, inputs: TimeStep, step_mask: Tensor | None
    ) -> tuple[TimeStep, Tensor | None]:
        stepping = None
        if step_mask is not None:
            stepping = align(step_mask, self.inner.layout.tree.row_shape)
            shown = self.current  # Read now, since `stepped` needs all of it.
            # A row that is done may wait on its own: its place is empty, or has just been taken.
            living = rules.lives_on(shown[(ALIVE,)], shown[(DONE,)])
            if (and_not(living, step_mask) & align(stepping, self._shape)).any():
                raise InputError(
                    "'_step' must be the same for all living agents of one simulation."
                )
        given = {inner: inputs[key] for key, inner in self._inner_keys.items() if key in inputs}
        for key in self._root_states:
            if (state := inputs.get((NEXT, *key))) is not None:
                given[NEXT, *key] = self._one_for_all(key, state)
        return given, stepping

    def stepped(self, after: TimeStep, inputs: TimeStep, step_mask: Tensor | None) -> TimeStep:
        time_step = self._lift(after, self.layout.outputs)
        # An empty place ends on every step, so that nothing is carried into the life that follows.
        if may_be_set(broken := ~(self.at_hand[(ALIVE,)] & time_step[(ALIVE,)])):
            empty = and_not(broken, time_step[(DONE,)])
            time_step.update({(name,): time_step[(name,)] | empty for name in FLAGS[:2]})
        if self.layout.foreign:  # Such an env may go on paying the dead, or the whole team.
            for key in self.layout.rewards:
                time_step[key] = paid(self.layout, key, time_step[key], self.at_hand)
        self._active = step_mask = with_faulted(step_mask, time_step)
        if step_mask is None:
            return time_step
        # A waiting row still shows who has come or gone, since its reset depends on that.
        changed = time_step[(ALIVE,)] ^ self.current[(ALIVE,)]
        shown = with_frozen_rows(self.layout, time_step, self.current, step_mask)
        if (FAULTED,) in time_step:  # It is about this step alone.
            shown[(FAULTED,)] = time_step[(FAULTED,)]
        shown[(ALIVE,)] = shown[(ALIVE,)] ^ and_not(changed & self.current[(DONE,)], step_mask)
        return shown

    def masks_from_inner(self, masks: Masks, after: TimeStep) -> Masks:
        return automatic_masks(self.layout.tree, after, self._active)

    def inner_masks(self, masks: Masks) -> Masks:
        """What a reset of these rows resets in the inner env."""
        inner = self.inner
        if inner.layout.births_in_step:
            # An agent that joined within the last step is done and alive: its life has just begun.
            joined = self.current[(ALIVE,)] & self.current[(DONE,)]
            masks = Masks(masks.tree, {ROOT: and_not(masks.given[ROOT], joined)})
        return _masks_of_agent_rows(inner.layout.tree, self._level, inner.current, masks)

    def reset_inner(self, masks: Masks | None, args: ResetArgs) -> TimeStep:
        inner = None if masks is None else self.inner_masks(masks)
        if inner is not None and not inner:
            return self.inner.current
        return self.inner.reset(inner, ResetArgs({}, args.kwargs))

    def restarted(self, first: TimeStep, masks: Masks | None, args: ResetArgs) -> TimeStep:
        time_step = self._lift(first, self.layout.observed)
        # A place that came to life was reset, even if only as part of its whole simulation.
        running = time_step[(ALIVE,)]
        for key in self.layout.flags:
            old = self._false if masks is None else masks.blend(key, self._false, self.at_hand[key])
            time_step[key] = and_not(old, running)
        return time_step

    def passed_on(self, shown: TimeStep) -> TimeStep:
        return {key: shown[x] for key, x in self._sources.items() if key in self.spare}

    def let_go_inside(self, keys: frozenset[Key]) -> frozenset[Key]:
        sources = frozenset(map(self._sources.__getitem__, keys))
        return keys if self.inner.let_go(sources) else NO_KEYS

    def seed(self, seeding: Seeding) -> None:
        first = seeding.first_row // self.layout.agents_as_rows
        self.inner.seed(replace(seeding, first_row=first))

    def _lift(self, time_step: TimeStep, keys: Specs) -> TimeStep:
        level, shape, tree = self._level, self._shape, self.inner.layout.tree
        if tree.has_middle or any(may_be_set(time_step[top.done]) for top in tree.tops):
            time_step = with_endings(tree, time_step)
        lifted: TimeStep = {
            (name,): expand(time_step[key], shape)
            for name, key in zip(FLAGS, level.flags, strict=True)
        }
        lifted[(ALIVE,)] = expand(
            time_step[level.alive] if level.has_alive else ~time_step[level.done], shape
        )
        for key in [key for key in keys if key not in lifted]:
            source = self._sources[key]
            value = time_step[source]
            if source in self._shared:
                widened, repeated = self._shared[source]
                value = value.reshape(widened).expand(repeated)
            lifted[key] = value
        return lifted

    def _one_for_all(self, key: Key, state: Tensor) -> Tensor:
        by_agent = state.flatten(self._rank, len(self._size) - 1)
        first = by_agent.narrow(self._rank, 0, 1)
        if not torch.equal(by_agent, first.expand_as(by_agent)):
            raise InputError(
                f"The policy has a {show(key)} for each agent, but inside AgentsAsBatch the env "
                "keeps one for each simulation. Put RecurrentState or the primer outside the view."
            )
        return first.squeeze(self._rank)

    def _name(self, key: Key) -> Key:
        return key[len(self._group) :] if is_under(key, self._group) else key

    def _inner_key(self, key: Key) -> Key:
        return (NEXT, *self._group, *key[1:]) if key[0] == NEXT else (*self._group, *key)

    def _widened(self, shape: torch.Size) -> torch.Size:
        ones = (1,) * (len(self._size) - self._rank)
        return torch.Size((*shape[: self._rank], *ones, *shape[self._rank :]))

    def _repeated(self, shape: torch.Size) -> torch.Size:
        return torch.Size((*self._size, *shape[self._rank :]))


def _only_group(layout: Layout) -> Key:
    groups = groups_of(layout)
    if (
        len(groups) != 1
        or layout.agent_dims
        or not all(is_under(k, groups[0]) for k in layout.actions)
    ):
        unlike = ", with unlike agents" if layout.agent_dims else ""
        raise InputError(
            "AgentsAsBatch needs one group of like agents that takes every action; this env's "
            f"groups are [{', '.join(map(show, groups))}]{unlike}. PaddedAgents(env) makes one "
            "such group of them."
        )
    if layout.tree.owner(groups[0]) is None:
        raise InputError(f"The group {show(groups[0])} has no done flag at or above it.")
    return groups[0]


def _masks_of_agent_rows(tree: DoneTree, level: Level, time_step: TimeStep, masks: Masks) -> Masks:
    """What it means to reset some agents of `level` when each is shown as a row of its own.

    A mask over all the living agents of a row, or over an ended row, resets that row. One over an
    empty place does nothing, unless an agent is due to spawn there.
    """
    mask, top = masks.given[ROOT], tree.top(level.path)
    assert top is not None
    if level is top and level.shape == mask.shape:
        return masks_of(tree, {top.path: mask})
    living = expand(
        time_step[level.alive] if level.has_alive else ~time_step[level.done], mask.shape
    )
    due = time_step[level.spawning] if level.spawns else torch.zeros_like(mask)
    ended = time_step[top.done] & align(mask, top.shape)
    left_out = align(and_not(living, mask), top.shape)
    whole = ended | and_not(align(mask & living, top.shape), left_out)
    agents = and_not(mask, align(whole, mask.shape))
    if (level is top or not level.resettable) and (agents & living).any():
        raise InputError(
            "'_reset' selects only some of a simulation's living agents, but this env resets them "
            "all together. Select all of them, or none."
        )
    return masks_of(tree, {level.path: agents & (living | due), top.path: whole})
