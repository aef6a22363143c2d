"""What `cross_play` returns."""

from __future__ import annotations

import math
import warnings
from dataclasses import asdict, dataclass, field
from os import PathLike
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from marl_envs.episodes.results import Estimate, aligned
from marl_envs.viz.heat_map import draw_heat_map

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_ELO = 400 / math.log(10)  # points for a factor of e in the odds
_MOST_ROUNDS = 200


@dataclass(frozen=True)
class CrossPlay:
    """Prints as a table. `table[a][b]` is the return of `a` when it plays with or against `b`."""

    names: list[str]
    table: dict[str, dict[str, Estimate]]  # over both sides
    scores: dict[str, dict[str, Estimate]]  # 1 for the higher return, 0.5 for an equal one
    ratings: dict[str, float]  # Elo, with a mean of 0
    # `[first side's policy, second side's policy, start, side]`: the mean over a side's agents
    returns: Tensor = field(repr=False, compare=False)

    @classmethod
    def of(cls, names: list[str], returns: NDArray[np.float64]) -> CrossPlay:
        def by_pair(values: NDArray[np.float64]) -> dict[str, dict[str, Estimate]]:
            return {
                one: {other: Estimate.of(values[i, j]) for j, other in enumerate(names)}
                for i, one in enumerate(names)
            }

        first, second = returns[..., 0], returns[..., 1]
        if np.isnan(returns).any():
            warnings.warn(
                "Some returns are NaN, so `scores` and `ratings` mean nothing. See `table`.",
                stacklevel=1,
            )
        # Two agents' sums of the same rewards may differ in the last bit.
        won = np.where(np.isclose(first, second, rtol=1e-9, atol=0), 0.5, first > second)
        # The two games of a start are one sample, since the start's luck is in both.
        own, scores = (first + second.swapaxes(0, 1)) / 2, (won + 1 - won.swapaxes(0, 1)) / 2
        ratings = dict(zip(names, _ratings(2 * scores.sum(2)).tolist(), strict=True))
        return cls(names, by_pair(own), by_pair(scores), ratings, torch.from_numpy(returns))

    def draw(self, path: str | PathLike[str] | None = None, *, title: str | None = None) -> Figure:
        """The table as a heat map. `path` is a .png, .svg or .pdf file to write, or to replace."""
        cells = [list(row.values()) for row in self.table.values()]
        means = np.array([[x.mean for x in row] for row in cells])
        margins = np.array(
            [[x.high - x.mean if x.high is not None else np.nan for x in row] for row in cells]
        )
        rated = any(round(rating) for rating in self.ratings.values())
        notes = [f"Elo {round(rating):+}" for rating in self.ratings.values()] if rated else []
        if title is None:
            title = (
                f"Return of the row's policy, over {self.returns.shape[2]:,} starts on each side"
            )
        figure: Figure = draw_heat_map(self.names, means, margins, notes, title, path)
        return figure

    def to_dict(self) -> dict[str, Any]:
        """The summary in plain values, ready for JSON."""
        return {key: x for key, x in asdict(self).items() if key != "returns"}

    def __str__(self) -> str:
        rows = [["return (95%)", *self.names, "Elo"]]
        for name, cells in self.table.items():
            rows.append([name, *map(str, cells.values()), f"{round(self.ratings[name]):+}"])
        return "\n".join(aligned(rows))


def _ratings(wins: NDArray[np.float64]) -> NDArray[np.float64]:
    """The Bradley-Terry strengths that make `wins[i, j]` likeliest, by Newton's method.

    Each pair gets one drawn game more, so that a policy that never loses has a finite rating.
    """
    count = len(wins)
    wins = (wins + 0.5) * (1 - np.eye(count))
    games, strengths = wins + wins.T, np.zeros(count)
    for _ in range(_MOST_ROUNDS):
        chances = (1 + np.tanh((strengths[:, None] - strengths) / 2)) / 2
        weights = games * chances * chances.T
        # Adding 1 to every entry keeps the mean at 0, which the games leave open.
        curvature = np.diag(weights.sum(1)) - weights + 1
        step = np.linalg.solve(curvature, (wins - games * chances).sum(1))
        strengths = strengths + step / max(1, np.abs(step).max())
        if np.abs(step).max() < 1e-10:
            break
    return strengths * _ELO
