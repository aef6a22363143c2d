"""Keeps an observation manager's memory as it is when we observe once more than Isaac Lab does."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from marl_envs.adapters.base import cloned
from marl_envs.adapters.trial import undo_for
from marl_envs.core.alignment import align
from marl_envs.snapshot.row_arrays import save_rows


def has_memory(manager: Any) -> bool:
    return bool(_histories(manager) or _delays(manager))


def observe_aside(manager: Any) -> Any:
    """What the manager would give at the end of this step. It is left as it was."""
    undo = undo_for((_histories(manager), _delays(manager), _filters(manager)))
    try:
        # Older versions have no such argument, and always add to the history.
        newer = "update_history" in inspect.signature(manager.compute).parameters
        return cloned(manager.compute(update_history=True) if newer else manager.compute())
    finally:
        undo()


@contextmanager
def other_rows_kept(manager: Any, rows: Tensor) -> Iterator[None]:
    """The manager observes within it, which counts only for the `(B, 1)` mask `rows`."""
    histories = [(x, x.buffer.clone()) for x in _histories(manager)]
    delays = [
        (x, x._buffer.clone(), x.num_pushes.clone(), x.time_lags.clone()) for x in _delays(manager)
    ]
    filters = save_rows(_filters(manager), rows.shape[:1])
    yield
    filters.restore_except(rows)
    for history, old in histories:
        frames = torch.where(align(rows, old.shape), history.buffer, old)
        for frame in frames.unbind(1):  # The way that works whatever the buffer's inner form.
            history.append(frame)
    for delay, ring, pushes, lags in delays:
        # All rows share the place to write at, so the others' frames move on with it.
        delay._buffer.copy_(
            torch.where(align(rows, ring.shape[1:]), delay._buffer, ring.roll(1, 0))
        )
        delay.num_pushes.copy_(torch.where(rows[:, 0], delay.num_pushes, pushes))
        delay.time_lags.copy_(torch.where(rows[:, 0], delay.time_lags, lags))


def _histories(manager: Any) -> list[Any]:
    return _by_term(manager, "_group_obs_term_history_buffer")


def _delays(manager: Any) -> list[Any]:
    return _by_term(manager, "_group_obs_term_delay_buffer")


def _filters(manager: Any) -> list[Any]:
    """Modifiers and noise models."""
    return list(getattr(manager, "_group_obs_class_instances", ()))


def _by_term(manager: Any, name: str) -> list[Any]:
    return [x for group in getattr(manager, name, {}).values() for x in group.values()]
