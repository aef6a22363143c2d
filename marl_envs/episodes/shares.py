"""The rows in which each policy of a `Seats` plays, and the way back from those to the batch."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from marl_envs.episodes.play import Numbers


class Shares:
    """`policies` is `[row, seat]`. Each of `guests` that has no seat runs on row 0, for nobody."""

    def __init__(
        self, policies: Numbers, count: int, guests: Iterable[int], device: torch.device
    ) -> None:
        self._policies, self._device = policies, device
        self._every_row = np.arange(len(policies))
        plays = np.zeros((count, len(policies)), bool)
        plays[policies.T, self._every_row] = True
        self.guests = [at for at in guests if not plays[at].any()]
        if self.guests:
            plays[self.guests, 0] = True
        self.rows = {at: rows for at, own in enumerate(plays) if len(rows := own.nonzero()[0])}
        self.index = {at: self._tensor(rows) for at, rows in self.rows.items()}
        self._sources: dict[tuple[range, tuple[int, ...]], tuple[Tensor, bool]] = {}

    def has_seat(self, policy: int, seats: range) -> bool:
        return bool((self._policies[:, seats.start : seats.stop] == policy).any())

    def merged(self, outputs: dict[int, Tensor], owners: range) -> Tensor:
        """A value for every row, from policies' values for their own rows, with zeros for the rest.

        Each of the seats `owners` has its own policy's part. With none, `outputs` has one policy.
        """
        which, count = (owners, tuple(outputs)), len(owners) or 1
        if which not in self._sources:
            self._sources[which] = self._find_sources(*which)
        (sources, has_gaps), parts = self._sources[which], list(outputs.values())
        shape = parts[0].shape[1:]
        if has_gaps:
            parts.append(parts[0].new_zeros((1, *shape)))
        joined = torch.cat(parts)
        by_seat = joined.reshape(joined.shape[0] * count, shape.numel() // count)
        return by_seat.index_select(0, sources).view(len(self._policies), *shape)

    def _find_sources(self, owners: range, writers: tuple[int, ...]) -> tuple[Tensor, bool]:
        """Each seat's place in the writers' joined outputs, which a row of zeros may follow."""
        rows, total = len(self._policies), sum(len(self.rows[at]) for at in writers)
        lines, start = np.full((max(self.rows) + 1, rows), total), 0
        for at in writers:
            stop = start + len(self.rows[at])
            if at not in self.guests:
                lines[at, self.rows[at]] = np.arange(start, stop)
            start = stop
        if not owners:
            return self._tensor(lines[writers[0]]), True
        own = lines[self._policies[:, owners.start : owners.stop], self._every_row[:, None]]
        places = own * len(owners) + np.arange(len(owners))
        return self._tensor(places.reshape(-1)), len(writers) < len(self.rows)

    def _tensor(self, numbers: Numbers) -> Tensor:
        return torch.from_numpy(numbers).to(self._device)
