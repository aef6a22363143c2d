"""Runs a hook as plain Python, for debugging."""

from __future__ import annotations

from collections.abc import Sequence
from types import FunctionType
from typing import Any

import numpy as np
from torch import Tensor

from marl_envs.authoring.kernel import draws
from marl_envs.authoring.kernel.fields import (
    RANDOM,
    Fields,
    children,
    no_attribute,
    not_assignable,
)
from marl_envs.authoring.kernel.source import Source
from marl_envs.core.errors import ContractError
from marl_envs.core.seeding import ELEMENT_WEIGHT, TERM_WEIGHTS

RETURNED = "A kernel's hook returns nothing: it writes its results into `row`."

_WORD = 2**64


class PlainKernel:
    def __init__(self, function: FunctionType, fields: Fields, rows: int) -> None:
        self._function, self._hook = function, Source(function).rebuilt(lambda copy: copy)
        self._fields, self._rows = fields, rows

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._function, self._fields, self._rows)

    def __call__(self, tensors: Sequence[Tensor], mask: Tensor | None, salt: int) -> None:
        fields = self._fields
        arrays = [
            tensor.numpy().reshape(1 if field.shared else self._rows, *field.shape)
            for field, tensor in zip(fields, tensors, strict=True)
        ]
        for index in range(self._rows) if mask is None else np.flatnonzero(mask.numpy()):
            own = [x[0 if f.shared else index, ...] for f, x in zip(fields, arrays, strict=True)]
            for field, array in zip(fields, own, strict=True):
                if field.copy_of is not None or field.fill is not None:
                    array[...] = field.fill if field.copy_of is None else own[field.copy_of]
                array.flags.writeable = field.writable
            place = sum(int(x) * weight for x, weight in zip(own, TERM_WEIGHTS, strict=False))
            row = _Row(fields, own, ())
            vars(row)[RANDOM] = _Random(place + salt)
            if self._hook(row) is not None:
                raise ContractError(RETURNED)


class _Row:
    def __init__(self, fields: Fields, arrays: list[Any], path: tuple[str, ...]) -> None:
        vars(self).update(_fields=fields, _arrays=arrays, _path=path)
        vars(self)["_places"] = children(fields, path)

    def __getattr__(self, name: str) -> Any:
        if name not in self._places:
            raise AttributeError(no_attribute(self._fields, self._path, name))
        at = self._places[name]
        if at is not None and not self._fields[at].shape:
            return self._arrays[at][()]
        path = (*self._path, name)
        vars(self)[name] = (
            _Row(self._fields, self._arrays, path) if at is None else self._arrays[at]
        )
        return vars(self)[name]

    def __setattr__(self, name: str, value: Any) -> None:
        is_float = isinstance(value, float | np.floating)
        problem = not_assignable(self._fields, self._path, name, is_float)
        if problem:
            raise AttributeError(problem)
        self._arrays[self._places[name]][()] = value

    def __dir__(self) -> list[str]:
        return list(self._places)


class _Random:
    uniform, normal, integers = draws.uniform, draws.normal, draws.integers

    def __init__(self, place: int) -> None:
        self._place = place

    def bits(self) -> int:
        """63 random bits."""
        bits = self._place % _WORD
        self._place += ELEMENT_WEIGHT
        for shift, factor in draws.MIX_ROUNDS:
            bits = (bits ^ (bits >> shift)) * factor % _WORD
        return (bits ^ (bits >> draws.MIX_LAST_SHIFT)) % 2**63
