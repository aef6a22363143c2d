"""Draws frames with NumPy alone, so that no display is needed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from marl_envs.env.base import Env
from marl_envs.env.render import Image, row_to_render

Colour = Sequence[float]  # red, green and blue, from 0 to 1


def one_row(env: Env, tensors: dict[str, Tensor], row: int) -> dict[str, Any]:
    """The NumPy values of the row with this flat index."""
    index = tuple(map(int, np.unravel_index(row_to_render(env, row), env.batch_size)))
    return {name: torch.as_tensor(x)[index].cpu().numpy() for name, x in tensors.items()}


def canvas(height: int, width: int, colour: Colour) -> Image:
    return np.full((height, width, 3), np.multiply(colour, 255).round(), np.uint8)


def disc(image: Image, x: float, y: float, radius: float, colour: Colour) -> None:
    """Paint a disc with a smooth edge. Lengths are in pixels, and `y` goes down."""
    top, bottom = (int(np.clip(y + side * (radius + 1), 0, image.shape[0])) for side in (-1, 1))
    left, right = (int(np.clip(x + side * (radius + 1), 0, image.shape[1])) for side in (-1, 1))
    down, across = np.ogrid[top:bottom, left:right]
    cover = np.clip(radius + 0.5 - np.hypot(across + 0.5 - x, down + 0.5 - y), 0, 1)[..., None]
    patch = image[top:bottom, left:right]
    patch[...] = (patch * (1 - cover) + np.clip(colour, 0, 1) * 255 * cover).round()


def box(image: Image, x: float, y: float, width: float, height: float, colour: Colour) -> None:
    """Paint a rectangle whose top left corner is at `(x, y)`."""
    top, bottom, left, right = (max(0, round(at)) for at in (y, y + height, x, x + width))
    image[top:bottom, left:right] = np.multiply(colour, 255).round()
