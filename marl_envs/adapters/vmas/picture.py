"""One row of a VMAS world as a frame: what is in it, and from where it is seen."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from marl_envs.adapters.vmas import shapes
from marl_envs.adapters.vmas.canvas import Canvas
from marl_envs.adapters.vmas.shapes import Geom, numbers
from marl_envs.env.render import Image

_SIDE = 448  # of a square frame; others have its area
_FAR = 4  # times the scenario's own view
_NO_BOUND = 1000.0
_WALL = (0.25, 0.25, 0.25)
_RENDERING = "vmas.simulator.rendering"


def picture(scenario: Any, row: int, focus: Any = None) -> Image:
    """`focus` is an entity to put in the middle."""
    world = scenario.world
    canvas = _camera(scenario, row, focus)
    if scenario.visualize_semidims:
        _bounds(world).draw(canvas)
    _draw_extras(scenario, row, canvas)
    for entity in _shown(world.entities, row):
        _body(entity, row).draw(canvas)
    return canvas.image()


def _shown(entities: list[Any], row: int) -> list[Any]:
    # Not `is_rendering`, which adds a tensor to the entity's state when it is first read.
    return [x for x in entities if x._render is None or x._render[row]]


def _camera(scenario: Any, row: int, focus: Any) -> Canvas:
    """The scenario's own view, which widens to keep every agent and every ball in sight."""
    window = numbers(scenario.viewer_size)
    width, height = (2 * np.round(window * _SIDE / np.sqrt(window.prod()) / 2)).astype(int)
    centre, half = numbers(scenario.render_origin), np.array([width, height]) / 2
    scale = half.min() / float(scenario.viewer_zoom) ** 2  # VMAS applies its zoom twice.
    if focus is not None:
        return Canvas(width, height, numbers(focus.state.pos[row]), scale)
    world = scenario.world
    balls = [x for x in world.landmarks if hasattr(x.shape, "radius")]
    # Some scenarios remove a landmark by putting it far away.
    limits = dict.fromkeys(balls, _FAR * half / scale)
    for entity in _shown([*world.agents, *balls], row):
        reach = abs(numbers(entity.state.pos[row]) - centre) + entity.shape.circumscribed_radius()
        if (reach < limits.get(entity, np.inf)).all():
            scale = min(scale, ((half - 2) / reach).min())
    return Canvas(width, height, centre, scale)


def _bounds(world: Any) -> Geom:
    x, y = (_NO_BOUND if d is None else d for d in (world.x_semidim, world.y_semidim))
    outline = shapes.make_polygon([(-x, -y), (x, -y), (x, y), (-x, y)], filled=False)
    outline.set_color(*_WALL)
    return outline


def _body(entity: Any, row: int) -> Geom:
    shape = entity.shape
    if hasattr(shape, "radius"):
        body = shapes.make_circle(shape.radius)
    elif hasattr(shape, "hollow"):
        x, y = shape.length / 2, shape.width / 2
        body = shapes.make_polygon([(-x, -y), (x, -y), (x, y), (-x, y)])
    else:
        body = shapes.Line((-shape.length / 2, 0), (shape.length / 2, 0), shape.width)
    body.add_attr(shapes.Transform(entity.state.pos[row], entity.state.rot[row]))
    colour = numbers(entity.color)
    red, green, blue = (colour[row] if colour.ndim > 1 else colour)[:3]
    body.set_color(red, green, blue, getattr(entity, "_alpha", 1))
    return body


def _draw_extras(scenario: Any, row: int, canvas: Canvas) -> None:
    """Roads, pitches, walls and ranges, which are no entities."""
    try:
        with _stand_in():
            for geom in scenario.extra_render(row):
                geom.draw(canvas)
    except Exception as error:
        warnings.warn(
            f"The frame lacks what the scenario's extra_render draws ({error!r}). It may use "
            "circles, polygons and lines, from a vmas.simulator.rendering that it imports itself.",
            stacklevel=4,
        )


@contextmanager
def _stand_in() -> Iterator[None]:
    """Scenarios import the module within the call, by either of its two names."""
    places = (sys.modules, _RENDERING), (vars(sys.modules["vmas.simulator"]), "rendering")
    real = [table.get(name) for table, name in places]
    for table, name in places:
        table[name] = shapes
    try:
        yield
    finally:
        for (table, name), module in zip(places, real, strict=True):
            if module is None:
                del table[name]
            else:
                table[name] = module
