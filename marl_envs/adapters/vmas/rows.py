"""Keeps some rows of a VMAS world as they are while VMAS works on all of them."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor

from marl_envs.adapters.streams import PrivateStream
from marl_envs.core.alignment import align
from marl_envs.snapshot.row_arrays import Path, SavedRows, locate, replace_array, save_rows, walk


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


class RowsElsewhere:
    """The tensors of a user's scenario that have their rows in a later dimension than the first.

    A shape can't tell: `(agents, rows)` may be `(3, 3)`. What a reset of one row changes can.
    """

    def __init__(self, scenario: Any) -> None:
        self._scenario, self._count = scenario, scenario.world.batch_dim
        self._dims: dict[Path, int] = {}

    @contextmanager
    def kept(self, saved: SavedWorld, stepping: Tensor) -> Iterator[None]:
        """Put back all but the rows in `stepping` after a step. `saved` has the usual tensors."""
        scenario = self._scenario
        old = {
            path: value.clone()
            for path, _, _, value in walk(scenario, is_entity_state)
            if isinstance(value, Tensor) and self._count in value.shape[1:]
        }
        yield
        now = {path: _tensor_at(scenario, path, like) for path, like in old.items()}
        changed = {path: x for path, x in now.items() if x is not None and not x.equal(old[path])}
        if changed.keys() - self._dims.keys():
            self._find_dims(changed)
        results = {}
        for path, value in changed.items():
            if dim := self._dims.get(path):
                rows = stepping.view(-1, *(1,) * (value.ndim - dim - 1))
                results[path] = torch.where(rows, value, old[path])
        saved.restore_except(stepping)
        for path, value in results.items():
            if found := locate(scenario, path, value):
                replace_array(*found, value)

    def _find_dims(self, tensors: dict[Path, Tensor]) -> None:
        try:
            twin = deepcopy(self._scenario)
        except Exception:  # Then the first dimension has to do.
            return self._dims.update(dict.fromkeys(tensors, 0))
        with PrivateStream(0, twin.world.device), torch.no_grad():
            twin.env_reset_world_at(0)
        for path, value in tensors.items():
            if (after := _tensor_at(twin, path, value)) is not None:
                at = (after != value).nonzero()
                sizes = enumerate(value.shape)
                dims = [dim for dim, size in sizes if size == self._count and not at[:, dim].any()]
                if len(at) and len(dims) < 2:
                    self._dims[path] = dims[0] if dims else 0


def saved_entities(world: Any) -> SavedRows:
    """The states of the entities and joints, which have their rows first in any scenario."""
    entities = {id(entity) for entity in world.entities}
    parts = [*(entity.state for entity in world.entities), *world.joints]
    return save_rows(parts, torch.Size([world.batch_dim]), skip=lambda x: id(x) in entities)


def is_entity_state(value: Any) -> bool:
    """Positions, speeds and actions."""
    core = sys.modules["vmas.simulator.core"]
    return isinstance(value, (core.EntityState, core.Action))


def _tensor_at(root: Any, path: Path, like: Tensor) -> Tensor | None:
    found = locate(root, path, like)
    return None if found is None else found[0][found[1]]


def _is_ring(value: Any) -> bool:
    return all(hasattr(value, name) for name in ("buffer", "pointer", "valid_size"))
