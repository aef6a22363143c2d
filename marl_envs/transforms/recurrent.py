"""TorchRL's recurrent modules inside an agent group."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase, TensorDictSequential
from torch import nn
from torchrl.data import TensorSpec, Unbounded
from torchrl.modules import ConsistentDropoutModule, GRUModule, LSTMModule

from marl_envs.core.alignment import align
from marl_envs.core.errors import InputError, suggest
from marl_envs.core.keys import IS_INIT, NEXT, ROOT, Key, TimeStep, as_key, nested_key, show
from marl_envs.core.layout import Layout
from marl_envs.env import internals
from marl_envs.transforms import replays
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
        self.out_keys = [self._outer(key) for key in module.out_keys]

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        size = tensordict.get(self.group).batch_size
        agents = tensordict.empty(batch_size=size, names=None)
        for inner, outer in zip(self.module.in_keys, self.in_keys, strict=True):
            value = tensordict.get(outer, None)
            if value is None:  # A recurrent module would go on with no memory.
                raise InputError(
                    f"The policy's input has no {outer!r}. A recurrent policy needs the transforms "
                    "InitTracker() and RecurrentState(policy)."
                )
            agents.set(inner, value)
        padded = []
        if self._replays():
            agents.set(IS_INIT, replays.starts(tensordict, self.group))
            padded = self._padded_states()
        swap = (tensordict.ndim - 1, len(size) - 1) if tensordict.ndim else (0, 0)
        result = self.module(agents.transpose(*swap).contiguous())
        for inner, outer in zip(self.module.out_keys, self.out_keys, strict=True):
            if outer[0] == NEXT and tensordict.get((NEXT, *self.group), None) is None:
                tensordict.set((NEXT, *self.group), tensordict.empty(batch_size=size, names=None))
            value = result.get(inner).transpose(*swap)
            if outer in padded:
                is_new = tensordict.get((NEXT, *self.group, IS_INIT), None)
                value = replays.unpadded(value, tensordict.get(outer, None), is_new)
            tensordict.set(outer, value)
        return tensordict

    def _padded_states(self) -> list[Key]:
        own = (x for x in self.module.modules() if isinstance(x, GRUModule | LSTMModule))
        keys = (self._outer(key) for x in own if x.recurrent_mode for key in x.out_keys[1:])
        return [key for key in keys if key[0] == NEXT]

    def _replays(self) -> bool:
        modes = (getattr(x, "recurrent_mode", False) for x in self.module.modules())
        return (*self.group, IS_INIT) in self.in_keys and any(modes)

    def _outer(self, key: Any) -> Key:
        names = as_key(key)
        return (NEXT, *self.group, *names[1:]) if names[0] == NEXT else (*self.group, *names)


@contextmanager
def _with_starts_marked(estimator: Any, batch: TensorDictBase, shifted: bool) -> Iterator[None]:
    """For a value estimator, which replays the inputs and "next", each with only its `in_keys`.

    "next" has no "is_init" set, so memory would run on from one life into the next. TorchRL lends
    it the root's, and this does the same for a group's.
    """
    critic = estimator.value_network
    modules = critic.modules() if isinstance(critic, nn.Module) else ()
    keys = {(*x.group, IS_INIT) for x in modules if isinstance(x, InGroup) and x._replays()}
    before = {x: batch.get(x, None) for key in keys for x in (key, (NEXT, *key))}
    if not keys or any(x is None for x in before.values()):
        yield
        return
    root = batch.get(IS_INIT, None)
    try:
        for key in keys:
            starts = before[key] if root is None else before[key] | align(root, before[key].shape)
            batch.set(key, starts)
            if not shifted:  # That replays "next" right after its input.
                batch.set((NEXT, *key), starts | before[NEXT, *key])
        yield
    finally:
        for key, value in before.items():
            batch.set(key, value)


internals.around_value_estimates(_with_starts_marked)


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
