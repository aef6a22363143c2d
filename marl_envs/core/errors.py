"""The errors that users can catch, and help with wording them."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from fractions import Fraction


class InputError(ValueError):
    """A call was refused because of its arguments. The env has not changed."""

    _is_late = False  # whether it came from a hook or a transform, after rows had moved


class CallOrderError(RuntimeError):
    """The env can't take this call now: it has not been reset, or it is closed."""


class ContractError(RuntimeError):
    """An env or a transform broke its own specs or one of the rules."""


class WorkerError(RuntimeError):
    """A worker raised or died. `worker` is its index in the batch."""

    # Where the failed worker's rows start and stop, as shares of the batch. It is set if making the
    # same step again would finish it for the other rows.
    _failed_share: tuple[Fraction, Fraction] | None = None

    def __init__(self, message: str, worker: int | None = None) -> None:
        super().__init__(message)
        self.worker = worker


def mark_late(error: InputError) -> None:
    """`error` is then a failure like any other, and no refusal."""
    if not error._is_late:
        error._is_late = True
        error.add_note("Rows had moved by then, so the env needs a reset.")


def is_refusal(error: BaseException) -> bool:
    return isinstance(error, InputError) and not error._is_late


def suggest(word: object, choices: Iterable[str], cutoff: float = 0.5) -> str:
    """A sentence that names the choice nearest to `word`, or all of them if none is near."""
    choices = list(choices)
    nearest = difflib.get_close_matches(str(word), choices, n=1, cutoff=cutoff)
    if nearest:
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from: {', '.join(choices)}." if choices else "There are none."
