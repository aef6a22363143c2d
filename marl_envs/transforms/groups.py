"""How a transform finds the groups that it works on, and who is in them."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch import Tensor
from torchrl.data import TensorSpec, Unbounded

from marl_envs.core import rules
from marl_envs.core.alignment import align
from marl_envs.core.errors import InputError, suggest
from marl_envs.core.keys import (
    ALIVE,
    FLAGS,
    ROOT,
    Key,
    TimeStep,
    as_keys,
    is_under,
    nested_key,
    show,
)
from marl_envs.core.layout import Layout, Specs
from marl_envs.env.specs import groups_of
from marl_envs.transforms.base import Transform


class GroupTransform(Transform):
    """Works on every group, or on those named. An env with flat keys is a single group."""

    def __init__(self, *, groups: Any = None) -> None:
        super().__init__()
        self._groups = None if groups is None else as_keys(groups)
        self.declare_state(ignored=["_groups"])

    def _paths(self, layout: Layout) -> list[Key]:
        found = groups_of(layout) or [ROOT]
        for path in self._groups or ():
            if path not in found:
                hint = suggest(nested_key(path), [str(nested_key(x)) for x in found if x])
                raise InputError(f"The env has no group {show(path)}. {hint}")
        return self._groups or found

    def _entries(self, layout: Layout, specs: Specs, name: str) -> Specs:
        """The tensors under `name` in the groups, those of unlike agents included."""
        entries = {
            key: spec
            for path in self._paths(layout)
            for key, spec in specs.items()
            if is_under(key, path) and _first_name(key[len(path) :]) == name
        }
        if not entries:
            raise InputError(f"{type(self).__name__} found no {name!r} in the env's groups.")
        for path in self._paths(layout):
            if not any(is_under(key, path) for key in entries):
                self._warn_of_lost(layout, path, (name,), "leaves that group out")
        return entries

    def _warn_of_lost_lives(self, layout: Layout) -> None:
        for path in self._paths(layout):
            self._warn_of_lost(layout, path, (ALIVE, *FLAGS), "takes any dead agent for living")

    def _warn_of_lost(self, layout: Layout, path: Key, names: tuple[str, ...], effect: str) -> None:
        lost = (
            x for x in layout.lost if is_under(x, path) and _first_name(x[len(path) :]) in names
        )
        for key in sorted(lost, key=str)[:1]:
            warnings.warn(
                f"A transform renames or drops {show(key)}, so {type(self).__name__} {effect}. "
                "Put that transform after it, or leave the group out with groups=.",
                stacklevel=1,
            )


def _first_name(key: Key) -> str | None:
    return next((part for part in key if isinstance(part, str)), None)


def as_floats(layout: Layout, spec: TensorSpec) -> TensorSpec:
    """An unbounded floating-point spec of the same shape."""
    dtype = spec.dtype if spec.dtype.is_floating_point else torch.float32
    return Unbounded(spec.shape, dtype=dtype, device=layout.device)


def row_dims(layout: Layout, key: Key) -> int:
    """How many of the leading dimensions at `key` count rows and agents."""
    return len(layout.nodes[key[:-1]])


def present(layout: Layout, time_step: TimeStep, key: Key, shape: torch.Size) -> Tensor | None:
    """The living agents, fitted to the value at `key`; None if the env doesn't say."""
    level = layout.tree.owner(key)
    living = None if level is None else layout.living(level, time_step)
    return None if living is None else layout.tree.fit(living, key, shape)


def taking_part(
    agents: Tensor | None, step_mask: Tensor | None, shape: torch.Size
) -> Tensor | None:
    """Those of `agents` for which a step counts, since their row isn't frozen. None is everyone."""
    if step_mask is None:
        return agents
    steps = align(step_mask, shape)
    return steps if agents is None else rules.earns(agents, steps)


def both(one: Tensor | None, other: Tensor | None) -> Tensor | None:
    """The AND of two masks, of which a missing one is all true."""
    return one if other is None else other if one is None else one & other
