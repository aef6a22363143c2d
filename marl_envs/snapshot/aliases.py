"""Arrays that share memory: which they are, and how to make new ones that share in the same way."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

# Where an array lies in the memory of its group: its offset and its strides, in bytes.
View = tuple[int, tuple[int, ...]]
_ALIGNMENT = 16


def is_writable(array: Any) -> bool:
    if isinstance(array, Tensor):
        expanded = any(n > 1 and not x for n, x in zip(array.shape, array.stride(), strict=True))
        return not (expanded or array.requires_grad or array.is_inference())
    return bool(array.flags.writeable)


def copy_of(array: Any) -> Any:
    return array.clone() if isinstance(array, Tensor) else array.copy()


def same_values(one: Any, other: Any) -> bool:
    return bool(((one == other) | ((one != one) & (other != other))).all())  # NaN too


def overlapping(arrays: Sequence[Any]) -> list[list[int]]:
    """The indices of `arrays`, in groups of two or more whose memory overlaps."""
    spans = []
    for at, array in enumerate(arrays):
        if _has_memory(array):
            device = str(array.device) if isinstance(array, Tensor) else "cpu"
            spans.append((device, *_bounds(_view(array), array), at))
    groups: list[list[int]] = []
    reach = "", 0
    for device, start, stop, at in sorted(spans):
        if (device, start) >= reach:
            groups.append([])
        groups[-1].append(at)
        reach = max(reach, (device, stop))
    return [sorted(group) for group in groups if len(group) > 1]


def views_of(group: Sequence[Any]) -> list[View]:
    views = [_view(array) for array in group]
    start = min(_bounds(*pair)[0] for pair in zip(views, group, strict=True))
    start -= start % max(array.itemsize for array in group)
    return [(address - start, strides) for address, strides in views]


def laid_out(values: Sequence[Any], views: Sequence[View]) -> list[Any]:
    """`values` in new memory, placed by `views`. One that another would overwrite stays apart."""
    bounds = [_bounds(*pair) for pair in zip(views, values, strict=True)]
    size = -(-max(stop for _, stop in bounds) // _ALIGNMENT) * _ALIGNMENT
    device = next((x.device for x in values if isinstance(x, Tensor)), "cpu")
    memory = torch.zeros(size, dtype=torch.uint8, device=device)
    arrays: list[Any] = []
    for value, (offset, strides) in zip(values, views, strict=True):
        if isinstance(value, Tensor):
            steps = [x // value.itemsize for x in strides]
            typed = memory.view(value.dtype)
            arrays.append(typed.as_strided(value.shape, steps, offset // value.itemsize))
        else:
            arrays.append(np.ndarray(value.shape, value.dtype, memory.numpy(), offset, strides))
    return written(arrays, values)


def written(group: Sequence[Any], values: Sequence[Any]) -> list[Any]:
    """`group`, with `values` written into it. An array that can't keep its own is copied."""
    pairs = list(zip(group, values, strict=True))
    for array, value in pairs:
        if is_writable(array):
            array[...] = value
    return [array if same_values(array, value) else copy_of(value) for array, value in pairs]


def _has_memory(array: Any) -> bool:
    if isinstance(array, Tensor):
        return type(array) is Tensor and array.layout == torch.strided and bool(array.data_ptr())
    return bool(array.size) and array.dtype.kind in "biufc"


def _view(array: Any) -> View:
    if isinstance(array, Tensor):
        address, strides = array.data_ptr(), [x * array.itemsize for x in array.stride()]
    else:
        address, strides = array.__array_interface__["data"][0], array.strides
    return address, tuple(x if n > 1 else 0 for n, x in zip(array.shape, strides, strict=True))


def _bounds(view: View, array: Any) -> tuple[int, int]:
    start, reaches = view[0], [(n - 1) * x for n, x in zip(array.shape, view[1], strict=True)]
    low, high = sum(x for x in reaches if x < 0), sum(x for x in reaches if x > 0)
    return start + low, start + high + array.itemsize
