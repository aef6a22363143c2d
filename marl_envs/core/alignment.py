"""One mask against one tensor: fitting it, looking at it, and picking values by it.

Masks match tensors from the left. Torch broadcasts that way one element at a time, and in threads
that then spin on the cores which workers need. So on the CPU, large tensors go through NumPy.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from marl_envs.core.internals import where

_MANY = 2**13  # elements; for fewer, the way to NumPy and back costs more than it saves
WORTH_THREADS = 2**21  # elements of a copy


def can_look(value: Tensor) -> bool:
    """Whether its values can be read for nothing: on the CPU, and in no compiled graph."""
    return value.is_cpu and not is_dynamo_compiling()


def may_be_set(mask: Tensor) -> bool:
    """False if `mask` is known to be all false."""
    if not can_look(mask):
        return True
    flags = mask.numpy().tobytes()
    return flags != bytes(len(flags))


def array_of(value: Any) -> NDArray[Any] | None:
    """The same memory as an array, if it can be had."""
    if type(value) is not Tensor or not can_look(value):
        return None
    try:
        return value.numpy()
    except (TypeError, RuntimeError):  # NumPy can't show it.
        return None


def applied(rule: Callable[..., Any], flags: Tensor, *others: Tensor) -> Tensor:
    """An elementwise `rule` of `flags`, and of masks that are aligned to them."""
    if flags.numel() < _MANY or not can_look(flags):
        result: Tensor = rule(flags, *others)
        return result
    array = flags.numpy()
    return torch.from_numpy(rule(array, *(_filled(x.numpy(), array.shape) for x in others)))


def _filled(mask: NDArray[np.bool_], shape: tuple[int, ...]) -> NDArray[np.bool_]:
    for axis, (have, want) in enumerate(zip(mask.shape, shape, strict=True)):
        if have != want:
            mask = mask.repeat(want, axis)
    return mask


class Mapped(NamedTuple):
    """`function(source)`, to be worked out only where it is picked."""

    function: Callable[[Tensor], Tensor]
    source: Tensor
    row_dims: int  # The function treats what these count one by one, and takes any number of them.


def worked_out(value: Tensor | Mapped) -> Tensor:
    return value.function(value.source) if isinstance(value, Mapped) else value


def pick(mask: Tensor, chosen: Tensor | Mapped, other: Tensor) -> Tensor:
    """`torch.where` that also takes non-tensor data."""
    if isinstance(other, Tensor):
        result = _with_slices(mask, chosen, other) if other.numel() >= _MANY else None
        return where(mask, worked_out(chosen), other) if result is None else result
    chosen = worked_out(chosen)
    if mask.all() or not mask.any():
        return chosen if mask.all() else other
    parts = zip(mask.expand(other.shape), chosen.unbind(0), other.unbind(0), strict=True)
    return torch.stack([pick(*part) for part in parts])


def _with_slices(mask: Tensor, chosen: Tensor | Mapped, other: Tensor) -> Tensor | None:
    """A copy of `other` with some slices of `chosen`, since resets are mostly few."""
    source = chosen.source if isinstance(chosen, Mapped) else chosen
    if (old := array_of(other)) is None or (new := array_of(source)) is None:
        return None
    lead = _sliced_dims(mask.shape, old.shape)
    alike = (new.shape, new.dtype) == (old.shape, old.dtype)
    if not lead or not (lead <= chosen.row_dims if isinstance(chosen, Mapped) else alike):
        return None
    flags = mask.numpy().ravel()
    if len(at := flags.nonzero()[0]) == len(flags):
        return _copy(source, new) if source is chosen else worked_out(chosen)
    new = new.reshape(len(flags), *new.shape[lead:]).take(at, 0)
    if isinstance(chosen, Mapped):
        new = chosen.function(torch.from_numpy(new)).numpy()
    result = _copy(other, old)
    result.numpy().reshape(len(flags), *old.shape[lead:])[at] = new
    return result


@lru_cache(maxsize=4096)
def _sliced_dims(mask: torch.Size, shape: tuple[int, ...]) -> int:
    """How many dimensions the mask spans, if each of its elements stands for a block; else 0."""
    lead = next(n for n in range(len(mask) + 1) if mask[n:].numel() == 1)
    return lead if len(mask) == len(shape) and mask != shape and mask[:lead] == shape[:lead] else 0


def _copy(value: Tensor, array: NDArray[Any]) -> Tensor:
    if array.size < WORTH_THREADS:
        return torch.from_numpy(array.copy())
    return value.clone(memory_format=torch.contiguous_format)


def align(mask: Tensor, shape: torch.Size) -> Tensor:
    """`mask` matched to `shape` from the left. Dimensions that `shape` lacks are ORed away."""
    if (have := mask.shape) == shape:
        return mask
    plan = _alignment if is_dynamo_compiling() else _known_alignment
    reduce_from, target = plan(have, shape)
    if reduce_from is not None:
        mask = mask.flatten(reduce_from).any(-1)
    return mask if target is None else mask.view(*target) if target else mask.view(())


def expand(mask: Tensor, shape: torch.Size) -> Tensor:
    return mask if mask.shape == shape else align(mask, shape).expand(shape)


def _alignment(have: torch.Size, want: torch.Size) -> tuple[int | None, tuple[int, ...] | None]:
    shared = 0
    while shared < min(len(have), len(want)) and have[shared] == want[shared]:
        shared += 1
    target = (*have[:shared], *(1,) * (len(want) - shared))
    if any(size != 1 for size in have[shared:]):
        return shared, target
    return None, None if target == tuple(have) else target


_known_alignment = lru_cache(maxsize=4096)(_alignment)


def is_strided(tensor: Tensor) -> bool:
    """Neither sparse nor nested, so it has one storage and strides."""
    return tensor.layout == torch.strided and not tensor.is_nested
