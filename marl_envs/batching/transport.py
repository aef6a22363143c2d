"""How a batch reaches its shards, and the in-process way of doing so."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from marl_envs.batching.shard import EnvFactory, Shard
from marl_envs.core.engine import Outcome
from marl_envs.core.errors import InputError, WorkerError
from marl_envs.core.keys import Key, TimeStep
from marl_envs.core.layout import Layout
from marl_envs.env.sharing import require_apart, require_new, simulations_of

# The arguments of one call, for each shard that takes part.
Calls = dict[int, tuple[Any, ...]]


class Transport(ABC):
    """Frames go in and come out with the shards as their first dimension."""

    layouts: list[Layout]
    in_process = False
    lends = False  # Large results lie in memory that the shards wrote, and are not copied.
    survives = False  # A shard's failure in a step or a reset is noted, and not raised.

    def start(self, layout: Layout) -> None:
        """Get ready to carry the data of the whole batch."""
        self.layout = layout

    @abstractmethod
    def call(self, method: str, calls: Calls) -> list[Any]:
        """Call a method of `Shard`."""

    def answers(self, method: str, calls: Calls) -> dict[int, Any]:
        """`call`, by shard. If the batch `survives`, those that have died are left out."""
        return dict(zip(calls, self.call(method, calls), strict=True))

    @abstractmethod
    def refresh(self, method: str, calls: Calls) -> TimeStep:
        """Have some shards "reset", "load" or "show", and return the current time step of all."""

    def step(
        self, inputs: TimeStep, rows: dict[int, Tensor | None], then_reset: bool
    ) -> tuple[TimeStep, TimeStep | None]:
        self.send(inputs, rows, then_reset)
        return self.receive(rows)

    def let_go(self, keys: Collection[Key]) -> None:
        """If it `lends`: give up these of the next input. "show" brings them back."""
        raise NotImplementedError

    @abstractmethod
    def send(self, inputs: TimeStep, rows: dict[int, Tensor | None], then_reset: bool) -> None:
        """Start a step of the shards in `rows`, each with its mask."""

    def ready(self, shards: list[int], least: int) -> list[int]:
        """Those of `shards` that have no step under way, once there are `least`."""
        return list(shards)

    @abstractmethod
    def receive(self, shards: Collection[int]) -> tuple[TimeStep, TimeStep | None]:
        """The result, and the next input unless that is the same. Other shards' rows are junk."""

    def step_failures(self) -> dict[int, WorkerError]:
        """Those of a step that has raised, once every shard is through with it."""
        return {}

    def simulations(self) -> list[Any]:
        """Those that are in this process."""
        return []

    def take_failures(self) -> dict[int, WorkerError]:
        """The shards that have failed, unless that was raised and has been dealt with."""
        return {}

    def rebuild(self, index: int) -> bool:
        """Make a shard anew. If that fails too, the failure is noted."""
        raise NotImplementedError

    @abstractmethod
    def close(self) -> None: ...


class LocalTransport(Transport):
    """Shards in this process, called in turn."""

    in_process = True

    def __init__(self, factories: Sequence[EnvFactory]) -> None:
        self._shards: list[Shard] = []
        self._outcomes: dict[int, Outcome] = {}  # until they are received
        try:
            self._shards.extend(Shard(factory) for factory in factories)
            require_new([shard.env for shard in self._shards])
            require_apart(self.simulations())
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
                if method == "save":
                    raise
                raise WorkerError(f"Env {index} of the batch refused: {error}", index) from error
            except Exception as error:
                if isinstance(error, WorkerError):
                    error._failed_share = None  # The shards after it have not stepped.
                error.add_note(f"Raised by env {index} of the batch.")
                raise
        return results

    def refresh(self, method: str, calls: Calls) -> TimeStep:
        self.call(method, calls)
        time_steps = [shard.engine.current for shard in self._shards]
        return self._stack(time_steps, self.layout.observed) if all(time_steps) else {}

    def send(self, inputs: TimeStep, rows: dict[int, Tensor | None], then_reset: bool) -> None:
        split = {key: value.unbind(0) for key, value in inputs.items()}
        calls = {
            index: ({key: parts[index] for key, parts in split.items()}, step_mask, then_reset)
            for index, step_mask in rows.items()
        }
        self._outcomes.update(zip(rows, self.call("step", calls), strict=True))

    def receive(self, shards: Collection[int]) -> tuple[TimeStep, TimeStep | None]:
        outcomes = {index: self._outcomes.pop(index) for index in shards}
        engines = [shard.engine for shard in self._shards]
        after = [
            outcomes[index].after
            if index in outcomes
            else {**engine.current, **engine.layout.no_rewards}
            for index, engine in enumerate(engines)
        ]
        first = None
        if any(outcome.masks for outcome in outcomes.values()):
            first = self._stack([engine.current for engine in engines], self.layout.observed)
        return self._stack(after, self.layout.outputs), first

    def simulations(self) -> list[Any]:
        return [x for shard in self._shards for x in simulations_of(shard.env)]

    def close(self) -> None:
        for shard in self._shards:
            shard.close()

    def _stack(self, time_steps: list[TimeStep], keys: Iterable[Key]) -> TimeStep:
        device = self.layout.device
        if any(layout.device != device for layout in self.layouts):
            time_steps = [
                {key: time_step[key].to(device) for key in keys} for time_step in time_steps
            ]
        return {key: torch.stack([time_step[key] for time_step in time_steps]) for key in keys}
