"""Writes frames as an animated GIF."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from marl_envs.extras import require
from marl_envs.viz.files import PictureFile

# A GIF counts time in hundredths of a second, and viewers slow down a frame of just one.
SLOWEST_FPS, FASTEST_FPS = 0.1, 50
LARGEST_SIZE = 4096


def write_gif(frames: Iterable[Any], file: PictureFile, fps: float, size: int | None) -> int:
    """`size` is that of the longer side, in pixels. Returns the number of frames."""
    pillow = require("PIL.Image", "viz")
    images: list[Any] = []
    for frame in frames:
        image = pillow.fromarray(frame)
        scale = size / max(image.size) if size else 1
        wanted = images[0].size if images else [max(1, round(x * scale)) for x in image.size]
        # Box filter and no dithering: flat areas stay flat, which is what a GIF packs well.
        image = image.resize(tuple(wanted), pillow.Resampling.BOX)
        images.append(image.quantize(method=pillow.Quantize.MAXCOVERAGE, dither=pillow.Dither.NONE))
    with file.draft() as draft:
        duration = 10 * round(100 / fps)
        images[0].save(draft, save_all=True, append_images=images[1:], duration=duration, loop=0)
    return len(images)
