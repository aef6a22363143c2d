"""`batch[i]`: some of a batch's envs, stepped and reset through the batch."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from marl_envs.batching.engine import BatchEngine
from marl_envs.core.alignment import align
from marl_envs.core.engine import NO_ARGS, Engine, Outcome, ResetArgs
from marl_envs.core.errors import CallOrderError, InputError
from marl_envs.core.keys import FAULTED, TimeStep
from marl_envs.core.layout import Specs, flag_spec
from marl_envs.core.masks import Masks, masks_of
from marl_envs.core.seeding import Seeding
from marl_envs.core.state import State
from marl_envs.env.base import Env


def chosen_envs(item: Any, count: int) -> list[int]:
    """The indices that an int, a slice or a sequence of ints stands for."""
    if isinstance(item, slice):
        item = range(count)[item]
    index = np.asarray(item.cpu() if isinstance(item, Tensor) else item)
    if not index.size or index.ndim > 1 or index.dtype.kind not in "iu":
        raise IndexError(f"Pick envs by an int, a slice or a list of ints; got {item!r}.")
    if not -count <= index.min() <= index.max() < count:
        raise IndexError(f"The batch has {count} envs; got the index {item!r}.")
    chosen: list[int] = (index.reshape(-1) % count).tolist()
    if len(set(chosen)) < len(chosen):
        raise IndexError(f"An env can be picked only once; got {item!r}.")
    return chosen


class Selection(Engine):
    """The `chosen` shards of the batch `whole`. It keeps no state, so both stay up to date."""

    def __init__(self, whole: Env, chosen: list[int]) -> None:
        self._whole, self._source, self.chosen = whole, whole._boundary.engine, chosen
        batch = self.batch
        layouts, device = [batch.transport.layouts[i] for i in chosen], batch.layout.device
        self.layout = layout = layouts[0].stacked(layouts, device)
        if (FAULTED,) in batch.layout.observations:
            faulted: Specs = {(FAULTED,): flag_spec(layout.tree.row_shape, device)}
            self.layout = replace(layout, observations={**layout.observations, **faulted})
        # For each of the batch's shards, its place here. The others are given the first's input.
        count = len(batch.transport.layouts)
        self._places = [chosen.index(i) if i in chosen else 0 for i in range(count)]
        self._is_chosen = torch.tensor([i in chosen for i in range(count)], device=device)

    @property
    def batch(self) -> BatchEngine:
        boundary = self._whole._boundary
        boundary.require_open()
        if boundary.engine is not self._source:
            raise CallOrderError("The batch has made its envs anew. Index it again.")
        assert isinstance(boundary.engine, BatchEngine)
        return boundary.engine

    @property
    def current(self) -> TimeStep:
        return self._own(self.batch.current)

    @current.setter
    def current(self, time_step: TimeStep) -> None:
        """A failure would clear it. Whether the envs can go on is for the batch to say."""

    @property
    def is_started(self) -> bool:
        return self.batch.is_started

    def reset(self, masks: Masks | None, args: ResetArgs = NO_ARGS) -> TimeStep:
        batch, kwargs = self.batch, dict(args.kwargs)
        if own := kwargs.get("list_of_kwargs"):
            if len(own) != len(self.chosen):
                raise InputError(
                    f"list_of_kwargs has {len(own)} entries for {len(self.chosen)} envs."
                )
            kwargs["list_of_kwargs"] = [own[place] for place in self._places]
        if masks is None:
            given = {x.path: ~self.layout.flags[x.done].zero() for x in self.layout.tree.tops}
        else:
            given = masks.given
        wide = Masks(batch.layout.tree, {path: self._mask(x) for path, x in given.items()})
        args = ResetArgs(self._spread(args.data), kwargs)
        return self._own(self._whole._boundary.reset_for_slice(wide, args))

    def step(self, inputs: TimeStep, step_mask: Tensor | None) -> TimeStep:
        return self._own(self._call(self.batch.step, inputs, step_mask))

    def step_and_reset(self, inputs: TimeStep, step_mask: Tensor | None) -> Outcome:
        after, first, masks = self._call(self.batch.step_and_reset, inputs, step_mask)
        own = masks_of(self.layout.tree, self._own(masks.given))
        return Outcome(self._own(after), self._own(first), own)

    def seed(self, seeding: Seeding) -> None:
        batch = self.batch
        rows = batch.transport.layouts[0].batch_size.numel()
        for place, index in enumerate(self.chosen if seeding.seed is not None else ()):
            batch.recovery.seedings[index] = own = seeding.of_child(place, rows)
            batch.call("seed", {index: (own,)})

    def seed_episodes(self, seed: int, streams: Tensor) -> None:
        wide = streams[self._places]
        self.batch.seed_episodes(seed, torch.where(align(self._is_chosen, wide.shape), wide, -1))

    def set_options(self, values: dict[str, Tensor], rows: Tensor) -> None:
        self.batch.set_options(self._spread(values), self._mask(rows))

    def next_options(self) -> dict[str, Tensor]:
        return self._own(self.batch.next_options())

    def state(self) -> State:
        raise InputError("Some of a batch's envs can't be saved alone. Save the whole batch.")

    def call_all(self, method: str, *args: Any) -> list[Any]:
        return self.batch.call(method, dict.fromkeys(self.chosen, args))

    def _call(self, step: Any, inputs: TimeStep, step_mask: Tensor | None) -> Any:
        boundary = self._whole._boundary
        boundary.require_consistent("step some of its envs")
        rows = ~self.layout.step_mask_spec.zero() if step_mask is None else step_mask
        boundary.left_by = None
        return boundary.run(step, self._spread(inputs), self._mask(rows), self.chosen)

    def _own(self, values: dict[Any, Tensor]) -> dict[Any, Tensor]:
        return {key: value[self.chosen] for key, value in values.items()}

    def _spread(self, values: dict[Any, Tensor]) -> dict[Any, Tensor]:
        return {key: value[self._places] for key, value in values.items()}

    def _mask(self, mask: Tensor) -> Tensor:
        wide = mask[self._places]
        return wide & align(self._is_chosen, wide.shape)
