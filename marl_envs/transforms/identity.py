"""Transforms that tell agents, and lives, apart."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torchrl.data import Bounded, Unbounded

from marl_envs.core.keys import LIFE_ID, NEXT_LIFE, TimeStep
from marl_envs.core.layout import Layout
from marl_envs.core.masks import Masks
from marl_envs.transforms.base import Slot, Tracker
from marl_envs.transforms.groups import GroupTransform


class AgentId(GroupTransform):
    """Adds "agent_id", each agent's place in its group: as a number, or as one-hot floats."""

    def __init__(self, *, one_hot: bool = False, groups: Any = None) -> None:
        super().__init__(groups=groups)
        self.one_hot = one_hot
        self.declare_state(settings=["one_hot"])

    def _slots(self, layout: Layout) -> list[Slot]:
        if layout.agents_as_rows:
            warnings.warn(
                "Outside AgentsAsBatch each row has one agent, so AgentId gives them all one id. "
                "Put the transform inside the view.",
                stacklevel=2,
            )
        slots = []
        for path in self._paths(layout):
            size = layout.nodes[path]
            agents = size[len(layout.batch_size) :]
            n = agents.numel()
            ids = torch.eye(n) if self.one_hot else torch.arange(n)
            ids = ids.to(layout.device).view(*agents, -1)
            shape = torch.Size((*size, ids.shape[-1]))
            high = 1 if self.one_hot else n
            spec = Bounded(0, high, shape, dtype=ids.dtype, device=layout.device)
            slots.append(Slot((*path, "agent_id"), spec, start=ids.expand(shape).contiguous()))
        return slots

    def _next(self, tracker: Tracker, time_step: TimeStep) -> TimeStep:
        return tracker.starts


class LifeId(GroupTransform):
    """Adds "life_id", which no other life of any row or group of the batch has had."""

    def _slots(self, layout: Layout) -> list[Slot]:
        return [
            Slot(
                (*path, LIFE_ID),
                Unbounded((*layout.nodes[path], 1), dtype=torch.int64, device=layout.device),
            )
            for path in self._paths(layout)
        ]

    def _first(self, tracker: Tracker, time_step: TimeStep, masks: Masks | None) -> TimeStep:
        """The high half counts the lives of one place in the batch, which is the low half."""
        rows, device = tracker.layout.batch_size.numel(), tracker.layout.device
        widths = [slot.spec.shape.numel() // rows for slot in tracker.slots]
        first = tracker.first_row * sum(widths)
        places = torch.arange(first, first + rows * sum(widths), device=device).view(rows, -1)
        ids = {}
        for slot, own in zip(tracker.slots, torch.split(places, widths, 1), strict=True):
            lives = tracker.last[slot.key] // NEXT_LIFE + 1 if tracker.last else slot.zero
            lives = lives.clamp(min=tracker.first_life)
            ids[slot.key] = own.reshape(slot.spec.shape) + lives * NEXT_LIFE
        return ids

    def _next(self, tracker: Tracker, time_step: TimeStep) -> TimeStep:
        return tracker.last
