"""Outputs that are made, and freed, while the host waits for the GPU.

For a small step, that takes as long as the step itself.
"""

from __future__ import annotations

from collections import deque
from functools import partial
from itertools import starmap
from operator import itemgetter
from struct import Struct

import torch
from torch import Tensor

from marl_envs.authoring.kernel.calls import aligned
from marl_envs.authoring.kernel.cuda.driver import Driver, TensorForm
from marl_envs.authoring.kernel.cuda.internals import part_of

MOST_BYTES = 2**24  # Larger outputs take the GPU much longer than they take to allocate.
_MOST_SHARED = 2**16  # bytes of a mask that has no memory of its own
_CALLS_HELD = 2  # By then a loop has dropped a call's results, so it is we who free them.


class Outputs(list[Tensor]):
    __slots__ = ("addresses",)
    addresses: bytes  # as a table has them


class Stock:
    """The outputs of the next call of one kind. Their small masks share one allocation."""

    def __init__(self, likes: list[Tensor], driver: Driver) -> None:
        self._driver, self._pack = driver, Struct(f"{len(likes)}q").pack
        self._forms: list[TensorForm] = []
        self._parts: list[tuple[tuple[int, ...], tuple[int, ...], int]] = []
        own, shared, end = [], [], 0
        for at, like in enumerate(likes):
            if like.dtype == torch.bool and like.nbytes <= _MOST_SHARED:
                shared.append(at)
                self._parts.append((tuple(like.shape), like.stride(), end))
                end += aligned(like.nbytes)
            else:
                own.append(at)
                self._forms.append((tuple(like.shape), like.stride(), like.dtype))
        self._forms.append(((end,), (1,), torch.bool))
        self._in_order = itemgetter(*map([*own, *shared].index, range(len(likes))))
        self._held: deque[Outputs] = deque(maxlen=_CALLS_HELD + 1)
        self._stream: int | None = None  # on which the last was made, until it is taken

    def take(self, stream: int) -> Outputs | None:
        """Memory belongs to the stream on which it was made."""
        made_on, self._stream = self._stream, None
        return self._held[-1] if made_on == stream else None

    def refill(self, stream: int) -> None:
        try:
            tensors = self._driver.new_tensors(self._forms)
        except torch.OutOfMemoryError:  # It would cost the step that is under way.
            self._held.clear()
            return
        if tensors is not None:
            tensors += starmap(partial(part_of, tensors.pop()), self._parts)
            outputs = Outputs(self._in_order(tensors))
            outputs.addresses = self._pack(*map(Tensor.data_ptr, outputs))
            self._held.append(outputs)
            self._stream = stream
