"""TorchRL's `FrameSkipTransform` as a layer of ours, in which a row stops at its ending."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torchrl.envs import FrameSkipTransform, Transform

from marl_envs.core.alignment import may_be_set
from marl_envs.core.engine import (
    Engine,
    Layers,
    ResetArgs,
    SavePart,
    lost_step,
    paid,
    pick_rows,
    with_frozen_rows,
)
from marl_envs.core.errors import InputError, WorkerError, mark_late
from marl_envs.core.keys import ACTING, DEAD, FAULTED, INFO, INFO_VALID, OBSERVATION, Key, TimeStep
from marl_envs.core.layout import Layout
from marl_envs.core.masks import (
    Masks,
    automatic_masks,
    birth_masks,
    ended_rows,
    masks_of,
    with_faulted,
    without_rows,
)
from marl_envs.core.rules import and_not
from marl_envs.core.state import Rows, State
from marl_envs.core.wrapper import Wrapper
from marl_envs.snapshot.layers import Span
from marl_envs.transforms.torchrl_wrapper import TorchRLWrapper


def torchrl_layer(inner: Engine, transforms: Sequence[Transform]) -> Engine:
    """The layer for a run of TorchRL's transforms."""
    return (_SkippingRun if any(map(_is_skip, transforms)) else TorchRLWrapper)(inner, transforms)


def _is_skip(transform: Transform) -> bool:
    """A subclass may do anything in its step, so it runs as any other transform."""
    return type(transform) is FrameSkipTransform


def _shows_a_death(layout: Layout, key: Key) -> bool:
    """Whether an agent's entry is of its last moment, though the env may change it afterwards."""
    level = layout.tree.owner(key)
    if level not in layout.tree.below or not level.has_alive or key in layout.states:
        return False
    names = set(key[len(level.path) :])
    if names & {INFO, INFO_VALID}:  # An episode's figures take them from its very last step.
        return False
    if level.rewards_after_death:  # Any other entry may be a sum of that pay.
        return OBSERVATION in names
    flags = level.alive, level.spawning, (*level.path, DEAD)
    return key not in (*flags, *layout.signals, *layout.shown_rewards)


class _FrameSkip(Wrapper):
    """Repeats a step, and adds up the rewards. No life starts between the repeats."""

    forwards = False

    def __init__(self, inner: Engine, transform: FrameSkipTransform) -> None:
        # Foreign, as with any of TorchRL's transforms: `reset` takes keywords.
        super().__init__(inner, replace(inner.layout, foreign=True))
        self._transform, layout = transform, inner.layout
        self._read = {*layout.actions, *layout.optional_inputs}
        # Where ended rows can't wait, they are reset beneath this layer, which keeps their ending.
        self.may_end = not layout.can_wait
        # The levels whose flags may clear with no reset.
        revives = layout.foreign or layout.births_in_step
        self._reviving = layout.tree.below if revives else []
        self._mortal = [level for level in layout.tree.below if level.has_alive]
        self._last_seen = [key for key in layout.observations if _shows_a_death(layout, key)]
        self._own = [  # what may differ from the inner env's
            key
            for key in layout.observed
            if key in (*self._last_seen, *layout.shown_rewards)
            or layout.tree.owner(key) in self._reviving
        ]
        turns = any((*path, ACTING) in layout.observations for path in layout.tree.levels)
        if turns and transform.frame_skip > 1:
            warnings.warn(
                "The env's agents take turns, so FrameSkipTransform plays actions that they chose "
                "out of turn, and their action masks don't hold. Leave it out.",
                stacklevel=1,
            )

    def step(self, inputs: TimeStep, step_mask: Tensor | None) -> TimeStep:
        if not self.inner.layout.foreign:
            inputs = {key: value for key, value in inputs.items() if key in self._read}
        before = self.inner.current
        try:
            time_step = self._repeated(inputs, step_mask)
        except InputError as error:
            if self.inner.current is not before:
                mark_late(error)
            raise
        except WorkerError as error:
            error._failed_share = None  # Some repeats are done, so the step can't be taken again.
            raise
        if self.layout.births_in_step:
            time_step.update(
                {k: paid(self.layout, k, time_step[k], self.current) for k in self.layout.rewards}
            )
        self.current = time_step
        return time_step

    def stepped(self, after: TimeStep, inputs: TimeStep, step_mask: Tensor | None) -> TimeStep:
        return after

    def reset_inner(self, masks: Masks | None, args: ResetArgs) -> TimeStep:
        data = args.data if self.inner.layout.foreign else {}
        return self.inner.reset(masks, ResetArgs(data, args.kwargs))

    def restarted(self, first: TimeStep, masks: Masks | None, args: ResetArgs) -> TimeStep:
        if masks is not None:
            # Outside the masks, a death that is shown here may be over beneath, and pay is a sum.
            first = first | {k: masks.blend(k, first[k], self.current[k]) for k in self._own}
        return self._still_waiting(first, masks)

    def send(self, inputs: TimeStep, step_mask: Tensor | None, chosen: list[int]) -> None:
        raise InputError(
            "send can't take a step past FrameSkipTransform, which steps the env again. Put that "
            "transform inside the workers."
        )

    def _repeated(self, inputs: TimeStep, step_mask: Tensor | None) -> TimeStep:
        layout, before = self.layout, self.current
        time_step = after = self._once(inputs, step_mask, before)
        self.skipped = self.inner.skipped
        for _ in range(self._transform.frame_skip - 1):
            if may_be_set(stopped := self._rows_that_stop(before, after)):
                step_mask = without_rows(step_mask, stopped)
                if not step_mask.any():
                    break
            # An env with no state of its own reads it from the input.
            inputs = {
                k: x if k in layout.actions else time_step.get(k, x) for k, x in inputs.items()
            }
            before, after = time_step, self._once(inputs, step_mask, time_step)
            if (FAULTED,) in after:  # An episode that was over by then has lost nothing.
                after = with_frozen_rows(layout, after, before, ~ended_rows(layout.tree, before))
            shown = self._with_deaths_kept(after | self._at_deaths(after, before), before)
            time_step = shown | {key: before[key] + shown[key] for key in layout.no_rewards}
            if self.skipped is not None:  # The step counts if any of its repeats was taken.
                taken = torch.ones_like(self.skipped) if step_mask is None else step_mask
                if self.inner.skipped is not None:
                    taken = without_rows(taken, self.inner.skipped)
                self.skipped = and_not(self.skipped, taken)
        if (FAULTED,) in time_step and may_be_set(faulted := time_step[(FAULTED,)]):
            return pick_rows(~faulted, time_step, lost_step(layout, self.current, faulted))
        return dict(time_step)

    def _rows_that_stop(self, before: TimeStep, after: TimeStep) -> Tensor:
        """At an ending; and at a birth, since the newcomer has yet to choose its action."""
        layout = self.layout
        ended = ended_rows(layout.tree, after)
        if layout.births_in_step and layout.can_freeze:
            born = birth_masks(layout.tree, before, after)
            return ended | born.rows() if born else ended
        return ended

    def _once(self, inputs: TimeStep, step_mask: Tensor | None, before: TimeStep) -> TimeStep:
        """One step of the inner env. The rows outside `step_mask` show `before`."""
        inner, stepping = self.inner, step_mask
        if step_mask is None:
            return inner.step(inputs, None)
        if self.moves_waiting_rows and step_mask.any():
            waiting = and_not(ended_rows(self.layout.tree, before), step_mask)
            ended = automatic_masks(inner.layout.tree, inner.current, waiting)
            if ended:
                inner.reset(ended)
            stepping = step_mask | waiting
        after = inner.step(inputs, stepping)
        return with_frozen_rows(self.layout, after, before, with_faulted(step_mask, after))

    def _at_deaths(self, after: TimeStep, before: TimeStep) -> TimeStep:
        """The entries in which those who have died in this step show their last moment."""
        died = {x.path: self.current[x.alive] & before[x.done] for x in self._mortal}
        masks = masks_of(self.layout.tree, died)
        return {k: masks.blend(k, before[k], after[k]) for k in self._last_seen} if masks else {}

    def _with_deaths_kept(self, after: TimeStep, before: TimeStep) -> TimeStep:
        """`after`, in which an agent that has died in this step and come back shows its death."""
        tree, given = self.layout.tree, {}
        for level in self._reviving:
            back = and_not(before[level.done], after[level.done])
            given[level.path] = back & self.current[level.alive] if level.has_alive else back
        revived = masks_of(tree, given)
        if not revived:
            return after
        kept = {**before, **self.layout.no_rewards}
        return {
            key: revived.blend(key, kept[key], x) if key in kept and tree.owner(key) else x
            for key, x in after.items()
        }


class _SkippingRun(Wrapper):
    """A run of TorchRL's transforms, cut at its frame skips. In a snapshot it is one layer."""

    def __init__(self, inner: Engine, transforms: Sequence[Transform]) -> None:
        self._base, self._transforms = inner, list(transforms)
        self._pieces: list[Wrapper] = []
        for skips, run in groupby(transforms, _is_skip):
            for part in list(run) if skips else [list(run)]:
                inner = _FrameSkip(inner, part) if skips else TorchRLWrapper(inner, part)
                self._pieces.append(inner)
        super().__init__(inner, inner.layout)

    def stepped(self, after: TimeStep, inputs: TimeStep, step_mask: Tensor | None) -> TimeStep:
        return after

    def restarted(self, first: TimeStep, masks: Masks | None, args: ResetArgs) -> TimeStep:
        return first

    def state(self) -> State:
        time_steps = {f"current {at}": piece.current for at, piece in enumerate(self._pieces[:-1])}
        names = ", ".join(type(transform).__name__ for transform in self._transforms)
        rows, objects = {"current": self.current, **time_steps}, {"transforms": self._transforms}
        return State(rows, objects, {"transforms": names}, rows_are_independent=True)

    def load_state(self, rows: Rows, objects: dict[str, Any]) -> None:
        self.current = self._pieces[-1].current = outer = rows["current"]
        for at, piece in enumerate(self._pieces[:-1]):
            own = rows.get(f"current {at}")
            piece.current = _rebuilt(piece, outer) if own is None else own

    def save(self, save_part: SavePart) -> Layers:
        return self._base.save(save_part) + Engine.save(self, save_part)

    def load(self, spans: list[Span]) -> None:
        self._base.load(spans[:-1])
        Engine.load(self, spans)


def _rebuilt(piece: Wrapper, outer: TimeStep) -> TimeStep:
    """A piece's time step for a snapshot that has only the run's `outer` one."""
    if not outer:
        return {}
    if isinstance(piece, _FrameSkip):
        return piece.inner.current
    time_step = {}
    for key, spec in piece.layout.observed.items():
        known = (x[key] for x in (outer, piece.inner.current) if key in x)
        fitting = (x for x in known if (x.shape, x.dtype) == (spec.shape, spec.dtype))
        time_step[key] = next(fitting, spec.zero())
    return time_step
