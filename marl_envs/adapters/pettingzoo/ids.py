"""Finds the function that makes a PettingZoo env, from a name or a module."""

from __future__ import annotations

import pkgutil
import warnings
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from marl_envs.adapters.streams import one_thread_at_a_time
from marl_envs.core.errors import InputError, suggest
from marl_envs.extras import require

_FORMS = (
    "Name a module, as in 'mpe2.simple_tag_v4'; a function or class, as in 'my_envs:Arena'; or an "
    "id of PettingZoo's registry."
)


def factory_in(module: Any) -> Callable[..., Any]:
    for name in "parallel_env", "env", "raw_env":
        if callable(factory := getattr(module, name, None)):
            return factory  # type: ignore[no-any-return]
    name = getattr(module, "__name__", module)
    raise InputError(f"{name} has no parallel_env() or env() to make an env with. {_FORMS}")


def factory_named(name: str) -> Callable[..., Any]:
    """PettingZoo's own modules need no "pettingzoo." before their names."""
    pettingzoo = require("pettingzoo", "pettingzoo")
    for kind in "parallel", "aec":
        if name in getattr(pettingzoo, f"{kind}_registry", ()):
            return partial(pettingzoo.make, kind, name)
    files = Path(pettingzoo.__file__).parent.glob("*/*_v[0-9]*.py")
    paths = {x: f"pettingzoo.{x}" for x in (f"{file.parent.name}.{file.stem}" for file in files)}
    if name.startswith("mpe2."):
        files = Path(require("mpe2", "pettingzoo").__file__).parent.glob("*_v[0-9]*.py")
        paths = {f"mpe2.{file.stem}": f"mpe2.{file.stem}" for file in files}
    try:
        with one_thread_at_a_time(), warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # It prefers its own registry.
            found = _resolved(paths.get(name, name))
    except (ImportError, AttributeError, ValueError) as error:
        hint = suggest(name, [*paths, *getattr(pettingzoo, "aec_registry", ())], cutoff=0.6)
        if name in paths or not hint.startswith("Did"):
            hint = "Install it." if name in paths else f"Install what is missing. {_FORMS}"
        raise InputError(f"Can't make pettingzoo/{name}: {error}. {hint}") from error
    return found if callable(found) else factory_in(found)


def _resolved(name: str) -> Any:
    if ":" not in name:
        try:
            return import_module(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):  # The module needs one that is missing.
                raise
    return pkgutil.resolve_name(name)  # It may be an attribute, as `from package import` allows.
