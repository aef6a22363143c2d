"""What a scenario's `extra_render` asks of `vmas.simulator.rendering`, without OpenGL.

That module can't even be imported with no display. This one stands in for it during the call, so
the names and the arguments here are VMAS's.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from marl_envs.adapters.vmas.canvas import Canvas, Paint, Points

_LOW, _HIGH = np.array([1.0, 1.0, 1.0]), np.array([0.95, 0.6, 0.1])  # the ends of a map's colours


def numbers(value: Any) -> Any:
    """An array from tensors, numbers and sequences of either."""
    if isinstance(value, torch.Tensor):
        return value.detach().cpu().double().numpy()
    if isinstance(value, list | tuple):
        return np.array([numbers(part).squeeze() for part in value], float)
    return np.asarray(value, float)


class Transform:
    def __init__(self, translation: Any = (0, 0), rotation: Any = 0, scale: Any = (1, 1)) -> None:
        self.translation, self.rotation, self.scale = translation, rotation, scale

    def set_translation(self, x: Any, y: Any) -> None:
        self.translation = x, y

    def set_rotation(self, angle: Any) -> None:
        self.rotation = angle

    def set_scale(self, x: Any, y: Any) -> None:
        self.scale = x, y

    def apply(self, points: Points) -> Points:
        angle = numbers(self.rotation).item()
        turn = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
        moved: Points = points * numbers(self.scale) @ turn + numbers(self.translation)
        return moved


class Geom:
    def __init__(self, points: Any = ()) -> None:
        self._points, self._transforms = numbers(points).reshape(-1, 2), list[Transform]()
        self.paint: Paint = (0, 0, 0, 1)

    def add_attr(self, transform: Transform) -> None:
        self._transforms.append(transform)

    def set_color(self, r: Any, g: Any, b: Any, alpha: Any = 1) -> None:
        self.paint = float(r), float(g), float(b), float(alpha)

    def points(self) -> Points:
        points: Points = self._points
        for transform in self._transforms:
            points = transform.apply(points)
        return points

    def draw(self, canvas: Canvas) -> None:
        """Text, which has no points, is left out."""


class TextLine(Geom):
    def __init__(self, *text: Any, **style: Any) -> None:
        super().__init__()


class PolyLine(Geom):
    def __init__(self, v: Any, close: bool) -> None:
        super().__init__([*v, v[0]] if close else v)
        self._width = 1.0

    def set_linewidth(self, width: float) -> None:
        self._width = width

    def draw(self, canvas: Canvas) -> None:
        canvas.stroke(self.points(), self.paint, self._width)


class Line(PolyLine):
    def __init__(self, start: Any = (0, 0), end: Any = (0, 0), width: float = 1) -> None:
        super().__init__([start, end], close=False)
        self.set_linewidth(width)


class FilledPolygon(Geom):
    def __init__(self, v: Any, draw_border: bool = True) -> None:
        super().__init__([*v, v[0]])
        self._shade = 0.6 if draw_border else 1

    def draw(self, canvas: Canvas) -> None:
        points, (r, g, b, alpha), shade = self.points(), self.paint, self._shade
        canvas.fill(points, self.paint)
        canvas.stroke(points, (r * shade, g * shade, b * shade, alpha), 1.2)


def make_polygon(v: Any, filled: bool = True, draw_border: bool = True) -> Geom:
    return FilledPolygon(v, draw_border) if filled else PolyLine(v, close=True)


def make_polyline(v: Any) -> Geom:
    return PolyLine(v, close=False)


def make_ellipse(
    radius_x: Any = 10, radius_y: Any = 5, res: int = 40, filled: bool = True, angle: Any = math.tau
) -> Geom:
    turns = np.linspace(-0.5, 0.5, res + 1) * float(angle)
    rim = np.stack([np.cos(turns), np.sin(turns)], 1) * numbers((radius_x, radius_y))
    return make_polygon(rim[1:] if angle >= math.tau else np.vstack([rim, [0, 0]]), filled)


def make_circle(
    radius: Any = 10, res: int = 40, filled: bool = True, angle: Any = math.tau
) -> Geom:
    return make_ellipse(radius, radius, res, filled, angle)


class _Map(Geom):
    """A function of the place, as colours."""

    def __init__(
        self,
        f: Callable[[Any], Any],
        plot_range: Any,
        precision: float = 0.01,
        cmap_range: Any = None,
        cmap_alpha: float = 1.0,
        cmap_name: str = "",
    ) -> None:
        reach = numbers(plot_range)
        limits = reach if reach.ndim == 2 else np.outer(np.broadcast_to(reach, 2), [-1, 1])
        super().__init__(limits.T)
        axes = [np.arange(low + precision / 2, high, precision) for low, high in limits]
        places = np.stack(np.meshgrid(*axes, indexing="ij"), -1)
        self._paints = values = numbers(f(places.reshape(-1, 2))).reshape(*places.shape[:2], -1)
        if values.shape[-1] == 1:
            low, high = (values.min(), values.max()) if cmap_range is None else cmap_range
            level = ((values - low) / max(high - low, 1e-12)).clip(0, 1)
            colours = _LOW + level * (_HIGH - _LOW)
            self._paints = np.concatenate([colours, np.full_like(level, cmap_alpha)], -1)

    def draw(self, canvas: Canvas) -> None:
        canvas.spread(self._paints, *self.points())


render_function_util = _Map
