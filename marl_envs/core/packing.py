"""Conversion between frames and TensorDicts."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from tensordict import LazyStackedTensorDict, TensorDictBase, is_tensor_collection
from torch import Tensor

from marl_envs.core.internals import entries, unchecked_tensordict
from marl_envs.core.keys import NEXT, ROOT, Frame, Key, is_under
from marl_envs.core.layout import Layout

_MOST_PLANS = 64


@dataclass(slots=True)
class _Plan:
    """How to build one TensorDict from a frame with known keys."""

    batch_size: torch.Size
    leaves: list[tuple[str, Key]]
    children: list[tuple[str, _Plan]]
    agents: list[_Plan]
    agent_dim: int


class Packer:
    """Packs and unpacks the data of one layout. Neither direction copies a tensor."""

    def __init__(self, layout: Layout) -> None:
        self._device = layout.device
        self._nodes = _also_under_next(layout.nodes)
        self._agent_dims = _also_under_next(layout.agent_dims)
        self._declared = set(
            _also_under_next({**layout.outputs, **layout.actions, **layout.states})
        )
        self._plans: dict[tuple[Key, ...], _Plan] = {}

    def pack(self, frame: Frame) -> TensorDictBase:
        keys = tuple(frame)
        plan = self._plans.get(keys)
        if plan is None:
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            plan = self._plans[keys] = self._plan(ROOT, keys, self._nodes[ROOT])
        return self._build(plan, frame)

    def unpack(self, data: TensorDictBase, path: Key = ROOT, frame: Frame | None = None) -> Frame:
        """Every entry of `data`. A nested TensorDict that no spec mentions stays in one piece."""
        frame = {} if frame is None else frame
        if path in self._agent_dims:
            self._unpack_agents(data, path, frame)
            return frame
        size = self._nodes[path]
        fits = data.batch_size == size
        for name, value in entries(data):
            key = (*path, name)
            if isinstance(value, Tensor):
                if fits or value.shape[: len(size)] == size or _matters(key, self._declared):
                    frame[key] = value
            elif key in self._nodes and is_tensor_collection(value):
                self.unpack(value, key, frame)
            elif fits or key in self._declared or not path:
                frame[key] = value.copy()
        return frame

    def _unpack_agents(self, data: TensorDictBase, path: Key, frame: Frame) -> None:
        dim, size = self._agent_dims[path], self._nodes[path]
        if data.batch_size != size:
            data = data.copy()
            try:
                data.batch_size = size
            except RuntimeError:
                return  # Nothing in it is per agent; the caller reports what is missing.
        own = [self.unpack(agent, (*path, index)) for index, agent in enumerate(data.unbind(dim))]
        for key in list(own[0]):
            rest = key[len(path) + 1 :]
            parts = [agent.get((*path, index, *rest)) for index, agent in enumerate(own)]
            if _matters((*path, *rest), self._declared) and all(
                part is not None and part.shape == own[0][key].shape for part in parts
            ):
                frame[(*path, *rest)] = torch.stack(
                    [agent.pop((*path, index, *rest)) for index, agent in enumerate(own)], dim
                )
        for agent in own:
            frame.update(agent)

    def _plan(self, path: Key, keys: tuple[Key, ...], outer: torch.Size) -> _Plan:
        size = self._nodes.get(path, outer)
        keys = tuple(key for key in keys if is_under(key, path) and key != path)
        names = dict.fromkeys(key[len(path)] for key in keys)
        plan = _Plan(size, [], [], [], self._agent_dims.get(path, 0))
        for name in names:
            if isinstance(name, str) and (*path, name) in keys:
                plan.leaves.append((name, (*path, name)))
            elif isinstance(name, str):
                plan.children.append((name, self._plan((*path, name), keys, size)))
        if path in self._agent_dims:
            agents = range(size[plan.agent_dim])
            plan.agents = [self._plan((*path, index), keys, size) for index in agents]
        return plan

    def _build(self, plan: _Plan, frame: Frame) -> TensorDictBase:
        source: dict[str, Any] = {name: frame[key] for name, key in plan.leaves}
        for name, child in plan.children:
            source[name] = self._build(child, frame)
        data = unchecked_tensordict(source, plan.batch_size, self._device)
        if not plan.agents:
            return data
        agents = zip(data.unbind(plan.agent_dim), plan.agents, strict=True)
        return LazyStackedTensorDict(
            *(self._build(own, frame).update(shared) for shared, own in agents),
            stack_dim=plan.agent_dim,
        )


def copied(frame: Frame) -> Frame:
    return {key: value.clone() for key, value in frame.items()}


def _matters(key: Key, declared: set[Key]) -> bool:
    """Whether a key is read by the env, and so must be seen even if its shape is wrong."""
    return key in declared or "reset" in str(key[-1]).lower() or key[-1] == "_step"


def _also_under_next(table: dict[Key, Any]) -> dict[Key, Any]:
    return {**table, **{(NEXT, *key): value for key, value in table.items()}}
