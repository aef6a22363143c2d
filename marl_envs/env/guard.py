"""Which calls an env can take now, and what a call that fails leaves behind."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch

from marl_envs.core.engine import Engine
from marl_envs.core.errors import CallOrderError, WorkerError, is_refusal
from marl_envs.core.keys import TimeStep
from marl_envs.core.lazy import cached_property
from marl_envs.core.masks import Masks
from marl_envs.core.pending import Workers
from marl_envs.core.state import NotState
from marl_envs.env.modes import outside_inference
from marl_envs.env.recovery import Interrupted

Result = TypeVar("Result")

_NOT_RESET = "Can't {}: the env has not been reset, or its last call failed. Call env.reset()."
_PLAYED_OUT = (
    "Can't {}: the env has been used to collect or evaluate whole episodes. Call env.reset(), or "
    "give a collector an env of its own."
)


class Loan:
    """Stands for observations that a wrapper has let go of, until the env is used without it."""

    shown: TimeStep | None = None  # from then on


class Guard(NotState):
    """Every call that may move the engine goes through `run`."""

    is_moving = False

    def __init__(self, engine: Engine) -> None:
        self.engine, self.layout = engine, engine.layout
        self.workers = engine.workers or Workers(1)
        self.left_by: object = None  # a collector's mark, which lasts until the env is next used
        self.closed = self.failed = False
        self._why_not = _NOT_RESET
        self._interrupted: Interrupted | None = None
        self.loan: Loan | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "is_moving": False}  # A hook may copy its env.

    def settle_loan(self) -> None:
        """Before anyone but that wrapper moves the engine."""
        if self.loan is not None:
            self.loan.shown, self.loan = self.engine.current, None

    def require_open(self) -> None:
        if self.closed:
            raise CallOrderError("The env is closed. Make a new one.")

    def require_reset(self, action: str) -> TimeStep:
        if self.closed or not self.engine.current:
            self.require_open()
            raise CallOrderError(self._why_not.format(action))
        return self.engine.current

    def require_consistent(self, action: str) -> None:
        self.require_open()
        if self.has_failed:
            raise CallOrderError(self._why_not.format(action))
        self.workers.require_idle(action)
        self.workers.require_healthy(action)

    def require_still(self, action: str) -> None:
        if self.is_moving:
            raise CallOrderError(
                f"Can't {action} in the middle of a step or a reset. In a signal handler or a "
                "hook, set a flag, and do so after the step."
            )

    @property
    def is_stopped(self) -> bool:
        """By a failure. A slice goes on once its batch has been reset."""
        return self.failed and not self.engine.at_hand

    @property
    def needs_reset(self) -> bool:
        """Also if it has never started, as in a copy of a `ParallelEnv`."""
        return self.is_stopped or not self.engine.is_started

    @property
    def has_failed(self) -> bool:
        return self.is_stopped or self.engine.has_failed_inside

    def _run(self, call: Callable[..., Result], *args: Any) -> Result:
        if torch.is_autocast_enabled(kind := self._autocast_device):
            # A policy's autocast would round the simulation's own arithmetic.
            with torch.autocast(kind, enabled=False):
                return self._run(call, *args)
        if self.loan is not None:
            self.settle_loan()
        before = self.engine.at_hand
        try:
            self.is_moving = True
            return call(*args)
        except BaseException as error:
            self.note_error(error)
            if isinstance(error, WorkerError) and error._failed_share:
                self._interrupted = Interrupted(partial(call, *args), before, error._failed_share)
            raise
        finally:
            self.is_moving = False

    run = outside_inference(_run)

    def note_error(self, error: BaseException) -> None:
        """Unless it is a refusal, some rows or layers may have moved and others not."""
        if not is_refusal(error):
            self.engine.current, self.failed, self._interrupted = {}, True, None

    def mark_healthy(self) -> None:
        self.failed, self._interrupted, self._why_not = False, None, _NOT_RESET
        self.left_by = None

    def mark_played_out(self) -> None:
        """Whoever was stepping the env before now holds an input that is out of date."""
        self.engine.current, self._why_not = {}, _PLAYED_OUT

    @cached_property
    def _autocast_device(self) -> str:
        kind = self.layout.device.type
        return kind if torch.amp.is_autocast_available(kind) else "cpu"

    def _require_started(self, action: str) -> TimeStep:
        """The current time step, with no step under way."""
        self._started_flags(action)
        return self.require_reset(action)

    def _started_flags(self, action: str) -> TimeStep:
        """The same, but perhaps only its flags, which no worker need be asked for."""
        flags, workers = self.engine.at_hand, self.workers
        if self.closed or not flags:
            self.require_reset(action)
        if workers.pending or workers.failed:
            workers.require_idle(action)
            workers.require_healthy(action)
        return flags

    def _possible_now(self, masks: Masks) -> Masks | None:
        """`masks`, or None if they cover everything and no partial reset could be made."""
        engine, step = self.engine, self._interrupted
        if masks and step is not None:
            if objection := step.objection(self.workers, masks):
                raise CallOrderError(objection)
            engine.current, self._interrupted = step.before, None
            self.run(step.call)
        if self.workers.pending or not engine.current:
            if masks.covers_everything():
                return None
            self.require_reset("reset only some rows")
            if engine.workers is None:
                self.workers.require_idle("reset only some rows")
        return masks
