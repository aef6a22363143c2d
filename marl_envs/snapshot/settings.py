"""Settings as plain values, which a load compares."""

from __future__ import annotations

import enum
import hashlib
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from marl_envs.core.errors import InputError
from marl_envs.core.state import DeclaresState
from marl_envs.snapshot.objects import (
    children_of,
    class_name,
    contents_of,
    fixed_label,
    kind_of,
    roles_of,
)

_MOST_SHOWN = 16  # numbers of an array
_DEEPEST = 3  # objects, one within another
_VALUES = (int, float, str, type(None), enum.Enum, Tensor, np.ndarray, np.generic)


def plain_settings(settings: Mapping[Any, Any]) -> dict[str, Any]:
    return {str(name): _plain(value) for name, value in settings.items()}


def settings_of(holder: Any) -> dict[str, Any]:
    return plain_settings(_declared(holder))


def details_of(holder: Any) -> dict[str, Any]:
    """By path, what the objects and functions among its settings are made of."""
    return dict(x for name, own in _declared(holder).items() for x in _details(name, own, 0, set()))


def _declared(holder: Any) -> dict[str, Any]:
    return {x: getattr(holder, x) for x, role in roles_of(holder).items() if role == "settings"}


def _details(path: str, value: Any, depth: int, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """`value` lies within `depth` objects. A value that lies in none is compared as a setting."""
    if (label := fixed_label(value)) is not None:
        yield path, label
    elif isinstance(value, _VALUES):
        if depth:
            yield path, _plain(value)
    elif id(value) not in seen and not isinstance(value, DeclaresState):
        seen.add(id(value))
        is_object = kind_of(value) == "object"
        if depth < _DEEPEST if is_object else isinstance(value, dict | list | tuple):
            for name, part in children_of(contents_of(value)):
                yield from _details(f"{path}.{name}", part, depth + is_object, seen)


def require_same(saved: Mapping[str, Any], live: Mapping[str, Any], owner: str = "") -> None:
    for name, there, here in _differences(saved, live):
        raise InputError(
            f"The snapshot is of another env: {owner and f'{owner} with '}{name}={there!r} "
            f"there, and {name}={here!r} here. Make this env with the same settings."
        )


def warn_of_other_details(saved: Mapping[str, Any], live: Mapping[str, Any], owner: str) -> None:
    """No error, since a program's own object may hold a path or a flag that differs by right."""
    if found := [f"{x}={a!r} there, and {b!r} here" for x, a, b in _differences(saved, live)]:
        warnings.warn(
            f"The snapshot's {owner} had other settings: {'; '.join(found[:_MOST_SHOWN])}. This "
            "env keeps its own. If the run depends on them, it won't go on as it did.",
            stacklevel=2,
        )


def warn_of_other_defaults(saved: Mapping[str, Any], live: Mapping[str, Any]) -> None:
    """Reset options are state, since a curriculum changes them; but they start as arguments."""
    for name, there, here in _differences(saved, live):
        warnings.warn(
            f"This env was made with {name}={here!r}, and the snapshot's with {name}={there!r}. "
            "That is a reset option, so the snapshot's values now hold. To have your own, call "
            "env.set_reset_options after loading.",
            stacklevel=2,
        )


def warn_of_last_draws(saved: list[str], live: list[str]) -> None:
    for name in sorted({*saved} - {*live}):
        warnings.warn(
            f"The snapshot's env drew the reset option {name!r}, and this one doesn't, so each row "
            "keeps its last draw. To change that, call env.set_reset_options after loading.",
            stacklevel=2,
        )


def _differences(
    saved: Mapping[str, Any], live: Mapping[str, Any]
) -> Iterator[tuple[str, Any, Any]]:
    """A setting that only one side knows is from another release, and so can't be compared."""
    for name, there in saved.items():
        here = live.get(name, there)
        if there != here and repr(there) != repr(here):  # NaN is not equal to itself.
            yield name, there, here


def _plain(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, Tensor):
        value = value.detach().cpu()
        value = (value.double() if value.is_floating_point() else value).numpy()
    if isinstance(value, np.ndarray | np.generic):
        if value.size > _MOST_SHOWN and value.dtype.kind != "O":
            digest = hashlib.blake2b(value.tobytes(), digest_size=8).hexdigest()
            return f"an array of shape {value.shape} with the digest {digest}"
        value = value.tolist()
    if isinstance(value, Mapping):
        return plain_settings(value)
    if isinstance(value, set | frozenset):
        return sorted(map(_plain, value), key=repr)
    if isinstance(value, list | tuple | range):
        return [_plain(part) for part in value]
    for kind in bool, int, float, str:
        if isinstance(value, kind):
            return kind(value)
    fields = getattr(type(value), "__dataclass_fields__", None)
    if fields is not None:
        return plain_settings({name: getattr(value, name) for name in fields})
    return None if value is None else f"a {class_name(value)}"
