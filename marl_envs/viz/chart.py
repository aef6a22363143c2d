"""Draws a rollout's events, with a band for each row and a lane for each agent."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from marl_envs.extras import require
from marl_envs.viz.events import Events
from marl_envs.viz.readings import Array

MOST_ROWS = 32
_MOST_LANES, _MOST_OF_A_GROUP = 200, 16  # in the whole chart; and for one group in one row

# Heights are in inches, so that a lane is as thick in a chart of any size.
_WIDTH, _BAND, _LANE, _GAP = 9.0, 0.17, 0.06, 0.09
_LEFT, _RIGHT, _ABOVE, _BELOW = 0.75, 0.25, 0.75, 0.5
_DPI = 100
_LETTERS_A_LINE = 125  # of the legend

_SHADES = ("#c3ccd6", "#e3e8ee")  # of one episode and the next
_GROUP_COLOURS = ("#86b6e2", "#eec27c", "#9bd0a8", "#c4aedd", "#c9b39c", "#8fd3d3")
_RED = "#e0101a"
# Each kind of event: its shape, its size in points, its fill and its outline.
_MARKS = {
    "terminated": ("s", 6, "#1c2530", "#1c2530"),
    "truncated": ("o", 6.5, "white", "#1c2530"),
    "worker fault": ("D", 6, "#8a3ffc", "#8a3ffc"),
    "death": ("x", 4, "#1c2530", "#1c2530"),
    "respawn": (">", 4.5, "#0b7a34", "#0b7a34"),
    "late join": (">", 4.5, "white", "#0b7a34"),
    "restart with no done": ("X", 11, _RED, "white"),
    "done with no restart": ("v", 11, _RED, "white"),
}


def telling_rows(events: Events) -> list[int]:
    """As many rows as stay readable: those with wrong resets or faults, then an even spread."""
    count = len(events.stepped)
    room = min(count, MOST_ROWS, max(2, _MOST_LANES // (3 + len(_lanes(events)))))
    troubled = [np.flatnonzero(x.any(1)) for x in (events.wrong_resets, events.faulted)]
    chosen = list(dict.fromkeys(np.concatenate(troubled).tolist()))[:room]
    others = np.setdiff1d(np.arange(count), chosen)
    return sorted([*chosen, *others[spread(len(others), room - len(chosen))].tolist()])


def spread(count: int, most: int) -> Array:
    """Up to `most` of `count` indices, evenly apart."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(int)


def draw_chart(
    events: Events, rows: Sequence[int], labels: Sequence[object], title: str, unit: str = "row"
) -> Any:
    """A matplotlib figure of `rows`, made without pyplot, and so without a display."""
    lanes = _lanes(events)
    pitch = _BAND + len(lanes) * _LANE + _GAP
    inner = len(rows) * pitch + _GAP
    height = _ABOVE + inner + _BELOW
    figure = require("matplotlib.figure", "viz").Figure((_WIDTH, height), _DPI)
    axes = figure.add_axes(
        (_LEFT / _WIDTH, _BELOW / height, 1 - (_LEFT + _RIGHT) / _WIDTH, inner / height)
    )
    tops = _GAP + pitch * np.arange(len(rows))
    chart = _Chart(axes, list(rows))
    chart.episodes(events, tops)
    for at, (name, agent) in enumerate(lanes):
        chart.lives(events, name, agent, tops + _BAND + at * _LANE)
    if lanes:
        chart.cuts(events, tops + _BAND, len(lanes) * _LANE)
    steps = events.stepped.shape[1]
    axes.set(xlim=(-0.01 * steps, 1.01 * steps), ylim=(inner, 0), xlabel="step", ylabel=unit)
    axes.set_yticks(tops + _BAND / 2, list(map(str, labels)))
    axes.locator_params(axis="x", integer=True)
    axes.tick_params(labelsize=8, left=False)
    axes.spines[["left", "right", "top"]].set_visible(False)
    for label, wrong in zip(axes.get_yticklabels(), events.wrong_resets[list(rows)], strict=True):
        if wrong.any():
            label.set(color=_RED, weight="bold")

    verdict = {"color": _RED, "weight": "bold"} if events.wrong_resets.any() else {}
    top = {"y": 1 - 0.1 / height, "va": "top", "size": 10, "parse_math": False}
    figure.text(_LEFT / _WIDTH, s=title, **top)
    figure.text(1 - _RIGHT / _WIDTH, s=_verdict(events, unit), ha="right", **top, **verdict)
    chart.legend()
    return figure


def _verdict(events: Events, unit: str) -> str:
    def counted(count: int, noun: str) -> str:
        return f"{count:,} {noun}{'' if count == 1 else 's'}"

    wrong = events.wrong_resets
    if not wrong.any():
        return "no wrong reset found"
    return f"{counted(wrong.sum(), 'wrong reset')} in {counted(wrong.any(1).sum(), unit)}"


def _lanes(events: Events) -> list[tuple[str, int]]:
    """None if every agent lives as long as its episode. In a large group, the eventful ones."""
    eventful = {}
    for name, lives in events.groups.items():
        absent = events.stepped[..., None] & ~lives.present
        odd = (absent | lives.died | lives.respawned).any((0, 1))
        eventful[name] = odd + 2 * lives.unasked_restart.any((0, 1))
    if not any(ranks.any() for ranks in eventful.values()):
        return []
    return [
        (name, agent)
        for name, ranks in eventful.items()
        for agent in sorted(np.argsort(-ranks, kind="stable")[:_MOST_OF_A_GROUP].tolist())
    ]


class _Chart:
    """Step `t` lasts from `t` to `t + 1`: endings are marked at its end, starts at its start."""

    def __init__(self, axes: Any, rows: list[int]) -> None:
        self._axes, self._rows = axes, rows
        self._bars: dict[str, Any] = {}
        self._marks: dict[str, Any] = {}

    def episodes(self, events: Events, tops: Array) -> None:
        for shade, colour in enumerate(_SHADES):
            own = events.stepped & (events.episode % 2 == shade)
            self._bar("episode", own, tops, _BAND - 0.01, colour)
        middle = tops + _BAND / 2
        self._mark("terminated", events.terminated, middle, 1)
        self._mark("truncated", events.truncated, middle, 1)
        self._mark("worker fault", events.faulted, middle, 1)
        self._mark("restart with no done", events.unasked_restart, middle, 0)
        self._mark("done with no restart", events.missed_restart, tops, 0)

    def lives(self, events: Events, name: str, agent: int, tops: Array) -> None:
        lives, middle = events.groups[name], tops + _LANE * 0.4
        size = lives.present.shape[2]
        label = name if size <= _MOST_OF_A_GROUP else f"{name} ({_MOST_OF_A_GROUP} of {size})"
        colour = _group_colour(name, list(events.groups))
        self._bar(label, lives.present[..., agent], tops, _LANE * 5 / 6, colour)
        self._mark("death", lives.died[..., agent], middle, 1)
        # A little into the step, so as not to hide the death that came just before.
        self._mark("respawn", lives.respawned[..., agent], middle, 0.3)
        self._mark("late join", lives.joined[..., agent], middle, 0.3)
        self._mark("restart with no done", lives.unasked_restart[..., agent], middle, 0)

    def cuts(self, events: Events, tops: Array, height: float) -> None:
        """Through the lanes, or a life would seem to go on into the next episode."""
        row, step = np.nonzero(np.diff(events.episode[self._rows]))
        self._axes.vlines(step + 1, tops[row], tops[row] + height, "white", linewidths=1.2)

    def legend(self) -> None:
        entries = {**self._bars, **{x: self._marks[x] for x in _MARKS if x in self._marks}}
        style = {"frameon": False, "fontsize": 8, "handlelength": 1.2, "handletextpad": 0.4}
        place = {"loc": "lower left", "bbox_to_anchor": (0, 1), "borderaxespad": 0}
        fits = sum(len(label) + 7 for label in entries) <= _LETTERS_A_LINE
        lines = {"ncols": len(entries) if fits else (len(entries) + 1) // 2, "columnspacing": 1.3}
        self._axes.legend(entries.values(), entries.keys(), **style, **place, **lines)

    def _bar(self, label: str, mask: Array, tops: Array, height: float, colour: str) -> None:
        edges = np.diff(np.pad(mask[self._rows], [(0, 0), (1, 1)]).astype(np.int8))
        (row, left), (_, right) = np.nonzero(edges > 0), np.nonzero(edges < 0)
        top, bottom = tops[row], tops[row] + height
        corners = np.array([[left, top], [right, top], [right, bottom], [left, bottom]])
        bars = require("matplotlib.collections", "viz").PolyCollection(
            corners.transpose(2, 0, 1), facecolors=colour, linewidths=0, antialiaseds=False
        )
        self._bars.setdefault(label, self._axes.add_collection(bars, autolim=False))

    def _mark(self, kind: str, mask: Array, heights: Array, offset: float) -> None:
        row, step = np.nonzero(mask[self._rows])
        if len(row):
            shape, size, fill, outline = _MARKS[kind]
            style = {"ms": size, "mfc": fill, "mec": outline, "mew": 0.9, "clip_on": False}
            (self._marks[kind],) = self._axes.plot(
                step + offset, heights[row], shape, label=kind, zorder=3 + (fill == _RED), **style
            )


def _group_colour(name: str, names: list[str]) -> str:
    """A team that is named after a colour should not be drawn in the other's."""
    own = {"red": "#efa79e", "blue": _GROUP_COLOURS[0], "green": _GROUP_COLOURS[2]}
    free = [x for x in _GROUP_COLOURS if x not in map(own.get, names)]
    return own.get(name) or free[[x for x in names if x not in own].index(name) % len(free)]
