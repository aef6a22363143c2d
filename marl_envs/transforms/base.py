"""The base of our transforms.

A transform only says what each of its values is at the start and after a step. The `Tracker`
applies the masks, so no transform can disturb an untouched row or a frozen one.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
import torchrl.envs
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import Composite, TensorSpec

from marl_envs.core.alignment import Mapped, may_be_set, worked_out
from marl_envs.core.engine import (
    Engine,
    ResetArgs,
    with_frozen_rows,
    with_keys,
    without_keys,
)
from marl_envs.core.errors import InputError
from marl_envs.core.keys import FAULTED, Key, TimeStep, show
from marl_envs.core.layout import Layout
from marl_envs.core.lazy import cached_property
from marl_envs.core.masks import Masks, birth_masks, finished_rows, passed_down, without_rows
from marl_envs.core.rules import and_not
from marl_envs.core.seeding import Seeding
from marl_envs.core.state import DeclaresState, NotState, Rows, State
from marl_envs.core.wrapper import Wrapper
from marl_envs.env import internals, specs
from marl_envs.env.base import Env
from marl_envs.env.from_torchrl import with_meanings_in
from marl_envs.env.inputs import take_reset_masks, take_step_mask
from marl_envs.env.outputs import OutputReader
from marl_envs.env.packing import Packer

Starts = Mapping[Key, Tensor | Mapped]


@dataclass(frozen=True)
class Slot:
    """One value that a transform writes. A name that starts with "_" keeps it private."""

    key: Key
    spec: TensorSpec
    source: Key = ()  # what it is made from; `key` itself if it replaces that
    restarts_with: Key | None = None  # a level, if not the nearest one
    is_input: bool = False  # the policy may give its next value
    start: Tensor | None = None  # its value in a new life, if that is constant and not zero

    @cached_property
    def zero(self) -> Tensor:
        zero: Tensor = self.spec.zero()
        return zero

    @cached_property
    def one(self) -> Tensor:
        return torch.ones_like(self.zero)


class Transform(DeclaresState, torchrl.envs.Transform):
    """Subclasses work on time steps, and return new tensors."""

    _reads_last_rewards = False  # whether the tracker must keep them through a reset of others

    def _slots(self, layout: Layout) -> list[Slot]:
        raise NotImplementedError

    def _first(self, tracker: Tracker, time_step: TimeStep, masks: Masks | None) -> Starts:
        """The values at the start of an episode or a life, for every row."""
        return tracker.starts

    def _next(self, tracker: Tracker, time_step: TimeStep) -> TimeStep:
        """The values after a step. The tracker has the previous ones, and the step's input."""
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"

    # TorchRL's interface. It serves in TorchRL's own TransformedEnv, and in the `parent` through
    # which a later TorchRL transform looks at the env inside it.

    def transform_output_spec(self, output_spec: Composite) -> Composite:
        tracker = Tracker(self, self._parent_layout(output_spec))
        output_spec = output_spec.clone()
        inner, layout = tracker.inner, tracker.layout
        roles = {"observation": layout.observations, "done": layout.flags, "reward": layout.rewards}
        for side, role in roles.items():
            written = {key: role[key] for key in tracker.shown if key in role}
            name = f"full_{side}_spec"
            if written and inner.agent_dims and side == "observation":
                output_spec[name] = specs.output_spec(layout)[name]
            elif written:
                output_spec[name].update(specs.nest(layout, written))
        return output_spec

    def transform_input_spec(self, input_spec: Composite) -> Composite:
        tracker = Tracker(self, self._parent_layout(self.parent.output_spec))
        inputs = {slot.key: slot.spec for slot in tracker.slots if slot.is_input}
        if inputs:
            input_spec = input_spec.clone()
            input_spec["full_state_spec"].update(specs.nest(tracker.layout, inputs))
        return input_spec

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        tracker = self._tracker_in_container()
        given = tracker.packer.unpack(tensordict)
        after = tracker.reader.after_step(next_tensordict, given)
        step_mask = take_step_mask(tracker.inner, given)
        # Our envs hold still the rows that the input shows as done.
        tops = tracker.inner.tree.tops
        if isinstance(tracker.base_env, Env) and all(top.done in given for top in tops):
            ended = finished_rows(tracker.inner.tree, given)
            step_mask = without_rows(step_mask, ended) if may_be_set(ended) else step_mask
        return tracker.write(tracker.stepped(after, given, step_mask), next_tensordict)

    def _reset(
        self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase
    ) -> TensorDictBase:
        tracker = self._tracker_in_container()
        masks = take_reset_masks(tracker.inner, tracker.packer.unpack(tensordict))
        if tracker.wrapper is not None:
            _ = tracker.wrapper.current  # This makes `before` whole.
        if masks is not None and not masks:
            shown = {**tracker.before, **tracker.last}.items()
            first = {key: x for key, x in shown if key not in tracker.layout.rewards}
            return tracker.write(first, tensordict_reset)
        masks = masks if tracker.before else None
        first = tracker.reader.after_reset(tensordict_reset, masks, tracker.before)
        return tracker.write(tracker.restarted(first, masks), tensordict_reset)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        raise InputError(
            f"{type(self).__name__} follows an env's steps; put it in a TransformedEnv."
        )

    def _parent_layout(self, output_spec: Composite) -> Layout:
        parent = self.parent
        layout = specs.read_layout(parent.input_spec, output_spec, parent.batch_size, parent.device)
        return with_meanings_in(parent, layout)

    def _tracker_in_container(self) -> Tracker:
        """The copies of this transform in a `parent` share its tracker, as they share the env."""
        tracker: Tracker | None = vars(self).get("_tracker")
        if tracker is None or tracker.base_env is not self.container.base_env:
            tracker = self._bind(self._parent_layout(self.parent.output_spec))
            tracker.sees_births = True  # In TorchRL's wrapper, every life starts within a step.
        return tracker

    def _bind(self, layout: Layout) -> Tracker:
        tracker = self.__dict__["_tracker"] = Tracker(self, layout, self.container.base_env)
        return tracker


class Tracker(NotState):
    """One transform's values for one env."""

    def __init__(self, transform: Transform, inner: Layout, base_env: Any = None) -> None:
        self.transform, self.inner, self.base_env = transform, inner, base_env
        self.slots = transform._slots(inner)
        self.shown = [slot.key for slot in self.slots if not str(slot.key[-1]).startswith("_")]
        self.layout = self._layout()
        self.made_with = ", ".join(map(show, self.shown))  # for snapshots
        self.may_end = any(key in inner.flags for key in self.shown)
        self.wrapper: Wrapper | None = None
        self.last: TimeStep = {}  # the transform's latest values
        self.before: TimeStep = {}  # the time step from inside that those were made from
        self.inputs: TimeStep = {}  # of the step under way
        self.step_mask: Tensor | None = None
        self.first_row = 0  # the env's place in the batch that it is part of
        self.first_life = 0
        self.sees_births = inner.births_in_step
        self._may_fault = (FAULTED,) in inner.observations
        self._all_shown = len(self.shown) == len(self.slots)
        self._restarts = {
            slot.key: slot.key if slot.restarts_with is None else slot.restarts_with
            for slot in self.slots
            if slot.key not in inner.rewards
        }

    @cached_property
    def zeros(self) -> TimeStep:
        return {slot.key: slot.zero for slot in self.slots}

    @cached_property
    def starts(self) -> TimeStep:
        return {x.key: self.zeros[x.key] if x.start is None else x.start for x in self.slots}

    @cached_property
    def packer(self) -> Packer:
        return Packer(self.layout)

    @cached_property
    def reader(self) -> OutputReader:
        return OutputReader(self.inner, "the env")

    def add_flags(self, slots: list[Slot]) -> None:
        """For a transform that has begun to end episodes."""
        self.last = {**{x.key: self.before[x.key] for x in slots}, **self.last}
        for slot in (slot for slot in slots if slot.key not in self.shown):
            self.slots.append(slot)
            self.shown.append(slot.key)
            self._restarts[slot.key] = slot.key
            self.zeros[slot.key] = self.starts[slot.key] = slot.zero
        self.may_end = True
        if self.wrapper is not None:
            self.wrapper.may_end = True

    def stepped(self, after: TimeStep, inputs: TimeStep, step_mask: Tensor | None) -> TimeStep:
        self.inputs, self.step_mask = inputs, step_mask
        faulted = self._may_fault and may_be_set(after[(FAULTED,)])
        if faulted:  # Nothing is learned or counted from a step that never happened.
            self.step_mask = without_rows(step_mask, after[(FAULTED,)])
        values = self.transform._next(self, after)
        if self.step_mask is not None:
            flags = {key: after[key] for key in self.inner.flags} if faulted else {}
            values = with_frozen_rows(self.layout, values, self.last, self.step_mask)
            values.update({key: values[key] | x for key, x in flags.items() if key in values})
        self.last = values
        if self.sees_births and self.before:
            born = birth_masks(self.inner.tree, self.before, after)
            if born:
                self.restarted(after, born)
                self.last = {**values, **self.last}
        return self._over(after)

    def restarted(self, first: TimeStep, masks: Masks | None) -> TimeStep:
        fresh, last = self.transform._first(self, first, masks), self.last
        self.last = values = {}
        for key, by in self._restarts.items():
            new = fresh[key]
            values[key] = worked_out(new) if masks is None else masks.blend(by, new, last[key])
        shown = self._over(first)
        if self.transform._reads_last_rewards and masks is not None:
            for key in last.keys() & self.inner.rewards.keys():
                values[key] = masks.blend(key, self.zeros[key], last[key])
        return shown

    def write(self, time_step: TimeStep, data: TensorDictBase) -> TensorDictBase:
        """Put this transform's values into a TensorDict of TorchRL's."""
        values = {key: time_step[key] for key in self.shown if key in time_step}
        if any(key in self.layout.flags for key in values):
            lower = passed_down(self.layout.tree, time_step)
            present = self.packer.unpack(data)
            values.update({key: value for key, value in lower.items() if key in present})
        return data.update(self.packer.pack({key: x.clone() for key, x in values.items()}))

    def _over(self, time_step: TimeStep) -> TimeStep:
        self.before, last = time_step, self.last
        if self._all_shown:
            return {**time_step, **last}
        return {**time_step, **{key: last[key] for key in self.shown if key in last}}

    def _layout(self) -> Layout:
        inner = self.inner
        observations, states, nodes = (
            dict(inner.observations),
            dict(inner.states),
            dict(inner.nodes),
        )
        for slot in self.slots:
            taken = (
                slot.key in observations or slot.key in inner.outputs or slot.key in inner.actions
            )
            if taken and slot.source != slot.key:
                raise InputError(
                    f"{type(self.transform).__name__} would overwrite {show(slot.key)}, which the "
                    "env or an earlier transform writes. Drop one, or choose another key."
                )
            for end in range(1, len(slot.key)):
                nodes.setdefault(slot.key[:end], nodes[slot.key[: end - 1]])
            if slot.key in self.shown and slot.key not in inner.flags | inner.rewards:
                observations[slot.key] = slot.spec
                if slot.is_input:
                    states[slot.key] = slot.spec
        rewards = {**inner.rewards, **{x.key: x.spec for x in self.slots if x.key in inner.rewards}}
        return replace(
            inner, observations=observations, rewards=rewards, states=states, nodes=nodes
        )


class OwnWrapper(Wrapper):
    """A run of our transforms as a layer."""

    def __init__(self, inner: Engine, transforms: Iterable[Transform]) -> None:
        self._trackers: list[Tracker] = []
        layout = inner.layout
        for transform in transforms:
            for hook in internals.replaced_hooks(transform, Transform):
                warnings.warn(
                    f"{type(transform).__name__} overrides {hook}, which marl_envs' transforms "
                    "don't call. Put that code in a further transform: a subclass of "
                    "AgentTransform with on_step, or of torchrl.envs.Transform.",
                    stacklevel=1,
                )
            self._trackers.append(transform._bind(layout))
            layout = self._trackers[-1].layout
        super().__init__(inner, layout)
        self.may_end = any(tracker.may_end for tracker in self._trackers)
        for tracker in self._trackers:
            tracker.wrapper = self
        written = {slot.key for tracker in self._trackers for slot in tracker.slots}
        self.spare = inner.spare - written

    @property
    def resets_apart(self) -> bool:  # type: ignore[override]
        return self.inner.resets_apart

    def let_go(self, keys: frozenset[Key]) -> frozenset[Key]:
        """A transform reads an observation only within the call that shows it."""
        if keys := super().let_go(keys):
            for tracker in self._trackers:
                tracker.before = without_keys(tracker.before, keys)
        return keys

    def fetch(self) -> TimeStep:
        shown = super().fetch()
        for tracker in self._trackers if shown else ():
            tracker.before = with_keys(tracker.before, self._away, shown)
        return shown

    def stepped(self, after: TimeStep, inputs: TimeStep, step_mask: Tensor | None) -> TimeStep:
        if self.skipped is not None:
            step_mask = without_rows(step_mask, self.skipped)
        for tracker in self._trackers:
            after = tracker.stepped(after, inputs, step_mask)
        if step_mask is not None and self.moves_waiting_rows:
            waiting = and_not(finished_rows(self.layout.tree, self.current), step_mask)
            after = with_frozen_rows(self.layout, after, self.current, ~waiting)
        return after

    def restarted(self, first: TimeStep, masks: Masks | None, args: ResetArgs) -> TimeStep:
        for tracker in self._trackers:
            first = tracker.restarted(first, masks)
        return self._still_waiting(first, masks)

    def seed(self, seeding: Seeding) -> None:
        for tracker in self._trackers if seeding.seed is None else ():
            tracker.first_row, tracker.first_life = seeding.first_row, seeding.first_life
        super().seed(seeding)

    def state(self) -> State:
        rows = {"current": self.current}
        for at, tracker in enumerate(self._trackers):
            rows.update({f"last {at}": tracker.last, f"before {at}": tracker.before})
        transforms = [tracker.transform for tracker in self._trackers]
        settings = {"transforms": ", ".join(map(repr, transforms))}
        for at, tracker in enumerate(self._trackers):
            settings[f"the keys of transform {at}"] = tracker.made_with
        return State(rows, {"transforms": transforms}, settings, rows_are_independent=True)

    def load_state(self, rows: Rows, objects: dict[str, Any]) -> None:
        super().load_state(rows, objects)
        for at, tracker in enumerate(self._trackers):
            tracker.last, tracker.before = rows[f"last {at}"], rows[f"before {at}"]
            if tracker.last and tracker.may_end:  # It may be from before a limit was set.
                flags = [slot for slot in tracker.slots if slot.key in self.layout.flags]
                tracker.add_flags(flags)
            tracker.first_life = 0  # The loaded ids count on by themselves.
