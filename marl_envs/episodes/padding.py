"""Sequences of unequal length as one padded TensorDict."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from tensordict import TensorDictBase
from torch import Tensor

from marl_envs.core.keys import DONE, NEXT, TERMINATED

MASK = "mask"


def padding_like(steps: TensorDictBase, lengths: Tensor) -> TensorDictBase:
    """Blank `[sequence, time]` storage for transitions like `steps`, with its "mask".

    Padding is terminated, so that a value estimator carries nothing through it.
    """
    longest = int(lengths.max()) if len(lengths) else 0
    padded = steps.new_zeros((len(lengths), longest))
    for key in _ending_keys(padded.get(NEXT).keys(True, True)):
        padded.get((NEXT, key)).fill_(True)
    padded.set(MASK, torch.arange(longest, device=lengths.device) < lengths[:, None])
    return padded.refine_names(None, "time")


def _ending_keys(keys: Iterable[str | tuple[str, ...]]) -> list[str | tuple[str, ...]]:
    return [key for key in keys if (key if isinstance(key, str) else key[-1]) in (DONE, TERMINATED)]
