"""Draws a table of pairings."""

from __future__ import annotations

from collections.abc import Sequence
from os import PathLike
from typing import Any

import numpy as np

from marl_envs.extras import require
from marl_envs.viz.files import TIMELINE_SUFFIXES, PictureFile
from marl_envs.viz.readings import Array

_CELL, _WIDEST, _DPI = 0.7, 12.0, 100  # inches
_MOST_WITH_NUMBERS = 16


def draw_heat_map(
    names: Sequence[str],
    means: Array,
    margins: Array,
    notes: Sequence[str],
    title: str,
    path: str | PathLike[str] | None,
) -> Any:
    """`notes`, if there are any, stand to the right of the rows. A margin may be NaN."""
    file = None if path is None else PictureFile(path, TIMELINE_SUFFIXES)
    count, finite = len(names), means[np.isfinite(means)]
    side, labels = min(_WIDEST, max(3, _CELL * count)), 0.08 * max(map(len, names))
    figure = require("matplotlib.figure", "viz").Figure(
        (side + labels + 2.2, side + 0.6 * labels + 1.1), _DPI, layout="compressed"
    )
    axes = figure.add_subplot()
    low, high = (finite.min(), finite.max()) if len(finite) else (0, 0)
    if low < 0 < high or low == high == 0:  # Gains and losses get two colours, with white for 0.
        most = max(-low, high) or 1
        image = axes.imshow(means, cmap="RdBu", vmin=-most, vmax=most)
    else:
        image = axes.imshow(means, cmap="viridis")
    text = {"size": 9 if count <= _MOST_WITH_NUMBERS else 6, "parse_math": False}
    axes.set_yticks(range(count), names, **text)
    axes.set_xticks(range(count), names, rotation=35, ha="right", rotation_mode="anchor", **text)
    axes.set_xlabel("the other side", size=9)
    axes.set_title(title, size=10, parse_math=False)
    axes.tick_params(length=0)
    if notes:
        right = axes.secondary_yaxis("right")
        right.set_yticks(range(count), notes, **text)
        right.tick_params(length=0)
    for (row, column), mean in np.ndenumerate(means) if count <= _MOST_WITH_NUMBERS else ():
        *colour, opacity = image.to_rgba(mean)
        dark = opacity and np.dot(colour, (0.3, 0.59, 0.11)) < 0.5
        place = {"ha": "center", "va": "center", "color": "white" if dark else "black"}
        axes.text(column, row - 0.1, _short(mean), size=9, **place)
        if np.isfinite(margin := margins.item(row, column)):
            axes.text(column, row + 0.18, f"± {_short(margin)}", size=7, **place)
    figure.colorbar(image, ax=axes, shrink=0.8).ax.tick_params(labelsize=8)
    if file is not None:
        with file.draft() as draft:
            figure.savefig(draft, bbox_inches="tight")
    return figure


def _short(value: float) -> str:
    return f"{value:.2f}" if 0.005 <= abs(value) < 10 else f"{value:.3g}"
