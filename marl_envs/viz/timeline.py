"""`draw_timeline`."""

from __future__ import annotations

from os import PathLike
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from tensordict import TensorDictBase

from marl_envs.core.errors import InputError
from marl_envs.viz.chart import draw_chart, telling_rows
from marl_envs.viz.events import find_events
from marl_envs.viz.files import TIMELINE_SUFFIXES, PictureFile

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_CHOSEN_ROWS = 256


def draw_timeline(
    rollout: TensorDictBase,
    path: str | PathLike[str] | None = None,
    *,
    rows: Any = None,
    title: str | None = None,
) -> Figure:
    """Rows against time, with episodes and lives. Resets that don't match the flags are red.

    Args:
        rollout: transitions with time as the last batch dimension: a rollout, a collector's batch
            or padded episodes.
        path: a .png, .svg or .pdf file to write, or to replace.
        rows: the flat indices to draw: one, a list, a tensor or a slice. By default as many as
            stay readable, those with wrong resets first. All rows are checked either way.
        title: by default, how many rows and steps there are.
    """
    file = None if path is None else PictureFile(path, TIMELINE_SUFFIXES)
    events = find_events(rollout)
    count, steps = events.stepped.shape
    shown = telling_rows(events) if rows is None else _chosen(rows, count)
    if title is None:
        title = f"{len(shown)} of {count:,} rows, {steps:,} steps"
    figure: Figure = draw_chart(events, shown, shown, title)
    if file is not None:
        with file.draft() as draft:
            figure.savefig(draft)
    return figure


def _chosen(rows: Any, count: int) -> list[int]:
    try:
        index = rows if isinstance(rows, slice) else torch.as_tensor(rows).cpu().numpy().ravel()
        chosen: list[int] = np.arange(count)[index].tolist()
    except (IndexError, RuntimeError, TypeError, ValueError):
        chosen = []
    if not 0 < len(chosen) <= _MOST_CHOSEN_ROWS:
        raise InputError(
            f"rows must be flat indices from 0 to {count - 1}, at least one and at most "
            f"{_MOST_CHOSEN_ROWS}; got {rows!r}."
        )
    return chosen
