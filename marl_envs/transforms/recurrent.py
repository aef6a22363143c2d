"""TorchRL's recurrent modules inside an agent group."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from functools import reduce
from operator import or_
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase, TensorDictSequential
from torch import Tensor, nn
from torchrl.data import TensorSpec, Unbounded
from torchrl.modules import ConsistentDropoutModule

from marl_envs.core.alignment import align
from marl_envs.core.errors import InputError, suggest
from marl_envs.core.keys import (
    ALIVE,
    DONE,
    IS_INIT,
    NEXT,
    ROOT,
    TERMINATED,
    Key,
    TimeStep,
    as_key,
    nested_key,
    show,
)
from marl_envs.core.layout import Layout
from marl_envs.env import internals
from marl_envs.transforms.base import Slot, Tracker, Transform


class InGroup(internals.OwnsRecurrentState, TensorDictModuleBase):
    """Runs a module with flat keys on one group, with each agent as a row of its own.

    The module sees time as its last batch dimension, as `LSTMModule` and `GRUModule` expect.

    Args:
        group: the group's name.
        module: a tensordict module, whose "observation" is the group's, and so on.
    """

    def __init__(self, group: Any, module: TensorDictModuleBase) -> None:
        super().__init__()
        if not hasattr(module, "in_keys"):
            raise InputError(f"InGroup takes a tensordict module; got {type(module).__name__}.")
        self.group, self.module = as_key(group), module
        self.in_keys = [self._outer(key) for key in module.in_keys]
        self.in_keys += [key for key in self._marks() if key not in self.in_keys]
        self.out_keys = [self._outer(key) for key in module.out_keys]

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        size = tensordict.get(self.group).batch_size
        agents = tensordict.empty(batch_size=size, names=None)
        for inner, outer in zip(self.module.in_keys, self.in_keys, strict=False):
            if (value := tensordict.get(outer, None)) is not None:
                agents.set(inner, value)
            elif not any(inner in x._marks() for x in self.module.modules() if type(x) is InGroup):
                raise InputError(  # A recurrent module would go on with no memory.
                    f"The policy's input has no {outer!r}. A recurrent policy needs the transforms "
                    "InitTracker() and RecurrentState(policy)."
                )
        replays = (getattr(x, "recurrent_mode", False) for x in self.module.modules())
        if IS_INIT in agents.keys() and any(replays):  # noqa: SIM118
            agents.set(IS_INIT, self._with_other_starts(agents[IS_INIT], tensordict))
        swap = (tensordict.ndim - 1, len(size) - 1) if tensordict.ndim else (0, 0)
        result = self.module(agents.transpose(*swap).contiguous())
        for inner, outer in zip(self.module.out_keys, self.out_keys, strict=True):
            if outer[0] == NEXT and tensordict.get((NEXT, *self.group), None) is None:
                tensordict.set((NEXT, *self.group), tensordict.empty(batch_size=size, names=None))
            tensordict.set(outer, result.get(inner).transpose(*swap))
        return tensordict

    def _marks(self) -> list[Key]:
        """The flags that a recurrent module needs. Value estimators hand on only the `in_keys`.

        The root's "is_init" can't be one: `GAE(shifted=True)` fails on a key outside the group.
        """
        recurs = (IS_INIT,) in map(as_key, self.module.in_keys)
        return [(*self.group, name) for name in (ALIVE, DONE, TERMINATED)] if recurs else []

    def _with_other_starts(self, starts: Tensor, tensordict: TensorDictBase) -> Tensor:
        """In a replay of sequences, the group's "is_init" is not enough.

        A `SliceSampler` sets only the root's. Under "next", which a value estimator replays, a new
        life shows only in that the flags of an empty place have changed.
        """
        if (root := tensordict.get(IS_INIT, None)) is not None:
            starts = starts | align(root, starts.shape)
        found = ((key[-1], tensordict.get(key, None)) for key in self._marks())
        flags = {name: x.bool() for name, x in found if x is not None and x.shape == starts.shape}
        if DONE not in flags or not tensordict.ndim:
            return starts
        time = tensordict.ndim - 1
        before = {name: _one_step_earlier(x, time) for name, x in flags.items()}
        changed = reduce(or_, (x != before[name] for name, x in flags.items()))
        return starts | (changed & (~before[ALIVE] if ALIVE in flags else before[DONE]))

    def _outer(self, key: Any) -> Key:
        names = as_key(key)
        return (NEXT, *self.group, *names[1:]) if names[0] == NEXT else (*self.group, *names)


class RecurrentState(Transform):
    """Carries the state of every recurrent module in `policy`, and zeroes it with each life.

    Modules inside an `InGroup` keep theirs in that group, and the others at the root.
    """

    def __init__(self, policy: nn.Module) -> None:
        super().__init__()
        self._states = list(states_of(policy, ROOT)) if isinstance(policy, nn.Module) else []
        if not self._states:
            raise InputError("RecurrentState found no LSTMModule or GRUModule in the policy.")
        self.declare_state(ignored=["_states"])

    def _slots(self, layout: Layout) -> list[Slot]:
        slots = {}
        for path, key, spec in self._states:
            if path not in layout.nodes:
                hint = suggest(nested_key(path), map(str, layout.group_map))
                raise InputError(f"The env has no group {show(path)}. {hint}")
            shape = (*layout.nodes[path], *spec.shape)
            state = Unbounded(shape, dtype=spec.dtype, device=layout.device)
            slots[(*path, *key)] = Slot((*path, *key), state, is_input=True)
        return list(slots.values())

    def _next(self, tracker: Tracker, time_step: TimeStep) -> TimeStep:
        inputs = tracker.inputs
        return {
            key: inputs[(NEXT, *key)].detach().clone() if (NEXT, *key) in inputs else last
            for key, last in tracker.last.items()
        }


def _one_step_earlier(values: Tensor, time: int) -> Tensor:
    """The first step stands for the one before it."""
    padded = torch.cat([values.narrow(time, 0, 1), values], time)
    return padded.narrow(time, 0, values.shape[time])


def _is_zero(default: Any) -> bool:
    if isinstance(default, Mapping):
        return all(map(_is_zero, default.values()))
    return default is None or not (callable(default) or torch.as_tensor(default).any())


def states_of(
    module: nn.Module, path: Key, writers: dict[Key, nn.Module] | None = None
) -> Iterator[tuple[Key, Key, TensorSpec]]:
    """`writers` has the modules that run on the same data before this one, by their states."""
    if isinstance(module, InGroup):
        path = (*path, *module.group)
    elif callable(make_primer := getattr(type(module), "make_tensordict_primer", None)):
        primer = make_primer(module)
        is_idle = isinstance(module, ConsistentDropoutModule) and not module.training
        if not is_idle and not _is_zero(primer.default_value):
            warnings.warn(
                f"The state of {type(module).__name__} starts at 0 here, whatever its primer's "
                "default. If that matters, use the module alone, with its own primer.",
                stacklevel=1,
            )
        for key, spec in primer.primers.items(True, True):
            whole = (*path, *as_key(key))
            if writers is not None and writers.setdefault(whole, module) is not module:
                warnings.warn(
                    f"Two modules of one sequence keep their state in {show(whole)}, so the later "
                    "overwrites the earlier one's memory. Give one other names for its state, in "
                    "its in_keys and out_keys.",
                    stacklevel=1,
                )
            yield path, as_key(key), spec
        return
    if writers is None and isinstance(module, TensorDictSequential):
        writers = {}
    # Any other module may choose among its children, as `Seats` does.
    runs_all = isinstance(module, TensorDictSequential | InGroup | nn.ModuleList | nn.ModuleDict)
    for child in module.children():
        yield from states_of(child, path, writers if runs_all else None)
