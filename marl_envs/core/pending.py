"""Steps that have been sent to workers and not yet received."""

from __future__ import annotations

from collections.abc import Collection
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from marl_envs.core.alignment import align, may_be_set, pick
from marl_envs.core.errors import CallOrderError, WorkerError
from marl_envs.core.keys import TimeStep
from marl_envs.core.layout import Layout


class Workers:
    """The parts of a batch that step on their own. All the layers above the batch share this.

    In every layer, a worker's rows are an equal run of the first dimension.
    """

    def __init__(self, count: int) -> None:
        self.count = count
        self.pending: list[int] = []  # oldest first
        self.failed: set[int] = set()  # raised in a step that was sent, and not reset since
        self.sender: object = None  # stands for the env that the pending steps were sent through
        self.hidden_from: str | None = None  # a transform that is being shown a step too late

    def ready(self, least: int) -> list[int]:
        """The pending workers that have finished, oldest first, once there are `least`."""
        return list(self.pending)

    def raised(self) -> dict[int, WorkerError]:
        """What each worker raised in a step that failed. Only the first was passed on."""
        return {}

    def require_idle(self, action: str) -> None:
        if self.pending:
            raise CallOrderError(
                f"Can't {action}: workers {sorted(self.pending)} have steps that were sent and "
                "not received. Call env.recv() while env.pending_workers has any, or reset every "
                "row to drop those steps."
            )

    def require_healthy(self, action: str, among: Collection[int] | None = None) -> None:
        failed = sorted(self.failed if among is None else self.failed.intersection(among))
        if failed:
            raise CallOrderError(
                f"Can't {action}: the last step of workers {failed} failed. Reset all their rows."
            )

    def rows(self, layout: Layout, chosen: Collection[int]) -> Tensor | None:
        """The mask of the rows of the `chosen` workers; None if that is every row."""
        if len(chosen) == self.count:
            return None
        return _mask(self.count, frozenset(chosen), layout.tree.row_shape, layout.device)


class Sent:
    """What one layer was given for each worker's latest step."""

    def __init__(self, workers: Workers, layout: Layout) -> None:
        self._workers, self._layout = workers, layout
        self._inputs: TimeStep = {}
        self._every_row = self._active = ~layout.step_mask_spec.zero()

    def add(self, chosen: list[int], inputs: TimeStep, step_mask: Tensor | None) -> None:
        count, old = self._workers.count, self._inputs if self._workers.pending else {}
        self._inputs = {}
        for key, value in inputs.items():
            if key in old:
                mask = _mask(count, frozenset(chosen), value.shape[:1], value.device)
                self._inputs[key] = pick(align(mask, value.shape), value, old[key])
            else:
                self._inputs[key] = value.clone()
        rows = self._workers.rows(self._layout, chosen)
        step_mask = self._every_row if step_mask is None else step_mask
        self._active = step_mask if rows is None else torch.where(rows, step_mask, self._active)

    def take(self, chosen: list[int]) -> tuple[TimeStep, Tensor | None]:
        """Inputs that are right for the `chosen` workers, and the rows of theirs that stepped."""
        rows = self._workers.rows(self._layout, chosen)
        if rows is None:
            return self._inputs, self._active if may_be_set(~self._active) else None
        return self._inputs, self._active & rows


@lru_cache(maxsize=512)
def _mask(count: int, chosen: frozenset[int], shape: torch.Size, device: Any) -> Tensor:
    flags = torch.tensor([worker in chosen for worker in range(count)], device=device)
    return flags.repeat_interleave(shape.numel() // count).view(shape)
