"""TorchRL's transforms as a layer."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import CatFrames, Transform

from marl_envs.core.engine import Engine, Outcome, ResetArgs, paid, with_frozen_rows
from marl_envs.core.errors import ContractError, InputError
from marl_envs.core.keys import NEXT, RESET, ROOT, STEP, TimeStep, nested_key, show
from marl_envs.core.layout import Layout
from marl_envs.core.masks import Masks, masks_of, passed_down, still_ended
from marl_envs.core.state import State
from marl_envs.core.validation import ActionChecker
from marl_envs.core.wrapper import Wrapper
from marl_envs.env import internals, specs
from marl_envs.env.inputs import take_step_mask
from marl_envs.env.outputs import OutputReader
from marl_envs.env.packing import Packer, copied
from marl_envs.snapshot.row_arrays import save_rows
from marl_envs.transforms.forwarding import can_forward
from marl_envs.transforms.waiting_rows import WaitingRows, learns_from_every_row


class TorchRLWrapper(Wrapper):
    """A run of TorchRL's transforms. They work on copies, since many write in place."""

    may_end = True

    def __init__(self, inner: Engine, transforms: Sequence[Transform]) -> None:
        self._transforms = list(transforms)
        self._names = ", ".join(type(transform).__name__ for transform in transforms)
        super().__init__(inner, self._transformed(inner.layout))
        self.forwards = all(can_forward(transform) for transform in transforms)
        self._reader = OutputReader(self.layout, self._names)
        self._inner = Packer(inner.layout)
        self._actions = ActionChecker(inner.layout)
        self._is_sending = False
        self._given: TimeStep = {}
        self._reset_input: TensorDictBase = None

    def inner_inputs(
        self, inputs: TimeStep, step_mask: Tensor | None
    ) -> tuple[TimeStep, Tensor | None]:
        observed = {key: self.current[key] for key in self.layout.observed}
        data = self._reader.packer.pack(copied({**observed, **inputs}))
        waiting = self._waiting_rows(step_mask)
        for transform in reversed(self._transforms):
            data = transform.inv(data)
        self._restore(waiting)
        inner = self.inner
        given = self._inner.unpack(data)
        stepping = take_step_mask(inner.layout, given)
        if step_mask is not None:
            step_mask = step_mask.to(inner.layout.device)
            stepping = step_mask if stepping is None else stepping & step_mask
        # A transform that takes more steps, as a frame skip does, must leave frozen rows alone too.
        self._given = given if stepping is None or self.forwards else {**given, (STEP,): stepping}
        return self._actions.read(given, inner.current, stepping), stepping

    def remembered(self, inputs: TimeStep) -> TimeStep:
        """The whole input, as the inverse transforms have left it."""
        given, self._given = self._given, {}
        return given

    def send(self, inputs: TimeStep, step_mask: Tensor | None, chosen: list[int]) -> None:
        for transform in self._transforms:
            name = type(transform).__name__
            if learns_from_every_row(transform):
                raise InputError(
                    f"{name} would learn from the rows that are still waiting. With send, use "
                    "marl_envs.transforms.NormalizeObservation and NormalizeReward."
                )
            if not self.forwards and not can_forward(transform):
                raise InputError(
                    f"send can't take a step past {name}, which may need to see it before the "
                    "reset. Put that transform inside the workers; or, if it never steps the env "
                    "or cancels an ending, set `forwardable = True` on it."
                )
        with self._sending():
            super().send(inputs, step_mask, chosen)

    def receive(self, chosen: list[int]) -> Outcome:
        inputs, step_mask = self._sent.take(
            chosen
        )  # Other workers' steps will need them unchanged.
        with self._sending():
            return self._lifted(self.inner.receive(chosen), copied(inputs), step_mask)

    def stepped(self, after: TimeStep, inputs: TimeStep, step_mask: Tensor | None) -> TimeStep:
        layout, given = self.layout, self._inner.pack(inputs)
        lower = passed_down(self.inner.layout.tree, after)
        shown = {**after, **lower}
        # A recurrent policy leaves its new state under "next", where primers look for it.
        ahead = {key[1:]: value for key, value in inputs.items() if key[0] == NEXT}
        data = self._inner.pack(copied({**ahead, **shown}))
        waiting = self._waiting_rows(step_mask)
        for transform in self._transforms:
            data = internals.transform_step(transform, given, data)
        flags = {key: shown[key].to(layout.device) for key in self.inner.layout.flags}
        time_step = self._reader.after_step(data, inputs, flags)
        # Take out again what only came from the level above, which may have changed.
        for key in lower.keys() & layout.observed.keys():
            own, observations = after[key].to(layout.device), lower[key].to(layout.device)
            time_step[key] = torch.where(time_step[key] == observations, own, time_step[key])
        # A shifted reward would pay the dead.
        for key in layout.rewards:
            time_step[key] = paid(layout, key, time_step[key], self.current)
        self._restore(waiting)
        if step_mask is not None:
            time_step = with_frozen_rows(layout, time_step, self.current, step_mask)
        return time_step

    def reset_inner(self, masks: Masks | None, args: ResetArgs) -> TimeStep:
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
        given = self._reset_data(masks, args) if self.forwards else self._reset_input
        self._reset_input = None
        data = self._inner.pack(copied({key: first[key] for key in self.inner.layout.observed}))
        for transform in self._transforms:
            if isinstance(transform, CatFrames) and masks is not None:
                data = _restack(transform, given, data)
            else:
                data = internals.transform_reset(transform, given, data)
        return self._reader.after_reset(data, masks, self.current, args.data)

    def state(self) -> State:
        objects, settings = {"transforms": self._transforms}, {"transforms": self._names}
        return State({"current": self.current}, objects, settings, rows_are_independent=True)

    @contextmanager
    def _sending(self) -> Iterator[None]:
        self._is_sending = True
        try:
            yield
        finally:
            self._is_sending = False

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
            "did not step. Use marl_envs.transforms, which have AgentTransform and normalisers"
        )
        if self._is_sending:
            raise ContractError(f"{problem}; or put it inside the workers.")
        warnings.warn(f"{problem}.", stacklevel=2)

    def _reset_data(self, masks: Masks | None, args: ResetArgs) -> TensorDictBase:
        """What TorchRL would hand its transforms: state and masks."""
        known = args.data if masks is None else {**self.current, **args.data}
        given = {key: known[key] for key in self.layout.states if key in known}
        if masks is not None:
            given.update({(*path, RESET): x.contiguous() for path, x in masks.resolved().items()})
        return self._reader.packer.pack(copied(given))

    def _transformed(self, inner: Layout) -> Layout:
        inputs, outputs, device = specs.input_spec(inner), specs.output_spec(inner), inner.device
        for transform in self._transforms:
            resized = transform.transform_env_batch_size(inner.batch_size) != inner.batch_size
            if resized or internals.edits_transitions(transform):
                raise InputError(
                    f"{type(transform).__name__} reshapes the batch or the transition, which "
                    "marl_envs.TransformedEnv can't follow. Put it in a "
                    "torchrl.envs.TransformedEnv around this env."
                )
            if ROOT in inner.tree.levels:
                internals.settle_reset_key(transform)
            outputs = transform.transform_output_spec(outputs)
            inputs = transform.transform_input_spec(inputs)
            device = transform.transform_env_device(device)
        layout = specs.read_layout(inputs, outputs, inner.batch_size, device)
        needed = [key for top in inner.tree.tops for key in top.flags[:1]]
        needed += [k for x in inner.tree.below if x.spawns for k in (x.done, x.alive, x.spawning)]
        for key in needed:
            if key not in layout.observed:
                raise InputError(f"{self._names} must keep {show(key)}: resets depend on it.")
        added = layout.tree.levels.keys() - inner.tree.levels.keys()
        renamed = added if inner.rewards_after_death - layout.tree.levels.keys() else set()
        groups = {nested_key(path) for path in layout.nodes if path}
        return replace(
            layout,
            group_map=specs.default_group_map(layout)
            if inner.group_map.keys() - groups
            else inner.group_map,
            options=inner.options,
            whole_rows_only=inner.whole_rows_only | added,
            spawning=inner.spawning,
            rewards_after_death=inner.rewards_after_death | renamed,
            # Checked here too where the action passes unchanged, so that no worker has to refuse.
            bounded=frozenset(
                k for k in inner.bounded if layout.actions.get(k) == inner.actions[k]
            ),
            births_in_step=inner.births_in_step,
            can_freeze=inner.can_freeze,
            can_wait=inner.can_wait,
            rows_interact=inner.rows_interact,
        )


def _restack(stack: CatFrames, given: TensorDictBase, first: TensorDictBase) -> TensorDictBase:
    """`CatFrames` fails on a mask of several dimensions, so it resets all, and we undo the rest."""
    mask = given.get(stack.reset_key)
    saved = save_rows(list(stack.buffers()), first.batch_size)
    first = internals.transform_reset(stack, given.exclude(stack.reset_key), first)
    saved.restore_except(mask)
    return first


def _translated(masks: Masks, layout: Layout) -> Masks:
    known = layout.tree.levels
    return masks_of(
        layout.tree, {path: x.to(layout.device) for path, x in masks.given.items() if path in known}
    )
