"""What every `render(row)` has in common."""

from __future__ import annotations

import inspect
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torchrl.envs import EnvBase

from marl_envs.core.errors import CallOrderError, ContractError, InputError
from marl_envs.core.keys import whole_number
from marl_envs.env.base import Env

Image = NDArray[np.uint8]


def checked_row(env: Env, row: Any) -> int:
    env._boundary.require_open()
    rows = env.batch_size.numel()
    if whole_number("row", row, 0) >= rows:
        raise InputError(f"row must be below {rows}, the env's number of rows; got {row}.")
    return int(row)


def row_to_render(env: Env, row: Any) -> int:
    """For the env that holds the simulation."""
    index = checked_row(env, row)
    if not env._boundary.engine.current:
        raise CallOrderError("Can't render: the env has not been reset. Call env.reset().")
    return index


def frame_of(env: Any, name: str) -> Image:
    """The first row's picture."""
    try:
        return as_rgb(name, env.render(0))
    except AttributeError as error:
        if error.name != "render":
            raise
        raise InputError(
            f"{name} can't draw. Give it a method render(self, row=0) that returns RGB bytes."
        ) from error


def as_rgb(name: str, drawn: Any) -> Image:
    """A copy, with three channels for grey or RGBA too."""
    frame = np.asarray(drawn)
    image = frame[..., None] if frame.ndim == 2 else frame
    is_bytes = image.dtype.kind in "iu" and image.size and 0 <= image.min() <= image.max() <= 255
    if image.ndim != 3 or image.shape[2] not in (1, 3, 4) or not is_bytes:
        raise ContractError(
            f"{name}.render() must give bytes of shape (height, width, 3); got {frame.dtype} of "
            f"shape {frame.shape}."
        )
    return np.array(np.broadcast_to(image[..., :3], (*image.shape[:2], 3)), np.uint8, order="C")


def can_render(env: Any) -> bool:
    """Whether the envs inside all wrappers have a `render(row)`. Outside code's takes no row."""
    while isinstance(inner := dict(env.named_children()).get("base_env"), EnvBase):
        env = inner
    if hasattr(type(env), "_can_render"):  # A batch asks its envs.
        return bool(env._can_render())
    method = getattr(type(env), "render", None)
    return callable(method) and "row" in inspect.signature(method).parameters
