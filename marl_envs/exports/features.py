"""Observations as the float features that a trainer's networks take."""

from __future__ import annotations

import torch
from torch import Tensor
from torchrl.data import Categorical, NonTensor, TensorSpec

from marl_envs.core.keys import Key, is_under
from marl_envs.core.layout import Specs
from marl_envs.exports.values import Route


def entries_under(specs: Specs, path: Key) -> dict[Route, Key]:
    """The tensors under `path`, by their names there."""
    found = (
        k for k, spec in specs.items() if is_under(k, path) and not isinstance(spec, NonTensor)
    )
    return {tuple(map(str, key[len(path) :])): key for key in found}


def features(value: Tensor, spec: TensorSpec, rank: int, flat: bool = True) -> Tensor:
    """`value` in float32, with at least one dimension after its first `rank`.

    A choice becomes one-hot. With `flat`, there is exactly one such dimension.
    """
    if type(spec) is Categorical and spec.space.n > 2:
        value = torch.nn.functional.one_hot(value.long(), spec.space.n)
    value = value.to(torch.float32)
    return value.reshape(*value.shape[:rank], -1) if flat or value.ndim == rank else value
