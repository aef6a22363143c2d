"""The parts of TorchRL's `rollout` that have to know about agents and frozen rows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.envs import EnvBase

from marl_envs.core.edge import Edge
from marl_envs.core.keys import NEXT, STEP, nested_key
from marl_envs.core.masks import ended_rows, spawn_masks
from marl_envs.core.wrapped import pass_endings_down


def until_done(
    env: EnvBase,
    edge: Edge,
    *,
    tensordict: TensorDictBase,
    policy: Callable[[TensorDictBase], TensorDictBase],
    max_steps: int,
    break_when_all_done: bool,
    policy_device: torch.device | None,
    storing_device: torch.device | None,
    callback: Callable[[EnvBase, TensorDictBase], Any] | None,
    **unused: Any,
) -> list[TensorDictBase]:
    """Step until one row has ended, or until all have, while the finished ones wait."""
    layout, data = edge.layout, tensordict
    running = torch.ones(layout.tree.row_shape, dtype=torch.bool, device=layout.device)
    steps = []
    for count in range(1, max_steps + 1):
        data = data.to(policy_device) if policy_device else data.copy()
        data = data.update(policy(data)).to(layout.device)
        if break_when_all_done:
            data.set(STEP, running)
        data = env.step(data).exclude(STEP)
        data, following = env._after_outer_step(data, env.step_mdp(data))
        if break_when_all_done:
            data.set("mask", running.squeeze(-1))
        steps.append(data.to(storing_device) if storing_device else data)
        current = edge.engine.current
        running = running > ended_rows(layout.tree, current)
        if count == max_steps or not (running.any() if break_when_all_done else running.all()):
            break
        due = spawn_masks(layout.tree, current, current)
        data = following if due is None else edge.apply_masks(due, edge.packer.unpack(following))
        if callback is not None:
            callback(env, data)
    return steps


def truncate_last_step(edge: Edge, data: TensorDictBase) -> None:
    last = (*(slice(None),) * (data.ndim - 1), -1)
    after = data[NEXT][last].clone()
    for top in edge.layout.tree.tops:
        done, _, truncated = map(nested_key, top.flags)
        after[done] = after[truncated] = torch.ones_like(after[done])
    pass_endings_down(edge.layout, after)
    data[NEXT][last] = after
