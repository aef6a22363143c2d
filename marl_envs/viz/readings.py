"""Reads a rollout, of any batch rank and any groups, as arrays of rows by steps."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from tensordict import TensorDictBase
from torch import Tensor

from marl_envs.core.errors import InputError
from marl_envs.core.keys import ALIVE, DONE, NEXT, OBSERVATION, REWARD, STATE, TERMINATED, Key

Array = NDArray[Any]


@dataclass(frozen=True)
class Level:
    """The root or a group, before and after each step. The root counts as one agent."""

    path: Key
    before: TensorDictBase
    after: TensorDictBase
    shape: tuple[int, int, int]  # rows, steps and agents

    def flag(self, name: Any, after: bool = False) -> Array | None:
        """An entry with one number for each agent, in `shape`."""
        value = (self.after if after else self.before).get(name, None)
        if not isinstance(value, Tensor) or value.numel() != np.prod(self.shape):
            return None
        return _array(value).reshape(self.shape)

    def is_set(self, *names: Any, after: bool = False) -> Array:
        """Whether any of these flags is there, and true."""
        found = [x for name in names if (x := self.flag(name, after)) is not None]
        is_set: Array = np.any([np.zeros(self.shape, bool), *found], axis=0)
        return is_set

    def pairs(self, name: str) -> Iterator[tuple[slice, Array, Array]]:
        """For each tensor under `name`: its agents, and its values before and after the steps.

        The values are `(rows, steps, agents, size)`.
        """
        try:
            found = [(slice(0, self.shape[2]), _common(self.before, self.after, name))]
        except RuntimeError:  # The agents differ in shape.
            members = zip(self.before.unbind(-1), self.after.unbind(-1), strict=True)
            found = [(slice(at, at + 1), _common(*x, name)) for at, x in enumerate(members)]
        for agents, tensors in found:
            shape = (*self.shape[:2], agents.stop - agents.start)
            for before, after in tensors:
                if before.shape == after.shape and before.numel() % np.prod(shape) == 0:
                    yield (
                        agents,
                        _array(before).reshape(*shape, -1),
                        _array(after).reshape(*shape, -1),
                    )


def read_levels(data: Any) -> tuple[Level, list[Level]]:
    """The root, and the groups."""
    after = data.get(NEXT, None) if isinstance(data, TensorDictBase) else None
    if after is None or not data.ndim or 0 in data.shape:
        got = type(data).__name__
        if isinstance(data, TensorDictBase):
            got = f"batch size {tuple(data.shape)}" + (" and no 'next'" if after is None else "")
        raise InputError(
            "A timeline needs transitions over time in one TensorDict, as a rollout or a collector "
            f"gives; got {got}."
        )
    if "time" in data.names[:-1]:
        raise InputError(
            f"Time must be the last batch dimension; the data's are named {data.names}. Move it "
            "there with data.permute."
        )
    size = data.shape[:-1].numel(), data.shape[-1]
    groups = [
        Level(path, data.get(path, node.empty()), node, (*size, count))
        for path, node, count in _groups(after, (), data.ndim)
    ]
    return Level((), data, after, (*size, 1)), groups


def _groups(node: TensorDictBase, path: Key, rank: int) -> list[tuple[Key, TensorDictBase, int]]:
    """The innermost nodes that hold agents, with their number."""
    names, nested = set(node.keys()), set(node.keys()) - set(node.keys(leaves_only=True))
    inner = [
        group
        for name in sorted(nested - {OBSERVATION, STATE, "info", "info_valid"})
        if isinstance(child := node.get(name), TensorDictBase)
        for group in _groups(child, (*path, name), rank)
    ]
    if inner or not path:
        return inner
    if node.ndim > rank:
        return [(path, node, node.shape[rank:].numel())] if names & _OF_AGENTS else []
    flags = [node.get(name) for name in (ALIVE, DONE, TERMINATED) if name in names]
    return [(path, node, flags[0].shape[rank:].numel())] if flags else []


_OF_AGENTS = {ALIVE, DONE, TERMINATED, OBSERVATION, REWARD}


def _common(
    before: TensorDictBase, after: TensorDictBase, name: str
) -> list[tuple[Tensor, Tensor]]:
    first, second = before.get(name, None), after.get(name, None)
    if isinstance(first, TensorDictBase) and isinstance(second, TensorDictBase):
        return [pair for part in first.keys() for pair in _common(first, second, part)]  # noqa: SIM118
    both = isinstance(first, Tensor) and isinstance(second, Tensor) and first.numel()
    return [(first, second)] if both else []


def _array(value: Tensor) -> Array:
    value = value.detach().cpu()
    return (value.float() if value.dtype == torch.bfloat16 else value).numpy()
