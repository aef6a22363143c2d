"""How engines and users' objects declare their state. Snapshots and frozen rows both read it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import Tensor

from marl_envs.core.errors import InputError

Role = Literal["per_row", "shared", "settings", "ignored"]
ROLES = "_state_roles"  # the attribute in which an object keeps what it has declared
Rows = dict[str, dict[Any, Tensor]]


@dataclass(frozen=True)
class State:
    """One layer's state. Every name here is a part of the snapshot format."""

    rows: Rows  # tensors that start with the batch size; a load replaces them
    objects: dict[str, Any] = field(default_factory=dict)  # users' objects, and simulators
    settings: dict[str, Any] = field(default_factory=dict)  # compared, and never loaded
    rows_are_independent: bool = False  # so it loads on another number of workers
    ignored: frozenset[str] = frozenset()  # attributes that are no state, in any of `objects`
    defaults: dict[str, Any] = field(
        default_factory=dict
    )  # the reset options that it was made with
    drawn: list[str] = field(default_factory=list)  # those that it draws for each episode


class NotState:
    """For what a user's object may lead to, though it holds none of that object's state."""

    __slots__ = ()


class DeclaresState:
    def declare_state(
        self,
        *,
        per_row: Iterable[str] = (),
        shared: Iterable[str] = (),
        settings: Iterable[str] = (),
        ignored: Iterable[str] = (),
    ) -> None:
        """Say what some attributes are, by name, once they are set. It may be called again.

        An attribute that is not declared is state, and its arrays are per row if their shape
        starts with the batch size.

        Args:
            per_row: state whose arrays all start with the batch size. Frozen rows keep theirs.
            shared: state that belongs to no row, whatever its shape.
            settings: values that a snapshot must match, and never changes.
            ignored: what is neither saved nor frozen, such as a logger or a cache.
        """
        given: dict[Role, Iterable[str]] = {
            "per_row": per_row,
            "shared": shared,
            "settings": settings,
            "ignored": ignored,
        }
        roles: dict[str, Role] = {}
        for role, names in given.items():
            for name in [names] if isinstance(names, str) else names:
                if not isinstance(name, str) or not hasattr(self, name):
                    raise InputError(
                        f"declare_state takes the names of attributes, and {type(self).__name__} "
                        f"has no {name!r}. Set it first, if only to None."
                    )
                if roles.setdefault(name, role) != role:
                    raise InputError(f"{name!r} is declared as {roles[name]} and as {role}.")
        vars(self)[ROLES] = {**declared_roles(self), **roles}


def declared_roles(holder: DeclaresState) -> Mapping[str, Role]:
    roles: Mapping[str, Role] = vars(holder).get(ROLES, {})
    return roles
