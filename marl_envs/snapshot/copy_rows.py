"""`env.copy_rows`: pairs the rows of two envs layer by layer, and copies all of them or none."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from marl_envs.core.engine import Engine
from marl_envs.core.errors import InputError, WorkerError
from marl_envs.core.keys import LIFE_ID, NEXT_LIFE
from marl_envs.core.layout import Layout
from marl_envs.snapshot.format import row_forms
from marl_envs.snapshot.row_parts import Change, Outline, Part, RowReader, RowWriter

_OTHER_LAYERS = "The source has other transforms or wrappers."


class _Side(NamedTuple):
    """One layer of the source or of the target, and its rows that take part, pair by pair."""

    parts: list[Part]
    rows: Tensor

    @property
    def each(self) -> int:
        return self.parts[0].outline.size.numel()

    def places(self, part: int, pairs: Tensor) -> Tensor:
        """Where the rows of these pairs are among those that were read from `part`."""
        return torch.searchsorted(self.parts[part].index, self.rows[pairs] % self.each)


def copy_rows(target: Engine, source: Engine, rows: Tensor, to: Tensor, reseed: bool) -> None:
    """`rows` and `to` are flat indices, of one length. An `InputError` has changed nothing."""
    try:
        _require_equal(row_forms(source.layout), row_forms(target.layout))
        for group, here, there in target.layout.reordered(source.layout.agents):
            order = f"The order of the agents of {group!r}"
            _require_equal({order: there}, {order: here})
        olds = _read(target, torch.cat([rows, to]) if source is target else to)
        news = olds if source is target else _read(source, rows)
        if len(news) != len(olds):
            raise InputError(_OTHER_LAYERS)
        if reseed and not any("clock" in part.rows for part in olds[0]):
            raise InputError(_NO_RESEED)
        writers = []
        for new, old in zip(news, olds, strict=True):
            sides = _paired(new, old, source.layout, target.layout, rows, to)
            writers.append(RowWriter(list(_changes(*sides, reseed))))
        _write(target, writers, olds)
    except InputError as error:
        raise InputError(f"Can't copy rows. {error}") from None


def _read(engine: Engine, rows: Tensor) -> list[list[Part]]:
    mask = torch.zeros(engine.layout.batch_size.numel(), dtype=torch.bool).index_fill_(
        0, rows, True
    )
    return [[saved["part"] for saved in layer] for layer in engine.save(RowReader(mask))]


def _write(engine: Engine, writers: list[RowWriter], olds: list[list[Part]]) -> None:
    """Only a single row's objects can still turn out not to fit."""
    try:
        engine.load(writers)
    except (InputError, WorkerError) as error:
        cause = error.__cause__ if isinstance(error, WorkerError) else error
        if not isinstance(cause, InputError):
            raise
        engine.load([RowWriter([_undo(part) for part in layer]) for layer in olds])
        raise cause from None


def _undo(old: Part) -> Change | None:
    return Change(old.index, old.rows, old.arrays, old.graph) if len(old.index) else None


def _require_equal(there: dict[str, Any], here: dict[str, Any], fix: str = "") -> None:
    for name in {**there, **here}:
        if there.get(name) != here.get(name) and repr(there.get(name)) != repr(here.get(name)):
            raise InputError(
                f"{name} is {there.get(name, 'absent')} in the source, and "
                f"{here.get(name, 'absent')} in the target. {fix or 'Make both in the same way.'}"
            )


def _paired(
    new: list[Part], old: list[Part], source: Layout, target: Layout, rows: Tensor, to: Tensor
) -> tuple[_Side, _Side]:
    """Beneath `AgentsAsBatch`, a layer has one row for several of the env's."""
    width, own_width = (
        layout.batch_size.numel() // (len(parts) * parts[0].outline.size.numel())
        for layout, parts in ((source, new), (target, old))
    )
    if width != own_width:
        raise InputError(_OTHER_LAYERS)
    order = to.argsort()
    rows, to = rows[order], to[order]
    sims = rows[::width] // width, to[::width] // width
    whole = ((x[:, None] * width + torch.arange(width)).flatten() for x in sims)
    if not all(map(torch.equal, whole, (rows, to))):
        raise InputError(
            f"The env's rows are agents, {width} to a simulation. Copy all of a simulation's rows, "
            "each to the same place in another."
        )
    return _Side(new, sims[0]), _Side(old, sims[1])


def _changes(source: _Side, target: _Side, reseed: bool) -> Iterator[Change | None]:
    origins, owners = source.rows // source.each, target.rows // target.each
    for at, old in enumerate(target.parts):
        mine, pieces = (owners == at).nonzero().squeeze(1), []
        for origin in sorted(set(origins[mine].tolist())):
            pairs = mine[origins[mine] == origin]
            new, places = source.parts[origin], source.places(origin, pairs)
            change = _change(new, places, old, target.places(at, pairs))
            if reseed and "clock" in old.rows:
                if any(node["kind"] == "random" for node in change.graph or ()):
                    raise InputError(_NO_RESEED)
                clock = _taken(old.rows["clock"], target.places(at, pairs))
                change = change._replace(streams=_new_streams(clock, target.rows[pairs]))
            pieces.append(change)
        yield _joined(pieces) if pieces else None


def _change(new: Part, places: Tensor, old: Part, own: Tensor) -> Change:
    """For the rows at `own` in `old`, from those at `places` in `new`."""
    whole = new.graph is not None and new.outline.size == old.outline.size
    if not whole and (problem := new.outline.problem or old.outline.problem):
        raise InputError(problem)
    _require_equal(new.outline.settings, old.outline.settings)
    if new.rows.keys() != old.rows.keys():
        raise InputError(_OTHER_LAYERS)
    rows = {}
    for name, values in new.rows.items():
        # Only one may have rewards, which no later step reads, or "faulted".
        rows[name] = {key: x[places] for key, x in values.items() if key in old.rows[name]}
        _require_equal(_forms(rows[name]), _forms({key: old.rows[name][key] for key in rows[name]}))
        for key in rows[name]:
            if isinstance(key, tuple) and key[-1] == LIFE_ID:  # A copy is another life.
                rows[name][key] = old.rows[name][key][own] + NEXT_LIFE
    if whole:
        return Change(old.index[own], rows, {}, new.graph)
    paths = _per_row_in_both(new, old)
    return Change(old.index[own], rows, {path: new.arrays[path][places] for path in paths})


def _per_row_in_both(new: Part, old: Part) -> list[str]:
    """An array that has one shape in batches of two sizes only happens to fit one of them."""
    there, here = new.outline, old.outline
    tables = {
        path
        for path, shape in there.shapes.items()
        if there.size != here.size and here.shapes.get(path) == shape
    } - there.declared
    forms = [
        _forms({k: x for k, x in part.arrays.items() if k not in tables}) for part in (new, old)
    ]
    _require_equal(
        forms[0], forms[1], "Give it one row for each, or name it in declare_state(shared=...)."
    )
    both = there.others.keys() & here.others.keys()
    others = [{path: x for path, x in own.others.items() if path in both} for own in (there, here)]
    for path in [path for path in both if _counts_rows(path, there, here)]:
        del others[0][path], others[1][path]
    _require_equal(others[0], others[1], _NOT_OF_A_ROW)
    return [path for path in new.arrays if path not in tables]


def _counts_rows(path: str, there: Outline, here: Outline) -> bool:
    sizes = [(own.size.numel(), *own.size) for own in (there, here)]
    return there.others[path] in sizes[0] and here.others[path] in sizes[1]


def _forms(values: dict[Any, Tensor]) -> dict[str, str]:
    return {f"one row of {key}": f"{tuple(x.shape[1:])} of {x.dtype}" for key, x in values.items()}


def _taken(values: dict[Any, Tensor], places: Tensor) -> dict[Any, Tensor]:
    return {key: x[places] for key, x in values.items()}


def _new_streams(clock: dict[str, Tensor], rows: Tensor) -> Tensor:
    """From where each row's own stream had got to. Its index keeps earlier copies apart."""
    place = (clock["episodes"] << 48) + (clock["steps"] << 32)
    return (clock["keys"] + place + rows[:, None].to(place.device)) & (2**63 - 1)


def _joined(pieces: list[Change]) -> Change:
    def join(own: list[dict[Any, Tensor]]) -> dict[Any, Tensor]:
        keys = [key for key in own[0] if all(key in values for values in own)]
        return {key: torch.cat([x[key].to(own[0][key].device) for x in own]) for key in keys}

    if len(pieces) == 1:
        return pieces[0]
    streams = [piece.streams for piece in pieces if piece.streams is not None]
    return Change(
        torch.cat([piece.where for piece in pieces]),
        {name: join([piece.rows[name] for piece in pieces]) for name in pieces[0].rows},
        join([piece.arrays for piece in pieces]),
        streams=torch.cat(streams) if streams else None,
    )


_NO_RESEED = (
    "The simulator has random generators of its own, which can't be reseeded within an episode. "
    "Leave reseed out; or, in your own env, draw from self.random."
)
_NOT_OF_A_ROW = (
    "It belongs to no single row. Make both envs in the same way, keep it in an array by row, or, "
    "if it may differ, name it in declare_state(shared=...)."
)
