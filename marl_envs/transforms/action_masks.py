"""Action masks that any distribution can sample from."""

from __future__ import annotations

from marl_envs.core.errors import InputError
from marl_envs.core.keys import ACTION_MASK, TimeStep
from marl_envs.core.layout import Layout
from marl_envs.core.masks import Masks
from marl_envs.env.sampling import masked_actions, never_empty
from marl_envs.transforms.base import Slot, Tracker
from marl_envs.transforms.groups import GroupTransform


class SafeActionMask(GroupTransform):
    """Allows the first choice wherever "action_mask" allows none, for each part of an action.

    Dead and waiting agents often have no legal action. `MaskedCategorical` then gives NaN, and
    `EGreedyModule` raises. With one choice, the log-probability and the entropy are both 0.

    Args:
        groups: a group's name or a list of them; by default all.
    """

    def _slots(self, layout: Layout) -> list[Slot]:
        masks = self._entries(layout, layout.observations, ACTION_MASK)
        known = masked_actions(layout)
        slots = [Slot(key, spec, source=key) for key, spec in masks.items() if key in known]
        if not slots:
            raise InputError("SafeActionMask found no discrete 'action' beside an 'action_mask'.")
        return slots

    def _first(self, tracker: Tracker, time_step: TimeStep, masks: Masks | None) -> TimeStep:
        return self._next(tracker, time_step)

    def _next(self, tracker: Tracker, time_step: TimeStep) -> TimeStep:
        actions = masked_actions(tracker.inner)
        return {key: never_empty(actions[key], time_step[key]) for key in tracker.shown}
