"""`AgentsAsBatch`."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor
from torchrl.envs import EnvBase

from marl_envs.core import rules
from marl_envs.core.engine import Engine, ResetArgs, paid, with_frozen_rows
from marl_envs.core.errors import InputError
from marl_envs.core.keys import ALIVE, DONE, FLAGS, NEXT, ROOT, SPAWNING, Frame, Key, is_under, show
from marl_envs.core.layout import Layout, Specs, flag_spec, flag_specs
from marl_envs.core.masks import (
    Masks,
    agent_rows_below,
    align,
    automatic_masks,
    expand,
    may_be_set,
    passed_down,
)
from marl_envs.core.rules import and_not
from marl_envs.core.seeding import Seeding
from marl_envs.core.wrapper import Stage
from marl_envs.env.specs import groups_of
from marl_envs.views.flat_batch import View


class AgentsAsBatch(View):
    """An env of one group as a single-agent env, with the agents as the last batch dimension.

    A row's episode is an agent's life. While there is no living agent in its place, "alive" is
    false, and each step earns 0 and is done. The root's other entries are repeated for each agent.
    """

    def __init__(self, env: EnvBase) -> None:
        super().__init__(env, AgentRows)


class AgentRows(Stage):
    """The view's engine, which the exports to single-agent trainers use as well."""

    def __init__(self, below: Engine) -> None:
        old = below.layout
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
            # The group's own entries come last, and so hide the root's of the same name.
            lifted = {}
            for key in sorted(specs, key=lambda key: is_under(key, group)):
                spec, name = specs[key], self._name(key)
                if not is_under(key, group):
                    widened, repeated = self._widened(spec.shape), self._repeated(spec.shape)
                    self._shared[key] = tuple(widened), tuple(repeated)
                    spec = spec.reshape(widened).expand(repeated)
                if name not in ((ALIVE,), (SPAWNING,)):
                    lifted[name], self._sources[name] = spec, key
            return lifted

        nodes = {
            self._name(path): own if is_under(path, group) else self._repeated(own)
            for path, own in old.nodes.items()
        }
        layout = replace(
            old,
            batch_size=size,
            nodes=nodes,
            observations={**lifted(old.observations), (ALIVE,): flag_spec(self._shape, old.device)},
            flags=flag_specs(ROOT, self._shape, old.device),
            rewards=lifted(old.rewards),
            actions={self._name(key): spec for key, spec in old.actions.items()},
            states={self._name(k): spec for k, spec in old.states.items() if is_under(k, group)},
            bounded=frozenset(map(self._name, old.bounded)),
            group_map={},
            options={},
            whole_rows_only=frozenset(),
            spawning=frozenset(),
            births_in_step=False,
            can_freeze=False,
            rows_interact="its rows are agents, which share simulations",
        )
        super().__init__(below, layout)
        self._false = layout.flags[(FLAGS[0],)].zero()

    def inputs_below(self, inputs: Frame, active: Tensor | None) -> tuple[Frame, Tensor | None]:
        stepping = None
        if active is not None:
            stepping = align(active, self.below.layout.tree.row_shape)
            # A row that is done may wait on its own: its place is empty, or has just been taken.
            living = rules.lives_on(self.current[(ALIVE,)], self.current[(DONE,)])
            if (and_not(living, active) & align(stepping, self._shape)).any():
                raise InputError(
                    "'_step' must be the same for all living agents of one simulation."
                )
        known = {**self.layout.actions, **self.layout.optional_inputs}
        return {self._key_below(key): inputs[key] for key in known if key in inputs}, stepping

    def stepped(self, after: Frame, inputs: Frame, active: Tensor | None) -> Frame:
        frame = self._lift(after, self.layout.outputs)
        # An empty place ends on every step, so that nothing is carried into the life that follows.
        if may_be_set(broken := ~(self.current[(ALIVE,)] & frame[(ALIVE,)])):
            empty = and_not(broken, frame[(DONE,)])
            frame.update({(name,): frame[(name,)] | empty for name in FLAGS[:2]})
        if self.layout.foreign:  # Such an env may go on paying the dead, or the whole team.
            for key in self.layout.rewards:
                frame[key] = paid(self.layout, key, frame[key], self.current)
        self._active = active
        if active is None:
            return frame
        # A waiting row still shows who has come or gone, since its reset depends on that.
        changed = frame[(ALIVE,)] ^ self.current[(ALIVE,)]
        shown = with_frozen_rows(self.layout, frame, self.current, active)
        shown[(ALIVE,)] = shown[(ALIVE,)] ^ and_not(changed & self.current[(DONE,)], active)
        return shown

    def masks_from_below(self, masks: Masks | None, after: Frame) -> Masks | None:
        return automatic_masks(self.layout.tree, after, self._active)

    def masks_below(self, masks: Masks) -> Masks | None:
        """What a reset of these rows resets in the env below."""
        below = self.below
        if below.layout.births_in_step:
            # An agent that joined within the last step is done and alive: its life has just begun.
            joined = self.current[(ALIVE,)] & self.current[(DONE,)]
            masks = Masks(masks.tree, {ROOT: and_not(masks.given[ROOT], joined)})
        return agent_rows_below(below.layout.tree, self._level, below.current, masks)

    def reset_below(self, masks: Masks | None, args: ResetArgs) -> Frame:
        inner = masks and self.masks_below(masks)
        if masks is not None and inner is None:
            return self.below.current
        return self.below.reset(inner, ResetArgs({}, args.kwargs))

    def restarted(self, first: Frame, masks: Masks | None, args: ResetArgs) -> Frame:
        frame = self._lift(first, self.layout.observed)
        # A place that came to life was reset, even if only as part of its whole simulation.
        running = frame[(ALIVE,)]
        for key in self.layout.flags:
            old = self._false if masks is None else masks.blend(key, self._false, self.current[key])
            frame[key] = and_not(old, running)
        return frame

    def seed(self, seeding: Seeding) -> None:
        agents = self._size[self._rank :].numel()
        self.below.seed(replace(seeding, first_row=seeding.first_row // agents))

    def _lift(self, frame: Frame, keys: Specs) -> Frame:
        level, shape, tree = self._level, self._shape, self.below.layout.tree
        if tree.has_middle or any(may_be_set(frame[top.done]) for top in tree.tops):
            frame = {**frame, **passed_down(tree, frame)}
        lifted: Frame = {
            (name,): expand(frame[key], shape) for name, key in zip(FLAGS, level.flags, strict=True)
        }
        lifted[(ALIVE,)] = expand(
            frame[level.alive] if level.has_alive else ~frame[level.done], shape
        )
        for key in keys.keys() - lifted.keys():
            source = self._sources[key]
            value = frame[source]
            if source in self._shared:
                widened, repeated = self._shared[source]
                value = value.reshape(widened).expand(repeated)
            lifted[key] = value
        return lifted

    def _name(self, key: Key) -> Key:
        return key[len(self._group) :] if is_under(key, self._group) else key

    def _key_below(self, key: Key) -> Key:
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
