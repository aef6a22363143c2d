"""How a wrapper drives the env inside it."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor
from torchrl.envs import EnvBase

from marl_envs.core.engine import (
    NO_ARGS,
    NO_KEYS,
    Engine,
    FetchingEngine,
    Layers,
    Outcome,
    ResetArgs,
    SavePart,
)
from marl_envs.core.errors import InputError, WorkerError
from marl_envs.core.keys import Key, TimeStep, show
from marl_envs.core.layout import Layout
from marl_envs.core.lazy import cached_property
from marl_envs.core.masks import Masks
from marl_envs.core.seeding import Seeding
from marl_envs.env.base import Env
from marl_envs.env.from_torchrl import ForeignEngine
from marl_envs.env.guard import Loan, Result
from marl_envs.snapshot.layers import Span


def engine_of(env: EnvBase) -> Engine:
    foreign = env._stand_in() if isinstance(env, Env) else env
    return Link(env) if foreign is None else ForeignEngine(foreign)


class Link(FetchingEngine):
    """Calls one of our envs. Frames skip the TensorDict unless the public method is overridden."""

    def __init__(self, env: Env) -> None:
        self.env = env
        self.layout = self._wrapped = env._boundary.layout
        if not all(map(env._is_stock, ("reset", "step", "step_and_maybe_reset"))):
            self.layout = replace(self.layout, overridden=True)
        self._loan = Loan()
        self.current = {}
        self.workers = env._boundary.engine.workers
        self.spare, self.scatter = env._boundary.engine.spare, env._boundary.engine.scatter
        self._observed = frozenset(self.layout.observed)

    @property
    def resets_apart(self) -> bool:  # type: ignore[override]
        return self.env._is_stock("step_and_maybe_reset") and self.env._boundary.engine.resets_apart

    @property
    def has_failed_inside(self) -> bool:
        return self.env._boundary.has_failed

    def reset(self, masks: Masks | None, args: ResetArgs = NO_ARGS) -> TimeStep:
        boundary = self.env._boundary
        if masks and not boundary.closed and boundary.needs_reset and masks.covers_everything():
            masks = None
        engine = self._engine_for("reset", goes_on=masks is not None)
        if masks is None and (layout := boundary.layout) is not self._wrapped:
            _check_unchanged(self.layout, layout)
        self.current = self._run(engine, engine.reset, masks, args)
        if boundary.failed:
            boundary.mark_healthy()
        return self.current

    def step(self, inputs: TimeStep, step_mask: Tensor | None) -> TimeStep:
        engine = self._engine_for("step")
        self.current, self.skipped = (
            self._run(engine, engine.step, inputs, step_mask),
            engine.skipped,
        )
        return self.current

    def step_and_reset(self, inputs: TimeStep, step_mask: Tensor | None) -> Outcome:
        engine = self._engine_for("step_and_maybe_reset")
        outcome = self._run(engine, engine.step_and_reset, inputs, step_mask)
        self.current, self.skipped = outcome.first, engine.skipped
        return outcome

    def step_and_reset_into(
        self, inputs: TimeStep, step_mask: Tensor | None, after: TimeStep, first: TimeStep
    ) -> bool | None:
        engine = self._engine_for("step_and_maybe_reset")
        was_reset = self._run(engine, engine.step_and_reset_into, inputs, step_mask, after, first)
        if was_reset is not None:
            self._at_hand, self._away = {}, self._observed  # `first` is not ours to keep.
        return was_reset

    def let_go(self, keys: frozenset[Key]) -> frozenset[Key]:
        env = self.env
        if not (env._is_stock("step_and_maybe_reset") and env._is_stock("reset")):
            return NO_KEYS  # The env's engine doesn't show what its methods returned.
        boundary = env._boundary
        if not keys <= boundary.engine.spare:  # It has gained a transform since.
            return NO_KEYS
        boundary.loan, self._loan.shown = self._loan, None
        return self.forget(boundary.engine.let_go(keys))

    def fetch(self) -> TimeStep:
        shown = self._loan.shown
        return self.env._boundary.engine.current if shown is None else shown

    def send(self, inputs: TimeStep, step_mask: Tensor | None, chosen: list[int]) -> None:
        engine = self._engine_for("step_and_maybe_reset")
        if engine is not self.env._boundary.engine:
            raise InputError(
                f"{type(self.env).__name__} overrides step_and_maybe_reset, which send would "
                "skip. Move that code into the workers' envs, or into a transform."
            )
        engine.send(inputs, step_mask, chosen)

    def receive(self, chosen: list[int]) -> Outcome:
        engine = self.env._boundary.engine
        outcome = engine.receive(chosen)
        self.current, self.skipped = outcome.first, engine.skipped
        return outcome

    def seed(self, seeding: Seeding) -> None:
        self.env._boundary.engine.seed(seeding)

    def seed_episodes(self, seed: int, streams: Tensor) -> None:
        self.env._boundary.engine.seed_episodes(seed, streams)

    def set_options(self, values: dict[str, Tensor], rows: Tensor) -> None:
        self.env._boundary.engine.set_options(values, rows)

    def next_options(self) -> dict[str, Tensor]:
        return self.env._boundary.engine.next_options()

    def save(self, save_part: SavePart) -> Layers:
        return self.env._boundary.engine.save(save_part)

    def load(self, spans: list[Span]) -> None:
        boundary = self.env._boundary
        boundary.settle_loan()
        boundary.engine.load(spans)
        boundary.mark_healthy()
        self.current = boundary.engine.current

    def close(self) -> None:
        self.env.close()

    @cached_property
    def _public(self) -> ForeignEngine:
        return ForeignEngine(self.env, self.layout)

    def _run(self, engine: Engine, call: Callable[..., Result], *args: Any) -> Result:
        """The env's owner may hold it too, and must not step or save half a step."""
        boundary = self.env._boundary
        try:
            boundary.is_moving = engine is boundary.engine  # An override may save before it steps.
            return call(*args)
        except BaseException as error:
            can_be_finished = isinstance(error, WorkerError) and error._failed_share
            if not can_be_finished:
                boundary.note_error(error)
            raise
        finally:
            boundary.is_moving = False

    def _engine_for(self, method: str, goes_on: bool = True) -> Engine:
        boundary = self.env._boundary
        if boundary.closed or (goes_on and boundary.needs_reset):
            boundary.require_reset("go on with the env inside")
        if boundary.loan is not None and boundary.loan is not self._loan:
            boundary.settle_loan()
        if self.env._is_stock(method):
            return boundary.engine
        self._public.current = self.current
        return self._public


def _check_unchanged(old: Layout, new: Layout) -> None:
    """An env may have been given another transform since it was wrapped."""
    before, now = ({**x.outputs, **x.actions} for x in (old, new))
    advice = "Add transforms before you wrap an env, or wrap it anew."
    for key, spec in before.items():
        if key not in now or (now[key].shape, now[key].dtype) != (spec.shape, spec.dtype):
            raise InputError(
                f"The env inside has changed {show(key)} since it was wrapped. {advice}"
            )
    for key in (key for key, spec in old.actions.items() if spec != new.actions[key]):
        warnings.warn(
            f"The env inside has changed the spec of {show(key)}, and the wrapper keeps the old "
            "one. Wrap it anew.",
            stacklevel=1,
        )
    if added := [show(key) for key in now if key not in before]:
        warnings.warn(
            f"The env inside has gained {', '.join(added)}, which the wrapper hides. {advice}",
            stacklevel=1,
        )
