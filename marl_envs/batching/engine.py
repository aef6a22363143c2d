"""A batch of shards as one engine, whatever the transport."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from marl_envs.batching.transport import Calls, Transport
from marl_envs.core.engine import NO_ARGS, Engine, Outcome, ResetArgs
from marl_envs.core.errors import InputError
from marl_envs.core.keys import Frame
from marl_envs.core.masks import Masks, automatic_masks
from marl_envs.core.seeding import Seeding


class BatchEngine(Engine):
    def __init__(self, transport: Transport, device: torch.device | None) -> None:
        self.transport = transport
        first = transport.layouts[0]
        self.layout = first.stacked(transport.layouts, device or first.device)
        self.current = {}
        self._count, self._rows_each = len(transport.layouts), first.batch_size.numel()
        self._everyone: dict[int, Tensor | None] = dict.fromkeys(range(self._count))
        transport.start(self.layout)
        # Even envs that were made with one seed get streams of their own.
        self.seed(Seeding(None))

    def __getstate__(self) -> dict[str, Any]:
        """Workers' episodes don't go with a copy, so it needs a reset."""
        return {**vars(self), "current": self.current if self.transport.in_process else {}}

    def reset(self, masks: Masks | None, args: ResetArgs = NO_ARGS) -> Frame:
        kwargs = dict(args.kwargs)
        own_kwargs = kwargs.pop("list_of_kwargs", None) or [{}] * self._count
        if len(own_kwargs) != self._count:
            raise InputError(
                f"list_of_kwargs has {len(own_kwargs)} entries for {self._count} envs."
            )
        calls: Calls = {}
        parts = {} if masks is None else {p: self._by_shard(x) for p, x in masks.given.items()}
        for index in range(self._count):
            given = {p: masks.given[p][index] for p in parts if masks and parts[p][index]}
            if masks is None or given:
                data = {key: value[index] for key, value in args.data.items()}
                calls[index] = given or None, ResetArgs(data, {**own_kwargs[index], **kwargs})
        if calls:
            self.current = self.transport.reset(calls)
        return self.current

    def step(self, inputs: Frame, active: Tensor | None) -> Frame:
        self.current, _ = self.transport.step(inputs, self._stepping(active), then_reset=False)
        return self.current

    def step_and_reset(self, inputs: Frame, active: Tensor | None) -> Outcome:
        after, first = self.transport.step(inputs, self._stepping(active), then_reset=True)
        self.current = after if first is None else first
        masks = None if first is None else automatic_masks(self.layout.tree, after, active)
        return Outcome(after, self.current, masks)

    def seed(self, seeding: Seeding) -> None:
        shards = range(self._count)
        self.transport.call("seed", {i: (seeding.of_child(i, self._rows_each),) for i in shards})

    def seed_episodes(self, seed: int, streams: Tensor) -> None:
        shards = [index for index, count in enumerate(self._by_shard(streams >= 0)) if count]
        self.transport.call("seed_episodes", {index: (seed, streams[index]) for index in shards})

    def set_options(self, values: dict[str, Tensor], rows: Tensor) -> None:
        calls = {
            index: ({name: value[index] for name, value in values.items()}, rows[index])
            for index in range(self._count)
        }
        self.transport.call("set_options", calls)

    def move_to(self, device: torch.device) -> None:
        layouts = self.transport.layouts
        self.layout = self.transport.layout = layouts[0].stacked(layouts, device)
        self.current = {key: value.to(device) for key, value in self.current.items()}

    def call_all(self, method: str, *args: Any) -> list[Any]:
        return self.transport.call(method, dict.fromkeys(range(self._count), args))

    def close(self) -> None:
        self.transport.close()

    def _stepping(self, active: Tensor | None) -> dict[int, Tensor | None]:
        """The shards with a row to step, each with its mask unless that is all true."""
        if active is None:
            return self._everyone
        return {
            index: None if count == self._rows_each else active[index]
            for index, count in enumerate(self._by_shard(active))
            if count
        }

    def _by_shard(self, mask: Tensor) -> list[int]:
        return mask.reshape(self._count, -1).sum(1).tolist()
