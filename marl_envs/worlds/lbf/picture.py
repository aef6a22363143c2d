"""Draws a field."""

from __future__ import annotations

from typing import Any

import numpy as np

from marl_envs.env.render import Image
from marl_envs.worlds.lbf.field import LEVEL
from marl_envs.worlds.render import canvas, disc


def picture(size: tuple[int, int], values: dict[str, Any]) -> Image:
    """Players are blue, food is red, and dots count levels."""
    height, width = size
    cell = max(8, 2 * (240 // max(height, width)))
    image = canvas(height * cell, width * cell, (0.96, 0.95, 0.9))
    image[::cell] = image[:, ::cell] = 220
    for name, colour in ("foods", (0.85, 0.25, 0.2)), ("players", (0.2, 0.35, 0.85)):
        for y, x, level in values[name][values[name][:, LEVEL] > 0]:
            middle = complex(x + 0.5, y + 0.5) * cell
            disc(image, middle.real, middle.imag, 0.42 * cell, colour)
            ring = 0.22 * cell * np.exp(2j * np.pi * np.arange(level) / level) * (level > 1)
            for dot in middle + ring:
                disc(image, dot.real, dot.imag, cell * min(0.08, 0.5 / level), (1, 1, 1))
    return image
