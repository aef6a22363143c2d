"""Reads what TorchRL code returned: checked against the specs, copied, with complete flags."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from marl_envs.core import rules
from marl_envs.core.alignment import align, pick
from marl_envs.core.errors import ContractError
from marl_envs.core.keys import NEXT, RESET, STEP, Key, TimeStep, show
from marl_envs.core.layout import Layout, zeros
from marl_envs.core.masks import Level, Masks, complete_flags, keep_cancelled
from marl_envs.core.validation import conform, form_of
from marl_envs.env.packing import Packer, copied
from marl_envs.env.specs import top_signals


class OutputReader:
    """The entries in `renewed` change with any reset in their simulation, even of one agent."""

    def __init__(self, layout: Layout, source: str, renewed: Collection[Key] = ()) -> None:
        self.packer = Packer(layout, in_order=True)
        self._layout, self._renewed = layout, renewed
        self._source = f"In what {source} returned, "
        self._blank = zeros({**layout.states, **layout.flags})
        self._forms = {key: form_of(spec, layout.device) for key, spec in layout.outputs.items()}
        self._signals = [key for key in top_signals(layout) if key[:-1] in layout.tree.levels]
        self._undeclared: TimeStep = {}  # what the last reset returned with no spec

    def after_step(
        self, data: TensorDictBase, given: TimeStep, untransformed: TimeStep | None = None
    ) -> TimeStep:
        """A step's result. State that it leaves out comes from the step's input, `given`."""
        time_step = self._read(data, untransformed)
        for key in self._layout.outputs:
            if key not in time_step:
                source = (NEXT, *key) if (NEXT, *key) in given else key
                if source not in given or (source == key and key not in self._layout.states):
                    raise self._missing(key)
                time_step[key] = given[source].clone()
        return {key: time_step[key] for key in self._layout.outputs} | time_step  # a reset's order

    def after_reset(
        self,
        data: TensorDictBase,
        masks: Masks | None,
        old: TimeStep,
        given: TimeStep | None = None,
    ) -> TimeStep:
        """A reset's result within `masks`, and `old` outside them, whatever the code put there."""
        fresh, time_step = self._read(data, None), {}
        touched = self._touched_rows(masks) if masks and self._renewed else None
        for key, spec in self._layout.observed.items():
            mask = None if masks is None else masks.over(key, spec.shape)
            if touched is not None and key in self._renewed:
                mask = align(touched, spec.shape)
            if masks is not None and mask is None:
                time_step[key] = old[key]
                continue
            if key not in fresh:
                if key not in self._layout.states:
                    raise self._missing(key)
                kept = self._blank[key] if masks is None else old[key]  # as TorchRL hands it on
                fresh[key] = (given or {}).get(key, kept).clone()
            time_step[key] = fresh[key] if mask is None else pick(mask, fresh[key], old[key])
        self._undeclared = {
            key: value if masks is None else self._blended(key, value, masks, old)
            for key, value in fresh.items()
            if key not in self._forms
        }
        return {**time_step, **self._undeclared}

    def _touched_rows(self, masks: Masks) -> Tensor:
        rows, agents = masks.rows(), self._layout.agents_as_rows
        if agents > 1:
            return rows.reshape(-1, agents).any(1).repeat_interleave(agents).view(rows.shape)
        return rows

    def _blended(self, key: Key, fresh: Any, masks: Masks, old: TimeStep) -> Any:
        """An entry with no spec. Rows that are not reset keep their value, or else get zeros."""
        kept = old.get(key, self._undeclared.get(key))
        if isinstance(fresh, Tensor):
            form = fresh.shape, fresh.dtype
            if not isinstance(kept, Tensor) or (kept.shape, kept.dtype) != form:
                kept = torch.zeros_like(fresh)
        elif kept is None or kept.shape != fresh.shape:
            return fresh
        return masks.blend(key, fresh, kept)

    def _read(self, data: TensorDictBase, untransformed: TimeStep | None) -> TimeStep:
        if not isinstance(data, TensorDictBase):
            raise ContractError(f"{self._source}expected a TensorDict; got {type(data).__name__}.")
        layout = self._layout
        time_step = {}
        for key, value in self.packer.unpack(data).items():
            if key in self._forms and isinstance(value, Tensor):
                value = conform(value, key, self._forms[key], ContractError, self._source)
            elif key in self._forms and value.device != layout.device:  # text, or another object
                value = value.to(layout.device)
            elif key[0] == NEXT or key[-1] in (RESET, STEP) or key in layout.actions:
                continue
            time_step[key] = value
        time_step = copied(time_step)
        for level in layout.tree.levels.values():
            if untransformed is not None:
                for key in level.causes:  # A transform that drops one doesn't change the cause.
                    if key not in time_step and key in untransformed:
                        time_step[key] = untransformed[key]
                keep_cancelled(level, untransformed, time_step)
            done, terminated, truncated = level.flags
            # As in TorchRL, a root's "done" has the last word.
            signals = self._signals if level.path or done not in time_step else ()
            time_step[done], time_step[terminated], time_step[truncated] = complete_flags(
                time_step.get(done),
                time_step.get(terminated),
                time_step.get(truncated),
                self._blank[done],
            )
            for key in signals:
                if key[:-1] == level.path:
                    _end_at(level, time_step.setdefault(key, self._blank[done]), time_step)
            if level.has_alive and level.alive in time_step:
                time_step[level.alive] = rules.lives_on(time_step[level.alive], time_step[done])
        return time_step

    def _missing(self, key: Key) -> ContractError:
        return ContractError(
            f"{self._source}{show(key)} is missing. Return it, or drop it from the specs."
        )


def _end_at(level: Level, signal: Tensor, time_step: TimeStep) -> None:
    """A done key of another name ends the episode. With no other cause, it is a truncation."""
    done, terminated, truncated = level.flags
    time_step[truncated] = time_step[truncated] | rules.implied_truncated(
        signal, time_step[terminated]
    )
    time_step[done] = rules.is_done(time_step[terminated], time_step[truncated])
