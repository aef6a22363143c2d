"""Writes frames as an animated GIF."""

from __future__ import annotations

from os import PathLike
from typing import Any

from marl_envs.extras import require
from marl_envs.viz.files import PictureFile

# A GIF counts time in hundredths of a second, and viewers slow down a frame of just one.
SLOWEST_FPS, FASTEST_FPS = 0.1, 50
LARGEST_SIZE = 4096


class Film:
    """Frames for a file that was found writable. `size` is that of the longer side, in pixels."""

    def __init__(
        self,
        path: str | PathLike[str],
        fps: float = 10,
        size: int | None = None,
        replace: bool = True,
    ) -> None:
        self.file, self._fps, self._size = PictureFile(path, [".gif"], replace), fps, size
        self._pillow = require("PIL.Image", "viz")
        self._images: list[Any] = []

    def __len__(self) -> int:
        return len(self._images)

    def clear(self) -> None:
        self._images.clear()

    def add(self, frame: Any) -> None:
        pillow, images = self._pillow, self._images
        image = pillow.fromarray(frame)
        scale = self._size / max(image.size) if self._size else 1
        wanted = images[0].size if images else [max(1, round(x * scale)) for x in image.size]
        # Box filter and no dithering: flat areas stay flat, which is what a GIF packs well.
        image = image.resize(tuple(wanted), pillow.Resampling.BOX)
        images.append(image.quantize(method=pillow.Quantize.MAXCOVERAGE, dither=pillow.Dither.NONE))

    def save(self) -> None:
        first, *others = self._images
        with self.file.draft() as draft:
            duration = 10 * round(100 / self._fps)
            first.save(draft, save_all=True, append_images=others, duration=duration, loop=0)
