"""What every `render(row)` has in common."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import wraps
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torchrl.envs import EnvBase, Transform, TransformedEnv
from torchrl.envs.batched_envs import BatchedEnvBase

from marl_envs.core.errors import CallOrderError, ContractError, InputError
from marl_envs.core.keys import whole_number
from marl_envs.env import internals

if TYPE_CHECKING:
    from marl_envs.env.base import Env

Image = NDArray[np.uint8]

_RGB = "rgb_array"


def checked_row(env: Env, row: Any) -> int:
    env._boundary.require_open()
    rows = env.batch_size.numel()
    row = row.item() if isinstance(row, Tensor) and row.numel() == 1 else row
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
        drawn = env.render(0)
    except AttributeError as error:
        if error.name != "render":
            raise
        raise InputError(
            f"{name} can't draw. Give it a method render(self, row=0) that returns RGB bytes."
        ) from error
    while isinstance(without_transforms(env), BatchedEnvBase) and isinstance(drawn, list):
        drawn = drawn[0]  # TorchRL's batch lists what each of its envs drew.
    return as_rgb(name, drawn)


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
    env = without_wrappers(env)
    if hasattr(type(env), "_can_render"):  # A batch asks its envs.
        return bool(env._can_render())
    method = getattr(type(env), "render", None)
    return callable(method) and "row" in inspect.signature(method).parameters


def without_wrappers(env: EnvBase) -> Any:
    while isinstance(inner := dict(env.named_children()).get("base_env"), EnvBase):
        env = inner
    return env


def without_transforms(env: EnvBase) -> EnvBase:
    while isinstance(env, TransformedEnv):
        env = env.base_env
    return env


def renders_one_row(env: Any) -> bool:
    """Whether `render()` is by our convention, and not by that of the code inside."""
    env = without_transforms(env)
    return isinstance(env, internals.EnvHooks) and bool(env._renders_one_row())


def taking_mode(render: Callable[..., Any]) -> Callable[..., Any]:
    """A `render(row)` that also takes the `mode="rgb_array"` that TorchRL's scripts pass."""
    parameters = inspect.signature(render).parameters
    takes_any = any(x.kind is x.VAR_KEYWORD for x in parameters.values())
    if "row" not in parameters or "mode" in parameters or takes_any:
        return render

    @wraps(render)
    def with_mode(*args: Any, mode: str = _RGB, **kwargs: Any) -> Any:
        if mode != _RGB:
            raise InputError(f"render() only returns a picture, as mode={_RGB!r}; got {mode!r}.")
        return render(*args, **kwargs)

    return with_mode


def each_row(env: Env, preproc: Callable[[Any], Any] | None, options: dict[str, Any]) -> Any:
    """Every row's picture, as one array that starts with the batch's dimensions."""
    pictures = (env.render(row, **options) for row in range(env.batch_size.numel()))
    stack = np.stack([np.asarray(x if preproc is None else preproc(x)) for x in pictures])
    return stack.reshape(*env.batch_size, *stack.shape[1:])


def give_rows_their_pictures(transform: Transform, env: EnvBase) -> None:
    """A `PixelRenderTransform` calls `render()` once, and would give all rows the first's."""
    if not env.batch_size or getattr(transform, "render_method", None) != "render":
        return
    from torchrl.record import PixelRenderTransform  # Slow to import, unless it is in use.

    if not isinstance(transform, PixelRenderTransform) or transform.pass_tensordict:
        return
    if not transform.kwargs.keys() & {"row", "env_index"} and renders_one_row(env):
        transform.kwargs = {"preproc": transform.preproc, "options": transform.kwargs}
        transform.preproc, transform.render_method = None, "_render_each_row"
    elif transform.preproc is None and isinstance(without_transforms(env), internals.EnvHooks):
        transform.preproc = np.asarray  # It makes an array of a batch's list only the first time.
