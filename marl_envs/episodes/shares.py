"""The part of the batch that each policy of a `Seats` plays, and the way back to the whole."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from marl_envs.core.internals import put_rows
from marl_envs.core.keys import NEXT, Key, is_under
from marl_envs.core.non_tensors import Numbering, moved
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
        self._lines = {at: rows for at, own in enumerate(plays) if len(rows := own.nonzero()[0])}
        self._index = {at: self._tensor(rows) for at, rows in self._lines.items()}
        self.rows = self._lines  # by policy: the env's row behind each row of its input
        self._sources: dict[tuple[range, tuple[int, ...]], tuple[Tensor, bool]] = {}

    def has_seat(self, policy: int, seats: range) -> bool:
        return bool((self._policies[:, seats.start : seats.stop] == policy).any())

    def take(self, policy: int, key: Key, value: Any) -> Any:
        """The policy's part of a value for every row."""
        index = self._index[policy]
        return value.index_select(0, index) if isinstance(value, Tensor) else value[index]

    def put(self, policy: int, whole: Tensor, part: Tensor) -> Tensor:
        return put_rows(whole.clone(), self._index[policy].to(part.device), part)

    def row_shape(self, part: Tensor) -> torch.Size:
        """The shape in one row of the value that a policy has written this part of."""
        return part.shape[1:]

    def part_shape(self, policy: int, row_shape: torch.Size) -> torch.Size:
        return torch.Size((len(self.rows[policy]), *row_shape))

    def merged(self, outputs: dict[int, Any], owners: range) -> Any:
        """A value for every row, from policies' values for their own rows, with zeros for the rest.

        Each of the seats `owners` has its own policy's part. With none, `outputs` has one policy.
        """
        if not isinstance(next(iter(outputs.values())), Tensor):
            numbering = Numbering()
            numbers = {at: numbering.numbers(x) for at, x in outputs.items()}
            return numbering.objects(self._merged(numbers, owners))
        return self._merged(outputs, owners)

    def _merged(self, outputs: dict[int, Tensor], owners: range) -> Tensor:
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
        rows, total = len(self._policies), sum(len(self._lines[at]) for at in writers)
        lines, start = np.full((max(self._lines) + 1, rows), total), 0
        for at in writers:
            stop = start + len(self._lines[at])
            if at not in self.guests:
                lines[at, self._lines[at]] = np.arange(start, stop)
            start = stop
        if not owners:
            return self._tensor(lines[writers[0]]), True
        own = lines[self._policies[:, owners.start : owners.stop], self._every_row[:, None]]
        places = own * len(owners) + np.arange(len(owners))
        return self._tensor(places.reshape(-1)), len(writers) < len(self._lines)

    def _tensor(self, numbers: Numbers) -> Tensor:
        return torch.from_numpy(numbers).to(self._device)


class AgentShares(Shares):
    """Each agent of the one `group` is a row of its own, with a group of one."""

    def __init__(
        self, policies: Numbers, count: int, guests: Iterable[int], device: torch.device, group: Key
    ) -> None:
        super().__init__(policies.reshape(-1, 1), count, guests, device)
        self._group, self._agents = group, policies.shape[1]
        self.rows = {at: x // self._agents for at, x in self.rows.items()}

    def take(self, policy: int, key: Key, value: Any) -> Any:
        if is_in_group(key, self._group):
            return super().take(policy, key, moved(_apart, value))
        return value[self._tensor(self.rows[policy])]

    def put(self, policy: int, whole: Tensor, part: Tensor) -> Tensor:
        return super().put(policy, _apart(whole), part).view(whole.shape)

    def row_shape(self, part: Tensor) -> torch.Size:
        return torch.Size((self._agents, *part.shape[2:]))

    def part_shape(self, policy: int, row_shape: torch.Size) -> torch.Size:
        return torch.Size((len(self.rows[policy]), 1, *row_shape[1:]))

    def _merged(self, outputs: dict[int, Tensor], owners: range) -> Tensor:
        apart = super()._merged(outputs, range(1))
        return apart.view(len(apart) // self._agents, *self.row_shape(apart))


def is_in_group(key: Key, group: Key) -> bool:
    return is_under(key[1:] if key[0] == NEXT else key, group)


def _apart(value: Tensor) -> Tensor:
    rows, agents, *shape = value.shape
    return value.reshape(rows * agents, 1, *shape)
