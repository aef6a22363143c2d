"""Keeps some rows of a VMAS world as they are while VMAS works on all of them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from marl_envs.core.masks import align
from marl_envs.snapshot.row_arrays import save_rows


class SavedWorld:
    """`SavedRows`, and the ring buffers of `road_traffic`, which have time as first dimension."""

    def __init__(self, root: Any, scenario: Any) -> None:
        self._rows = save_rows(root, torch.Size([scenario.world.batch_dim]), skip=_is_ring)
        # Not `initial_state_buffer`, which belongs to no row.
        held: list[Any] = [getattr(scenario, "state_buffer", None)]
        held += getattr(getattr(scenario, "observations", None), "__dict__", {}).values()
        self._rings = [
            (x, x.buffer.clone(), x.pointer, x.valid_size) for x in filter(_is_ring, held)
        ]

    def state(self) -> dict[str, Any]:
        return {"arrays": self._rows.copies, "rings": self._rings}

    def load_state(self, state: dict[str, Any]) -> None:
        self._rows.copies, self._rings = state["arrays"], state["rings"]

    def restore_except(self, rows: Tensor) -> None:
        self._rows.restore_except(rows)
        for ring, saved, pointer, valid in self._rings:
            # All rows share the pointer, so the others' entries turn with it.
            turned = saved.roll(ring.pointer - pointer, 0)
            ring.buffer = torch.where(align(rows, saved.shape[1:]), ring.buffer, turned)
            ring.valid_size = max(ring.valid_size, valid)


def _is_ring(value: Any) -> bool:
    return all(hasattr(value, name) for name in ("buffer", "pointer", "valid_size"))
