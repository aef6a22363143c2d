"""The engine of a simulator that speaks NumPy."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Container
from typing import Any

import numpy as np
import torch
from torch import Tensor

from marl_envs.adapters.base import SimulatorEngine
from marl_envs.adapters.spaces import Array
from marl_envs.core import rules
from marl_envs.core.engine import NO_ARGS, ResetArgs
from marl_envs.core.keys import DONE, ROOT, Key, TimeStep
from marl_envs.core.layout import Layout, Specs
from marl_envs.core.masks import Masks
from marl_envs.core.state import Rows
from marl_envs.env.memory import numpy_dtype

# A time step as arrays, each with one leading dimension of rows, even for a batch size of ().
Arrays = dict[Key, Array]


class ArrayEngine(SimulatorEngine):
    """Turns masks into row numbers. A row that has ended waits, unchanged, for its reset.

    `shown` is the current time step, and shares its memory: write to copies only.
    """

    def __init__(self, layout: Layout, seed: int | None) -> None:
        super().__init__(layout, seed)
        self.every_row: Array = np.arange(self.count, dtype=np.int32)
        self.blank, self.no_rewards = self._zeros(layout.observed), self._zeros(layout.rewards)
        self.shown: Arrays = {}
        self._tensors: TimeStep = {}  # of `shown`
        self._plain = len(layout.batch_size) == 1 and layout.device.type == "cpu"
        self._running = {key: self.blank[key] for key in layout.flags}
        self._blank_time_step = self._as_time_step(self.blank)
        self._running_flags = {key: self._blank_time_step[key] for key in layout.flags}

    @abstractmethod
    def reset_rows(self, rows: Array) -> Arrays:
        """All observations. `rows` is `every_row` itself in a reset with no mask.

        With no groups, the flags may be left out: they then become false for `rows`.
        """

    @abstractmethod
    def step_rows(self, rows: Array, actions: Arrays) -> Arrays:
        """All observations, flags and rewards. `actions` is the caller's, and has every row."""

    def reset(self, masks: Masks | None, args: ResetArgs = NO_ARGS) -> TimeStep:
        if masks is None:
            rows, self.shown, self._tensors = self.every_row, self.blank, self._blank_time_step
            seeds = dict(self.seeds)
            try:
                return self.show_firsts(rows, self.reset_rows(rows))
            except BaseException:
                self.seeds = seeds  # for the next try
                raise
        mask = masks.given.get(ROOT)
        if mask is None or not len(rows := self._array(mask).nonzero()[0]):
            return self.current
        return self.show_firsts(rows, self.reset_rows(rows))

    def step(self, inputs: TimeStep, step_mask: Tensor | None) -> TimeStep:
        return self.show(self.stepped(inputs, step_mask))

    def load_state(self, rows: Rows, objects: dict[str, Any]) -> None:
        super().load_state(rows, objects)
        self._tensors = self.current
        self.shown = {key: self._array(value) for key, value in self.current.items()}

    def stepped(self, inputs: TimeStep, step_mask: Tensor | None) -> Arrays:
        rows, waiting = self.every_row, self.shown[DONE,]
        if step_mask is not None:
            waiting = ~rules.takes_step(self._array(step_mask), waiting)
        if waiting is not self.blank[DONE,] and np.count_nonzero(waiting):
            rows = np.flatnonzero(~waiting)
            if not len(rows):
                return {**self.shown, **self.no_rewards}
        return self.step_rows(rows, {key: self._array(inputs[key]) for key in self.layout.actions})

    def copies(self, rewards: bool, shared: Container[Key] = ()) -> Arrays:
        """The current time step, to be written to row by row, except at the keys in `shared`."""
        shown = self.shown
        arrays = {key: shown[key] if key in shared else shown[key].copy() for key in self.blank}
        if rewards:
            arrays.update({key: zeros.copy() for key, zeros in self.no_rewards.items()})
        return arrays

    def observations(self) -> Arrays:
        """Copies of the current observations alone."""
        return {key: self.shown[key].copy() for key in self.layout.observations}

    def placed(self, rows: Array, new: Arrays) -> Arrays:
        """Whole arrays from `new`, which holds only `rows` and is given up."""
        if rows is self.every_row:
            return new
        arrays = {}
        for key, values in new.items():
            arrays[key] = (self.shown[key] if key in self.blank else self.no_rewards[key]).copy()
            arrays[key][rows] = values
        return arrays

    def show(self, arrays: Arrays) -> TimeStep:
        self.current = self._tensors = self._as_time_step(arrays)
        self.shown = arrays
        return self.current

    def show_firsts(self, rows: Array, arrays: Arrays) -> TimeStep:
        if (DONE,) in arrays:
            return self.show(arrays)
        done = self.shown[DONE,]
        if np.count_nonzero(done) > np.count_nonzero(done[rows]):
            cleared = {key: zeros[: len(rows)] for key, zeros in self._running.items()}
            return self.show({**arrays, **self.placed(rows, cleared)})
        self.current = self._tensors = {**self._as_time_step(arrays), **self._running_flags}
        self.shown = {**arrays, **self._running}
        return self.current

    def _as_time_step(self, arrays: Arrays) -> TimeStep:
        if self._plain:
            # An unchanged array keeps its tensor, which a worker then needn't send again.
            old, kept = self.shown, self._tensors
            return {
                key: kept[key] if array is old.get(key) else torch.from_numpy(array)
                for key, array in arrays.items()
            }
        specs, device = self.layout.outputs, self.layout.device
        return {
            key: torch.from_numpy(array).view(specs[key].shape).to(device)
            for key, array in arrays.items()
        }

    def _array(self, tensor: Tensor) -> Array:
        if self._plain:
            return tensor.numpy()
        array = tensor.cpu().numpy()
        return array if self.layout.batch_size else array[None]

    def _zeros(self, specs: Specs) -> Arrays:
        rank = len(self.layout.batch_size)
        return {
            key: np.zeros((self.count, *spec.shape[rank:]), numpy_dtype(spec.dtype))
            for key, spec in specs.items()
        }
