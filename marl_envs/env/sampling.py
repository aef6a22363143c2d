"""Random actions that respect action masks."""

from __future__ import annotations

import math
import warnings

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import (
    Bounded,
    Categorical,
    Composite,
    MultiCategorical,
    MultiOneHot,
    OneHot,
    TensorSpec,
)

from marl_envs.core.errors import ContractError, InputError
from marl_envs.core.keys import ACTION, ACTION_MASK, Key, nested_key, show
from marl_envs.core.layout import Layout, Specs
from marl_envs.env.boundary import Boundary


def mask_key(action: Key) -> Key:
    """Where the mask of an action, or of a part of one, would be."""
    return tuple(ACTION_MASK if part == ACTION else part for part in action)


def mask_shape(spec: TensorSpec, leading: int = 0) -> torch.Size | None:
    """The shape of a discrete action's mask: the choices of each part, side by side.

    The `leading` dimensions count rows and agents, and stay even if their size is 1.
    """
    if isinstance(spec, OneHot):
        return torch.Size(spec.shape)
    if isinstance(spec, MultiCategorical):
        return torch.Size((*spec.shape[:-1], sum(_choices(spec))))
    if type(spec) is Categorical:
        single = spec.shape[leading:][-1:] == (1,)
        return torch.Size((*(spec.shape[:-1] if single else spec.shape), spec.space.n))
    return None


def random_actions(
    boundary: Boundary, spec: Composite, data: TensorDictBase | None
) -> TensorDictBase:
    """Masks come from `data` if it has them, and else from the env's current observations."""
    layout, actions = boundary.layout, spec.rand()
    masked = [
        key
        for key, action in layout.actions.items()
        if mask_key(key) in layout.observations and mask_shape(action) is not None
    ]
    if layout.lost and len(masked) < len(layout.actions) and not layout.agent_dims:
        _warn_of_lost_masks(layout, spec)
    if not masked:
        return actions
    known = {} if data is None else boundary.packer.unpack(data)
    if any(mask_key(key) not in known for key in masked):
        known = {**boundary.engine.current, **known}
    time_step = boundary.packer.unpack(actions)
    for key in masked:
        if mask_key(key) in known:
            own, mask = layout.actions[key], known[mask_key(key)].bool()
            time_step[key] = _legal_action(own, mask, mask_key(key))
    return boundary.packer.pack(time_step)


def _warn_of_lost_masks(layout: Layout, spec: Composite) -> None:
    """An action and its mask are paired by their names."""
    if any(getattr(x, "mask", None) is not None for x in spec.values(True, True)):
        return  # TorchRL's `ActionMask` is at work.
    masked = masked_actions(layout)
    places = {
        k[:-1] for k, x in layout.actions.items() if mask_shape(x) and mask_key(k) not in masked
    }
    for key in (key for key in layout.lost if key[:-1] in places):
        if ACTION_MASK in key or (ACTION in key and mask_key(key) in layout.observations):
            warnings.warn(
                f"A transform renames or drops {show(key)}, so random actions ignore the mask. "
                "Keep the names 'action' and 'action_mask', or pass a policy.",
                stacklevel=1,
            )


def for_part(
    boundary: Boundary, spec: Composite, data: TensorDictBase, places: Tensor, known: bool
) -> TensorDictBase:
    """Add random actions to `data`, which is of only some workers.

    `places` are its own in the batch's dimension 0 if that is `known`, and else any.
    """
    if not known and not _alike_everywhere(boundary, spec, data):
        raise InputError(
            "The legal actions differ from worker to worker, and this input doesn't show whose it "
            "is. Pass the one that recv returned last, or take env.rand_action()[workers]."
        )
    whole = None
    if any(mask_key(key) in boundary.layout.observations for key in boundary.layout.actions):
        source = torch.zeros(boundary.layout.batch_size[0], dtype=torch.int64)
        whole = data[source.index_put_((places,), torch.arange(len(places)))]
    return data.update(random_actions(boundary, spec, whole)[places])


def _alike_everywhere(boundary: Boundary, spec: Composite, data: TensorDictBase) -> bool:
    """Whether the same actions are legal in every worker, but for the masks in `data`."""
    layout = boundary.layout
    for key, own in layout.actions.items():
        if mask_key(key) in layout.observations:
            if nested_key(mask_key(key)) not in data.keys(True):
                return False
        elif getattr(spec[nested_key(key)], "mask", None) is not None:
            return False
        if isinstance(own, Bounded):
            ends = (end.reshape(boundary.workers.count, -1) for end in (own.low, own.high))
            if any((end != end[0]).any() for end in ends):
                return False
    return True


def never_empty(spec: TensorSpec, mask: Tensor) -> Tensor:
    """`mask`, in which each part of the action that has no legal choice allows its first."""
    sizes, parts = _all_choices(spec, mask), []
    flags = mask if sizes == _choices(spec) else mask.reshape(-1, sum(sizes))
    for part in torch.split(flags.bool(), sizes, -1):
        parts += [part[..., :1] | ~part.any(-1, keepdim=True), part[..., 1:]]
    return torch.cat(parts, -1).view(mask.shape).to(mask.dtype)


def masked_actions(layout: Layout) -> Specs:
    """The spec of each discrete action that has a mask, by the mask's key."""
    return {
        mask_key(key): spec
        for key, spec in layout.actions.items()
        if mask_key(key) in layout.observations and mask_shape(spec) is not None
    }


def _legal_action(spec: TensorSpec, mask: Tensor, key: Key) -> Tensor:
    sizes = _all_choices(spec, mask)
    several = isinstance(spec, OneHot | MultiCategorical)
    choosers = (spec.shape[:-1] if several else spec.shape).numel()
    if isinstance(spec, MultiCategorical):
        choosers = spec.shape.numel() // len(sizes)
    shared = (1,) * (len(spec.shape) + 1 - mask.ndim)
    if shared and not several and mask.shape == (*spec.shape[: mask.ndim - 1], *sizes):
        # One mask may serve all the elements of an action.
        mask = mask.view(*mask.shape[:-1], *shared, -1).expand(*spec.shape, -1)
    # The best of random scores, not a draw from probabilities: an all-false mask then gives 0.
    scores = (torch.rand(mask.shape, device=mask.device) + 1) * mask
    is_joint = len(sizes) > 1 and mask.shape[-len(sizes) :] == tuple(sizes)
    if is_joint and mask.numel() == choosers * math.prod(sizes):  # a flag for each combination
        picks = list(torch.unravel_index(scores.reshape(choosers, -1).argmax(-1), sizes))
    elif mask.numel() == choosers * sum(sizes):
        parts = torch.split(scores.reshape(choosers, -1), sizes, -1)
        picks = [part.argmax(-1) for part in parts]
    else:
        raise ContractError(
            f"{show(key)} must have a flag for each choice, as in the shape "
            f"{tuple(mask_shape(spec) or ())}; got {tuple(mask.shape)}."
        )
    if isinstance(spec, OneHot):
        action = torch.cat(list(map(torch.nn.functional.one_hot, picks, sizes)), -1)
    else:
        action = torch.stack(picks, -1)
    return action.reshape(spec.shape).to(spec.dtype)


def _all_choices(spec: TensorSpec, mask: Tensor) -> list[int]:
    """`_choices`, over all the dimensions in which `nvec` differs, unless `mask` is padded."""
    if not isinstance(spec, MultiCategorical):
        return _choices(spec)
    nvec = spec.nvec.expand(spec.shape)
    while nvec.ndim > 1 and (nvec.stride(0) == 0 or (nvec == nvec[0]).all()):
        nvec = nvec[0]
    sizes = [int(n) for n in nvec.flatten().tolist()]
    return sizes if mask.numel() * len(sizes) == spec.shape.numel() * sum(sizes) else _choices(spec)


def _choices(spec: TensorSpec) -> list[int]:
    if isinstance(spec, MultiOneHot):
        return [int(n) for n in spec.nvec]
    if isinstance(spec, MultiCategorical):
        return [int(n) for n in spec.nvec.reshape(-1, spec.shape[-1])[0]]
    return [int(spec.space.n)]
