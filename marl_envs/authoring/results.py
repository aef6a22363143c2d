"""Reads the dicts that an author's hooks return."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from marl_envs.core.conform import conform
from marl_envs.core.errors import ContractError, suggest
from marl_envs.core.keys import DONE, OBSERVATION, Frame, Key, as_key, nested_key, show
from marl_envs.core.layout import Specs


class HookReader:
    """Flattens one hook's result, and holds each value to its spec."""

    def __init__(self, hook: str, specs: Specs, groups: set[Key], device: torch.device) -> None:
        self._source = f"In what {hook} returned, "
        self._forms = {key: (spec.shape, spec.dtype, device) for key, spec in specs.items()}
        self._groups = groups
        self._unlike = {
            (*key[:at], key[at + 1]): at
            for key in specs
            for at, part in enumerate(key)
            if isinstance(part, int)
        }

    def read(self, result: Any) -> Frame:
        if not isinstance(result, dict | Mapping | TensorDictBase):
            raise ContractError(f"{self._source}expected a dict; got {type(result).__name__}.")
        frame: Frame = {}
        self._collect(result, (), frame)
        return frame

    def require(self, frame: Frame, required: Any) -> None:
        for key in required:
            if key not in frame:
                raise ContractError(f"{self._source}{show(key)} is missing.")

    def _collect(self, value: Any, key: Key, frame: Frame) -> None:
        form = self._forms.get(key)
        if form is not None:
            if isinstance(value, bool | int | float):
                value = torch.full(form[0], value, device=form[2])
            frame[key] = conform(value, key, *form, ContractError, self._source)
        elif key in self._unlike and isinstance(value, list | tuple):
            at = self._unlike[key]
            for index, own in enumerate(value):
                self._collect(own, (*key[:at], index, *key[at:]), frame)
        elif not isinstance(value, Tensor) and isinstance(value, dict | Mapping | TensorDictBase):
            for name, part in value.items():
                self._collect(part, (*key, name) if type(name) is str else key + as_key(name), frame)
        elif key in self._groups:
            self._collect(value, (*key, OBSERVATION), frame)
        else:
            raise ContractError(f"{self._source}{self._problem(key)}")

    def _problem(self, key: Key) -> str:
        if key in self._unlike:
            return f"{show(key)} must be a list, with one entry for each agent."
        if key[-1] == DONE:
            return f"{show(key)} is ambiguous. Return 'terminated' or 'truncated'."
        known = dict.fromkeys(str(nested_key(known)) for known in self._forms)
        return f"{show(key)} is not declared. {suggest(nested_key(key), known, cutoff=0.85)}"
