"""Steps and resets through the public methods, for a subclass that has overridden one."""

from __future__ import annotations

import warnings
from typing import Any

from tensordict import TensorDictBase

from marl_envs.core.engine import pick_rows
from marl_envs.core.keys import NEXT, RESET, TimeStep
from marl_envs.core.masks import Masks, automatic_masks
from marl_envs.env.inputs import take_step_mask
from marl_envs.env.outputs import OutputReader


class Overrides:
    """What an override returns may differ from the engine's time step, and has the last word."""

    def __init__(self, env: Any) -> None:
        self._env, self._boundary = env, env._boundary
        self._reader = OutputReader(self._boundary.layout, type(env).__name__)

    def results_in(self, transition: TensorDictBase) -> TimeStep:
        return self._reader.after_step(transition[NEXT], {})

    def next_input(self, shown: TimeStep, masks: Masks, given: TimeStep) -> TensorDictBase:
        """The input after `shown`, once `masks`, if there are any, have been reset."""
        if masks:
            asked = {(*path, RESET): mask.clone() for path, mask in masks.given.items()}
            first = self._env.reset(self._boundary.packer.pack(asked))
            shown = pick_rows(masks.rows(), self._reader.after_reset(first, None, shown), shown)
        data: TensorDictBase = self._boundary.next_input(shown, given)
        return data

    def step_and_reset(self, data: TensorDictBase) -> tuple[TensorDictBase, TensorDictBase]:
        layout, given = self._boundary.layout, self._boundary.packer.unpack(data)
        step_mask = take_step_mask(layout, given)
        transition = self._env.step(data)
        after = self.results_in(transition)
        masks = automatic_masks(layout.tree, after, step_mask)
        return transition, self.next_input(after, masks, given)

    def maybe_reset(self, data: TensorDictBase) -> TensorDictBase:
        given = self._boundary.packer.unpack(data)
        current = self._boundary.require_reset("reset only some rows")
        shown = {key: given.get(key, x) for key, x in current.items()}
        masks = automatic_masks(self._boundary.layout.tree, shown)
        return self.next_input(shown, masks, given) if masks else data


def warn_of_skipped(owner: object, names: list[str], way_out: str) -> None:
    if names:
        warnings.warn(
            f"{type(owner).__name__} overrides {' and '.join(names)}, which {way_out}", stacklevel=3
        )
