"""Settings as plain values, which a load compares."""

from __future__ import annotations

import enum
import hashlib
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from marl_envs.core.errors import InputError
from marl_envs.snapshot.objects import class_name, roles_of

_MOST_SHOWN = 16  # numbers of an array


def plain_settings(settings: Mapping[Any, Any]) -> dict[str, Any]:
    return {str(name): _plain(value) for name, value in settings.items()}


def settings_of(holder: Any) -> dict[str, Any]:
    names = [name for name, role in roles_of(holder).items() if role == "settings"]
    return plain_settings({name: getattr(holder, name) for name in names})


def require_same(saved: Mapping[str, Any], live: Mapping[str, Any], owner: str = "") -> None:
    """A setting that only one side knows is from another release, and so can't be compared."""
    for name, there in saved.items():
        here = live.get(name, there)
        if there != here and repr(there) != repr(here):  # NaN is not equal to itself.
            raise InputError(
                f"The snapshot is of another env: {owner and f'{owner} with '}{name}={there!r} "
                f"there, and {name}={here!r} here. Make this env with the same settings."
            )


def warn_of_other_defaults(saved: Mapping[str, Any], live: Mapping[str, Any]) -> None:
    """Reset options are state, since a curriculum changes them; but they start as arguments."""
    for name, there in saved.items():
        if there != (here := live.get(name, there)) and repr(there) != repr(here):
            warnings.warn(
                f"This env was made with {name}={here!r}, and the snapshot's with "
                f"{name}={there!r}. That is a reset option, so the snapshot's values now hold. To "
                "have your own, call env.set_reset_options after loading.",
                stacklevel=2,
            )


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
