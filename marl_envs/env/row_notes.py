"""What a policy keeps for each row outside the env, which `copy_rows` and collectors see to."""

from __future__ import annotations

import warnings
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tensordict import TensorDictBase
from torch import Tensor

from marl_envs.core.masks import Masks

_MOST_SAVED = 64  # An env that only stores copies never settles them.


class FollowsRows(ABC):
    """A policy that keeps such notes, as a collector sees it."""

    @abstractmethod
    def _place(self) -> Any:
        """Where it is in each row's episode."""

    @abstractmethod
    def _return_to(self, place: Any, moved: NDArray[np.bool_]) -> None:
        """Go on from there, and start afresh in the rows that have `moved` without it."""

    @abstractmethod
    def _mark_absent(self, step: TensorDictBase) -> None:
        """Say in a random step that it has no part in it, and drop the notes of copied rows."""


class RowNotes:
    """An env only holds them. One that no such policy plays can store them, and give them back."""

    def __init__(self) -> None:
        self.kept: Any = None  # for all rows, by the policy that played last; never written to
        self.copies: dict[int, tuple[Any, int]] = {}  # since then, by row: a `kept`, and its row
        self._saved: dict[str, dict[int, tuple[Any, int]]] = {}  # `copies`, by checksum

    def settle(self, kept: Any) -> None:
        """The policy has taken the copies over."""
        self.kept, self.copies, self._saved = kept, {}, {}

    def note_save(self, checksum: str) -> None:
        if self.kept is None and any(kept is not None for kept, _ in self.copies.values()):
            warnings.warn(
                "This env stores rows that a Seats has played, and a snapshot has no seats. Loaded "
                "into another env than this one, those rows get new lineups and no memory.",
                stacklevel=1,
            )
        if self.copies:
            self._saved = dict([*self._saved.items()][1 - _MOST_SAVED :])
            self._saved[checksum] = dict(self.copies)

    def note_load(self, checksum: str) -> None:
        """A load undoes the copies that were made after its snapshot."""
        self.copies = dict(self._saved.get(checksum, {}))

    def note_reset(self, masks: Masks | None) -> None:
        """A copy's notes end with its episode."""
        if len(self.copies) == 0:  # torch 2.11 can't compile `bool` of a dict.
            return
        if masks is None:
            self.copies = {}
        elif masks:
            ended = masks.whole_rows().flatten().tolist()
            self.copies = {row: x for row, x in self.copies.items() if not ended[row]}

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
