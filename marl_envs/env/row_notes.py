"""What a policy keeps for each row outside the env, so that `copy_rows` takes it along."""

from __future__ import annotations

from typing import Any

from torch import Tensor


class RowNotes:
    """An env only holds them. One that no such policy plays can store them, and give them back."""

    def __init__(self) -> None:
        self.kept: Any = None  # for all rows, by the policy that played last; never written to
        self.copies: dict[int, tuple[Any, int]] = {}  # since then, by row: a `kept`, and its row

    def copy(self, source: RowNotes, rows: Tensor, to: Tensor) -> None:
        if any(x.kept is not None or x.copies for x in (self, source)):
            origins = [source.copies.get(row, (source.kept, row)) for row in rows.tolist()]
            self.copies.update(zip(to.tolist(), origins, strict=True))


class NotesLink:
    """A policy's hold on an env's notes. A copy of the policy alone follows the same env."""

    def __init__(self, notes: RowNotes) -> None:
        self.notes = notes

    def __deepcopy__(self, memo: dict[int, Any]) -> NotesLink:
        return NotesLink(memo.get(id(self.notes), self.notes))
