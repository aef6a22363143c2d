"""Paints polygons, lines and maps into an array, given in a world's coordinates."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from marl_envs.env.render import Image

Points = NDArray[Any]  # (count, 2)
Paint = tuple[float, float, float, float]  # red, green, blue and opacity, from 0 to 1

# A long path is measured a few segments at a time, each piece only against the pixels near it.
_SEGMENTS_A_PIECE = 8


class Canvas:
    """`scale` is in pixels for a unit of length, and `centre` is the point in the middle."""

    def __init__(self, width: int, height: int, centre: Points, scale: float) -> None:
        self._pixels = np.ones((height, width, 3), np.float32)
        self._size, self._scale = np.array([width, height]), np.array([scale, -scale])
        self._offset = self._size / 2 - centre * self._scale

    def image(self) -> Image:
        return np.asarray((self._pixels.clip(0, 1) * 255).round(), np.uint8)

    def fill(self, corners: Points, paint: Paint) -> None:
        points = self._in_pixels(corners)
        if len(points) < 3:
            return
        box, x, y = self._around(points, 0)
        inside = np.zeros((y.size, x.size), bool)
        for (x0, y0), (x1, y1) in zip(points, np.roll(points, 1, 0), strict=True):
            if y0 != y1:  # A pixel is inside if an odd number of edges lie to its right.
                inside ^= ((y0 > y) != (y1 > y)) & (x < x0 + (y - y0) * (x1 - x0) / (y1 - y0))
        self._blend(box, inside, paint[:3], paint[3])

    def stroke(self, path: Points, paint: Paint, pixels_wide: float) -> None:
        points, reach = self._in_pixels(path), pixels_wide / 2 + 0.5
        if len(points) < 2:
            return
        whole = self._around(points, reach)[0]
        cover = np.zeros(self._pixels.shape[:2], np.float32)
        for first in range(0, len(points) - 1, _SEGMENTS_A_PIECE):
            piece = points[first : first + _SEGMENTS_A_PIECE + 1]
            box, x, y = self._around(piece, reach)
            cover[box] = np.maximum(cover[box], (reach - _distance(piece, x, y)).clip(0, 1))
        self._blend(whole, cover[whole], paint[:3], paint[3])

    def spread(self, paints: NDArray[Any], low: Points, high: Points) -> None:
        """Stretch a grid of paints, `(x, y, 4)`, over the rectangle from `low` to `high`."""
        corners = self._in_pixels(np.stack([low, high]))
        box, *places = self._around(corners, 0)
        cells = tuple(
            ((at - start) / (stop - start) * count).astype(int).clip(0, count - 1)
            for at, start, stop, count in zip(places, *corners, paints.shape[:2], strict=True)
        )
        self._blend(box, paints[cells][..., 3], paints[cells][..., :3], 1)

    def _in_pixels(self, points: Points) -> Points:
        """No points at all if one is not finite, as in a simulation that has blown up."""
        placed: Points = points * self._scale + self._offset
        return placed if np.isfinite(placed).all() else placed[:0]

    def _around(self, points: Points, margin: float) -> tuple[tuple[slice, slice], Any, Any]:
        """The pixels within `margin` of the points' bounds, and their centres' x and y."""
        left, top = np.floor(points.min(0) - margin).clip(0, self._size).astype(int)
        right, bottom = np.ceil(points.max(0) + margin).clip(0, self._size).astype(int)
        y, x = np.ogrid[top:bottom, left:right]
        return (slice(top, bottom), slice(left, right)), x + 0.5, y + 0.5

    def _blend(self, box: tuple[slice, slice], cover: Any, colour: Any, opacity: float) -> None:
        patch = self._pixels[box]
        patch += (np.asarray(colour) - patch) * (cover * opacity)[..., None]


def _distance(path: Points, x: Any, y: Any) -> Any:
    """From each pixel to the nearest point of the path."""
    (x0, y0), (dx, dy) = path[:-1].T[..., None, None], np.diff(path, axis=0).T[..., None, None]
    x, y = x - x0, y - y0
    along = ((x * dx + y * dy) / np.maximum(dx * dx + dy * dy, 1e-12)).clip(0, 1)
    return np.sqrt(((x - along * dx) ** 2 + (y - along * dy) ** 2).min(0))
