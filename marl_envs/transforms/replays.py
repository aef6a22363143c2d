"""Where each agent's sequences start and end, when a recurrent module replays stored steps."""

from __future__ import annotations

from functools import reduce
from operator import or_

import torch
from tensordict import TensorDictBase
from torch import Tensor

from marl_envs.core.alignment import align
from marl_envs.core.keys import ALIVE, DONE, IS_INIT, NEXT, ROOT, TRUNCATED, Key


def starts(steps: TensorDictBase, group: Key) -> Tensor:
    """The group's "is_init", and the starts that it lacks.

    A `SliceSampler` marks only the root. A loss replays "next" too, where a start shows only in
    the flags of the step before.
    """
    like = steps.get((*group, IS_INIT))

    def either(name: str) -> Tensor:
        found = (steps.get((*path, name), None) for path in (ROOT, group))
        flags = (align(x, like.shape) for x in found if x is not None)
        return reduce(or_, flags, torch.zeros_like(like))

    first = either(IS_INIT)
    if not steps.ndim:
        return first
    is_out = either(DONE)
    if (alive := steps.get((*group, ALIVE), None)) is not None:
        is_out = is_out | ~align(alive, like.shape)
    # Only steps with a value start a sequence. One for each step of the dead would fill memory.
    if (ends := steps.get((NEXT, DONE), None)) is not None:
        ends, has_value = align(ends, like.shape), ~is_out
    else:
        ends, has_value = is_out, either(TRUNCATED) | ~is_out
    follows = ends.roll(1, steps.ndim - 1) & has_value
    follows.narrow(steps.ndim - 1, 0, 1).zero_()
    return first | follows


def unpadded(state: Tensor, stored: Tensor | None, is_new: Tensor | None) -> Tensor:
    """TorchRL's modules give a state only where a sequence ends, and zeros on its other steps.

    A loss would start its replay of "next" from those zeros, so there the `stored` state stays.
    So it does where "next" `is_new`, since an agent born in a step has none of its place's memory.
    """
    if stored is None or stored.shape != state.shape:
        return state
    is_given = state.ne(0).flatten(-2).any(-1)  # over layers and features
    if is_new is not None:
        is_given = is_given & ~align(is_new, is_given.shape)
    return torch.where(is_given[..., None, None], state, stored.to(state.dtype))
