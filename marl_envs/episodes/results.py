"""What `evaluate` returns."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass, field, fields
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

# Student's t at 97.5%, for 1 to 4 degrees of freedom, where the series below is too coarse.
_FEW = (12.706, 4.303, 3.182, 2.776)
_Z = 1.959964


@dataclass(frozen=True)
class Estimate:
    """A mean with its 95% confidence interval. One episode gives no interval: None."""

    mean: float
    low: float | None
    high: float | None

    @classmethod
    def of(cls, samples: ArrayLike) -> Estimate:
        values = np.asarray(samples.cpu() if isinstance(samples, Tensor) else samples, np.float64)
        with np.errstate(invalid="ignore"):
            mean, deviation, freedom = float(values.mean()), float(values.std()), len(values) - 1
        if not freedom:
            return cls(mean, None, None)
        series = (_Z**3 + _Z) / 4, (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / 96, 2.5558, 1.5895
        t = _Z + sum(term / freedom**power for power, term in enumerate(series, 1))
        t = _FEW[freedom - 1] if freedom <= len(_FEW) else t
        margin = t * deviation / math.sqrt(freedom)
        return cls(mean, mean - margin, mean + margin)

    def __str__(self) -> str:
        return f"{self.mean:.4g}" + ("" if self.high is None else f" ± {self.high - self.mean:.2g}")


@dataclass(frozen=True)
class Score:
    """One agent's figures, or their means over a group."""

    episode_return: Estimate  # all of its lives in an episode together
    length: float  # steps alive in an episode
    lives: float  # in an episode
    terminated: float  # the share of its lives that ended so
    truncated: float
    agents: dict[str, Score] = field(default_factory=dict)  # of a group


@dataclass(frozen=True)
class Evaluation:
    """What `evaluate` returns. It prints as a table.

    Attributes:
        length: the mean number of steps, with its 95% interval.
        terminated, truncated: the shares of the episodes that ended so.
        groups: each group's returns and endings.
        returns: by group, `[episode, agent]`. With one seed, two policies compare in pairs.
        lengths: `[episode]`.
        info, infos: the means of the last steps' root "info", and its values by episode.
        policies: with `Seats`, each policy's figures by group.
        seats: with `Seats`, who played: by group, `[episode, agent]`.
    """

    episodes: int
    length: Estimate
    terminated: float
    truncated: float
    groups: dict[str, Score]
    returns: dict[str, Tensor] = field(repr=False, compare=False)
    lengths: Tensor = field(repr=False, compare=False)
    info: dict[str, Estimate] = field(default_factory=dict)
    infos: dict[str, Tensor] = field(default_factory=dict, repr=False, compare=False)
    policies: dict[str, dict[str, Score]] = field(default_factory=dict)
    seats: dict[str, Tensor] = field(default_factory=dict, repr=False, compare=False)

    def to_dict(self) -> dict[str, Any]:
        """The summary in plain values, ready for JSON."""
        values = asdict(self)
        return {x.name: values[x.name] for x in fields(self) if x.compare}

    def __str__(self) -> str:
        def row(name: str, x: Score) -> list[str]:
            shares = f"{x.terminated:.0%}", f"{x.truncated:.0%}"
            return [name, str(x.episode_return), f"{x.length:.4g}", f"{x.lives:.3g}", *shares]

        rows = [["", "return (95%)", "length", "lives", "terminated", "truncated"]]
        scores = [(group, group, score) for group, score in self.groups.items()]
        for policy, groups in self.policies.items():
            scores += [(f"{policy} as {group}", group, score) for group, score in groups.items()]
        for title, group, score in scores:
            rows.append(row(title, score))
            if len(self.groups[group].agents) > 1:
                rows += [row(f"  {name}", own) for name, own in score.agents.items()]
        head = (
            f"{self.episodes} episodes of length {self.length}: "
            f"{self.terminated:.0%} terminated, {self.truncated:.0%} truncated"
        )
        infos = [f"{name} at the last step: {value}" for name, value in self.info.items()]
        return "\n".join([head, *aligned(rows), *infos])


def aligned(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in rows]
