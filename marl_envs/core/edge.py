"""Where TensorDicts meet an engine: checks on the way in, copies on the way out."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from marl_envs.core.actions import ActionChecker
from marl_envs.core.engine import Engine, ResetArgs
from marl_envs.core.errors import CallOrderError, InputError, WorkerError
from marl_envs.core.internals import set_unchecked
from marl_envs.core.keys import NEXT, RESET, Frame
from marl_envs.core.masks import Masks, automatic_masks, passed_down, spawn_masks
from marl_envs.core.packing import Packer, cloner
from marl_envs.core.pending import Workers
from marl_envs.core.requests import read_mask, read_options, take_reset_masks, take_step_mask

Result = TypeVar("Result")


class Part(NamedTuple):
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


class Edge:
    """The TensorDict side of one env."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.layout = layout = engine.layout
        self.packer = Packer(layout)
        self.workers = engine.workers or Workers(1)
        self.mailbox: Any = None  # for `send` and `recv`, from their first use
        self.closed = self.failed = False
        self._why_not = _NOT_RESET
        self._unfinished: tuple[Callable[..., Any], tuple[Any, ...], Frame, Any] | None = None
        self._clone = cloner(spec.shape for spec in layout.outputs.values())
        self.actions = ActionChecker(layout)
        self._observed = tuple(layout.observed)
        self._observed_of = itemgetter(*self._observed)
        # Only TorchRL code reads back the observations in a step's input.
        unread = () if layout.foreign else layout.observed.keys() - layout.states.keys()
        self._unpack_step = Packer(layout, skip=unread).unpack
        self._spawns = any(level.spawns for level in layout.tree.below)
        # What an input doesn't hand on to the next input.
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

    def step(self, data: TensorDictBase) -> TensorDictBase:
        """What goes under "next"."""
        given, inputs, active = self._read_step(data)
        due = self.engine.current
        after = self.run(self.engine.step, inputs, active)
        # A caller that never resets agents gets their new lives one step late.
        late = spawn_masks(self.layout.tree, due, after, active) if self._spawns else None
        if late is not None:
            first = self.run(self.engine.reset, late)
            after = {**after, **{key: first[key] for key in self._observed}}
        return self.after(after, given)

    def step_frames(self, given: Frame, active: Tensor | None) -> Frame:
        """A step for a caller that resets what is due. It gets the engine's own tensors."""
        inputs = self.actions.read(given, self._require_started("step"), active)
        return self.run(self.engine.step, inputs, active)

    def step_and_reset(self, data: TensorDictBase) -> TensorDictBase:
        """Add "next" to `data`, and return the next input."""
        given, inputs, active = self._read_step(data)
        after, first, masks = self.run(self.engine.step_and_reset, inputs, active)
        # Most steps have no ending to pass down, and most endings are gone after the reset.
        lasting = active is not None or self.layout.tree.has_middle
        ended = masks is not None and masks.ends_episodes()
        disposable = () if after is first else self.engine.disposable
        spare = {key: after[key] for key in disposable if after[key] is not first[key]}
        set_unchecked(data, NEXT, self.after(after, given, lasting or ended, spare))
        return self.following(first, given, may_be_done=lasting)

    def reset(self, data: TensorDictBase | None, keep: bool, **kwargs: Any) -> TensorDictBase:
        """With `keep`, the result also has the input's other keys."""
        layout, engine = self.layout, self.engine
        self.require_open()
        given = {} if data is None else self.packer.unpack(data)
        masked, masks = take_reset_masks(layout, given)
        options = read_options(layout, kwargs.pop("options", None) or {}) if layout.options else {}
        if kwargs and not layout.foreign:
            raise InputError(f"reset() of this env takes no {', '.join(map(repr, kwargs))}.")
        if masks is not None and self._unfinished is not None:
            self._finish_step(masks)
        workers = self.workers
        if masked and (workers.pending or not engine.current):
            if masks is not None and masks.covers_everything():
                masked, masks = False, None
            else:
                self.require_reset("reset only some rows")
                if engine.workers is None:
                    workers.require_idle("reset only some rows")
        if masked and masks is None:
            return self.following(engine.current, given if keep else {})
        mended = workers.before_reset(masks) if workers.pending or workers.failed else ()
        if options:
            self._set_options(options, None if masks is None else masks.rows())
        args = ResetArgs(given if layout.foreign else {}, kwargs)
        first = self.run(engine.reset, masks, args)
        self.mark_sound()
        workers.failed.difference_update(mended)
        return self.following(first, given if keep else {})

    def current_input(self) -> TensorDictBase:
        return self.following(self._require_started("give its input"), {})

    def mark_sound(self) -> None:
        self.failed, self._unfinished, self._why_not = False, None, _NOT_RESET

    def mark_played_out(self) -> None:
        """Whoever was stepping the env before now holds an input that is out of date."""
        self.engine.current, self._why_not = {}, _PLAYED_OUT

    def require_consistent(self, action: str) -> None:
        self.require_open()
        if self.failed:
            raise CallOrderError(self._why_not.format(action))
        self.workers.require_idle(action)
        self.workers.require_sound(action)

    def maybe_reset(self, data: TensorDictBase) -> TensorDictBase:
        """Reset what the flags in `data` call for."""
        given = self.packer.unpack(data)
        current = self._require_started("reset only some rows")
        flags = {key: given.get(key, current[key]) for key in self.layout.tree.triggers.values()}
        masks = automatic_masks(self.layout.tree, flags)
        return data if masks is None else self.apply_masks(masks, given)

    def apply_masks(
        self, masks: Masks | None, given: Frame, may_be_done: bool = True
    ) -> TensorDictBase:
        """The next input, once `masks`, if there are any, have been reset."""
        frame = self.engine.current if masks is None else self.run(self.engine.reset, masks)
        return self.following(frame, given, may_be_done)

    def set_options(self, options: Any, mask: Any) -> None:
        layout = self.layout
        self.require_open()
        values = read_options(layout, options)
        if mask is not None:
            mask = read_mask(mask, ("mask",), layout.tree.row_shape, layout.device)
        if values:
            self._set_options(values, mask)

    def require_open(self) -> None:
        if self.closed:
            raise CallOrderError("The env is closed. Make a new one.")

    def _set_options(self, values: dict[str, Tensor], rows: Tensor | None) -> None:
        if rows is None:
            rows = next(iter(values.values())).new_ones(self.layout.tree.row_shape).bool()
        self.engine.set_options(values, rows)

    def require_reset(self, action: str) -> Frame:
        if self.closed or not self.engine.current:
            self.require_open()
            raise CallOrderError(self._why_not.format(action))
        return self.engine.current

    def _require_started(self, action: str) -> Frame:
        """The current frame, with no step under way."""
        current, workers = self.require_reset(action), self.workers
        if workers.pending or workers.failed:
            workers.require_idle(action)
            workers.require_sound(action)
        return current

    def _read_step(self, data: TensorDictBase) -> tuple[Frame, Frame, Tensor | None]:
        current = self._require_started("step")
        given = self._unpack_step(data)
        active = take_step_mask(self.layout, given)
        return given, self.actions.read(given, current, active), active

    def run(self, call: Callable[..., Result], *args: Any) -> Result:
        before = self.engine.current
        try:
            return call(*args)
        except InputError:
            raise
        except BaseException as error:
            # Some rows or layers may have moved and others not.
            self.engine.current, self.failed, self._unfinished = {}, True, None
            if isinstance(error, WorkerError) and error._failed_share:
                self._unfinished = call, args, before, error._failed_share
            raise

    def _finish_step(self, masks: Masks) -> None:
        """Take the healthy rows through the step in which a worker raised, transforms and all."""
        assert self._unfinished is not None
        call, args, before, failed = self._unfinished
        covered = masks.whole_rows().flatten()
        if not covered[int(failed[0] * len(covered)) : int(failed[1] * len(covered))].all():
            raise CallOrderError("Reset all the rows of the worker that failed, or every row.")
        self.engine.current, self._unfinished = before, None
        self.run(call, *args)

    def after(
        self,
        frame: Frame,
        given: Frame,
        may_be_done: bool = True,
        spare: Frame | None = None,
        part: Part | None = None,
    ) -> TensorDictBase:
        """What goes under "next". The tensors in `spare` are handed to the caller as they are."""
        if may_be_done:
            frame = {**frame, **passed_down(self.layout.tree, frame)}
        if part:
            values = list(map(part.take, frame.values()))
        elif spare:
            copies = iter(self._clone(tuple(x for key, x in frame.items() if key not in spare)))
            values = [spare[key] if key in spare else next(copies) for key in frame]
        else:
            values = self._clone(tuple(frame.values()))
        keys = tuple(frame)
        for key, value in given.items():
            if key[0] == NEXT and key[1:] not in frame:  # left there by a recurrent policy
                keys += (key[1:],)
                values.append(value)
        return (part or self).packer.pack_values(keys, values)

    def following(
        self, frame: Frame, given: Frame, may_be_done: bool = True, part: Part | None = None
    ) -> TensorDictBase:
        """The next input."""
        if may_be_done:
            frame = {**frame, **passed_down(self.layout.tree, frame)}
        keys, observed = self._observed, self._observed_of(frame)
        values = list(map(part.take, observed)) if part else self._clone(observed)
        for key, value in given.items():
            if key not in self._spent and key[0] != NEXT:
                keys += (key,)
                values.append(value)
        return (part or self).packer.pack_values(keys, values)


_NOT_RESET = "Can't {}: the env has not been reset, or its last call failed. Call env.reset()."
_PLAYED_OUT = (
    "Can't {}: the env has been used to collect or evaluate whole episodes. Call env.reset(), or "
    "give a collector an env of its own."
)
