"""Transforms that remember an agent's past, and forget it with each life."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torchrl.data import Bounded, Unbounded

from marl_envs.core.alignment import Mapped
from marl_envs.core.errors import CallOrderError, InputError
from marl_envs.core.keys import ACTION, OBSERVATION, TimeStep, show, whole_number
from marl_envs.core.layout import Layout
from marl_envs.core.masks import Masks
from marl_envs.core.validation import counted_actions
from marl_envs.transforms.base import Slot, Starts, Tracker
from marl_envs.transforms.groups import GroupTransform, row_dims


class FrameStack(GroupTransform):
    """Replaces each observation with the last `n`, oldest first. A life's first fills them all.

    Args:
        n: how many.
        dim: the dimension to join them along, counted from the end: -3 for an image's channels.
        groups: a group's name or a list of them; by default all.
    """

    def __init__(self, n: int, *, dim: int = -1, groups: Any = None) -> None:
        super().__init__(groups=groups)
        if not isinstance(dim, int) or dim >= 0:
            raise InputError(f"dim counts from the end, so it must be negative; got {dim!r}.")
        self.n, self.dim = whole_number("n", n, 1), dim
        self.declare_state(settings=["n", "dim"])

    def _slots(self, layout: Layout) -> list[Slot]:
        slots = []
        for key, spec in self._entries(layout, layout.observations, OBSERVATION).items():
            features = len(spec.shape) - row_dims(layout, key)
            if -self.dim > max(features, 1):
                raise InputError(f"{show(key)} has {features} dimensions, and so no {self.dim}.")
            shape = [*spec.shape, *([] if features else [1])]
            if isinstance(spec, Bounded):
                ends = (x.reshape(shape) for x in (spec.low, spec.high))
                low, high = (torch.cat([x] * self.n, self.dim) for x in ends)
                stacked = Bounded(low, high, low.shape, dtype=spec.dtype, device=layout.device)
            else:
                shape[self.dim] *= self.n
                stacked = Unbounded(torch.Size(shape), dtype=spec.dtype, device=layout.device)
            slots.append(Slot(key, stacked, source=key))
        return slots

    def empty_cache(self) -> None:
        """In TorchRL's wrapper the frames outlast this, unless their shape has changed."""
        super().empty_cache()
        if (tracker := vars(self).get("_tracker")) is not None:
            old, new = (
                [x.spec.shape for x in y] for y in (tracker.slots, self._slots(tracker.inner))
            )
            if old != new:
                del self.__dict__["_tracker"]

    def _first(self, tracker: Tracker, time_step: TimeStep, masks: Masks | None) -> Starts:
        return {
            key: Mapped(self._repeated, value, row_dims(tracker.inner, key))
            for key, value in self._newest(tracker, time_step).items()
        }

    def _repeated(self, frame: Tensor) -> Tensor:
        return torch.cat([frame] * self.n, self.dim)

    def _next(self, tracker: Tracker, time_step: TimeStep) -> TimeStep:
        if not tracker.last:
            raise CallOrderError("FrameStack has no frames yet. Call env.reset().")
        stacks = {}
        for key, value in self._newest(tracker, time_step).items():
            width = value.shape[self.dim]
            kept = tracker.last[key].narrow(self.dim, width, width * (self.n - 1))
            stacks[key] = torch.cat([kept, value], self.dim)
        return stacks

    def _newest(self, tracker: Tracker, time_step: TimeStep) -> TimeStep:
        newest = {}
        for slot in tracker.slots:
            value, shape = time_step[slot.key], slot.spec.shape
            newest[slot.key] = value = value if value.ndim == len(shape) else value.unsqueeze(-1)
            if value.shape[self.dim] * self.n != shape[self.dim]:
                raise InputError(
                    "FrameStack's n or dim has changed since the env made its specs. Call "
                    "env.empty_cache(), and then env.reset()."
                )
        return newest


class PreviousAction(GroupTransform):
    """Adds "previous_action": the agent's last action that took effect, or zeros in a new life."""

    def _slots(self, layout: Layout) -> list[Slot]:
        return [
            Slot(
                tuple("previous_action" if part == ACTION else part for part in key),
                Unbounded(spec.shape, dtype=spec.dtype, device=layout.device),
                source=key,
            )
            for key, spec in self._entries(layout, layout.actions, ACTION).items()
        ]

    def _next(self, tracker: Tracker, time_step: TimeStep) -> TimeStep:
        values = {}
        for slot in tracker.slots:
            action, last = tracker.inputs[slot.source], tracker.last[slot.key]
            counts = counted_actions(tracker.inner, slot.source, tracker.before)
            values[slot.key] = (
                action.clone() if counts is None else torch.where(counts, action, last)
            )
        return values
