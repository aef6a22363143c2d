"""What a reset must do first, when workers have steps pending or one of them has raised."""

from __future__ import annotations

from collections.abc import Callable
from fractions import Fraction
from typing import NamedTuple

from marl_envs.core.keys import TimeStep
from marl_envs.core.masks import Masks
from marl_envs.core.pending import Workers
from marl_envs.core.rules import and_not


class Interrupted(NamedTuple):
    """A step in which a worker raised. Calling it again finishes it for the other rows."""

    call: Callable[[], object]
    before: TimeStep
    failed: tuple[Fraction, Fraction]  # where that worker's rows lie, as shares of the batch

    def objection(self, workers: Workers, masks: Masks) -> str | None:
        """Why `masks` won't mend the failed rows."""
        covered = masks.whole_rows().flatten()
        start, stop = (int(share * len(covered)) for share in self.failed)
        if not covered[start:stop].all():
            return "Reset all the rows of the worker that failed, or every row."
        raised, whole = workers.raised(), covered.view(workers.count, -1).all(1)
        for error in (error for worker, error in raised.items() if not whole[worker]):
            return (
                f"Workers {sorted(raised)} all failed in that step. Reset all their rows. {error}"
            )
        return None


def mended_by(workers: Workers, masks: Masks | None) -> list[int]:
    """The failed workers that a reset mends. It drops all pending steps, or disturbs none."""
    if masks is None:
        workers.pending.clear()
        return list(workers.failed)
    touched = masks.rows().view(workers.count, -1).any(1).tolist()
    whole = masks.whole_rows().view(workers.count, -1).all(1).tolist()
    if any(touched[worker] for worker in workers.pending):
        workers.require_idle("reset those rows")
    partly = [worker for worker in workers.failed if and_not(touched[worker], whole[worker])]
    workers.require_healthy("reset those rows", partly)
    return [worker for worker in workers.failed if whole[worker]]
