"""The Ray actor that hosts one shard."""

from __future__ import annotations

import sys
from typing import Any

import torch

from marl_envs.batching import channel
from marl_envs.batching.buffers import Plan
from marl_envs.batching.factories import PackedFactory
from marl_envs.batching.host import Failure, Host
from marl_envs.batching.ray import chunks
from marl_envs.batching.ray.payload import ActorSide


class Worker:
    """A reply is a list: the message, and after it any tensors."""

    def start(
        self, factory: PackedFactory, threads: int, dtype: torch.dtype, paths: list[str]
    ) -> list[Any]:
        # Where the driver's files are at hand, the factory can import what it could there.
        sys.path.extend(path for path in paths if path not in sys.path)
        try:
            self._host = Host(factory, threads, dtype)
        except Exception as error:
            return [channel.framed(Failure.of(error))]
        return [channel.framed(self._host.shard.engine.layout)]

    def attach(self, plan: Plan) -> None:
        self._host.tensors = self._tensors = ActorSide(plan)

    def answer(self, count: int, *arrived: Any) -> Any:
        """The message and the reply are in pieces; the reply in `count`."""
        tensors = self._tensors
        (message, tensors.arrived), tensors.leaving = chunks.joined(arrived), []
        reply = chunks.cut([self._host.answer(*channel.unframed(message)), *tensors.leaving], count)
        return reply[0] if count == 1 else reply

    def close(self) -> None:
        self._host.shard.close()
