"""How a batch reaches its shards, and the in-process way of doing so."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from marl_envs.batching.shard import Recipe, Shard
from marl_envs.core.errors import InputError, WorkerError
from marl_envs.core.keys import Frame, Key
from marl_envs.core.layout import Layout

# The arguments of one call, for each shard that takes part.
Calls = dict[int, tuple[Any, ...]]


class Transport(ABC):
    """Frames go in and come out with the shards as their first dimension."""

    layouts: list[Layout]
    in_process = False

    def start(self, layout: Layout) -> None:
        """Get ready to carry the data of the whole batch."""
        self.layout = layout

    @abstractmethod
    def call(self, method: str, calls: Calls) -> list[Any]:
        """Call a method of `Shard`."""

    @abstractmethod
    def reset(self, calls: Calls) -> Frame:
        """Reset some shards, and return the current frame of all."""

    @abstractmethod
    def step(
        self, inputs: Frame, rows: dict[int, Tensor | None], then_reset: bool
    ) -> tuple[Frame, Frame | None]:
        """Step the shards in `rows`, each with its mask. The others wait.

        Returns the result, and the next input if anything was reset.
        """

    @abstractmethod
    def close(self) -> None: ...


class LocalTransport(Transport):
    """Shards in this process, called in turn."""

    in_process = True

    def __init__(self, recipes: Sequence[Recipe]) -> None:
        self._shards: list[Shard] = []
        try:
            self._shards.extend(Shard(recipe) for recipe in recipes)
            if len({id(shard.env) for shard in self._shards}) < len(recipes):
                raise InputError("create_env_fn must make a new env each time; it gave one twice.")
        except BaseException:
            self.close()
            raise
        self.layouts = [shard.engine.layout for shard in self._shards]

    def call(self, method: str, calls: Calls) -> list[Any]:
        results = []
        for index, args in calls.items():
            try:
                results.append(getattr(self._shards[index], method)(*args))
            except InputError as error:  # No longer harmless: earlier shards have moved.
                raise WorkerError(f"Env {index} of the batch refused: {error}", index) from error
            except Exception as error:
                error.add_note(f"Raised by env {index} of the batch.")
                raise
        return results

    def reset(self, calls: Calls) -> Frame:
        self.call("reset", calls)
        return self._stack([shard.engine.current for shard in self._shards], self.layout.observed)

    def step(
        self, inputs: Frame, rows: dict[int, Tensor | None], then_reset: bool
    ) -> tuple[Frame, Frame | None]:
        split = {key: value.unbind(0) for key, value in inputs.items()}
        calls = {
            index: ({key: parts[index] for key, parts in split.items()}, active, then_reset)
            for index, active in rows.items()
        }
        outcomes = dict(zip(rows, self.call("step", calls), strict=True))
        engines = [shard.engine for shard in self._shards]
        after = [
            outcomes[index].after
            if index in rows
            else {**engine.current, **engine.layout.no_rewards}
            for index, engine in enumerate(engines)
        ]
        first = None
        if any(outcome.masks is not None for outcome in outcomes.values()):
            first = self._stack([engine.current for engine in engines], self.layout.observed)
        return self._stack(after, self.layout.outputs), first

    def close(self) -> None:
        for shard in self._shards:
            shard.close()

    def _stack(self, frames: list[Frame], keys: Iterable[Key]) -> Frame:
        device = self.layout.device
        if any(layout.device != device for layout in self.layouts):
            frames = [{key: frame[key].to(device) for key in keys} for frame in frames]
        return {key: torch.stack([frame[key] for frame in frames]) for key in keys}
