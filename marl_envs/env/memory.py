"""Memory for steps and batches."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Collection, Iterable
from functools import partial
from itertools import starmap
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from marl_envs.core.alignment import WORTH_THREADS, array_of
from marl_envs.core.internals import clone_all, empty_on_cpu
from marl_envs.core.keys import Key, TimeStep

_LARGE = 2**17  # bytes. The allocator itself reuses smaller blocks, and leaves gaps between larger.
_LARGE_FOR_A_STEP = 2**20
CACHE_LINE = 64
_STEPS_IN_USE = 3  # by a loop that keeps none: the last, this one, and one that is being dropped
_BLOCKS_IN_USE = 2 * _STEPS_IN_USE  # A transition and the next input have tensors of one size.
_ONE_THREAD = range(2**15 + 1, WORTH_THREADS)  # elements; below these, torch uses one thread itself

Allocator = Callable[[], list[Tensor]]
Cloner = Callable[[tuple[Any, ...]], list[Any]]


def numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    return torch.empty(0, dtype=dtype, device="cpu").numpy().dtype


def cpu_allocator(forms: Iterable[tuple[torch.Size, torch.dtype]]) -> Allocator:
    """The quickest way to new, contiguous tensors of these forms on every step.

    Each large one has blocks of its own, since a kernel writes some outputs past the caches.
    """
    small, large = [], []
    for at, (shape, dtype) in enumerate(forms):
        if shape.numel() * dtype.itemsize < _LARGE:
            small.append((tuple(shape), torch.empty(shape, device="meta").stride(), dtype))
        else:
            large.append((at, _Recycler(shape, numpy_dtype(dtype), _STEPS_IN_USE)))

    def allocate() -> list[Tensor]:
        tensors = [*starmap(empty_on_cpu, small)]
        for at, recycler in large:
            tensors.insert(at, recycler.new())
        return tensors

    return allocate


def cloner(shapes: Iterable[torch.Size]) -> Cloner:
    """How to copy a step's values, which have these shapes."""
    some_are_large = any(shape.numel() >= _ONE_THREAD.start for shape in shapes)
    return partial(_clone_large_apart, Memory(_BLOCKS_IN_USE)) if some_are_large else clone_all


def copies_of(
    keys: Collection[Key], values: TimeStep, own: Collection[Key], clone: Cloner
) -> list[Any]:
    """The value at each of `keys`: a copy, unless it is the caller's `own` already."""
    if not own:
        return clone(tuple(map(values.__getitem__, keys)))
    rest = iter(clone(tuple([values[key] for key in keys if key not in own])))
    return [values[key] if key in own else next(rest) for key in keys]


def _clone_large_apart(memory: Memory, values: tuple[Any, ...]) -> list[Any]:
    large = [at for at, x in enumerate(values) if x.numel() >= _ONE_THREAD.start]
    copies = clone_all(tuple(x for at, x in enumerate(values) if at not in large))
    for at in large:
        copies.insert(at, _clone_large(memory, values[at]))
    return copies


def _clone_large(memory: Memory, value: Any) -> Any:
    if (array := array_of(value)) is None:
        return value.clone()
    if array.nbytes < _LARGE_FOR_A_STEP:
        return torch.from_numpy(array.copy())
    copy = memory.new(array.shape, value.dtype, value.device)
    copy_into(copy, value)
    return copy


def copy_into(target: Tensor, value: Tensor) -> None:
    """For a `target` on the CPU. Torch would copy in threads, which then spin on the cores that a
    simulator's own threads or workers need. Up to a few megabytes, one thread is as fast."""
    alike = target.numel() in _ONE_THREAD and value.dtype == target.dtype
    if alike and (array := array_of(value)) is not None:
        np.copyto(target.numpy(), array)
    else:
        target.copy_(value)


class _Lease(np.ndarray):
    """A view of a block. A storage holds it for as long as any tensor on it lives."""

    __slots__ = "block", "home"
    block: NDArray[Any]
    home: weakref.ref[_Recycler]

    def __del__(self) -> None:
        if (home := self.home()) is not None and len(home.free) < home.most:
            home.free.append(self.block)


class _Recycler:
    """Blocks of one form. It keeps the `most` that were dropped first."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype[Any], most: float) -> None:
        self._shape, self._dtype, self.most = shape, dtype, most
        self.free: list[NDArray[Any]] = []

    def new(self) -> Tensor:
        block = self.free.pop() if self.free else self._block()
        lease = block.view(_Lease)
        lease.block, lease.home = block, weakref.ref(self)
        return torch.from_numpy(lease)

    def _block(self) -> NDArray[Any]:
        # NumPy asks for huge pages, which saves most of the time that first writes take.
        room = np.empty(math.prod(self._shape) * self._dtype.itemsize + CACHE_LINE, np.uint8)
        return np.ndarray(self._shape, self._dtype, room, -room.ctypes.data % CACHE_LINE)


class Memory:
    """New tensors. On the CPU, their memory is that of dropped ones where there are any.

    The system takes longer to clear new pages than a kernel takes to fill them. Of each size, it
    keeps at `most` so many.
    """

    def __init__(self, most: float = math.inf) -> None:
        self._most = most
        self._recyclers: dict[int, _Recycler] = {}
        self._stages: dict[int, tuple[Tensor, tuple[Tensor, ...]]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Memory, (self._most,)

    def new(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if device.type != "cpu" or size < _LARGE:
            return torch.empty(shape, dtype=dtype, device=device)
        if size not in self._recyclers:
            self._recyclers[size] = _Recycler((size,), np.dtype(np.uint8), self._most)
        # Detached, or autograd would take it for a view and refuse some writes to it.
        return self._recyclers[size].new().view(dtype).view(shape).detach()

    def stage(self, place: int, like: Any, length: int) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Room for `length` such values, and a view of each. A later batch gets the same again."""
        shape, known = (length, *like.shape), self._stages.get(place)
        if known is None or (known[0].shape, known[0].dtype) != (shape, like.dtype):
            whole = torch.empty(shape, dtype=like.dtype, device=like.device)
            known = self._stages[place] = whole, whole.unbind()
        return known

    def release(self) -> None:
        """Let go of the memory that is not in use."""
        for recycler in self._recyclers.values():
            recycler.free.clear()
