"""Reset options that are drawn for each episode, and shown in the data."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchrl.data import Unbounded
from torchrl.envs import EnvBase

from marl_envs.authoring.streams import RowClock, RowRandom
from marl_envs.core.alignment import align, may_be_set
from marl_envs.core.engine import NO_ARGS, Engine, Outcome, ResetArgs
from marl_envs.core.errors import InputError
from marl_envs.core.keys import TimeStep
from marl_envs.core.layout import Layout, flag_spec
from marl_envs.core.masks import Masks
from marl_envs.core.seeding import Seeding
from marl_envs.core.state import Rows, State
from marl_envs.core.wrapper import Wrapper
from marl_envs.env.inputs import read_options, require_options
from marl_envs.views.flat_batch import View

OPTIONS = "options"

Sampler = Callable[[RowRandom], Any]


class ResetOptions(View):
    """`env`, with each episode's reset options under the root key "options", and some drawn anew.

        env = ResetOptions(env, {"goal": lambda random: random.integers(3, 10)})

    Args:
        env: an env that declares reset options.
        samplers: a function for each option to draw. It gets per-row random numbers, as
            `MultiAgentEnv.random` gives them, and returns `(*B, ...)`: a value for every row.
        seed: for the draws. `set_seed` seeds them along with the env.
    """

    def __init__(
        self, env: EnvBase, samplers: Mapping[str, Sampler] | None = None, seed: int | None = None
    ) -> None:
        super().__init__(env, _Options, {} if samplers is None else samplers, seed)


class Draws:
    """The options of each row's next episode, from the seed and that episode alone."""

    def __init__(self, layout: Layout, options: Any, seed: int | None) -> None:
        """`options` has samplers, and values that are the same in every episode."""
        require_options(layout, options)
        self._layout = layout
        self.samplers = {name: x for name, x in options.items() if callable(x)}
        self.fixed = read_options(layout, {k: x for k, x in options.items() if not callable(x)})
        self.clock = RowClock(layout.batch_size, layout.device, seed)

    def __call__(self) -> dict[str, Tensor]:
        layout = self._layout
        self.clock.enter(OPTIONS)
        values = {name: draw(RowRandom(self.clock, name)) for name, draw in self.samplers.items()}
        for name, value in values.items():
            shape = (*layout.batch_size, *(() if layout.any_options else layout.options[name][0]))
            got = tuple(np.shape(value))
            # Rows that start together would all be alike.
            if got[: len(shape)] != shape if layout.any_options else len(got) < len(shape):
                raise InputError(
                    f"The sampler of {name!r} must give a value for every row, {shape}; got the "
                    f"shape {got}. Draw from the `random` that it is given."
                )
        if layout.any_options:
            values = {name: _as_objects(x, layout.batch_size) for name, x in values.items()}
        return {**self.fixed, **read_options(layout, values)}


def _as_objects(values: Any, size: torch.Size) -> Any:
    """Each row's value as an outside simulator takes it: a Python number, or a NumPy array."""
    values = values.numpy(force=True) if isinstance(values, Tensor) else np.asarray(values)
    by_row = values.reshape(size.numel(), *values.shape[len(size) :])
    own = by_row.tolist() if by_row.ndim == 1 else by_row
    return np.fromiter(own, object, len(by_row)).reshape(size)


class _Options(Wrapper):
    """Options are drawn one episode ahead, since a step and its reset are one call inside."""

    def __init__(self, inner: Engine, samplers: Mapping[str, Sampler], seed: int | None) -> None:
        old, root = inner.layout, (OPTIONS,)
        if old.any_options:
            raise InputError(
                "An outside simulator declares no reset options, so ResetOptions has no specs to "
                "show them by. Use env.set_reset_options(...), or evaluate(env, options=...)."
            )
        if old.agents_as_rows:
            raise InputError("Reset options belong to simulations: put them inside AgentsAsBatch.")
        if not old.options:
            raise InputError("The env has no reset options. Declare them with options={...}.")
        if root in old.nodes or root in old.outputs:
            raise InputError(f"ResetOptions would overwrite {OPTIONS!r}, which the env writes.")
        self._draws = Draws(old, samplers, seed)
        for name in self._draws.fixed:
            raise InputError(
                f"The sampler of {name!r} must be a function, such as `lambda random: "
                "random.integers(0, 5)`. For a fixed value, use env.set_reset_options."
            )
        specs = {
            (OPTIONS, name): flag_spec((*old.batch_size, *shape), old.device)
            if dtype == torch.bool
            else Unbounded((*old.batch_size, *shape), dtype=dtype, device=old.device)
            for name, (shape, dtype) in old.options.items()
        }
        nodes = {**old.nodes, root: old.batch_size}
        super().__init__(inner, replace(old, nodes=nodes, observations=old.observations | specs))
        self._every_row = ~old.step_mask_spec.zero()
        self._now = self._next = inner.next_options()
        self._waiting: list[tuple[dict[str, Tensor], Tensor]] = []  # values, and their busy rows
        self._draw(self._every_row)

    def reset(self, masks: Masks | None, args: ResetArgs = NO_ARGS) -> TimeStep:
        self._hand_in()
        return super().reset(masks, args)

    def receive(self, chosen: list[int]) -> Outcome:
        outcome = super().receive(chosen)
        self._hand_in(chosen)
        return outcome

    def stepped(self, after: TimeStep, inputs: TimeStep, step_mask: Tensor | None) -> TimeStep:
        return self._shown(after)

    def restarted(self, first: TimeStep, masks: Masks | None, args: ResetArgs) -> TimeStep:
        rows = self._every_row if masks is None else masks.whole_rows()
        if may_be_set(rows):
            # They may have been set on the env inside. Workers that are busy can't be asked.
            if self.workers is None or not (self.workers.pending or self.workers.failed):
                self._next = self.inner.next_options()
            self._now = _where(rows, self._next, self._now)
            self._draws.clock.start_episodes(rows)
            self._set_next(self._draws(), rows)
        return self._shown(first)

    def seed(self, seeding: Seeding) -> None:
        super().seed(seeding)
        self._draws.clock.reseed(seeding)
        self._draw(self._every_row)

    def seed_episodes(self, seed: int, streams: Tensor) -> None:
        super().seed_episodes(seed, streams)
        self._draws.clock.use_streams(seed, streams)
        self._draw(streams >= 0)

    def set_options(self, values: dict[str, Tensor], rows: Tensor) -> None:
        self._waiting.append((values, rows))
        self._hand_in()

    def next_options(self) -> dict[str, Tensor]:
        options = super().next_options()
        for values, rows in self._waiting:
            options = _where(rows, values, options)
        return options

    def state(self) -> State:
        rows: Rows = {"current": self.current, "clock": self._draws.clock.state()}
        rows.update(options=self._now, next_options=self._next)
        return State(rows, rows_are_independent=True, drawn=sorted(self._draws.samplers))

    def load_state(self, rows: Rows, objects: dict[str, Any]) -> None:
        super().load_state(rows, objects)
        self._draws.clock.load_state(rows["clock"])
        self._now, self._next = rows["options"], rows["next_options"]

    def _draw(self, rows: Tensor) -> None:
        if values := self._draws():
            self.set_options(values, rows)

    def _hand_in(self, received: Collection[int] = ()) -> None:
        """A pending step may have started an episode with the old values, so its rows wait."""
        waiting, self._waiting, idle = self._waiting, [], None
        if waiting and self.workers and self.workers.pending:
            busy = set(self.workers.pending).difference(received)
            idle = self.workers.rows(self.layout, set(range(self.workers.count)) - busy)
        for values, rows in waiting:
            self._set_next(values, rows if idle is None else rows & idle)
            if idle is not None and may_be_set(left := rows & ~idle):
                self._waiting.append((values, left))

    def _set_next(self, values: dict[str, Tensor], rows: Tensor) -> None:
        if values:
            self.inner.set_options(values, rows)
            self._next = _where(rows, values, self._next)

    def _shown(self, time_step: TimeStep) -> TimeStep:
        return {**time_step, **{(OPTIONS, name): x for name, x in self._now.items()}}


def _where(rows: Tensor, new: dict[str, Tensor], old: dict[str, Tensor]) -> dict[str, Tensor]:
    chosen = {name: torch.where(align(rows, x.shape), x, old[name]) for name, x in new.items()}
    return {**old, **chosen}
