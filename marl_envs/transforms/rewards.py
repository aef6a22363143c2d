"""Sharing rewards within a team."""

from __future__ import annotations

from typing import Any, Literal

import torch

from marl_envs.core.engine import paid, payees
from marl_envs.core.errors import InputError
from marl_envs.core.keys import REWARD, TimeStep, show
from marl_envs.core.layout import Layout
from marl_envs.transforms.base import Slot, Tracker
from marl_envs.transforms.groups import GroupTransform, as_floats, row_dims


class TeamReward(GroupTransform):
    """Mixes each agent's reward with its group's. Each objective is mixed on its own.

    Those alive at a step's start take part; in a group with `rewards_after_death`, the dead too.

    Args:
        share: the weight of the group's reward, from 0 to 1; the agent's own has the rest.
        reduce: the group's reward is the "mean" or the "sum" over those who take part.
        groups: a group's name or a list of them; by default all.
    """

    def __init__(
        self, share: float = 1.0, *, reduce: Literal["mean", "sum"] = "mean", groups: Any = None
    ) -> None:
        super().__init__(groups=groups)
        if not 0 <= share <= 1 or reduce not in ("mean", "sum"):
            raise InputError(
                f"share must be from 0 to 1, and reduce 'mean' or 'sum'; got {share}, {reduce!r}."
            )
        self.share, self.reduce = share, reduce
        self.declare_state(settings=["share", "reduce"])

    def _slots(self, layout: Layout) -> list[Slot]:
        self._warn_of_lost_lives(layout)
        slots = []
        for key, spec in self._entries(layout, layout.rewards, REWARD).items():
            if row_dims(layout, key) == len(layout.batch_size):
                raise InputError(f"{show(key)} has no agent dimension to share it over.")
            slots.append(Slot(key, as_floats(layout, spec), source=key))
        return slots

    def _next(self, tracker: Tracker, time_step: TimeStep) -> TimeStep:
        layout, values = tracker.inner, {}
        for slot in tracker.slots:
            own = time_step[slot.key].to(slot.spec.dtype)
            agents = tuple(range(len(layout.batch_size), row_dims(layout, slot.key)))
            members = payees(layout, tracker.before, slot.key, own.shape)
            members = slot.one.bool() if members is None else members
            team = torch.where(members, own, 0).sum(agents, keepdim=True)
            if self.reduce == "mean":
                team = team / members.sum(agents, keepdim=True).clamp(min=1)
            mixed = own * (1 - self.share) + team * self.share
            values[slot.key] = paid(tracker.layout, slot.key, mixed, tracker.before)
        return values
