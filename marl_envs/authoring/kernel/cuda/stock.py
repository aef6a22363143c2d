"""Outputs that are made, and freed, while the host waits for the GPU.

For a small step, that takes as long as the step itself.
"""

from __future__ import annotations

from collections import deque
from struct import Struct

import torch
from torch import Tensor
from torchrl.data import TensorSpec

from marl_envs.authoring.kernel.cuda.driver import Driver, TensorForm
from marl_envs.env.memory import Allocator

_MOST_BYTES = 2**24  # Larger outputs take the GPU much longer than they take to allocate.
_CALLS_HELD = 2  # By then a loop has dropped a call's results, so it is we who free them.


class Outputs(list[Tensor]):
    __slots__ = ("addresses",)
    addresses: bytes  # as a table has them


class _Shelf:
    """For one kind of call."""

    def __init__(self, likes: list[Tensor]) -> None:
        self.forms: list[TensorForm] = [(tuple(x.shape), x.stride(), x.dtype) for x in likes]
        self.pack = Struct(f"{len(likes)}q").pack
        self.ready: tuple[int, Outputs] | None = None  # with the stream on which they were made


class Stock:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._shelves: list[_Shelf] = []
        self._emptied: _Shelf | None = None
        self._given: deque[Outputs] = deque()

    def allocator(self, specs: list[TensorSpec], plain: Allocator) -> Allocator:
        likes = [torch.empty(x.shape, dtype=x.dtype, device="meta") for x in specs]
        if sum(x.nbytes for x in likes) > _MOST_BYTES:
            return plain
        self._shelves.append(shelf := _Shelf(likes))

        def allocate() -> list[Tensor]:
            ready, shelf.ready, self._emptied = shelf.ready, None, shelf
            # Memory belongs to the stream on which it was made, and a graph needs its own.
            if ready is None or ready[0] != self._driver.eager_stream():
                return plain()
            self._given.append(ready[1])
            return ready[1]

        return allocate

    def refill(self, stream: int) -> None:
        shelf, self._emptied = self._emptied, None
        while len(self._given) > _CALLS_HELD:
            self._given.popleft()
        try:
            if shelf and (tensors := self._driver.new_tensors(shelf.forms)):
                outputs = Outputs(tensors)
                outputs.addresses = shelf.pack(*map(Tensor.data_ptr, tensors))
                shelf.ready = stream, outputs
        except torch.OutOfMemoryError:  # It would cost the step that is under way.
            self.clear()

    def clear(self) -> None:
        self._given.clear()
        for shelf in self._shelves:
            shelf.ready = None
