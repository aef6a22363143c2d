"""Finds a group's policy that never writes an action, for which a random one would stand in."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

from tensordict import TensorDictBase
from torch import Tensor

from marl_envs.core.errors import InputError
from marl_envs.core.keys import Key, as_key, is_under, show
from marl_envs.core.layout import Layout
from marl_envs.snapshot.internals import writes_to


def require_own_group(layout: Layout, group: Any, policy: Any) -> None:
    """For a policy that declares its `out_keys`."""
    declared = [*map(as_key, getattr(policy, "out_keys", ()))]
    written = [key for key in declared if key in layout.actions]
    if written and not any(is_under(key, as_key(group)) for key in declared):
        raise InputError(
            f"The policy for {group!r} writes {show(written[0])}, and no action of {group!r}. "
            "Give it under its own group's name."
        )


def watched(layout: Layout, policies: Mapping[Any, Any]) -> dict[Any, Any]:
    return {
        group: _Watched(layout, group, policy) if callable(policy) else policy
        for group, policy in policies.items()
    }


def warn_of_idle(policies: Mapping[Any, Any]) -> None:
    """Only once a play is over, since a policy may leave some steps to chance."""
    for group, policy in policies.items():
        if isinstance(policy, _Watched) and policy.unwritten:
            warnings.warn(
                f"The policy for {group!r} never wrote {show(policy.unwritten[0])}, so these "
                "episodes don't show its play. Have it write that key. For random actions, leave "
                "the group out.",
                stacklevel=1,
            )


class _Watched:
    def __init__(self, layout: Layout, group: Any, policy: Any) -> None:
        self._policy, self.out_keys = policy, getattr(policy, "out_keys", ())
        self.unwritten: list[Key] = [
            key
            for key in layout.actions
            # A lazy stack makes its entries anew when they are read, which hides any write.
            if is_under(key, as_key(group)) and not any(is_under(key, x) for x in layout.agent_dims)
        ]

    def __call__(self, data: TensorDictBase) -> Any:
        if not self.unwritten:
            return self._policy(data)
        for key in self.unwritten:  # A policy may set the very tensor that is there already.
            if isinstance(old := data.get(key, None), Tensor):
                data.set(key, old.detach())
        before = {key: data.get(key, None) for key in self.unwritten}
        # A write through NumPy is not counted, so the values are compared too.
        marks = {k: (writes_to(x), x.clone()) for k, x in before.items() if isinstance(x, Tensor)}
        result = self._policy(data)
        places = [x for x in (data, result) if isinstance(x, TensorDictBase)]
        for key, old in before.items():
            changed = key in marks and (
                writes_to(old) > marks[key][0] or not old.equal(marks[key][1])
            )
            if changed or any(x.get(key, old) is not old for x in places):
                self.unwritten.remove(key)
        return result
