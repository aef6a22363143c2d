"""Draws a warehouse."""

from __future__ import annotations

from typing import Any

from marl_envs.env.render import Image
from marl_envs.worlds.render import canvas, disc
from marl_envs.worlds.rware.plan import ACROSS, DOWN, REQUESTED, SHELF


def picture(plan: Any, values: dict[str, Any]) -> Image:
    """Goals are dark, and requested shelves green. Robots are orange, or red while loaded."""
    height, width = plan.shape
    cell = max(8, 2 * (240 // max(height, width)))
    image = canvas(height * cell, width * cell, (0.96, 0.95, 0.9))
    cells = image.reshape(height, cell, width, cell, 3).swapaxes(1, 2)
    cells[plan == "x"], cells[plan == "g"] = (225, 225, 230), 70
    inner = slice(cell // 8, 1 - cell // 8 or None)
    reach = (len(values["shelves"]) - height) // 2
    shelves = values["shelves"][reach : reach + height, reach : reach + width]
    for kind, colour in (SHELF, (140, 140, 190)), (REQUESTED, (30, 160, 110)):
        cells[shelves == kind, inner, inner] = colour
    image[::cell] = image[:, ::cell] = 210
    for i, (y, x) in enumerate((values["place"] + 0.5) * cell):
        way, loaded = values["direction"][i], values["loaded"][i]
        disc(image, x, y, 0.32 * cell, (0.85, 0.15, 0.15) if loaded else (0.95, 0.6, 0.1))
        nose = x + 0.2 * cell * ACROSS[way], y + 0.2 * cell * DOWN[way]
        disc(image, *nose, 0.09 * cell, (0, 0, 0))
    return image
