"""A policy that freezes rows. Batches leave its `_step` out, so it marks those steps in "mask"."""

from __future__ import annotations

import warnings

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase

from marl_envs.core.keys import MASK, STEP
from marl_envs.env.loop import Policy


def warn_if_unmarked(batch: TensorDictBase, env: EnvBase) -> None:
    if (moves := batch.get(STEP, None)) is not None:
        _compare(moves, batch.get(MASK, None), env)


def watched(policy: Policy, env: EnvBase, like: TensorDictBase | None) -> Policy:
    """For one batch of TorchRL's loop, which keeps only the keys of the step `like`, if given."""
    has_gaps, freezes = like is not None and MASK not in like, False
    stacked = None if like is None else like.get(STEP, None)

    def act(data: TensorDictBase) -> TensorDictBase:
        nonlocal has_gaps, freezes
        result = policy(_thawed(data))
        has_gaps, freezes = has_gaps or MASK not in result, freezes or STEP in result
        if freezes:
            _compare(result.get(STEP, None), None if has_gaps else result.get(MASK), env)
        if stacked is not None and STEP not in result:  # TorchRL's stack needs it in every step.
            result.set(STEP, torch.ones_like(stacked, device=result.device))
        return result

    return act


def random_policy(env: EnvBase, like: TensorDictBase | None) -> Policy:
    """It marks its steps as real. Zeros would stand in for the masks that the step `like` has."""
    masks = {}
    for name in (STEP,) if _has_own_mask(env) else (STEP, MASK):
        mask = None if like is None else like.get(name, None)
        if isinstance(mask, Tensor) and mask.numel() == env.batch_size.numel():
            masks[name] = mask

    def act(data: TensorDictBase) -> TensorDictBase:
        data = env.rand_action(_thawed(data))
        for name, mask in masks.items():
            data.set(name, torch.ones_like(mask, device=env.device))
        return data

    return act


def _thawed(data: TensorDictBase) -> TensorDictBase:
    """A `_step` is for one step, but TorchRL's envs carry it on."""
    return data.set(STEP, torch.ones_like(data.get(STEP))) if STEP in data else data


def _compare(moves: Tensor | None, mask: Tensor | None, env: EnvBase) -> None:
    if mask is not None and not _has_own_mask(env):
        marks = mask.flatten().bool()
        if marks.all() if moves is None else torch.equal(marks, moves.flatten()):
            return
    warnings.warn(
        "The policy writes '_step', which collectors leave out of their batches, so frozen steps "
        "look like real ones. On every step, write that mask to 'mask' too."
        + (" First rename the env's own 'mask'." if _has_own_mask(env) else ""),
        stacklevel=1,
    )


def _has_own_mask(env: EnvBase) -> bool:
    return MASK in env.observation_spec.keys()  # noqa: SIM118
