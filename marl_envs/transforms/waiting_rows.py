"""Keeps TorchRL's transforms from moving on in rows that did not step. They see every row."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torchrl.envs import Compose, EnvBase, TimeMaxPool, Transform, VecNorm, VecNormV2

from marl_envs.snapshot.row_arrays import Path, find_values, save_rows


class WaitingRows:
    """The transforms' state before a call, of which the per-row arrays can be put back."""

    def __init__(
        self, transforms: Sequence[Transform], size: torch.Size, step_mask: Tensor
    ) -> None:
        self._transforms, self._size, self._active = transforms, size, step_mask
        self._holders = [_holder(transform) for transform in transforms]
        self._saved = save_rows(self._holders, size, _is_outside)
        self._outline = self._read()

    def restore(self) -> str | None:
        """Returns the name of a transform that has changed in a way that can't be undone."""
        self._saved.restore_except(self._active)
        for transform in self._transforms:
            if learns_from_every_row(transform):
                return type(transform).__name__
        for path, new in self._read().items():
            old = self._outline.get(path)
            # A new value that isn't per row may be a cache. If not, it will change next time.
            if (new is _PER_ROW and old is not _PER_ROW) or not (old is None or _equal(old, new)):
                return type(self._transforms[path[0]]).__name__
        return None

    def _read(self) -> dict[Path, Any]:
        outline = {}
        for path, value in find_values(self._holders, _is_outside):
            if isinstance(value, Tensor | np.ndarray):
                if value.shape[: len(self._size)] == self._size:
                    outline[path] = _PER_ROW
                elif not isinstance(value, torch.nn.Parameter):
                    outline[path] = value.clone() if isinstance(value, Tensor) else value.copy()
            elif not isinstance(value, bool):
                outline[path] = value
        return outline


_PER_ROW = object()


def learns_from_every_row(transform: Transform) -> bool:
    return isinstance(transform, VecNorm | VecNormV2) and not transform.frozen


def _holder(transform: Transform) -> Any:
    if isinstance(transform, TimeMaxPool):  # Its buffers have time first, and change in place.
        return [x.movedim(0, -1) for x in transform.buffers() if not is_lazy(x)]
    # Running statistics are not per row, whatever their shape.
    return None if isinstance(transform, VecNorm | VecNormV2) else transform


def _is_outside(value: object) -> bool:
    return isinstance(value, EnvBase | Compose)


def _equal(old: Any, new: Any) -> bool:
    if old is new:
        return True
    if type(old) is not type(new) or getattr(old, "shape", ()) != getattr(new, "shape", ()):
        return False
    same = (old == new) | (old != old)  # NaN is not equal to itself.
    return bool(same if isinstance(same, bool) else same.all())
