"""Sequences of unequal length as one padded TensorDict."""

from __future__ import annotations

import torch
from tensordict import LazyStackedTensorDict, TensorDictBase
from torch import Tensor

from marl_envs.core.keys import ACTION_MASK, MASK


def steps_mask(lengths: Tensor) -> Tensor:
    longest = int(lengths.max()) if len(lengths) else 0
    return torch.arange(longest, device=lengths.device) < lengths[:, None]


def finish_padding(data: TensorDictBase, lengths: Tensor) -> TensorDictBase:
    """Add "mask" to `[sequence, time]` data that is padded with zeros."""
    mask = steps_mask(lengths)
    _allow_every_action(data, ~mask, within_mask=False)
    return data.set(MASK, mask).refine_names(None, "time")


def _allow_every_action(data: TensorDictBase, padding: Tensor, within_mask: bool) -> None:
    """A distribution with no legal choice would put NaN into a loss, masked or not."""
    if isinstance(data, LazyStackedTensorDict):
        dim = data.stack_dim
        for at, part in enumerate(data.tensordicts):
            own = padding.select(dim, at) if dim < padding.ndim else padding
            _allow_every_action(part, own, within_mask)
        return
    for name, value in data.items():
        if isinstance(value, Tensor) and (within_mask or name == ACTION_MASK):
            value[padding] = True
        elif isinstance(value, TensorDictBase) and value.ndim >= padding.ndim:
            _allow_every_action(value, padding, within_mask or name == ACTION_MASK)
