"""Storage that a graph can write to: one row of bytes a step, at a place that the device counts."""

from __future__ import annotations

import math
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from marl_envs.core.errors import InputError
from marl_envs.core.internals import entries, unchecked_tensordict

# Torch copies one element a thread, so the bytes travel as the widest of these that fits.
_UNITS = {x.itemsize: x for x in (torch.uint8, torch.int16, torch.int32, torch.int64)}
_UNITS[16] = torch.complex128
_ALIGNMENT = max(_UNITS)


class Tape:
    def __init__(self, length: int, device: torch.device) -> None:
        self._length, self._device = length, device
        self._at = torch.zeros(1, dtype=torch.int64, device=device)
        self._forms: dict[Any, tuple[torch.Size, torch.dtype]] = {}
        self._is_empty = True
        self.loose: TensorDictBase | None = None  # a first step that bytes can't hold

    def rewind(self) -> None:
        self._at.zero_()
        self._is_empty, self.loose = True, None

    @property
    def place(self) -> object:
        """Equal for two writes that put the same keys in the same memory."""
        if not self._forms:
            return None
        return self._bytes.data_ptr(), self._padding.data_ptr(), *self._forms

    def write(self, step: TensorDictBase) -> list[Tensor]:
        """Returns the tensors that it has read."""
        if not _is_plain(step):
            if not self._is_empty:
                raise InputError(
                    "The policy must write text or a tensorclass on every step or none."
                )
            self.loose = step.clone()
            return []
        # The widest come first, so that each lies at a multiple of its own width.
        leaves = sorted(step.items(True, True), key=lambda x: (-x[1].itemsize, str(x[0])))
        forms = {key: (value.shape, value.dtype) for key, value in leaves}
        if forms != self._forms:
            if not self._is_empty:
                raise InputError(
                    "The policy must write the same keys, shapes and dtypes on every step of a "
                    f"batch; these differ: {[x for x, _ in forms.items() ^ self._forms.items()]}."
                )
            self._allocate(step, forms)
        values, unit = [value for _, value in leaves], self._padding.dtype
        row = torch.cat([*(_flat(x, unit) for x in values if x.numel()), self._padding])
        self._bytes.view(unit).index_copy_(0, self._at, row.unsqueeze(0))
        self._at += 1
        self._is_empty = False
        return values

    def read(self, start: int, stop: int) -> TensorDictBase:
        """Those steps, in new `[rows, time]` tensors."""
        if self.loose is not None:
            return torch.stack([self.loose], self.loose.ndim)
        rank, offset, values = self._like.ndim, 0, {}
        for key, (shape, dtype) in self._forms.items():
            size = shape.numel() * dtype.itemsize
            own = self._bytes[start:stop, offset : offset + size].view(dtype)
            own = own.view(stop - start, *shape).movedim(0, rank)
            values[key if isinstance(key, tuple) else (key,)] = own.clone(
                memory_format=torch.contiguous_format
            )
            offset += size
        return self._nested(self._like, (), values, stop - start)

    def _allocate(self, step: TensorDictBase, forms: dict[Any, Any]) -> None:
        sizes = [shape.numel() * dtype.itemsize for shape, dtype in forms.values()]
        padding = torch.zeros(-sum(sizes) % _ALIGNMENT, dtype=torch.uint8, device=self._device)
        self._bytes = padding.new_empty((self._length, sum(sizes) + len(padding)))
        self._padding = padding.view(_UNITS[math.gcd(_ALIGNMENT, *sizes)])
        self._forms, self._like = forms, step.copy()

    def _nested(
        self, like: TensorDictBase, path: tuple[str, ...], values: dict[Any, Tensor], length: int
    ) -> TensorDictBase:
        own = {
            name: values[*path, name]
            if isinstance(value, Tensor)
            else self._nested(value, (*path, name), values, length)
            for name, value in entries(like).items()
        }
        size, rank = like.batch_size, self._like.ndim
        return unchecked_tensordict(
            own, torch.Size((*size[:rank], length, *size[rank:])), self._device
        )


def _is_plain(value: Any) -> bool:
    if type(value) is TensorDict:
        return all(map(_is_plain, entries(value).values()))
    return isinstance(value, Tensor)


def _flat(value: Tensor, unit: torch.dtype) -> Tensor:
    value = value.resolve_conj().contiguous()
    if value.data_ptr() % unit.itemsize:
        value = value.clone()
    # A single element counts as contiguous whatever its stride.
    return value.as_strided((value.numel(),), (1,)).view(unit)
