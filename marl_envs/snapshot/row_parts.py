"""Reads and writes some rows of each layer, by the way that snapshots take through wrappers.

A layer's copy with many rows gives its declared tensors and its objects' per-row arrays. One with
a single row also gives all of its objects, as in a snapshot. So it may be any simulator that can
be saved.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchrl.envs import VecNorm, VecNormV2

from marl_envs.core.engine import Engine
from marl_envs.core.errors import InputError
from marl_envs.core.seeding import digest
from marl_envs.core.state import Rows, State
from marl_envs.snapshot.load_objects import Restorer
from marl_envs.snapshot.objects import roles_of
from marl_envs.snapshot.row_values import RowValues, rows_of, with_rows
from marl_envs.snapshot.save_objects import Node, describe
from marl_envs.snapshot.settings import plain_settings

_BRANCH_SEED = digest("copied rows")


class Outline(NamedTuple):
    """What must agree between two copies of a layer, for rows to go from one to the other."""

    size: torch.Size
    settings: dict[str, Any]
    declared: frozenset[str]  # arrays that are declared as per row
    others: dict[str, Any]  # the undeclared state that belongs to no row, as plain values
    shapes: dict[str, tuple[int, ...]]  # of every array
    problem: str  # why its rows can't be copied by their arrays, if they can't


@dataclass
class Part:
    """The chosen rows of one copy of a layer. The tensors have them as their first dimension."""

    outline: Outline
    index: Tensor  # their flat indices in that copy
    rows: Rows = field(default_factory=dict)
    arrays: dict[str, Tensor] = field(default_factory=dict)
    graph: list[Node] | None = None  # if there is only one row


class RowReader(NamedTuple):
    """A `SavePart` for the rows of a flat mask. Where agents are rows, it selects simulations."""

    mask: Tensor
    backup: bool = False

    def share(self, index: int, count: int) -> RowReader:
        return RowReader(self.mask.view(count, -1)[index].clone())

    def __call__(self, engine: Engine) -> dict[str, Any]:
        size = engine.layout.batch_size
        index = self.mask.view(size.numel(), -1).any(1).nonzero().squeeze(1)
        if not len(index):
            return {"part": Part(Outline(size, {}, frozenset(), {}, {}, ""), index)}
        state = engine.state()
        if not all(isinstance(x, Tensor) for own in state.rows.values() for x in own.values()):
            raise InputError("The env has NonTensor specs.")
        found = RowValues(state, size) if state.rows_are_independent else None
        part = Part(_outline(state, size, found), index)
        part.rows = {
            name: {key: rows_of(x, size, index) for key, x in own.items()}
            for name, own in state.rows.items()
        }
        if found is not None:
            part.arrays = {path: rows_of(x.array, size, index) for path, x in found.per_row.items()}
        if size.numel() == 1:
            part.graph = describe(state.objects, state.ignored, left_out=_not_of_the_row(state))
        return {"part": part}


def _outline(state: State, size: torch.Size, found: RowValues | None) -> Outline:
    if found is None:
        return Outline(size, plain_settings(state.settings), frozenset(), {}, {}, _TIED)
    arrays = {**found.others, **{path: place.array for path, place in found.per_row.items()}}
    return Outline(
        size,
        plain_settings(found.settings),
        frozenset(found.declared),
        plain_settings(found.others),
        {path: tuple(x.shape) for path, x in arrays.items() if isinstance(x, Tensor | np.ndarray)},
        "".join(map(_OPAQUE.format, found.opaque[:1])),
    )


def _not_of_the_row(state: State) -> dict[int, set[str]]:
    """By the holder's id: what it shares, and a normaliser's statistics."""
    holders = [x for own in state.objects.values() for x in (own if type(own) is list else [own])]
    names = {id(x): {k for k, role in roles_of(x).items() if role == "shared"} for x in holders}
    return names | {id(x): set(vars(x)) for x in holders if isinstance(x, VecNorm | VecNormV2)}


class Change(NamedTuple):
    """New values for some rows of one copy of a layer."""

    where: Tensor  # their flat indices in that copy
    rows: Rows
    arrays: dict[str, Tensor]
    graph: list[Node] | None = None  # in place of `arrays`
    streams: Tensor | None = None  # a number for each row's new random stream


@dataclass(frozen=True)
class RowWriter:
    """A span, as `Engine.load` takes it, with a change or None for each copy of one layer."""

    changes: list[Change | None]
    was_reset = True

    def share(self, index: int, count: int) -> RowWriter:
        each = len(self.changes) // count
        return replace(self, changes=self.changes[index * each : (index + 1) * each])

    def load_into(self, engine: Engine) -> None:
        (change,) = self.changes
        if change is None:
            return
        state, layout = engine.state(), engine.layout
        size, objects = layout.batch_size, dict(state.objects)
        rows = {name: dict(own) for name, own in state.rows.items()}
        for name, own in change.rows.items():
            rows[name].update(
                {key: with_rows(rows[name][key], size, change.where, x) for key, x in own.items()}
            )
        if change.graph is None:
            RowValues(state, size).write(change.where, change.arrays)
        else:
            fixed = [x for own in (*state.rows.values(), layout.no_rewards) for x in own.values()]
            Restorer(change.graph, objects, state.ignored, layout.device, fixed).run()
        engine.load_state(rows, objects)
        if change.streams is not None:
            keep = torch.full(layout.tree.row_shape, -1, device=layout.device)
            engine.seed_episodes(_BRANCH_SEED, with_rows(keep, size, change.where, change.streams))


_TIED = (
    "The simulator keeps its rows together, so it can be copied only as a whole. Give each row an "
    "env of its own: SerialEnv(rows, factory), with a factory that makes an env of one row."
)
_OPAQUE = (
    "{} has state that can't be split into rows. If no row depends on it, name it in "
    "declare_state(shared=...). Draw random numbers from self.random."
)
