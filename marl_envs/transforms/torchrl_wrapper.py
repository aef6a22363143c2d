"""TorchRL's transforms as a layer."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import CatFrames, Transform

from marl_envs.core.alignment import can_look, may_be_set
from marl_envs.core.engine import (
    Engine,
    Outcome,
    ResetArgs,
    no_row_stepped,
    paid,
    pick_rows,
    warn_if_stuck,
    with_frozen_rows,
    with_keys,
    without_keys,
)
from marl_envs.core.errors import ContractError, InputError
from marl_envs.core.keys import FAULTED, NEXT, RESET, STEP, Key, TimeStep
from marl_envs.core.layout import Layout
from marl_envs.core.masks import (
    Masks,
    finished_rows,
    masks_of,
    passed_down,
    still_ended,
    with_faulted,
    without_rows,
)
from marl_envs.core.rules import and_not
from marl_envs.core.state import State
from marl_envs.core.validation import ActionChecker
from marl_envs.core.wrapper import Wrapper
from marl_envs.env import deaths, internals
from marl_envs.env.inputs import take_step_mask
from marl_envs.env.outputs import OutputReader
from marl_envs.env.packing import Packer, copied
from marl_envs.snapshot.row_arrays import save_rows
from marl_envs.transforms.forwarding import Safety, safety_of, unseen_by
from marl_envs.transforms.layouts import transformed_layout
from marl_envs.transforms.spawns import Memories
from marl_envs.transforms.waiting_rows import WaitingRows, learns_from_every_row

_SKIPPED: Key = ("_skipped",)  # goes with a step's input, from the way down to the way up


class TorchRLWrapper(Wrapper):
    """A run of TorchRL's transforms. They work on copies, since many write in place.

    The observations that none of them reads go past them.
    """

    may_end = True

    def __init__(self, inner: Engine, transforms: Sequence[Transform]) -> None:
        self._transforms = list(transforms)
        self._names = ", ".join(type(transform).__name__ for transform in transforms)
        may_spawn = any(x.resettable or x.spawns for x in inner.layout.tree.below)
        memories = Memories(inner.layout) if may_spawn or inner.layout.agents_as_rows else None
        super().__init__(inner, transformed_layout(inner.layout, transforms, memories))
        renewed = memories.renewed_by_spawns(self.layout) if memories else frozenset()
        self._spread = [deaths.groups_spread_over(transform) for transform in transforms]
        levels = self.layout.tree.levels
        self._mortal = [
            x for x in inner.layout.tree.below if x.has_alive and x == levels.get(x.path)
        ]
        self._safety = list(map(safety_of, transforms))
        self.forwards = all(safety is Safety.KNOWN for safety in self._safety)
        self._unseen = unseen_by(transforms, inner.layout, self.layout)
        self.spare = inner.spare & self._unseen
        seen = replace(
            self.layout, observations=without_keys(self.layout.observations, self._unseen)
        )
        self._seen = tuple(seen.observed)
        self._reader = OutputReader(seen, self._names, renewed)
        self._inner = Packer(inner.layout)
        self._actions = ActionChecker(inner.layout)
        self._is_sending = False
        self._given: TimeStep = {}
        self._reset_input: TensorDictBase = None

    def inner_inputs(
        self, inputs: TimeStep, step_mask: Tensor | None
    ) -> tuple[TimeStep, Tensor | None]:
        observed = {key: self.at_hand[key] for key in self._seen}
        data = self._reader.packer.pack(self._copied({**observed, **inputs}))
        waiting = self._waiting_rows(step_mask)
        for transform in reversed(self._transforms):
            data = transform.inv(data)
        self._restore(waiting)
        inner = self.inner
        given = self._inner.unpack(data)
        may_skip = (STEP,) in given
        stepping = take_step_mask(inner.layout, given)
        skipped = {_SKIPPED: _rows_left_out(inner.layout, stepping)} if may_skip else {}
        if step_mask is not None:
            step_mask = step_mask.to(inner.layout.device)
            stepping = step_mask if stepping is None else stepping & step_mask
        # A transform that takes more steps, as a frame skip does, must leave frozen rows alone too.
        frozen: TimeStep = {} if stepping is None or self.forwards else {(STEP,): stepping}
        self._given = {**given, **frozen, **skipped}
        return self._actions.read(given, inner.at_hand, stepping), stepping

    def remembered(self, inputs: TimeStep) -> TimeStep:
        """The whole input, as the inverse transforms have left it."""
        given, self._given = self._given, {}
        return given

    def send(self, inputs: TimeStep, step_mask: Tensor | None, chosen: list[int]) -> None:
        for transform, safety in zip(self._transforms, self._safety, strict=True):
            name = type(transform).__name__
            if learns_from_every_row(transform):
                raise InputError(
                    f"{name} would learn from the rows that are still waiting. With send, use "
                    "marl_envs.transforms.NormalizeObservation and NormalizeReward."
                )
            # It may have been declared safe since, on the advice below.
            if safety is Safety.UNKNOWN and safety_of(transform) is Safety.UNKNOWN:
                raise InputError(
                    f"send can't take a step past {name}, which may need to see it before the "
                    "reset. Put that transform inside the workers; or, if it neither uses the "
                    "simulator nor cancels an ending, set `forwardable = True` on it."
                )
        with self._sending():
            super().send(inputs, step_mask, chosen)

    def receive(self, chosen: list[int]) -> Outcome:
        inputs, step_mask = self._sent.take(chosen)
        with self._sending():  # Other workers' steps will need the inputs unchanged.
            return self._lifted(self.inner.receive(chosen), copied(inputs), step_mask)

    def stepped(self, after: TimeStep, inputs: TimeStep, step_mask: Tensor | None) -> TimeStep:
        layout, step_mask = self.layout, self._rows_that_stepped(after, inputs, step_mask)
        if step_mask is not None and not step_mask.any():
            return no_row_stepped(layout, self.current)
        lower = passed_down(self.inner.layout.tree, after)
        shown = {**after, **lower}
        # A recurrent policy leaves its new state under "next", where primers look for it.
        ahead = {key[1:]: value for key, value in inputs.items() if key[0] == NEXT}
        given, data = self._inner.pack(inputs), self._inner.pack(self._copied({**ahead, **shown}))
        waiting = self._waiting_rows(step_mask)
        parts = zip(self._transforms, self._spread, self._safety, strict=True)
        for transform, groups, safety in parts:
            before = deaths.flags_of(data, groups) if groups else None
            is_late = self._is_sending and safety is not Safety.KNOWN
            with self._hiding_simulators(transform) if is_late else nullcontext():
                data = internals.transform_step(transform, given, data)
            if before:
                deaths.merge_endings(data, before)
        flags = {key: shown[key].to(layout.device) for key in self.inner.layout.flags}
        time_step = self._reader.after_step(data, inputs, flags)
        if layout.stays_ended and not self.forwards:
            ended = finished_rows(self.inner.layout.tree, flags)
            warn_if_stuck(layout, and_not(ended, finished_rows(layout.tree, time_step)))
        for key in ahead.keys() - layout.outputs.keys() - shown.keys():
            if _is_unchanged(time_step.get(key), ahead[key]):  # It is the policy's, not the env's.
                del time_step[key]
        # Take out again what only came from the level above, which may have changed.
        for key in lower.keys() & layout.observed.keys():
            own, passed = after[key].to(layout.device), lower[key].to(layout.device)
            time_step[key] = torch.where(time_step[key] == passed, own, time_step[key])
        for level in self._mortal:
            if may_be_set(after[level.done]):
                flags = {key: after[key].to(layout.device) for key in level.flags}
                time_step.update(deaths.erased_deaths(level, flags, time_step))
        # A shifted reward would pay the dead, and for a step that a fault has cut off.
        for key in layout.rewards:
            time_step[key] = paid(layout, key, time_step[key], self.at_hand)
        if (FAULTED,) in after and may_be_set(after[(FAULTED,)]):
            sound = ~after[(FAULTED,)].to(layout.device)
            time_step = pick_rows(sound, time_step, layout.no_rewards)
        self._restore(waiting)
        if step_mask is not None:
            time_step = with_frozen_rows(layout, time_step, self.at_hand, step_mask)
        return self._with_unseen(time_step, after)

    def reset_inner(self, masks: Masks | None, args: ResetArgs) -> TimeStep:
        if _covers_nothing(masks):
            return self.inner.current
        if not self.forwards:
            data = self._reset_data(masks, args)
            for transform in reversed(self._transforms):
                data = internals.transform_before_reset(transform, data)
            self._reset_input = data
            given = {k: x for k, x in self._inner.unpack(data).items() if k[-1] != RESET}
            args = ResetArgs(given if self.inner.layout.foreign else {}, args.kwargs)
        inner = None if masks is None else _translated(masks, self.inner.layout)
        if inner is not None and not inner:
            return self.inner.current
        return self.inner.reset(inner, args)

    def masks_from_inner(self, masks: Masks, after: TimeStep) -> Masks:
        masks = _translated(masks, self.layout)
        if masks and not still_ended(masks, after):
            raise ContractError(
                f"One of {self._names} cancelled an ending after the env had been reset. "
                "Set `forwardable = False` on that transform."
            )
        return masks

    def restarted(self, first: TimeStep, masks: Masks | None, args: ResetArgs) -> TimeStep:
        if _covers_nothing(masks):
            return self.current
        given = self._reset_data(masks, args) if self.forwards else self._reset_input
        self._reset_input, rewards = None, self.inner.layout.rewards
        data = self._inner.pack(self._copied({k: x for k, x in first.items() if k not in rewards}))
        for transform, groups in zip(self._transforms, self._spread, strict=True):
            before = deaths.flags_of(data, groups) if groups else None
            if isinstance(transform, CatFrames) and masks is not None:
                data = _restack(transform, given, data)
            else:
                data = internals.transform_reset(transform, given, data)
            if before:
                deaths.merge_endings(data, before)
        return self._with_unseen(
            self._reader.after_reset(data, masks, self.at_hand, args.data), first
        )

    def state(self) -> State:
        objects, settings = {"transforms": self._transforms}, {"transforms": self._names}
        return State({"current": self.current}, objects, settings, rows_are_independent=True)

    def _copied(self, time_step: TimeStep) -> TimeStep:
        return copied({key: x for key, x in time_step.items() if key not in self._unseen})

    def _with_unseen(self, time_step: TimeStep, inner: TimeStep) -> TimeStep:
        return with_keys(time_step, self._unseen, inner) if self._unseen else time_step

    @contextmanager
    def _sending(self) -> Iterator[None]:
        self._is_sending = True
        try:
            yield
        finally:
            self._is_sending = False

    @contextmanager
    def _hiding_simulators(self, transform: Transform) -> Iterator[None]:
        assert self.workers is not None
        self.workers.hidden_from = type(transform).__name__
        try:
            yield
        finally:
            self.workers.hidden_from = None

    def _rows_that_stepped(
        self, after: TimeStep, inputs: TimeStep, step_mask: Tensor | None
    ) -> Tensor | None:
        """Those of `step_mask` that no transform has skipped. Takes its note out of `inputs`."""
        own, below, device = inputs.pop(_SKIPPED, None), self.inner.skipped, self.layout.device
        skipped = below if own is None else own if below is None else own | below
        self.skipped = skipped.to(device) if skipped is not None and may_be_set(skipped) else None
        if self.skipped is not None:
            step_mask = without_rows(step_mask, self.skipped)
        return with_faulted(step_mask, after)

    def _waiting_rows(self, step_mask: Tensor | None) -> WaitingRows | None:
        if step_mask is None:
            return None
        return WaitingRows(self._transforms, self.layout.batch_size, step_mask)

    def _restore(self, waiting: WaitingRows | None) -> None:
        name = None if waiting is None else waiting.restore()
        if name is None:
            return
        problem = (
            f"{name} has state that is not one tensor by row, so it also takes in the rows that "
            "did not step. Use marl_envs.transforms, which have normalisers, and an "
            "AgentTransform that is shown '_step'"
        )
        if self._is_sending:
            raise ContractError(f"{problem}; or put it inside the workers.")
        warnings.warn(f"{problem}.", stacklevel=2)

    def _reset_data(self, masks: Masks | None, args: ResetArgs) -> TensorDictBase:
        """What TorchRL would hand its transforms: state and masks."""
        known = args.data if masks is None else {**self.at_hand, **args.data}
        given = {key: known[key] for key in self.layout.states if key in known}
        if masks is not None:
            given.update({(*path, RESET): x.contiguous() for path, x in masks.resolved().items()})
        return self._reader.packer.pack(copied(given))


def _rows_left_out(layout: Layout, stepping: Tensor | None) -> Tensor:
    return layout.step_mask_spec.zero() if stepping is None else ~stepping


def _is_unchanged(new: Any, old: Any) -> bool:
    return isinstance(new, Tensor) and isinstance(old, Tensor) and torch.equal(new, old)


def _restack(stack: CatFrames, given: TensorDictBase, first: TensorDictBase) -> TensorDictBase:
    """`CatFrames` fails on a mask of several dimensions, so it resets all, and we undo the rest."""
    mask = given.get(stack.reset_key)
    saved = save_rows(list(stack.buffers()), first.batch_size)
    first = internals.transform_reset(stack, given.exclude(stack.reset_key), first)
    saved.restore_except(mask)
    return first


def _covers_nothing(masks: Masks | None) -> bool:
    """Off the CPU every step has masks, and a transform such as `VecNormV2` counts any reset."""
    return masks is not None and not any(can_look(x) or x.any() for x in masks.given.values())


def _translated(masks: Masks, layout: Layout) -> Masks:
    known = layout.tree.levels
    return masks_of(
        layout.tree, {path: x.to(layout.device) for path, x in masks.given.items() if path in known}
    )
