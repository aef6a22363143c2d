"""Brings shards that have failed back to the start of an episode."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from marl_envs.batching.transport import Calls, Transport
from marl_envs.core.alignment import align
from marl_envs.core.engine import NO_ARGS
from marl_envs.core.errors import WorkerError
from marl_envs.core.keys import LIFE_ID, NEXT_LIFE
from marl_envs.core.masks import Masks
from marl_envs.core.seeding import Seeding, checked_seed, digest

_log = logging.getLogger("marl_envs")


class Recovery:
    def __init__(self, transport: Transport, max_restarts: int | None) -> None:
        self._transport, self._max_restarts = transport, max_restarts
        self.restarts = [0] * len(transport.layouts)
        self.seedings: list[Seeding] = []
        self.episode_seeds: list[tuple[int, Tensor]] = []  # for the reset that is to come
        self.loaded: tuple[str, ...] = ()  # the checksum of the latest snapshot, if there is one
        self.orders: list[Any] = [None] * len(transport.layouts)  # to call on each rebuilt env
        self._options: dict[str, tuple[Any, Tensor]] = {}  # values, and the rows that have one
        self._unused: dict[str, Tensor] = {}  # the rows that were given one since their last reset

    def note_options(self, values: dict[str, Any], rows: Tensor) -> None:
        for name, value in values.items():
            old, given = self._options.get(name, (value, rows))
            joined: Any
            if isinstance(value, np.ndarray):  # of objects, for an outside simulator
                joined = np.where(rows.cpu().numpy(), value, old)
            else:
                joined = torch.where(align(rows, value.shape), value, old)
            self._options[name] = joined, given | rows
            self._unused[name] = self._unused.get(name, rows) | rows

    def note_reset(self, masks: Masks | None) -> None:
        self.episode_seeds.clear()
        unused = self._unused.items()
        self._unused = {name: x & ~masks.whole_rows() for name, x in unused} if masks else {}

    def forget_options(self) -> None:
        self._options.clear()
        self._unused.clear()

    def return_to(self, seedings: list[Seeding], restarts: list[int]) -> None:
        """Go back to earlier seeds. A shard that was restarted since then has lost its stream."""
        self.seedings = seedings
        for index, count in enumerate(restarts):
            if count != self.restarts[index]:
                self._seed_afresh(index)

    def recover(self, resets: Calls | None = None) -> Iterator[int]:
        """Each shard whose episodes were lost. With no restarts, those that raised are reset.

        `resets` are those of a reset that is under way, whose arguments still hold.
        """
        while failures := self._transport.take_failures():
            for index, error in failures.items():
                if self._max_restarts is None or self._restart(index, error, self._max_restarts):
                    self.start_anew(index, resets)
                yield index

    def start_anew(self, index: int, resets: Calls | None = None) -> None:
        args = resets[index][1] if resets and index in resets else NO_ARGS
        self._transport.refresh("reset", {index: (None, args)})
        if resets is None:  # The reset that the seeds are for is still to come.
            self._seed_episodes(index)

    def _restart(self, index: int, error: WorkerError, most: int) -> bool:
        if self.restarts[index] >= most:
            raise WorkerError(
                f"After {most} restarts, which is max_restarts: {error}", index
            ) from error.__cause__
        self.restarts[index] += 1
        _log.warning("Restart %d of at most %d: %s", self.restarts[index], most, error)
        lives = self._lives_so_far(index)
        if not self._transport.rebuild(index):
            return False
        place = Seeding(None, self.seedings[index].first_row, first_life=lives)
        self._transport.call("seed", {index: (place,)})
        self._set_options(index, {name: rows for name, (_, rows) in self._options.items()})
        self._seed_afresh(index)
        self._seed_episodes(index)
        self._set_options(index, self._unused)  # A sampler in the worker has drawn anew.
        if self.orders[index] is not None:
            self._transport.answers("apply", {index: (self.orders[index],)})
        return True

    def _set_options(self, index: int, rows: dict[str, Tensor]) -> None:
        for name, own in rows.items():
            values = {name: self._options[name][0][index]}
            self._transport.call("set_options", {index: (values, own[index])})

    def _seed_episodes(self, index: int) -> None:
        for seed, streams in self.episode_seeds:
            self._transport.call("seed_episodes", {index: (seed, streams[index])})

    def _seed_afresh(self, index: int) -> None:
        """A resumed run counts restarts from 0 again, so what it has loaded keeps its seeds new."""
        seeding = self.seedings[index]
        fresh = digest(checked_seed(seeding.seed), "restart", self.restarts[index], *self.loaded)
        self._transport.call("seed", {index: (Seeding(fresh % 2**31, seeding.first_row),)})

    def _lives_so_far(self, index: int) -> int:
        """The most that any of the shard's places has had, by its last published ids."""
        keys = [key for key in self._transport.layout.observations if key[-1] == LIFE_ID]
        shown = self._transport.refresh("reset", {}) if keys else {}
        return max((int(shown[key][index].max()) // NEXT_LIFE + 1 for key in keys), default=0)
