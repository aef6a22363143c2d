"""Tensors as bytes in Ray's messages. Only those that have changed travel."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from marl_envs.batching.buffers import Buffers, Place, Plan
from marl_envs.core.keys import Key, TimeStep

# One entry for each key of a part of the plan: its bytes, or None if there is nothing new.
Payload = list[Any]
_AS_AFTER = True  # in place of the bytes of a current value that the step's result has too
_MOST_INLINE = 2**15  # bytes. `bytes` are pickled fastest, but an array is copied less often.


def _encoded(tensor: Tensor) -> Any:
    if tensor.dtype == torch.bfloat16:
        tensor = tensor.view(torch.int16)
    array = tensor.numpy(force=True)
    return array.tobytes() if array.nbytes <= _MOST_INLINE else np.ascontiguousarray(array)


def _bytes_of(tensor: Tensor) -> Any:
    return tensor.view(-1).view(torch.uint8).numpy()


class ActorSide:
    """What a shard reads and writes in place of shared memory."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        places: dict[Key, Place] = {**plan.actions, **plan.optional}
        self._inputs = {key: torch.empty(x.shape[1:], dtype=x.dtype) for key, x in places.items()}
        self._bytes = {key: _bytes_of(tensor) for key, tensor in self._inputs.items()}
        self._after: TimeStep = {}  # as the batch last got them
        self._first: TimeStep = {}
        self.arrived: Payload = []
        self.leaving: list[Payload] = []

    def read_inputs(self) -> TimeStep:
        inputs = {}
        for (key, target), data in zip(self._bytes.items(), self.arrived, strict=True):
            if data is not None:
                target[:] = np.frombuffer(data, np.uint8)
                inputs[key] = self._inputs[key]
        return inputs

    def step_in_place(self, step: object) -> None:
        """A message has no memory to offer."""

    def write_results(self, after: TimeStep | None, first: TimeStep) -> None:
        old_after, old_first = self._after, self._first
        after = old_after if after is None else after
        self.leaving = [
            [
                None if after.get(key) is old_after.get(key) else _encoded(after[key])
                for key in self._plan.after
            ],
            [
                None
                if first[key] is old_first.get(key)
                else _AS_AFTER
                if first[key] is after.get(key)
                else _encoded(first[key])
                for key in self._plan.first
            ],
        ]
        self._after, self._first = after, first


class BatchSide:
    """One shard's rows of the batch's buffers."""

    def __init__(self, buffers: Buffers, plan: Plan) -> None:
        self._buffers, self._input_keys = buffers, [*plan.actions, *plan.optional]
        self._after = {key: _bytes_of(view) for key, view in buffers.after.views.items()}
        self._first = {key: _bytes_of(view) for key, view in buffers.first.views.items()}

    def inputs(self) -> Payload:
        given = self._buffers.read_inputs()
        return [_encoded(given[key]) if key in given else None for key in self._input_keys]

    def store(self, after: Payload, first: Payload) -> None:
        for targets, payload in (self._after, after), (self._first, first):
            for (key, target), data in zip(targets.items(), payload, strict=True):
                if data is _AS_AFTER:
                    target[:] = self._after[key]
                elif data is not None:
                    target[:] = np.frombuffer(data, np.uint8)
