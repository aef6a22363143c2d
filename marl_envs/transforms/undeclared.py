"""Entries that TorchRL code returns with no spec, as a function used as a transform does."""

from __future__ import annotations

from typing import Any

from tensordict import TensorDictBase

from marl_envs.core.engine import NO_KEYS
from marl_envs.core.keys import NEXT, Key, TimeStep
from marl_envs.env.boundary import Boundary, Subset


class UndeclaredKeysBoundary(Boundary):
    """An entry that a reset returns is in every input, with its latest value.

    One that only steps return stays under "next", so that all inputs have the same keys.
    """

    has_undeclared = True

    def next_input(
        self,
        time_step: TimeStep,
        given: TimeStep,
        may_be_done: bool = True,
        part: Subset | None = None,
        own: frozenset[Key] = NO_KEYS,
    ) -> TensorDictBase:
        if undeclared := time_step.keys() - self.layout.outputs.keys():
            if not time_step.keys().isdisjoint(self.layout.rewards):  # It is a step's.
                undeclared = {key for key in undeclared if key in given}
            copy: Any = part.take if part else lambda value: value.clone()
            given = {**given, **{key: copy(time_step[key]) for key in undeclared}}
        return super().next_input(time_step, given, may_be_done, part, own)

    def bring_up_to_date(self, next_input: TensorDictBase, transition: TensorDictBase) -> None:
        """TorchRL's `step_mdp` leaves such an entry at the value that it had at the reset."""
        for key in self.engine.current.keys() - self.layout.outputs.keys():
            if all(isinstance(part, str) for part in key):
                value = transition.get((NEXT, *key), None)
                if value is not None and next_input.get(key, None) is not None:
                    next_input.set(key, value)
