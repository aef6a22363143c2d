"""Reads the dicts that an author's hooks return."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from marl_envs.core.errors import ContractError, suggest
from marl_envs.core.keys import (
    DONE,
    INFO,
    OBSERVATION,
    REWARD,
    STATE,
    Key,
    TimeStep,
    is_under,
    nested_key,
    show,
)
from marl_envs.core.layout import Specs
from marl_envs.core.validation import Form, conform, form_of

_WIDE = torch.float64, torch.int64, torch.int32  # They hold numbers that a float32 would round.


@dataclass(slots=True)
class _Entry:
    key: Key
    form: Form | None = None
    parts: dict[Any, _Entry] = field(default_factory=dict)


class HookReader:
    """Flattens one hook's result, and holds each value to its spec.

    `hooks` has, for each key that any hook returns, that hook's name.
    """

    def __init__(
        self, hook: str, specs: Specs, groups: set[Key], device: torch.device, hooks: dict[Key, str]
    ) -> None:
        self._hooks = hooks
        self._source = f"In what {hook} returned, "
        self._root = _Entry(())
        self._known = list(specs)
        for key, spec in specs.items():
            # An author gives unlike agents as `{"observation": [one, other]}`.
            at = next((at for at, part in enumerate(key) if isinstance(part, int)), None)
            names = key if at is None else (*key[:at], key[at + 1], key[at], *key[at + 2 :])
            entry = self._root
            for name in names:
                entry = entry.parts.setdefault(name, _Entry((*entry.key, name)))
            entry.key, entry.form = key, form_of(spec, device)
        self._groups = groups

    def read(self, result: Any) -> TimeStep:
        if type(result) is not dict and not isinstance(result, Mapping | TensorDictBase):
            raise ContractError(f"{self._source}expected a dict; got {type(result).__name__}.")
        time_step: TimeStep = {}
        self._collect(result.items(), self._root, time_step)
        return time_step

    def require(self, time_step: TimeStep, required: Iterable[Key]) -> None:
        for key in required:
            if key not in time_step:
                raise ContractError(f"{self._source}{show(key)} is missing.")

    def _collect(
        self, items: Iterable[tuple[Any, Any]], parent: _Entry, time_step: TimeStep
    ) -> None:
        for name, value in items:
            entry = parent.parts.get(name) or self._nested(parent, name)
            if entry.form is None and type(value) is Tensor and entry.key in self._groups:
                entry = entry.parts[OBSERVATION]
            if entry.form is not None:
                if type(value) is not Tensor and isinstance(value, bool | int | float):
                    shape, dtype, device = entry.form
                    exact = torch.float64 if isinstance(value, float) and dtype in _WIDE else None
                    value = torch.full(shape, value, dtype=exact, device=device)
                time_step[entry.key] = conform(
                    value, entry.key, entry.form, ContractError, self._source
                )
            elif type(value) is dict or isinstance(value, Mapping | TensorDictBase):
                self._collect(value.items(), entry, time_step)
            elif entry.key in self._groups:
                self._collect([(OBSERVATION, value)], entry, time_step)
            elif 0 in entry.parts and isinstance(value, list | tuple):
                self._collect(enumerate(value), entry, time_step)
            else:
                kind = "a list by agent" if 0 in entry.parts else f"a dict of {list(entry.parts)}"
                raise ContractError(
                    f"{self._source}{show(entry.key)} must be {kind}; got {type(value).__name__}."
                )

    def _nested(self, parent: _Entry, name: Any) -> _Entry:
        """The entry for a tuple of names."""
        entry = parent
        for part in name if isinstance(name, tuple) else (name,):
            if part not in entry.parts:
                raise ContractError(f"{self._source}{self._problem((*entry.key, part))}")
            entry = entry.parts[part]
        return entry

    def _problem(self, key: Key) -> str:
        if key[-1] == DONE:
            return f"{show(key)} is ambiguous. Return 'terminated' or 'truncated'."
        for other, hook in self._hooks.items():
            if is_under(other, key):
                return f"{show(key)} is out of place. Return it from {hook}."
        if key in ((REWARD,), (INFO,), (STATE,)):
            return f"{show(key)} is not declared. Pass its spec as {key[0]}=, or put it in a group."
        known = dict.fromkeys(str(nested_key(known)) for known in self._known)
        return f"{show(key)} is not declared. {suggest(nested_key(key), known, cutoff=0.85)}"
