"""`marl-envs run --timeline`: keeps the start of a run, and draws it."""

from __future__ import annotations

import torch
from tensordict import TensorDictBase

from marl_envs.viz.chart import MOST_ROWS, draw_chart, spread, telling_rows
from marl_envs.viz.events import find_events
from marl_envs.viz.files import PictureFile

_MOST_STEPS = 500


class Excerpt:
    """The first steps of some rows from every part of the batch, so that memory stays bounded."""

    def __init__(self, file: PictureFile, id: str, rows: int, unit: str = "row") -> None:
        self._file, self._id, self._count, self._unit = file, id, rows, unit
        self._rows = torch.from_numpy(spread(rows, MOST_ROWS))
        self._parts: list[TensorDictBase] = []
        self._steps = 0

    def add(self, batch: TensorDictBase) -> None:
        if self._steps < _MOST_STEPS:
            index = torch.unravel_index(self._rows, batch.shape[:-1])
            self._parts.append(batch[index][:, : _MOST_STEPS - self._steps].clone().cpu())
        self._steps += batch.shape[-1]

    def draw(self) -> None:
        events = find_events(torch.cat(self._parts, 1))
        shown = telling_rows(events)
        title = f"{self._id}: {len(shown)} of {self._count:,} {self._unit}s"
        if self._steps > _MOST_STEPS:
            title += f", the first {_MOST_STEPS} of {self._steps:,} steps"
        figure = draw_chart(events, shown, self._rows[shown].tolist(), title, self._unit)
        with self._file.draft() as draft:
            figure.savefig(draft)
