"""A shard in a process of its own: how it answers its batch's messages."""

from __future__ import annotations

import contextlib
import random
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torchrl.data import NonTensor

from marl_envs.batching import channel
from marl_envs.batching.factories import PackedFactory
from marl_envs.batching.shard import Shard
from marl_envs.core.keys import STEP, TimeStep


class Failure(NamedTuple):
    """An exception on its way to the parent."""

    summary: str
    trace: str
    error: bytes | None

    @classmethod
    def of(cls, error: BaseException) -> Failure:
        data = None
        with contextlib.suppress(Exception):
            data = channel.dumps(error)
        trace = "".join(traceback.format_exception(error))
        return cls(f"{type(error).__name__}: {error}", trace, data)


class Tensors(Protocol):
    """The way that a shard's tensors take. Messages carry the rest."""

    def read_inputs(self) -> TimeStep: ...

    def write_results(self, after: TimeStep | None, first: TimeStep) -> None: ...

    def step_in_place(self, step: Callable[[TimeStep, TimeStep], bool | None]) -> bool | None:
        """Offer `step` the results' own memory."""


class Host:
    tensors: Tensors

    def __init__(self, factory: PackedFactory, threads: int, dtype: torch.dtype) -> None:
        torch.set_num_threads(threads)
        torch.set_default_dtype(dtype)
        # Forked workers would otherwise all draw the same numbers from the global generators.
        torch.default_generator.seed()
        np.random.seed()
        random.seed()
        self.shard = Shard(factory.unpack())
        outputs = self.shard.engine.layout.outputs
        self._loose = [key for key, spec in outputs.items() if isinstance(spec, NonTensor)]

    def answer(self, command: bytes, message: bytes | None) -> bytes:
        try:
            if message is None:
                was_reset, _, _ = self.step({}, command == channel.STEP_AND_RESET)
                return channel.STEPPED_AND_RESET if was_reset else channel.STEPPED
            method, args = channel.loads(message)
            own = method in ("step", "reset", "load", "show", "attribute")
            return channel.framed(getattr(self if own else self.shard, method)(*args))
        except Exception as error:
            return channel.framed(Failure.of(error))

    def step(self, loose: TimeStep, then_reset: bool) -> tuple[bool, TimeStep, TimeStep]:
        """`loose`, and the time steps returned, have the values that are no tensors."""
        inputs = {**self.tensors.read_inputs(), **loose}
        step_mask = inputs.pop((STEP,), None)
        step_mask = None if step_mask is None or step_mask.all() else step_mask.clone()
        if then_reset:
            step = partial(self.shard.engine.step_and_reset_into, inputs, step_mask)
            if (was_reset := self.tensors.step_in_place(step)) is not None:
                return was_reset, {}, {}
        after, first, masks = self.shard.step(inputs, step_mask, then_reset)
        self.tensors.write_results(after, first)
        return bool(masks), self._loose_part(after), self._loose_part(first)

    def reset(self, *args: Any) -> TimeStep:
        return self._publish(self.shard.reset(*args))

    def load(self, *args: Any) -> TimeStep:
        return self._publish(self.shard.load(*args))

    def show(self) -> TimeStep:
        current = self.shard.show()
        assert current, "The batch would read an old time step from the shared memory."
        return self._publish(current)

    def attribute(self, path: tuple[str, ...]) -> Any:
        """Plain data as it is. What is called, or can't travel, stays here."""
        value = self.shard.attribute(path)
        if isinstance(value, list) or not callable(value):
            with contextlib.suppress(Exception):
                channel.dumps(value)
                return value
        return stays_in_worker

    def _publish(self, current: TimeStep) -> TimeStep:
        if current:
            self.tensors.write_results(None, current)
        return self._loose_part(current)

    def _loose_part(self, time_step: TimeStep) -> TimeStep:
        return {key: time_step[key] for key in self._loose if key in time_step}


def stays_in_worker() -> None:
    """Stands for an attribute that can only be called or looked into."""
