"""`rollout`, with TorchRL's arguments. It knows about agents and frozen rows."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from functools import partial
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.envs import EnvBase

from marl_envs.core import rules
from marl_envs.core.errors import InputError
from marl_envs.core.internals import is_slice
from marl_envs.core.keys import NEXT, STEP, nested_key, whole_number
from marl_envs.core.masks import ended_rows, finished_rows, spawn_masks
from marl_envs.env import internals
from marl_envs.env.boundary import Boundary
from marl_envs.env.columns import Room
from marl_envs.env.in_torchrl import pass_endings_down
from marl_envs.env.loop import Loop, Policy, on_device, warn_if_replaced
from marl_envs.env.memory import Memory
from marl_envs.env.packing import copied
from marl_envs.env.storage import Storage

Callback = Callable[[EnvBase, TensorDictBase], Any]


def rollout(
    self: Any,
    max_steps: int,
    policy: Any = None,
    callback: Callback | None = None,
    *,
    actions: Iterable[Any] | None = None,
    auto_reset: bool = True,
    auto_cast_to_device: bool = False,
    break_when_any_done: bool | None = None,
    break_when_all_done: bool | None = None,
    return_contiguous: bool | None = False,
    tensordict: TensorDictBase | None = None,
    set_truncated: bool = False,
    out: TensorDictBase | None = None,
    trust_policy: bool = False,
    storing_device: Any = None,
    set_state: bool = False,
) -> TensorDictBase:
    """TorchRL's `rollout`: at most `max_steps` steps, as `[*batch_size, time]`.

    With `break_when_all_done`, the rows that have ended wait, and "mask" marks the real steps.
    """
    env, boundary = self, self._boundary
    length = whole_number("max_steps", max_steps, 1)
    if break_when_all_done and break_when_any_done:
        raise TypeError("Give break_when_all_done or break_when_any_done, not both.")
    if not auto_reset and tensordict is None:
        raise InputError("With auto_reset=False, rollout needs the tensordict to go on from.")
    if actions is not None:
        if policy is not None:
            raise InputError("Give rollout a policy or actions, not both.")
        if isinstance(actions, Sized):
            length = min(length, whole_number("The number of actions", len(actions), 1))
        policy, trust_policy = _replaying(env, iter(actions)), True
    policy = env.rand_action if policy is None else internals.as_policy(env, policy, trust_policy)
    if auto_cast_to_device and isinstance(policy, torch.nn.Module):
        own = next((parameter.device for parameter in policy.parameters()), env.device)
        policy = on_device(policy, own, env.device)
    device = None if storing_device is None else torch.device(storing_device)
    first = (
        env.reset(tensordict, set_state=set_state) if auto_reset else env.maybe_reset(tensordict)
    )
    if tensordict is not None:  # It may be a step of the last rollout, and the policy may write.
        first = first.apply(lambda x: x.clone() if is_slice(x) else x, filter_empty=False)

    loop, contiguous = Loop(env, policy, first), return_contiguous is None or return_contiguous
    if break_when_all_done or break_when_any_done is None or break_when_any_done:
        # The length is known only at the end, and max_steps may be far beyond it.
        steps = _until_done(loop, boundary, length, bool(break_when_all_done), device, callback)
        storage = Storage(len(steps), contiguous, out)
        for step in steps:
            storage.add(step)
        data = storage.stacked()
    else:
        after_step = callback and partial(callback, env)
        storage = Storage(length, contiguous, out, Room(Memory(), boundary.engine.scatter))
        data = loop.record(storage, length, resets_last=False, after_step=after_step, device=device)
    if set_truncated:
        _truncate_last_step(boundary, data)
    data.refine_names(..., "time")
    return data


def _replaying(env: Any, actions: Iterator[Any]) -> Policy:
    """As in TorchRL, an item goes under the action spec's first name; but it replaces no group."""
    name = next(iter(env.full_action_spec.keys()))
    key = env.action_keys[0] if len(env.action_keys) == 1 else name

    def act(data: TensorDictBase) -> TensorDictBase:
        if isinstance(item := next(actions), Mapping | TensorDictBase):
            return data.update({name: item})
        return data.set(key, item)

    return act


def _until_done(
    loop: Loop,
    boundary: Boundary,
    max_steps: int,
    break_when_all_done: bool,
    storing_device: torch.device | None,
    callback: Callback | None,
) -> list[TensorDictBase]:
    """Step until one row has ended, or until all have, while the finished ones wait."""
    layout, steps = boundary.layout, []
    running = ~finished_rows(layout.tree, boundary.engine.current)
    step_mask, loop.data = None, loop.data.copy()
    inherited = "mask" in loop.data and ("mask",) not in layout.observed  # from the last rollout
    for count in range(1, max_steps + 1):
        transition = loop.step(step_mask)[0]
        data = boundary.packer.pack(copied(transition.flat()))
        if transition.chosen is not None:
            data.set(STEP, transition.chosen)
        if break_when_all_done:
            if not inherited:
                warn_if_replaced(data, "mask")
            data.set("mask", running.squeeze(-1))
        steps.append(data.to(storing_device) if storing_device else data)
        current = boundary.engine.current
        running = rules.takes_step(running, ended_rows(layout.tree, current))
        step_mask = None if running.all() else running
        if count == max_steps or not (running.any() if break_when_all_done else step_mask is None):
            break
        loop.reset(spawn_masks(layout.tree, current, current))
        if callback is not None:
            callback(loop.env, loop.data)
    return steps


def _truncate_last_step(boundary: Boundary, data: TensorDictBase) -> None:
    last = (*(slice(None),) * (data.ndim - 1), -1)
    after = data[NEXT][last].clone()
    for top in boundary.layout.tree.tops:
        done, _, truncated = map(nested_key, top.flags)
        after[done] = after[truncated] = torch.ones_like(after[done])
    pass_endings_down(boundary.layout, after)
    data[NEXT][last] = after
