"""Running normalisation, fed only by steps that count."""

from __future__ import annotations

from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from marl_envs.core.alignment import Mapped, can_look, may_be_set, worked_out
from marl_envs.core.engine import payees
from marl_envs.core.errors import InputError
from marl_envs.core.keys import OBSERVATION, REWARD, Key, TimeStep
from marl_envs.core.layout import Layout, Specs
from marl_envs.core.masks import Masks
from marl_envs.env.packing import copied
from marl_envs.transforms.base import Slot, Starts, Tracker
from marl_envs.transforms.groups import (
    GroupTransform,
    as_floats,
    both,
    present,
    row_dims,
    taking_part,
)

_LARGEST = 1e140  # The squares of larger values could add up to infinity.
_MOMENTS = "count", "mean", "variance"


class _Normalizer(GroupTransform):
    """Keeps a count, a mean and a variance for each feature, over a group's rows and agents."""

    def __init__(self, clip: float | None, eps: float, groups: Any) -> None:
        super().__init__(groups=groups)
        if (clip is not None and clip <= 0) or eps <= 0:
            raise InputError(f"clip and eps must be above 0; got {clip} and {eps}.")
        self.clip, self.eps, self.frozen = clip, eps, False
        # By key, with "/" between its names. A clone of the transform shares this dict.
        self.statistics: dict[str, dict[str, Tensor]] = {}
        # A frozen normaliser stays frozen when it is given the statistics of one that learns.
        self.declare_state(shared=["statistics"], settings=["clip", "eps"], ignored=["frozen"])

    def freeze(self) -> Self:
        """Stop learning, as for evaluation."""
        self.frozen = True
        return self

    def unfreeze(self) -> Self:
        """Go on learning."""
        self.frozen = False
        return self

    def get_extra_state(self) -> dict[str, dict[str, Tensor]]:
        return {name: copied(own) for name, own in self.statistics.items()}

    def set_extra_state(self, state: dict[str, dict[str, Tensor]]) -> None:
        self.statistics.clear()
        self.statistics.update({name: copied(own) for name, own in state.items()})

    def _learn(
        self, layout: Layout, key: Key, value: Tensor, counts: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Add the finite samples that count, and return the mean and the standard deviation."""
        lead, name = row_dims(layout, key), "/".join(map(str, key))
        old = self.statistics.get(name) or dict.fromkeys(
            _MOMENTS, value.new_zeros(value.shape[lead:], dtype=torch.float64)
        )
        count, mean, variance = (old[x].to(value.device) for x in _MOMENTS)
        if not self.frozen:
            offsets, usable = _samples(value, counts, lead)
            total = count + (len(offsets) if usable is None else usable.sum(0))
            offsets, divisor = _only(usable, offsets.sub_(mean)), total.clamp(min=1)
            shift = offsets.sum(0) / divisor
            squares = _only(usable, offsets.sub_(shift)).square_().sum(0)
            variance = (count * (variance + shift.square()) + squares) / divisor
            count, mean = total, mean + shift
            self.statistics[name] = {"count": count, "mean": mean, "variance": variance}
        return mean, torch.where(count > 1, variance + self.eps, 1).sqrt()

    def _clipped(self, value: Tensor, slot: Slot) -> Tensor:
        """`value` is given up."""
        value = value.to(slot.spec.dtype)
        return value if self.clip is None else value.clamp_(-self.clip, self.clip)


def _samples(value: Tensor, counts: Tensor | None, lead: int) -> tuple[Tensor, Tensor | None]:
    """A copy with a line for each sample, and which of its numbers are usable: None for all.

    Where it costs nothing to look, the samples that don't count are left out.
    """
    samples = value.reshape(-1, *value.shape[lead:])
    if can_look(value) and (counts is None or counts.shape[lead:].numel() == 1):
        if counts is not None and may_be_set(~counts):
            chosen = counts.expand(*value.shape[:lead], *counts.shape[lead:]).numpy()
            samples = samples.index_select(0, torch.from_numpy(np.flatnonzero(chosen)))
        counts, value = None, samples
        if not value.numel() or all(abs(x.item()) < _LARGEST for x in value.aminmax()):
            return samples.to(torch.float64, copy=True), None
    usable = value.isfinite() if counts is None else value.isfinite() & counts
    if value.dtype == torch.float64:
        usable &= value.abs() < _LARGEST
    return samples.to(torch.float64, copy=True), usable.reshape(samples.shape)


def _only(usable: Tensor | None, values: Tensor) -> Tensor:
    """`where`, not a product: a dead agent's values may be NaN."""
    return values if usable is None else torch.where(usable, values, 0)


class NormalizeObservation(_Normalizer):
    """Shifts and scales floating-point observations by their running mean and deviation.

    Args:
        clip: the largest size of a result, or None.
        eps: added to the variance.
        groups: a group's name or a list of them; by default all.
    """

    def __init__(self, *, clip: float | None = 10.0, eps: float = 1e-8, groups: Any = None) -> None:
        super().__init__(clip, eps, groups)

    def _slots(self, layout: Layout) -> list[Slot]:
        self._warn_of_lost_lives(layout)
        found = self._entries(layout, layout.observations, OBSERVATION)
        floats = {key: spec for key, spec in found.items() if spec.dtype.is_floating_point}
        if not floats:
            raise InputError(
                "No observation holds floats. Cast them first, with DTypeCastTransform."
            )
        return [Slot(key, as_floats(layout, spec), source=key) for key, spec in floats.items()]

    def _first(self, tracker: Tracker, time_step: TimeStep, masks: Masks | None) -> Starts:
        layout = tracker.inner
        values: dict[Key, Tensor | Mapped] = {}
        for slot in tracker.slots:
            key, shape = slot.key, slot.spec.shape
            fresh = None if masks is None else masks.over(key, shape)
            if masks is not None and fresh is None:
                values[key] = tracker.last[key]
            else:
                counts = both(fresh, present(layout, time_step, key, shape))
                values[key] = self._normalized(layout, slot, time_step[key], counts)
        return values

    def _next(self, tracker: Tracker, time_step: TimeStep) -> TimeStep:
        layout, values = tracker.inner, {}
        for slot in tracker.slots:
            alive = present(layout, tracker.before, slot.key, slot.spec.shape)
            counts = taking_part(alive, tracker.step_mask, slot.spec.shape)
            value = self._normalized(layout, slot, time_step[slot.key], counts)
            values[slot.key] = worked_out(value)
        return values

    def _normalized(
        self, layout: Layout, slot: Slot, value: Tensor, counts: Tensor | None
    ) -> Mapped:
        mean, deviation = self._learn(layout, slot.key, value, counts)

        def scaled(some: Tensor) -> Tensor:
            exact = some.to(torch.float64 if mean.ndim else some.dtype, copy=True)
            return self._clipped(exact.sub_(mean).div_(deviation), slot)

        return Mapped(scaled, value, row_dims(layout, slot.key))


class NormalizeReward(_Normalizer):
    """Divides rewards by the running deviation of the discounted return, which each life restarts.

    Each objective of a vector reward has its own. Without `groups`, so has the root's reward.

    Args:
        gamma: the discount.
        clip, eps, groups: as for `NormalizeObservation`.
    """

    def __init__(
        self,
        gamma: float = 0.99,
        *,
        clip: float | None = 10.0,
        eps: float = 1e-8,
        groups: Any = None,
    ) -> None:
        super().__init__(clip, eps, groups)
        if not 0 <= gamma <= 1:
            raise InputError(f"gamma must be from 0 to 1; got {gamma}.")
        self.gamma = gamma
        self.declare_state(settings=["gamma"])

    def _slots(self, layout: Layout) -> list[Slot]:
        self._warn_of_lost_lives(layout)
        whole = self._groups is None
        rewards: Specs = {k: x for k, x in layout.rewards.items() if whole and k == (REWARD,)}
        if not rewards or any(REWARD in key for key in layout.rewards.keys() - rewards.keys()):
            rewards.update(self._entries(layout, layout.rewards, REWARD))
        if whole:
            rewards |= {k: x for k, x in layout.observations.items() if k in layout.shown_rewards}
        return [
            Slot(own, as_floats(layout, spec), source=key)
            for key, spec in rewards.items()
            for own in (key, (*key[:-1], f"_return_of_{key[-1]}"))
        ]

    def _next(self, tracker: Tracker, time_step: TimeStep) -> TimeStep:
        layout, values = tracker.inner, {}
        for reward, total in zip(tracker.slots[::2], tracker.slots[1::2], strict=True):
            key = reward.key
            past = tracker.last[total.key] * self.gamma
            returns = past + time_step[key]
            values[total.key] = torch.where(returns.isfinite(), returns, past)
            earning = payees(layout, tracker.before, key, reward.spec.shape)
            counts = taking_part(earning, tracker.step_mask, reward.spec.shape)
            _, deviation = self._learn(layout, key, returns, counts)
            values[key] = self._clipped(time_step[key] / deviation, reward)
        return values
