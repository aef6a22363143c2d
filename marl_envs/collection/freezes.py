"""A policy that freezes rows. Batches leave its `_step` out, so it marks those steps in "mask"."""

from __future__ import annotations

import warnings

import torch
from tensordict import TensorDictBase
from torchrl.envs import EnvBase

from marl_envs.core.keys import MASK, STEP


def warn_if_unmarked(data: TensorDictBase, env: EnvBase, like: TensorDictBase | None) -> None:
    """`data` is a step or a batch. Batches keep only the keys of the step `like`, if given."""
    if (moves := data.get(STEP, None)) is None:
        return
    mask = data.get(MASK, None) if like is None or MASK in like else None
    is_taken = _has_own_mask(env)
    if is_taken or mask is None or not torch.equal(mask.flatten().bool(), moves.flatten()):
        warnings.warn(
            "The policy writes '_step', which collectors leave out of their batches, so frozen "
            "steps look like real ones. On every step, write that mask to 'mask' too."
            + (" First rename the env's own 'mask'." if is_taken else ""),
            stacklevel=1,
        )


def thaw(data: TensorDictBase) -> TensorDictBase:
    """A mask is for one step, but TorchRL's envs carry it on to the next input."""
    return data.set(STEP, torch.ones_like(data.get(STEP))) if STEP in data else data


def mark_as_real(data: TensorDictBase, env: EnvBase, like: TensorDictBase | None) -> TensorDictBase:
    """For a random step. Zeros would stand in for the masks that the policy wrote to `like`."""
    for name in (STEP,) if _has_own_mask(env) else (STEP, MASK):
        mask = None if like is None else like.get(name, None)
        if isinstance(mask, torch.Tensor) and mask.numel() == data.numel():
            data.set(name, torch.ones_like(mask, device=env.device))
    return data


def _has_own_mask(env: EnvBase) -> bool:
    return MASK in env.observation_spec.keys()  # noqa: SIM118
