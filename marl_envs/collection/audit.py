"""Watches an eager step, to tell whether a graph of it would do the same again."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from marl_envs.collection.internals import Watcher
from marl_envs.core.alignment import is_strided

_aten = torch.ops.aten
_PUTTING = {_aten.index_put.default, _aten.index_put_.default}
_INDEXING = {_aten.index.Tensor, *_PUTTING}
_COPYING = {_aten._to_copy.default, _aten.copy_.default, *_PUTTING}
_READING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Audit:
    """Two steps with equal `trace`s ran the same operations, on the same numbers and memory."""

    def __init__(self, device: torch.device, labels: Mapping[int, Any] | None = None) -> None:
        """Memory whose address is in `labels` is known by its label."""
        self.trace: list[Any] = []
        self.obstacle: str | None = None
        self.watcher = Watcher(self._note)
        self._device, self._labels = device, labels or {}
        self._made: dict[int, int] = {}  # by address: the place in the trace that allocated it
        # So that no address is used twice. A tensor would let go of its memory on `x.data = y`.
        self._kept: list[torch.UntypedStorage] = []

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Within `watcher`, which costs several times as much as a small operation."""
        self.watcher.__exit__(None, None, None)  # type: ignore[no-untyped-call]
        try:
            yield
        finally:
            self.watcher.__enter__()  # type: ignore[no-untyped-call]

    def note_use(self, work: object, values: list[Tensor]) -> None:
        """For `work` that is not watched, and that is the same whenever these values are."""
        self.trace.append((work, *map(self._describe, values)))
        self._kept += map(Tensor.untyped_storage, values)

    def finish(self) -> None:
        """Let go of what the step itself has made."""
        self._kept = [x for x in self._kept if x.data_ptr() not in self._made]

    def _note(self, operation: Any, arguments: list[Any], results: list[Any]) -> None:
        given = [x for x in arguments if isinstance(x, Tensor)]
        made = [x for x in results if isinstance(x, Tensor)]
        if not all(map(is_strided, given + made)):
            self.obstacle = self.obstacle or "it uses a sparse or nested tensor"
            return
        self.obstacle = self.obstacle or self._obstacle(operation, given, made)
        if operation is _aten.lift_fresh.default:  # a number that Python has just made a tensor
            self.trace.append(made[0].tolist())
            old: set[int] = set()
        else:
            self.trace.append((operation, *map(self._describe, arguments)))
            old = set(map(base_of, given))
            old.update(x.data_ptr() for x in arguments if isinstance(x, torch.UntypedStorage))
        for result in made:
            if base_of(result) not in old:
                self._made[base_of(result)] = len(self.trace)
        self._kept += map(Tensor.untyped_storage, given + made)

    def _describe(self, value: Any) -> Any:
        if isinstance(value, torch.UntypedStorage):  # as of cuDNN's weights; `repr` would read it
            return self._made.get(value.data_ptr(), -value.data_ptr()), value.nbytes()
        if not isinstance(value, Tensor):
            return value if isinstance(value, torch.Generator) else repr(value)
        if value.device != self._device:
            return value.tolist()  # A graph keeps the value that it had.
        base = base_of(value)
        place = self._made.get(base, self._labels.get(base, -base)) if value.numel() else 0
        return place, value.storage_offset(), value.shape, value.stride(), value.dtype

    def _obstacle(self, operation: Any, given: list[Tensor], made: list[Tensor]) -> str | None:
        name, device = operation.overloadpacket.__name__, self._device
        copies = operation in _COPYING
        if operation in _INDEXING:
            masked = any(x.dtype == torch.bool for x in given[1:])
            # `x[mask] = number` is a fill. Any other number is first copied to the device.
            fills = masked and copies and len(given) == 3 and given[2].is_cpu and not given[2].ndim
            reads, copies = masked and not fills, copies and not fills
        else:
            reads = not _READING.isdisjoint(operation.tags)
        if reads and any(x.device == device for x in given):
            return f"{name} waits for values from the device, as `if tensor` and `x[mask]` do"
        if operation is _aten.lift_fresh.default:
            from_host = made[0].ndim > 0 or not made[0].is_cpu
        else:
            from_host = any(x.device != device and (x.ndim or copies) for x in given)
            from_host = from_host or any(x.device != device for x in made)
        return (
            f"{name} works on the host's data, as `torch.tensor(...)` does" if from_host else None
        )


def base_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
