"""JaxMARL's values and spaces, as flat keys and specs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
import torch
from torchrl.data import Categorical, MultiCategorical, TensorSpec, Unbounded

from marl_envs.adapters.space_specs import WIDER, box_spec
from marl_envs.core.errors import InputError
from marl_envs.core.keys import Key, show
from marl_envs.core.layout import flag_spec


def leaves(value: Any, key: Key) -> dict[Key, Any]:
    """The arrays in a tree. A tuple's parts are named "0", "1" and so on."""
    found = {}
    for path, leaf in jax.tree_util.tree_leaves_with_path(value):
        names = (jax.tree_util.keystr((part,), simple=True) for part in path)
        found[(*key, *names)] = leaf
    return found


def of_agent(values: Any, agent: Any, index: int) -> Any:
    """Most envs give a dict by agent. STORM gives an array of agents, or a dict of those."""
    if isinstance(values, Mapping):
        return values[agent] if agent in values else jax.tree.map(lambda x: x[index], dict(values))
    return values[index]


def spec_like(value: Any) -> TensorSpec:
    """From a value's form, since the declared observation spaces are often wrong."""
    dtype = getattr(torch, WIDER.get(value.dtype.name, value.dtype.name))
    if dtype == torch.bool:
        return flag_spec(value.shape, torch.device("cpu"))
    return Unbounded(torch.Size(value.shape), dtype=dtype)


def by_leaf(space: Any, key: Key, function: Callable[[Key, Any], Any]) -> Any:
    """What `function` gives for each plain space in `space`, in the form of an action."""
    parts = getattr(space, "spaces", None)
    if isinstance(parts, Mapping):
        return {name: by_leaf(part, (*key, str(name)), function) for name, part in parts.items()}
    if parts is not None:
        return tuple(by_leaf(part, (*key, str(at)), function) for at, part in enumerate(parts))
    return function(key, space)


def action_spec(key: Key, space: Any) -> TensorSpec:
    if hasattr(space, "num_categories"):
        return MultiCategorical(np.asarray(space.num_categories).tolist())
    if hasattr(space, "n"):
        return Categorical(int(space.n))
    if hasattr(space, "low"):
        ends = (
            np.broadcast_to(x, space.shape).astype(space.dtype) for x in (space.low, space.high)
        )
        return box_spec(next(ends), next(ends), action=True)
    raise InputError(
        f"{show(key)} has the space {type(space).__name__}. Use JaxMARL's Discrete, MultiDiscrete, "
        "Box, Dict or Tuple."
    )
