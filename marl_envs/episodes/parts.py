"""One policy from parts, of which each has its groups."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from marl_envs.core.errors import InputError
from marl_envs.core.keys import ACTION, NEXT, Key, as_key
from marl_envs.env.loop import Policy, as_result


def in_sequence(parts: list[tuple[Any, list[Key]]]) -> Policy:
    """No later part replaces what a part has written in its own groups."""
    for part, _ in parts:
        if not callable(part):
            raise InputError(f"A policy takes and returns a TensorDict; got {type(part).__name__}.")
    every = [group for _, groups in parts for group in groups]
    return partial(_act, [_Part(*x, every) for x in parts[:-1]], [part for part, _ in parts[-1:]])


class _Part:
    def __init__(self, policy: Policy, groups: list[Key], every: list[Key]) -> None:
        self._policy, self._places = policy, _places(groups)
        self._every_place = set(_places(every))
        # These are its results even if it writes them in place.
        declared = filter(self._is_own, map(as_key, getattr(policy, "out_keys", ())))
        self._declared = {*((*group, ACTION) for group in groups), *declared}

    def act(self, data: TensorDictBase) -> TensorDictBase:
        """Write to `data`, and return the part's own results."""
        old = self._entries(data)
        result = as_result(self._policy(data))
        new = {key: x for key, x in self._entries(result).items() if x is not old.get(key)}
        if result is not data:  # In a copy, every entry is new.
            new = {key: x for key, x in new.items() if not _are_equal(x, old.get(key))}
            data.update(result)
        return data.select(*self._declared.union(filter(self._is_own, new)), strict=False).copy()

    def _is_own(self, key: Key) -> bool:
        """A group may lie inside another, and the innermost counts."""
        above = (key[:end] for end in range(len(key), 0, -1))
        return next(filter(self._every_place.__contains__, above), None) in self._places

    def _entries(self, data: TensorDictBase) -> dict[Key, Tensor]:
        return dict(x for place in self._places for x in _tensors(place, data.get(place, None)))


def _places(groups: list[Key]) -> list[Key]:
    return [*groups, *((NEXT, *group) for group in groups)]


def _tensors(key: Key, value: Any) -> Iterator[tuple[Key, Tensor]]:
    """A lazy stack makes its entries anew when they are read, so it is passed over."""
    if isinstance(value, Tensor):
        yield key, value
    elif isinstance(value, TensorDict):
        for name, part in value.items():
            yield from _tensors((*key, name), part)


def _act(earlier: list[_Part], last: list[Policy], data: TensorDictBase) -> TensorDictBase:
    kept = [part.act(data) for part in earlier]
    for own in [as_result(policy(data)) for policy in last] + kept:
        if own is not data:
            data.update(own)
    return data


def _are_equal(value: Tensor, old: Tensor | None) -> bool:
    return old is not None and torch.equal(value, old.to(value))
