"""The loop of a policy and an env. Rollouts, whole episodes and the collector all run it."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor

from marl_envs.core.errors import InputError
from marl_envs.core.keys import NEXT, STEP, TimeStep
from marl_envs.core.masks import Masks, with_endings
from marl_envs.env.boundary import Boundary
from marl_envs.env.inputs import take_step_mask
from marl_envs.env.storage import Destination, Storage, is_dense

Policy = Callable[[TensorDictBase], TensorDictBase]


class Transition(NamedTuple):
    inputs: TimeStep  # The policy may write to these later, so whoever keeps them copies them.
    results: TimeStep  # what goes under "next". Nobody may write to these.
    chosen: Tensor | None = None  # the policy's own "_step", if it wrote one

    def flat(self) -> TimeStep:
        return {**self.inputs, **{(NEXT, *key): value for key, value in self.results.items()}}


class Loop:
    """`data` is the policy's next input.

    `record` resets whatever ends. A caller that decides on resets alternates `step` and `reset`.
    """

    def __init__(self, env: Any, policy: Policy, data: TensorDictBase) -> None:
        self.env, self.data, self._policy = env, data, policy
        self._boundary: Boundary = env._boundary
        self._inputs: TimeStep = {}

    def record(
        self,
        storage: Storage,
        steps: int,
        *,
        resets_last: bool = True,
        after_step: Callable[[TensorDictBase], object] | None = None,
        device: Any = None,
    ) -> TensorDictBase:
        """`steps` transitions, stacked along a new last batch dimension.

        `after_step` is given each one. Without it, the env writes straight into the result.
        """
        env, boundary, layout = self.env, self._boundary, self._boundary.layout
        direct = after_step is None and device is None and storage.allocates
        direct = direct and not boundary.has_undeclared
        direct = direct and env._is_stock("step") and env._is_stock("step_and_maybe_reset")
        out = Destination(layout, steps, storage.room) if direct and is_dense(layout) else None
        for at in range(steps):
            data = boundary.tensordict(self.act())
            if not resets_last and at == steps - 1:
                if out is None:
                    data = env.step(data)
                else:
                    boundary.step_into(data, out)
            elif out is None:
                data, self.data = env.step_and_maybe_reset(data)
            else:
                self.data = boundary.step_and_reset(data, out)
            stored = data if device is None else data.to(device)
            if after_step is not None and (resets_last or at < steps - 1):
                after_step(data)
            storage.add(stored)
            self.stepped(data, out)
            if out is not None:
                out.at += 1
        batch = storage.stacked()
        return batch if out is None else out.added_to(batch)

    def stepped(self, transition: TensorDictBase, out: Destination | None) -> None:
        """For subclasses: `record` has taken a step, whose results are in `out` if there is one."""

    def act(self) -> TensorDictBase:
        result = self._policy(self.data)
        if result is self.data or result is None:
            return self.data
        return self.data.update(result if hasattr(result, "items") else as_result(result))

    def step(self, step_mask: Tensor | None) -> tuple[Transition, bool]:
        """The transition, and whether some episode may have ended."""
        boundary, data = self._boundary, self.act()
        layout = boundary.layout
        self._inputs = inputs = boundary.packer.unpack(data)
        if (chosen := take_step_mask(layout, inputs)) is not None:
            chosen = chosen.clone()
            step_mask = chosen if step_mask is None else step_mask & chosen
        if not self.env._is_stock("step"):
            data = self.env.step(data if step_mask is None else data.set(STEP, step_mask))
            self._inputs = boundary.packer.unpack(data.exclude(STEP))
            some_ended = boundary.some_ended(boundary.engine.current)
            return Transition(self._inputs, {}, chosen), some_ended
        after = boundary.step_flat(inputs, step_mask)
        if (some_ended := boundary.some_ended(after)) or layout.tree.has_middle:
            after = with_endings(layout.tree, after)
        return Transition(inputs, after, chosen), some_ended

    def reset(self, masks: Masks, may_be_done: bool = True) -> None:
        self.data = self._boundary.apply_masks(masks, self._inputs, may_be_done)


def as_result(result: object) -> TensorDictBase:
    """What a policy has returned."""
    if not isinstance(result, TensorDictBase):
        raise InputError(
            f"A policy must return a TensorDict; got {type(result).__name__}. Write the actions "
            "into its input, and return that."
        )
    return result


def on_device(policy: Policy, device: torch.device, home: torch.device) -> Policy:
    """`policy` runs on `device`. All comes `home` again, since it may have written to anything."""

    def act(data: TensorDictBase) -> TensorDictBase:
        # By default, a TensorDict waits only for the current GPU, and the policy may have another.
        there = data.to(device, non_blocking=False).copy()
        return data.update(there.update(policy(there)).to(home, non_blocking=False))

    return policy if device == home else act


def warn_if_replaced(data: TensorDictBase, name: str) -> None:
    """For a key that a result is about to get, beside those of the steps."""
    if name in data:
        warnings.warn(
            f"The result's {name!r} replaces the one that the env or the policy wrote. Give that "
            "one another name to keep it.",
            stacklevel=2,
        )
