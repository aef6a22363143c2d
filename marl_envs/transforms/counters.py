"""Transforms that count: starts, steps and rewards, under TorchRL's key names."""

from __future__ import annotations

from typing import Any, Literal

import torch
from torchrl.data import Bounded, Unbounded

from marl_envs.core import rules
from marl_envs.core.errors import InputError, suggest
from marl_envs.core.keys import TimeStep, as_key, as_keys, nested_key, whole_number
from marl_envs.core.layout import Layout, flag_spec
from marl_envs.env.specs import groups_of
from marl_envs.transforms.base import Slot, Tracker, Transform

_NO_LIMIT = torch.iinfo(torch.int64).max


class InitTracker(Transform):
    """Adds "is_init": at the root for an episode's first input, in each group for a life's."""

    def __init__(self, init_key: str = "is_init") -> None:
        super().__init__()
        self.init_key = _name("init_key", init_key)
        self.declare_state(settings=["init_key"])

    def _slots(self, layout: Layout) -> list[Slot]:
        levels = {path: level.shape for path, level in layout.tree.levels.items()}
        groups = {path: torch.Size((*layout.nodes[path], 1)) for path in groups_of(layout)}
        return [
            Slot((*path, self.init_key), spec, start=~spec.zero())
            for path, shape in {**groups, **levels}.items()
            for spec in [flag_spec(shape, layout.device)]
        ]

    def _next(self, tracker: Tracker, time_step: TimeStep) -> TimeStep:
        return tracker.zeros


class StepCounter(Transform):
    """Adds "step_count" at the root, and truncates episodes at `max_steps`.

    A group whose lives can start within an episode gets a "step_count" of each life too.
    """

    def __init__(self, max_steps: int | None = None, *, step_count_key: str = "step_count") -> None:
        super().__init__()
        self.max_steps = None if max_steps is None else whole_number("max_steps", max_steps, 1)
        self.step_count_key = _name("step_count_key", step_count_key)
        self.declare_state(settings=["max_steps", "step_count_key"])

    def _slots(self, layout: Layout) -> list[Slot]:
        tree = layout.tree
        levels = tree.tops + [
            x for x in tree.below if x.spawns or (x.has_alive and layout.births_in_step)
        ]
        slots = [
            Slot(
                (*level.path, self.step_count_key),
                Bounded(0, _NO_LIMIT, level.shape, dtype=torch.int64, device=layout.device),
                source=level.alive if level.parent is not None else (),
            )
            for level in levels
        ]
        return slots if self.max_steps is None else slots + _endings(layout)

    def _next(self, tracker: Tracker, time_step: TimeStep) -> TimeStep:
        values = {}
        for slot in tracker.slots:
            if slot.source != slot.key:
                step = tracker.before[slot.source] if slot.source else slot.one
                values[slot.key] = tracker.last[slot.key] + step
        if self.max_steps is not None and not tracker.may_end:  # It was set after the env was made.
            tracker.add_flags(_endings(tracker.inner))
        if tracker.may_end:
            limit = _NO_LIMIT if self.max_steps is None else self.max_steps
            for top in tracker.layout.tree.tops:
                over = rules.out_of_time(values[(*top.path, self.step_count_key)], limit)
                values.update({key: time_step[key] | over for key in (top.done, top.truncated)})
        return values

    def __repr__(self) -> str:
        return f"StepCounter(max_steps={self.max_steps})"


def _endings(layout: Layout) -> list[Slot]:
    keys = [key for top in layout.tree.tops for key in (top.done, top.truncated)]
    return [Slot(key, layout.flags[key], source=key) for key in keys]


class RewardSum(Transform):
    """Adds "episode_reward" beside each reward.

    Args:
        in_keys: the rewards to sum; by default all.
        out_keys: where to put the sums.
        per: "life" starts an agent's sum afresh with each life; "episode" adds its lives up.
    """

    def __init__(
        self, in_keys: Any = None, out_keys: Any = None, *, per: Literal["life", "episode"] = "life"
    ) -> None:
        super().__init__()
        if per not in ("life", "episode"):
            raise InputError(f"per must be 'life' or 'episode'; got {per!r}.")
        self.per = per
        self.rewards = None if in_keys is None else as_keys(in_keys)
        self.sums = None if out_keys is None else as_keys(out_keys)
        self.declare_state(settings=["per", "rewards", "sums"])

    def _slots(self, layout: Layout) -> list[Slot]:
        rewards = self.rewards or list(layout.rewards)
        sums = self.sums or [(*key[:-1], f"episode_{key[-1]}") for key in rewards]
        if len(sums) != len(rewards):
            raise InputError(f"RewardSum has {len(sums)} out_keys for {len(rewards)} rewards.")
        slots = []
        for reward, total in zip(rewards, sums, strict=True):
            if reward not in layout.rewards:
                known = [str(nested_key(key)) for key in layout.rewards]
                name = nested_key(reward)
                raise InputError(f"The env has no reward {name!r}. {suggest(name, known)}")
            spec, top = layout.rewards[reward], layout.tree.top(reward)
            # Narrow integers would overflow.
            dtype = spec.dtype if spec.dtype.is_floating_point else torch.int64
            restarts = top.path if top and self.per == "episode" else reward
            unbounded = Unbounded(spec.shape, dtype=dtype, device=layout.device)
            slots.append(Slot(total, unbounded, source=reward, restarts_with=restarts))
        return slots

    def _next(self, tracker: Tracker, time_step: TimeStep) -> TimeStep:
        return {slot.key: tracker.last[slot.key] + time_step[slot.source] for slot in tracker.slots}


def _name(argument: str, value: Any) -> str:
    if len(as_key(value)) != 1:
        raise InputError(f"{argument} is a single name, used at every level; got {value!r}.")
    return str(as_key(value)[0])
