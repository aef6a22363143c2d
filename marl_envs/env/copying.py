"""Checks the arguments of `env.copy_rows`."""

from __future__ import annotations

from typing import Any

from tensordict import TensorDictBase

from marl_envs.core.errors import InputError
from marl_envs.env.boundary import Boundary
from marl_envs.env.inputs import row_indices
from marl_envs.snapshot import copy_rows as engines


def copy_rows(
    target: Boundary, source: Boundary, rows: Any, to: Any, reseed: bool
) -> TensorDictBase:
    for boundary, action in (target, "copy rows"), (source, "copy rows from the source"):
        boundary.require_consistent(action)
        boundary.require_reset(action)
    rows, to = row_indices(source.layout, rows, "rows"), row_indices(target.layout, to, "to")
    if len(rows) not in (1, len(to)):
        raise InputError(
            f"Give one row to copy, or one for each of the {len(to)} in `to`; got {len(rows)}."
        )
    targets, counts = to.unique(return_counts=True)
    if len(targets) < len(to):
        raise InputError(f"`to` has row {int(targets[counts.argmax()])} twice. Name each row once.")
    if len(to):
        pairs = rows.expand(len(to)), to
        target.run(engines.copy_rows, target.engine, source.engine, *pairs, bool(reseed))
        target.notes.copy(source.notes, *pairs)
    return target.current_input()
