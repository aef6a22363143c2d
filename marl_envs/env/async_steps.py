"""The TensorDict side of `send` and `recv`, which deal in some workers' rows of the batch."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.data import NonTensor

from marl_envs.core.alignment import may_be_set
from marl_envs.core.engine import Engine, Outcome, rows_that_differ, with_frozen_rows
from marl_envs.core.errors import CallOrderError, InputError
from marl_envs.core.internals import put_rows, set_unchecked
from marl_envs.core.keys import NEXT, STEP, Key, TimeStep, show, whole_number
from marl_envs.core.masks import automatic_masks, without_rows
from marl_envs.core.validation import BadAction, conform
from marl_envs.env.boundary import Boundary, Subset
from marl_envs.env.inputs import read_mask
from marl_envs.env.packing import Packer


class Mailbox:
    """Keeps each pending step's input, which comes back as a part of its transition."""

    def __init__(self, boundary: Boundary) -> None:
        self._layout = layout = boundary.layout
        self._workers = boundary.workers
        count, size = boundary.workers.count, layout.batch_size
        self._places = np.arange(size[0] if size else 1).reshape(count, -1)  # in dimension 0
        self._rows = np.arange(size.numel()).reshape(count, -1)
        self._packers = {count: boundary.packer}
        inputs = {**layout.actions, **layout.optional_inputs}
        self._read = {key: spec for key, spec in inputs.items() if not isinstance(spec, NonTensor)}
        self._unread = layout.outputs.keys() - layout.states
        self._kept: dict[Key, Any] = {}  # whole tensors, and lists of rows for other values
        self._forms: dict[Key, Any] = {}
        self._step_mask = layout.step_mask_spec.zero()
        self._masked: dict[int, bool] = {}  # whether a worker's input had a `_step`
        self._waiting: dict[int, Tensor] = {}  # by worker: the rows that had ended when it was sent
        self._outcome: Outcome | None = None  # of an env with no workers, which steps at once
        self._token = object()
        self._latest: tuple[Any, Tensor | None] = None, None  # the last next input, and its places

    @classmethod
    def of(cls, boundary: Boundary) -> Mailbox:
        if boundary.mailbox is None:
            boundary.mailbox = cls(boundary)
        mailbox: Mailbox = boundary.mailbox
        return mailbox

    def send(self, boundary: Boundary, data: Any, rows: Any, workers: Any) -> None:
        current = boundary.require_reset("send")
        chosen = self._chosen(rows, workers)
        if twice := sorted(set(chosen).intersection(self._workers.pending)):
            raise CallOrderError(
                f"Workers {twice} were sent a step that has not been received. Call env.recv(), "
                "and send to the rows that it returns."
            )
        self._require_ours()
        self._workers.require_healthy("send", chosen)
        part = self._part(chosen)
        alone = isinstance(workers, Integral) and isinstance(data, TensorDictBase)
        if alone and data.ndim == len(self._layout.batch_size) - 1:  # as in td[worker]
            data = data.unsqueeze(0)
        given = self._checked(data, part, len(chosen))
        step_mask = given.pop((STEP,), None)
        whole = self._keep(given, part)
        active = self._workers.rows(self._layout, chosen)
        if step_mask is not None:
            self._step_mask = self._step_mask.clone()
            self._put(self._step_mask, part, step_mask)
            if may_be_set(~step_mask):
                active = self._step_mask if active is None else active & self._step_mask
        try:
            inputs, stepping = boundary.read_inputs(whole, current, active)
        except BadAction as error:
            if chosen != list(range(self._workers.count)):
                raise InputError(f"{error} The index is into the whole batch.") from None
            raise
        if boundary.engine.workers is None:
            self._outcome = boundary.run(boundary.step_then_reset, inputs, stepping, active)
        else:
            boundary.run(boundary.engine.send, inputs, self._moving(stepping, active), chosen)
            for worker in chosen if self._waiting else ():
                self._waiting.pop(worker, None)
            if stepping is not None and stepping is not active:
                self._waiting.update(dict.fromkeys(chosen, without_rows(active, stepping)))
        self._workers.pending += chosen
        self._workers.sender = self._token
        self._masked.update(dict.fromkeys(chosen, step_mask is not None))

    def recv(self, boundary: Boundary, count: Any) -> tuple[TensorDictBase, TensorDictBase, Tensor]:
        boundary.require_reset("receive")
        pending = self._workers.pending
        least = 1 if count is None else whole_number("num_workers", count, 1)
        if len(pending) < least:
            raise CallOrderError(
                f"Can't receive from {least} worker(s): {len(pending) or 'none'} of the env's "
                f"{self._workers.count} have a step pending. Call env.send() first."
            )
        self._require_ours()
        self._require_unmoved(boundary.engine)
        chosen = sorted(self._workers.ready(least)[:count])
        after, first, masks = self._outcome or boundary.run(self._receive, boundary.engine, chosen)
        pending[:] = [worker for worker in pending if worker not in chosen]
        part, masked = self._part(chosen), [self._masked.pop(worker) for worker in chosen]
        given = {key: part.take(value) for key, value in self._kept.items()}
        lasting = any(masked) or self._layout.tree.has_middle
        ended = masks.ends_episodes()
        handed_on = {k: part.take(x) for k, x in self._kept.items() if boundary.is_handed_on(k)}
        next_input = boundary.next_input(first, handed_on, lasting, part)
        self._latest = next_input, part.places
        inputs = {key: value for key, value in given.items() if key[0] != NEXT}
        if any(masked):
            unmasked = [worker for worker, own in zip(chosen, masked, strict=True) if not own]
            others = self._workers.rows(self._layout, unmasked)
            inputs[(STEP,)] = part.take(self._step_mask | others)
        transition = part.packer.pack(inputs)
        set_unchecked(transition, NEXT, boundary.after(after, given, lasting or ended, part=part))
        rows = torch.from_numpy(self._rows[chosen].reshape(next_input.batch_size))
        return transition, next_input, rows

    def places_of(self, data: Any) -> tuple[Tensor, bool] | None:
        """For `data` of only some workers: places in dimension 0, and whether they are its own."""
        size, whole = getattr(data, "batch_size", ()), self._layout.batch_size
        if not size or size[1:] != whole[1:] or not 0 < size[0] < whole[0]:
            return None
        latest, places = self._latest
        if data is latest and places is not None:
            return places.cpu(), True
        return None if size[0] % self._places.shape[1] else (torch.arange(size[0]), False)

    def _moving(self, stepping: Tensor | None, active: Tensor | None) -> Tensor | None:
        """Where rows can't be frozen, those that have ended move on, and `recv` hides that."""
        if stepping is None or stepping is active or self._layout.can_freeze:
            return stepping
        if not (agents := self._layout.agents_as_rows):
            return active
        # A simulation whose agents all wait can be frozen as a whole.
        some = stepping.reshape(-1, agents).any(1).repeat_interleave(agents).view(stepping.shape)
        return some if active is None else some & active

    def _receive(self, engine: Engine, chosen: list[int]) -> Outcome:
        """The engine's `receive`, and the reset of the rows that had ended before the step."""
        layout, before = self._layout, engine.current
        after, first, masks = outcome = engine.receive(chosen)
        waited = None
        for worker in self._waiting.keys() & chosen:
            mask, rows = self._waiting.pop(worker), self._workers.rows(layout, [worker])
            mask = mask if rows is None else mask & rows
            waited = mask if waited is None else waited | mask
        if waited is None:
            return outcome
        after = with_frozen_rows(layout, after, before, ~waited)
        if left := automatic_masks(layout.tree, after, waited).without(masks):
            first, masks = engine.reset(left), left.joined(masks)
        return Outcome(after, first, masks)

    def _require_ours(self) -> None:
        if self._workers.pending and self._workers.sender is not self._token:
            raise CallOrderError(
                "The pending steps were sent through a wrapper of this env, or to the env inside "
                "it. Call send and recv on the outermost env."
            )

    def _require_unmoved(self, engine: Engine) -> None:
        """A slice of a batch steps at once, and the batch may move its rows before `recv`."""
        if self._outcome is None or (now := engine.current) is self._outcome.first:
            return
        # Others' steps pay these rows nothing, which is no move.
        state = {key: x for key, x in now.items() if key not in self._layout.no_rewards}
        if rows_that_differ(state, self._outcome.first, self._rows.size).any():
            self._workers.pending.clear()
            raise CallOrderError(
                "The pending step is dropped, since its rows have been stepped or reset through "
                "another env. Send again, from env.current_input()."
            )

    def _chosen(self, rows: Any, workers: Any) -> list[int]:
        count = self._workers.count
        if rows is not None and workers is not None:
            raise InputError("Give send either rows or workers, and not both.")
        if rows is None and workers is None:
            return list(range(count))
        given = workers if rows is None else rows
        index = np.asarray(given.cpu() if isinstance(given, Tensor) else given).reshape(-1)
        each = 1 if rows is None else self._rows.shape[1]
        if index.dtype.kind in "iu" and index.size and not index.size % each:
            chosen: list[int] = (index[::each] // each).tolist()
            distinct = len(set(chosen)) == len(chosen) and 0 <= min(chosen) <= max(chosen) < count
            if distinct and (rows is None or (self._rows[chosen].reshape(-1) == index).all()):
                return chosen
        if rows is None:
            raise InputError(f"workers must be distinct, from 0 to {count - 1}; got {given!r}.")
        raise InputError(
            f"rows must be flat indices of whole workers, {each} each, as recv returns them; got "
            f"{given!r}. To name the workers themselves, pass workers=."
        )

    def _part(self, chosen: list[int]) -> Subset:
        layout, count = self._layout, len(chosen)
        if count not in self._packers:
            lead = count * self._places.shape[1]
            nodes = {path: torch.Size((lead, *size[1:])) for path, size in layout.nodes.items()}
            self._packers[count] = Packer(
                replace(layout, batch_size=nodes[()], nodes=nodes), in_order=True
            )
        if not layout.batch_size:
            return Subset(self._packers[count], None)
        places = torch.from_numpy(self._places[chosen].reshape(-1))
        return Subset(self._packers[count], places.to(layout.device))

    def _checked(self, data: Any, part: Subset, workers: int) -> TimeStep:
        """The entries of `data`, with those that the env reads in the form of their specs."""
        whole, device = self._layout.batch_size, self._layout.device
        lead = () if part.places is None else (len(part.places),)
        size = torch.Size((*lead, *whole[1:]))
        if not isinstance(data, Mapping | TensorDictBase):
            raise InputError(f"The input must be a TensorDict; got {type(data).__name__}.")
        data = data if isinstance(data, TensorDictBase) else TensorDict(dict(data))
        if data.batch_size != size[: data.ndim]:
            raise InputError(
                f"For {workers} of {self._workers.count} workers, the input must have the batch "
                f"size {tuple(size)}; got {tuple(data.batch_size)}. Pass the rows that recv "
                "returned with it, or take the workers' part of a whole batch: td[workers]."
            )
        given = part.packer.unpack(data)
        for key, value in given.items():
            if key in self._read:
                spec = self._read[key]
                form = torch.Size((*lead, *spec.shape[len(lead) :])), spec.dtype, device
                given[key] = conform(value, key, form, InputError)
            elif key == (STEP,):
                given[key] = read_mask(value, key, torch.Size((*size, 1)), device)
            elif value.shape[: len(lead)] != lead:
                raise InputError(f"{show(key)} must have a row for each of {tuple(size)}.")
            elif value.requires_grad or value.device not in (device, None):
                given[key] = value.detach().to(device)
        return given

    def _keep(self, given: TimeStep, part: Subset) -> TimeStep:
        """Store `given` among the other workers' inputs. Returns what the env reads of them all."""
        kept, length = self._kept, self._places.size
        if (forms := _forms(given)) != self._forms:
            if self._workers.pending:
                differing = {key for key, _ in forms.items() ^ self._forms.items()}
                raise InputError(
                    "This input differs from those of the pending steps in "
                    f"{', '.join(sorted(map(show, differing)))}, so recv could not join them. "
                    "Give every input the same entries, or receive the pending steps first."
                )
            self._forms = forms
            # Until its own comes, a worker's place holds a copy of another's input.
            self._kept = kept = {
                key: [value[0]] * length
                if not isinstance(value, Tensor)
                else value[:1].expand(length, *value.shape[1:]).clone()
                for key, value in (given.items() if part.places is not None else ())
            }
        for key, value in given.items():
            if part.places is None:
                kept[key] = value.clone()
            else:
                self._put(kept[key], part, value)
        wanted = kept if self._layout.foreign else kept.keys() - self._unread
        return {
            key: torch.stack(kept[key]) if isinstance(kept[key], list) else kept[key]
            for key in wanted
        }

    @staticmethod
    def _put(target: Any, part: Subset, value: Any) -> None:
        if part.places is None:
            target.copy_(value)
        elif isinstance(target, Tensor):
            put_rows(target, part.places, value)
        else:
            for place, row in zip(part.places.tolist(), value.clone().unbind(0), strict=True):
                target[place] = row


def _forms(values: dict[Key, Any]) -> dict[Key, Any]:
    return {
        key: (value.dtype, value.shape[1:]) if isinstance(value, Tensor) else None
        for key, value in values.items()
    }
