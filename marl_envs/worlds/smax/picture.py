"""Draws a battle."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from marl_envs.env.render import Image
from marl_envs.worlds.render import box, canvas, disc
from marl_envs.worlds.smax.armies import UNITS
from marl_envs.worlds.smax.battle import ATTACK, foe

_PIXELS = 512  # along the longer side
_TEAMS = (0.2, 0.35, 0.85), (0.85, 0.2, 0.2)
_KINDS = (1, 1, 1), (0.1, 0.1, 0.1), (0.4, 0.95, 0.95), (1, 0.85, 0.2), (1, 0.6, 0.9), (0.4, 1, 0.3)


def picture(field: Sequence[int], values: dict[str, Any]) -> Image:
    """A unit has its kind's colour in the middle, its health above, and dots to its target."""
    scale, units = _PIXELS / max(field), list(UNITS.values())
    image = canvas(2 * round(field[1] * scale / 2), 2 * round(field[0] * scale / 2), (0.93,) * 3)
    points = (values["position"] * (1, -1) + (0, field[1])) * scale
    allies, living = len(points) - len(values["goal"]), np.flatnonzero(values["health"])
    for i in living[values["order"][living] >= ATTACK]:
        target = points[foe(allies, int(i), values["order"][i] - ATTACK)]
        length = np.hypot(*(target - points[i]))
        if length < units[values["kind"][i]].reach * scale:
            for x, y in np.linspace(points[i], target, int(length / 5) + 1):
                disc(image, x, y, 1, _TEAMS[int(i >= allies)])
    for i in living:
        (x, y), unit = points[i], units[values["kind"][i]]
        radius = unit.radius * scale
        disc(image, x, y, radius, _TEAMS[int(i >= allies)])
        disc(image, x, y, 0.45 * radius, _KINDS[values["kind"][i]])
        for share, colour in (1, (0.3,) * 3), (values["health"][i] / unit.full_health, (0, 0.8, 0)):
            box(image, x - radius, y - radius - 5, 2 * radius * share, 3, colour)
    return image
