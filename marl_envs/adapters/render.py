"""Frames from simulators that draw for themselves, by Gymnasium's convention."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from marl_envs.adapters.streams import PrivateStream
from marl_envs.core.errors import InputError
from marl_envs.env.render import Image, as_rgb

RGB = "rgb_array"

_OPENGL_FIX = (
    "MuJoCo draws with OpenGL. With no display, install the mujoco package and an EGL driver, such "
    "as Mesa's, and set MUJOCO_GL=egl before Python starts."
)


def own_frame(env: Any, row: int | None = None) -> Image:
    """What a Gymnasium or PettingZoo env draws. `row` picks one of a vector env's frames."""
    base = getattr(env, "unwrapped", env)
    name, mode = type(base).__name__, getattr(base, "render_mode", None)
    offered = (getattr(env, "metadata", None) or {}).get("render_modes", ())
    if mode is None and RGB not in offered:
        raise InputError(
            f"{name} can't draw: its metadata['render_modes'] has no {RGB!r}. Give it that mode, "
            "or draw the observations yourself."
        )
    if mode is not None:
        require_rgb_mode(name, mode)
    fix = "" if mode else f"Try making it with render_mode={RGB!r}."
    with _lent_mode(base), _own_generator_kept(base):
        return guarded_frame(name, lambda: env.render() if row is None else env.render()[row], fix)


def require_rgb_mode(name: str, mode: Any) -> None:
    if mode != RGB:
        raise InputError(
            f"{name} has render_mode={mode!r}, which gives no frames. Make it with "
            f"render_mode={RGB!r}."
        )


def guarded_frame(name: str, draw: Callable[[], Any], fix: str = "") -> Image:
    """A copy of what `draw` returns. It leaves the global generators as they were."""
    try:
        with PrivateStream(0, torch.device("cpu")):
            frame = draw()
    except Exception as error:
        cause = f"{type(error).__name__}: {' '.join(str(error).split())}".rstrip(".")
        if any(word in cause for word in ("OpenGL", "EGL", "GLFW", "OSMesa", "gladLoadGL")):
            fix = _OPENGL_FIX
        elif isinstance(error, ImportError) or isinstance(error.__cause__, ImportError):
            fix = "Install what it needs."
        elif isinstance(error, NotImplementedError) or "not implemented" in cause:
            cause, fix = "it has no render()", "Draw the observations yourself."
        raise InputError(f"{name} can't draw ({cause}). {fix}".rstrip()) from error
    if frame is None:
        raise InputError(f"{name} drew nothing. {fix or 'Have its render() return the frame.'}")
    return as_rgb(name, frame)


@contextmanager
def _lent_mode(base: Any) -> Iterator[None]:
    """Only for the call: with a mode, some envs do more work on every step."""
    if getattr(base, "render_mode", None) is not None:
        yield
        return
    had_own = "render_mode" in vars(base)
    vars(base)["render_mode"] = RGB
    try:
        yield
    finally:
        vars(base)["render_mode"] = None
        if not had_own:
            del vars(base)["render_mode"]


@contextmanager
def _own_generator_kept(base: Any) -> Iterator[None]:
    generators = [
        x.bit_generator for x in vars(base).values() if isinstance(x, np.random.Generator)
    ]
    states = [x.state for x in generators]
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.state = state
