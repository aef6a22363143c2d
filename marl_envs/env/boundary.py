"""Where TensorDicts meet an engine: checks on the way in, copies on the way out."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from marl_envs.core.alignment import may_be_set
from marl_envs.core.engine import (
    NO_KEYS,
    Engine,
    Outcome,
    ResetArgs,
    warn_if_stuck,
    with_frozen_rows,
)
from marl_envs.core.errors import InputError
from marl_envs.core.internals import assert_later, is_open_tensordict, set_unchecked
from marl_envs.core.keys import NEXT, RESET, Key, TimeStep, nested_key
from marl_envs.core.masks import (
    Masks,
    automatic_masks,
    finished_rows,
    spawn_masks,
    with_endings,
    without_rows,
)
from marl_envs.core.rules import and_not
from marl_envs.core.validation import ActionChecker, conform
from marl_envs.env.guard import Guard
from marl_envs.env.inputs import (
    read_mask,
    read_options,
    take_reset_masks,
    take_step_mask,
    wait_for_actions,
)
from marl_envs.env.memory import cloner, copies_of
from marl_envs.env.modes import outside_inference
from marl_envs.env.packing import Packer
from marl_envs.env.recovery import mended_by
from marl_envs.env.row_notes import RowNotes
from marl_envs.env.storage import Destination


class Subset(NamedTuple):
    """Some of a batch: its `places` in dimension 0, or None if the batch has no dimension."""

    packer: Packer
    places: Tensor | None

    def take(self, value: Any) -> Any:
        """A copy of the part's rows of a tensor, a TensorDict or a list."""
        if self.places is None:
            return value.clone()
        if isinstance(value, Tensor):
            return value.index_select(0, self.places)
        return torch.stack([value[place].clone() for place in self.places.tolist()])


class Boundary(Guard):
    """The TensorDict side of one env."""

    has_undeclared = False  # whether a step may give entries that have no spec

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        layout = self.layout
        self.packer = Packer(layout, in_order=True)
        self.mailbox: Any = None  # for `send` and `recv`, from their first use
        self.notes = RowNotes()
        self.fault: Tensor | None = None  # if set, a bad action only makes this true
        self._clone = cloner(spec.shape for spec in layout.outputs.values())
        rest = (spec.shape for key, spec in layout.outputs.items() if key not in engine.spare)
        self._clone_rest = cloner(rest) if engine.spare else self._clone
        self.actions = ActionChecker(layout)
        self._observed = tuple(layout.observed)
        # Only TorchRL code reads back the observations in a step's input.
        unread = () if layout.foreign else layout.observed.keys() - layout.states.keys()
        self._unpack_step = Packer(layout, skip=unread).unpack
        tree = layout.tree
        self._spawning = [level for level in tree.below if level.spawns]
        self._input_flags = [key for top in tree.tops for key in top.flags]
        self._input_flags += [level.spawning for level in self._spawning]
        # Most envs have one flag for a whole row, which is quicker to read than a reduction.
        whole = [top.shape for top in tree.tops] == [tree.row_shape]
        self._row_done = tree.tops[0].done if whole else None
        self._cancelled: Tensor | None = None  # endings that a wrapper of TorchRL's has cleared
        # The last such flag that was read and found false. An engine never writes to one.
        self._none_ended: Tensor | None = None
        self._spent = {*layout.outputs, *((*path, RESET) for path in layout.nodes)}

    def tensordict(self, data: Any) -> TensorDictBase:
        """`data`, or a TensorDict made from a plain dict."""
        size = self.layout.batch_size
        if type(data) is TensorDict and data.batch_size == size:
            return data
        if not isinstance(data, TensorDictBase):
            if not isinstance(data, Mapping):
                raise InputError(f"The input must be a TensorDict; got {type(data).__name__}.")
            return TensorDict(dict(data))
        if data.batch_size != size[: data.ndim]:
            raise InputError(
                f"The input must have the env's batch size {tuple(size)}; got "
                f"{tuple(data.batch_size)}, with the keys {list(data.keys(True, True))}."
            )
        return data

    def writable(self, data: Any) -> TensorDictBase:
        """`tensordict`, for an input that is to get "next"."""
        if is_open_tensordict(data, self.layout.batch_size):
            return data
        data = self.tensordict(data)
        if data.is_locked:
            raise InputError('The input is locked, so it can\'t take "next". Pass its copy().')
        return data

    def step(self, data: TensorDictBase) -> TensorDictBase:
        """What goes under "next"."""
        current, given, step_mask = self._read_step(data)
        inputs, stepping = self.read_inputs(given, current, step_mask)
        return self.after(self._step_and_spawn(inputs, stepping, current), given)

    @outside_inference
    def step_into(self, data: TensorDictBase, out: Destination) -> None:
        current, given, step_mask = self._read_step(data)
        after = self._step_and_spawn(*self.read_inputs(given, current, step_mask), current)
        out.write(with_endings(self.layout.tree, after))

    def step_in_wrapper(self, data: TensorDictBase) -> TensorDictBase:
        """`step` beneath TorchRL's transforms, which may end rows, or step again with one input."""
        layout, tree = self.layout, self.layout.tree
        _, given, step_mask = self._read_step(data)
        current = self.engine.current
        ended, cancelled, self._cancelled = self.ended_rows(current), self._cancelled, None
        if ended is not None and cancelled is not None:
            ended = and_not(ended, cancelled)
        shown = {**current, **self._flags_in(data, self._input_flags)}
        outside = and_not(finished_rows(tree, shown), finished_rows(tree, current))
        if layout.can_freeze:
            ended = outside if ended is None else ended | outside
        inputs, stepping = self._without_ended(given, current, step_mask, ended)
        # A new life waits until the caller has seen the old one end.
        due = {x.spawning: current[x.spawning] & shown[x.spawning] for x in self._spawning}
        after = self._step_and_spawn(inputs, stepping, due)
        if (stepping is not None or not layout.can_freeze) and may_be_set(outside):
            after = with_frozen_rows(layout, after, shown, ~outside)
        return self.after(after, given)

    def note_outer_ending(self, after: TensorDictBase) -> None:
        """Let the rows go on whose ending a transform outside has cleared in `after`."""
        tree, current = self.layout.tree, self.engine.current
        if current:
            shown = {**current, **self._flags_in(after, [top.done for top in tree.tops])}
            self._cancelled = and_not(finished_rows(tree, current), finished_rows(tree, shown))
            warn_if_stuck(self.layout, self._cancelled)

    def step_flat(self, given: TimeStep, stepping: Tensor | None) -> TimeStep:
        """A step for a caller that resets what is due. It gets the engine's own tensors."""
        inputs, stepping = self.read_inputs(given, self._require_started("step"), stepping)
        self.left_by = None
        return self.run(self.engine.step, inputs, stepping)

    def ended_rows(self, current: TimeStep) -> Tensor | None:
        """The rows that wait for their reset; None if there are known to be none."""
        ended = (
            current[self._row_done] if self._row_done else finished_rows(self.layout.tree, current)
        )
        if ended is not self._none_ended:
            if may_be_set(ended):
                return ended
            self._none_ended = ended
        return None

    def some_ended(self, current: TimeStep) -> bool:
        if self._row_done:
            return self.ended_rows(current) is not None
        return any(may_be_set(current[top.done]) for top in self.layout.tree.tops)

    def read_inputs(
        self, given: TimeStep, current: TimeStep, step_mask: Tensor | None
    ) -> tuple[TimeStep, Tensor | None]:
        """The checked inputs, and the rows that step: `step_mask` itself unless some have ended.

        Only the outermost layer makes rows wait, so that a transform can still cancel an ending.
        """
        return self._without_ended(given, current, step_mask, self.ended_rows(current))

    def step_then_reset(
        self, inputs: TimeStep, stepping: Tensor | None, step_mask: Tensor | None
    ) -> Outcome:
        """The engine's `step_and_reset`, which also resets the rows of `step_mask` that waited."""
        engine = self.engine
        if stepping is step_mask:
            return engine.step_and_reset(inputs, stepping)
        after = engine.step(inputs, stepping)
        masks = automatic_masks(self.layout.tree, after, step_mask)
        return Outcome(after, engine.reset_in_step(masks) if masks else after, masks)

    @outside_inference
    def step_and_reset(
        self, data: TensorDictBase, out: Destination | None = None
    ) -> TensorDictBase:
        """Add "next" to `data`, or write it to `out`, and return the next input."""
        current, given, step_mask = self._read_step(data)
        inputs, stepping = self.read_inputs(given, current, step_mask)
        # Most steps have no ending to pass down, and most endings are gone after the reset.
        lasting = stepping is not None or self.layout.tree.has_middle
        after, first, masks = self._run(self.step_then_reset, inputs, stepping, step_mask)
        if ends := masks.ends_episodes():
            self.notes.note_reset(masks)
        may_be_done = lasting or ends
        engine, own = self.engine, NO_KEYS
        donated = engine.donates_next and stepping is None and first is not after
        if engine.spare and not lasting and first is not after:
            own = engine.let_go(engine.spare)
        if may_be_done:
            after = with_endings(self.layout.tree, after)
        elif self._row_done:
            self._none_ended = after[self._row_done]
        if out is not None:
            out.write(after)
        else:
            clone = self._clone_rest if own else self._clone
            values = list(after.values()) if donated else copies_of(after, after, own, clone)
            set_unchecked(data, NEXT, self.pack_next(tuple(after), values, given))
        return self.next_input(first, given, lasting, own=own)

    def reset(self, data: TensorDictBase | None, keep: bool, **kwargs: Any) -> TensorDictBase:
        """With `keep`, the result also has the input's other keys."""
        layout, engine = self.layout, self.engine
        self.require_open()
        given = {} if data is None else self.packer.unpack(data)
        masks = take_reset_masks(layout, given)
        takes_options = layout.options or layout.any_options
        options = read_options(layout, kwargs.pop("options", None) or {}) if takes_options else {}
        if kwargs and not layout.foreign:
            raise InputError(f"reset() of this env takes no {', '.join(map(repr, kwargs))}.")
        if masks is not None:
            masks = self._possible_now(masks)
            if masks is not None and not masks:
                return self.next_input(engine.current, given if keep else {})
        workers = self.workers
        mended = mended_by(workers, masks) if workers.pending or workers.failed else ()
        if options:
            self._set_options(options, None if masks is None else masks.rows())
        args = ResetArgs(given if layout.foreign else {}, kwargs)
        return self.next_input(self._reset(masks, args, mended), given if keep else {})

    def reset_for_slice(self, masks: Masks, args: ResetArgs) -> TimeStep:
        """A batch starts as a whole: at first, and after a failure that `masks` can't mend."""
        self.workers.require_idle("reset some of its envs")
        if self._interrupted and not self._interrupted.objection(self.workers, masks):
            self._possible_now(masks)
        own = masks if self.engine.current else None
        if own is None and self.failed and not masks.covers_everything():
            warnings.warn(
                "The batch's last call failed, so this reset starts all of its envs anew. For the "
                "others, go on from their current_input().",
                stacklevel=1,
            )
        return self._reset(own, args, mended_by(self.workers, own))

    def _reset(self, masks: Masks | None, args: ResetArgs, mended: Iterable[int]) -> TimeStep:
        first = self.run(self.engine.reset, masks, args)
        self.mark_healthy()
        self.notes.note_reset(masks)
        self.workers.failed.difference_update(mended)
        return first

    def current_input(self) -> TensorDictBase:
        return self.next_input(self._require_started("give its input"), {})

    def maybe_reset(self, data: TensorDictBase) -> TensorDictBase:
        """Reset what the flags in `data` call for."""
        given = self.packer.unpack(data)
        current = self._require_started("reset only some rows")
        flags = {key: current[key] for key in self.layout.tree.triggers.values()}
        for key in flags.keys() & given.keys():  # A kernel reads them by their address.
            form = flags[key].shape, torch.bool, self.layout.device
            flag = given[key].reshape(()).expand(form[0]) if given[key].numel() == 1 else given[key]
            flags[key] = conform(flag, key, form, InputError)
        masks = automatic_masks(self.layout.tree, flags)
        return self.apply_masks(masks, given) if masks else data

    def apply_masks(
        self, masks: Masks, given: TimeStep, may_be_done: bool = True
    ) -> TensorDictBase:
        """The next input, once `masks`, if there are any, have been reset."""
        time_step = self.run(self.engine.reset, masks) if masks else self.engine.current
        self.notes.note_reset(masks)
        return self.next_input(time_step, given, may_be_done)

    def set_options(self, options: Any, mask: Any) -> None:
        layout = self.layout
        self.require_open()
        values = read_options(layout, options)
        if mask is not None:
            mask = read_mask(mask, ("mask",), layout.tree.row_shape, layout.device)
        if values:
            self._set_options(values, mask)

    def _set_options(self, values: dict[str, Tensor], rows: Tensor | None) -> None:
        if rows is None:
            rows = ~self.layout.step_mask_spec.zero()
        self.engine.set_options(values, rows)

    def _read_step(self, data: TensorDictBase) -> tuple[TimeStep, TimeStep, Tensor | None]:
        """The current flags, the input's entries, and its `_step`."""
        flags, given = self._started_flags("step"), self._unpack_step(data)
        if not is_dynamo_compiling():
            wait_for_actions(self.layout, given)
        return flags, given, take_step_mask(self.layout, given)

    def _without_ended(
        self, given: TimeStep, current: TimeStep, step_mask: Tensor | None, ended: Tensor | None
    ) -> tuple[TimeStep, Tensor | None]:
        if self.fault is not None or is_dynamo_compiling():
            return self._unchecked(given, current, step_mask, ended), step_mask
        if ended is None:
            return self.actions.read(given, current, step_mask), step_mask
        stepping = without_rows(step_mask, ended)
        waiting = ended if step_mask is None else ended & step_mask
        if waiting.is_cpu:
            inputs, some_wait = self.actions.read(given, current, stepping), may_be_set(waiting)
        else:
            inputs, some_wait = self.actions.read_and_look(given, current, stepping, waiting)
        return inputs, stepping if some_wait else step_mask

    def _unchecked(
        self, given: TimeStep, current: TimeStep, step_mask: Tensor | None, ended: Tensor | None
    ) -> TimeStep:
        """In a graph nothing can be read, so the engine gets valid actions, and the error waits."""
        inputs, fault = self.actions.read_later(given, current, step_mask)
        if self.fault is not None:
            self.fault |= fault
            return inputs
        assert_later(~fault, "An action lies outside its spec. Step uncompiled to see which.")
        if ended is not None:
            assert_later(~ended.any(), "A compiled step needs ended rows reset: use maybe_reset.")
        return inputs

    def _step_and_spawn(self, inputs: TimeStep, stepping: Tensor | None, due: TimeStep) -> TimeStep:
        """A caller that never resets agents gets the lives that were `due` one step late."""
        self.left_by = None
        after = self.run(self.engine.step, inputs, stepping)
        late = spawn_masks(self.layout.tree, due, after, stepping) if self._spawning else None
        if not late:
            return after
        first = self.run(self.engine.reset_in_step, late)
        return {**after, **{key: first[key] for key in self._observed}}

    def _flags_in(self, data: TensorDictBase, keys: list[Key]) -> TimeStep:
        """Those of `keys` that no transform outside has renamed, dropped or reshaped."""
        specs, found = self.layout.observed, {key: data.get(nested_key(key), None) for key in keys}
        return {
            key: flag.to(self.layout.device)
            for key, flag in found.items()
            if flag is not None and (flag.shape, flag.dtype) == (specs[key].shape, torch.bool)
        }

    def after(
        self,
        time_step: TimeStep,
        given: TimeStep,
        may_be_done: bool = True,
        part: Subset | None = None,
    ) -> TensorDictBase:
        """What goes under "next"."""
        if may_be_done:
            time_step = with_endings(self.layout.tree, time_step)
        if part:
            values = list(map(part.take, time_step.values()))
        else:
            values = self._clone(tuple(time_step.values()))
        return self.pack_next(tuple(time_step), values, given, part)

    def pack_next(
        self, keys: tuple[Key, ...], values: list[Any], given: TimeStep, part: Subset | None = None
    ) -> TensorDictBase:
        """`values` become the caller's."""
        for key, value in given.items():
            if key[0] == NEXT and key[1:] not in keys:  # left there by a recurrent policy
                keys += (key[1:],)
                values.append(value)
        return (part or self).packer.pack_values(keys, values)

    def next_input(
        self,
        time_step: TimeStep,
        given: TimeStep,
        may_be_done: bool = True,
        part: Subset | None = None,
        own: frozenset[Key] = NO_KEYS,
    ) -> TensorDictBase:
        """The next input. The values at the keys that are the caller's `own` need no copy."""
        if may_be_done:
            time_step = with_endings(self.layout.tree, time_step)
        keys, self.left_by = self._observed, None
        if part:
            values = [part.take(time_step[key]) for key in keys]
        else:
            values = copies_of(keys, time_step, own, self._clone_rest if own else self._clone)
        for key in filter(self.is_handed_on, given):
            keys += (key,)
            values.append(given[key])
        return (part or self).packer.pack_values(keys, values)

    def is_handed_on(self, key: Key) -> bool:
        """Whether an input's entry goes on to the next input."""
        return key not in self._spent and key[0] != NEXT
