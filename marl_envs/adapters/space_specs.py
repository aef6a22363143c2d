"""Gymnasium's spaces as specs, for the adapters, and specs as spaces, for the exports."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torchrl.data import (
    Binary,
    Bounded,
    Categorical,
    MultiCategorical,
    MultiOneHot,
    NonTensor,
    OneHot,
    Stacked,
    TensorSpec,
    Unbounded,
)

from marl_envs.adapters.half_bounded import HalfBounded, is_open
from marl_envs.core.errors import InputError
from marl_envs.core.keys import Key, show
from marl_envs.extras import require

# Torch can hold these, but hardly compute with them.
WIDER = {"uint16": "int32", "uint32": "int64"}


def spaces() -> Any:
    return require("gymnasium.spaces", "gymnasium")


def start_of(space: Any) -> NDArray[np.int64] | None:
    start = np.asarray(getattr(space, "start", 0), dtype=np.int64)
    return start if start.any() else None


def spec_of(space: Any, key: Key, action: bool) -> TensorSpec:
    kinds = spaces()
    if isinstance(space, kinds.Discrete | kinds.MultiDiscrete):
        single = isinstance(space, kinds.Discrete)
        counts = torch.tensor(np.asarray(space.n if single else space.nvec, dtype=np.int64))
        start = start_of(space)
        if start is not None and not action:
            low = torch.tensor(start)
            return Bounded(low, low + counts - 1, counts.shape, dtype=torch.int64)
        return Categorical(int(counts)) if single else MultiCategorical(counts, counts.shape)
    if isinstance(space, kinds.MultiBinary):
        return Binary(shape=torch.Size(space.shape), dtype=torch.int8)
    if isinstance(space, kinds.Box) and space.dtype.name not in ("uint64", "float128"):
        return box_spec(space.low, space.high, action)
    name = type(space).__name__ if hasattr(space, "sample") else repr(space)
    detail = f" of {space.dtype}" if isinstance(space, kinds.Box) else ""
    empty = "empty " * isinstance(space, kinds.Dict | kinds.Tuple)
    raise InputError(
        f"{show(key)} has the {empty}space {name}{detail}, which no tensor can hold. Wrap the env "
        "so that it uses Gymnasium's Box, Discrete, MultiDiscrete, MultiBinary, Dict or Tuple."
    )


def box_spec(lows: NDArray[Any], highs: NDArray[Any], action: bool) -> TensorSpec:
    dtype = WIDER.get(lows.dtype.name, lows.dtype.name)
    low, high = (torch.tensor(bound.astype(dtype)) for bound in (lows, highs))
    if low.dtype == torch.bool:
        return Categorical(2, low.shape, dtype=torch.bool)
    bounds = torch.stack([low, high])
    if not bounds.isfinite().any():
        return Unbounded(low.shape, dtype=low.dtype)
    half = action and low.is_floating_point() and is_open(bounds).any()
    return (HalfBounded if half else Bounded)(low, high, low.shape, dtype=low.dtype)


def space_of(spec: TensorSpec, key: Key, lead: int, action: bool) -> Any:
    """One space for all that lies along the first `lead` dimensions of `spec`.

    Where bounds differ along them, it has the widest. A one-hot action becomes a discrete one.
    """
    kinds, shape = spaces(), tuple(spec.shape[lead:])
    if isinstance(spec, NonTensor) or spec.dtype.is_complex:
        raise InputError(
            f"{show(key)} has the spec {type(spec).__name__}, which no space of numbers describes. "
            "Encode it or drop it with a transform."
        )
    if isinstance(spec, Stacked):
        return _common_space(spec, key, lead, action)
    if isinstance(spec, OneHot) and action:
        return _choice_space(spec, key, shape)
    if isinstance(spec, OneHot | Binary) and shape:
        return kinds.MultiBinary(shape if len(shape) > 1 else shape[0])
    if isinstance(spec, MultiCategorical):
        counts = spec.nvec.expand(spec.shape).reshape(-1, *shape).amax(0)
        return kinds.MultiDiscrete(counts.numpy(force=True))
    if spec.dtype == torch.bool and not action:
        return kinds.Box(0, 1, shape, np.bool_)
    if spec.dtype == torch.bool or (isinstance(spec, Categorical) and spec.space.n > 0):
        count = int(spec.space.n) if isinstance(spec, Categorical) else 2
        single = shape in ((), (1,))
        return kinds.Discrete(count) if single else kinds.MultiDiscrete(np.full(shape, count))
    return _box_space(spec, shape)


def _common_space(spec: TensorSpec, key: Key, lead: int, action: bool) -> Any:
    parts = spec.unbind(spec.dim) if spec.dim < lead else ()
    found = [space_of(part, key, lead - 1, action) for part in parts]
    if not found or any(space != found[0] for space in found):
        raise InputError(
            f"{show(key)} is a stack of unlike specs, and a space has one form. Declare one spec "
            "that covers them all."
        )
    return found[0]


def _choice_space(spec: TensorSpec, key: Key, shape: tuple[int, ...]) -> Any:
    if len(shape) != 1:
        raise InputError(
            f"{show(key)} has several one-hot choices, of shape {shape}. Declare it as Categorical."
        )
    if isinstance(spec, MultiOneHot):
        return spaces().MultiDiscrete([int(count) for count in spec.nvec])
    return spaces().Discrete(shape[0])


def _box_space(spec: TensorSpec, shape: tuple[int, ...]) -> Any:
    dtype = torch.float32 if spec.dtype == torch.bfloat16 else spec.dtype
    if isinstance(spec, Bounded):
        low, high = (x.expand(1, *spec.shape) for x in (spec.low, spec.high))
        lead = tuple(range(low.ndim - len(shape)))
        ends = low.amin(lead).to(dtype), high.amax(lead).to(dtype)
    else:
        whole = None if dtype.is_floating_point else torch.iinfo(dtype)
        least, most = (-np.inf, np.inf) if whole is None else (whole.min, whole.max)
        ends = torch.full(shape, least, dtype=dtype), torch.full(shape, most, dtype=dtype)
    lowest, highest = (end.numpy(force=True) for end in ends)
    return spaces().Box(lowest, highest, shape, lowest.dtype.type)
