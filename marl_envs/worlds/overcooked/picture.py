"""Draws a kitchen."""

from __future__ import annotations

from typing import Any

import numpy as np

from marl_envs.env.render import Image
from marl_envs.worlds.overcooked.kitchen import (
    ACROSS,
    BUTTON,
    COOK_TIME,
    COOKED,
    DOWN,
    FLOOR,
    HATCH,
    PILE,
    PLATE,
    PLATES,
    POT,
    SIGN,
    amount,
    ingredient,
)
from marl_envs.worlds.render import box, canvas, disc

_CELL = 64  # pixels
_WHITE, _BROTH, _GREEN = (1, 1, 1), (0.6, 0.3, 0.1), (0.2, 0.75, 0.3)
_PANELS = {HATCH: _GREEN, POT: (0.15, 0.15, 0.15), SIGN: (0.25, 0.3, 0.5), BUTTON: (0.5, 0.2, 0.45)}
_COOKS = (0.2, 0.35, 0.85), (0.85, 0.2, 0.2), (0.1, 0.55, 0.5), (0.55, 0.3, 0.75)
_INGREDIENTS = [
    *((0.98, 0.82, 0.15), (0.1, 0.6, 0.15), (0.9, 0.15, 0.15), (0.3, 0.75, 0.95), (1, 0.55, 0.1)),
    *((0.7, 0.4, 0.9), (1, 0.6, 0.75), (0.7, 0.95, 0.4), (0.1, 0.2, 0.8), (0.5, 0.5, 0.5)),
]


def picture(fixtures: Any, values: dict[str, Any]) -> Image:
    image = canvas(fixtures.shape[0] * _CELL, fixtures.shape[1] * _CELL, (0.93, 0.9, 0.82))
    for cell, fixture in np.ndenumerate(fixtures):
        if fixture == FLOOR:
            continue
        y, x = (np.add(cell, 0.5) * _CELL).tolist()
        item, timer = int(values["items"][cell]), int(values["timers"][cell])
        box(image, x - 31, y - 31, 62, 62, (0.66, 0.56, 0.44))
        if fixture in _PANELS:
            box(image, x - 24, y - 24, 48, 48, _PANELS[fixture])
        if fixture == PLATES or fixture >= PILE:
            for shift in 10, 0, -10:
                one = PLATE if fixture == PLATES else ingredient(int(fixture) - PILE)
                _item(image, x + shift, y + shift, one)
        if fixture == SIGN or (fixture == BUTTON and timer):
            item = int(values["recipe"])
        _item(image, x, y, item)
        if fixture == POT and timer:
            box(image, x - 24, y + 18, 48 * (1 - timer / COOK_TIME), 6, _GREEN)
    for i, (y, x) in enumerate((values["place"] + 0.5) * _CELL):
        way, colour = values["facing"][i], _COOKS[i % len(_COOKS)]
        disc(image, x, y, 20, colour)
        x, y = x + 19 * ACROSS[way], y + 19 * DOWN[way]
        disc(image, x, y, 8, np.multiply(colour, 0.55).tolist())
        _item(image, x, y, int(values["held"][i]))
    return image


def _item(image: Image, x: float, y: float, item: int) -> None:
    if item & PLATE:
        disc(image, x, y, 17, (0.6, 0.6, 0.6))
        disc(image, x, y, 16, _WHITE)
    if item & COOKED:
        disc(image, x, y, 13.5, _BROTH)
    parts = [colour for k, colour in enumerate(_INGREDIENTS) for _ in range(amount(item, k))]
    spread, radius = (0, 9) if len(parts) == 1 else (7, 5)
    for at, colour in enumerate(parts):
        angle = 2 * np.pi * at / len(parts)
        disc(image, x + spread * np.sin(angle), y - spread * np.cos(angle), radius, colour)
