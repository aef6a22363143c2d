"""The stored forms in a collector's state. Its input's rows are flat, so it fits any workers."""

from __future__ import annotations

import io
from collections.abc import Mapping
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase

from marl_envs.core.keys import nested_key
from marl_envs.env.base import Env


def stored_input(env: Env, data: TensorDictBase) -> dict[str, Any]:
    """Unlike agents' entries can't be stacked, so they are kept by agent."""
    groups = {nested_key(path): dim for path, dim in env._boundary.layout.agent_dims.items()}
    by_agent = {
        group: [_as_dict(agent) for agent in data[group].unbind(dim)]
        for group, dim in groups.items()
    }
    return {"next_input": _as_dict(data.exclude(*groups)), "unlike_agents": by_agent}


def restored_input(
    env: Env, state: Mapping[str, Any], like: TensorDictBase | None
) -> TensorDictBase:
    """The env's own input, with all else that the policy or the collector had put in it.

    The state has only tensors. Nodes get their classes and batch sizes from the step `like`.
    """
    data = env.current_input()
    _add(data, state["next_input"], like)
    for group, agents in state.get("unlike_agents", {}).items():
        for agent, stored in zip(data[group].tensordicts, agents, strict=True):
            _add(agent, stored, None)
    return data


def packed(state: dict[str, Any]) -> torch.Tensor:
    """TorchRL's workers send a state through a TensorDict, which changes its plain values."""
    torch.save(state, file := io.BytesIO())
    return torch.frombuffer(bytearray(file.getbuffer()), dtype=torch.uint8).clone()


def unpacked(content: torch.Tensor) -> dict[str, Any]:
    state: dict[str, Any] = torch.load(io.BytesIO(content.cpu().numpy().data), weights_only=True)
    return state


def _as_dict(data: TensorDictBase) -> dict[str, Any]:
    stored: dict[str, Any] = data.reshape(-1).clone().cpu().to_dict()
    return stored


def _add(data: TensorDictBase, stored: Mapping[str, Any], like: TensorDictBase | None) -> None:
    carried = TensorDict(stored, [data.numel()]).reshape(data.batch_size)
    carried = carried.exclude(*data.keys(True, True)).clone()
    if like is not None:
        data.update(like.select(*carried.keys(True, True), strict=False).clone().clear_device_())
    data.update(carried)
