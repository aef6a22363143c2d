"""Imports an optional package, or says how to install it."""

from __future__ import annotations

import shlex
from importlib import import_module
from pathlib import Path
from typing import Any

from marl_envs.core.errors import InputError


class MissingExtraError(InputError, ImportError):
    """An optional package is not installed."""


def require(module: str, extra: str) -> Any:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        project = Path(__file__).parents[2]
        place = project if (project / "pyproject.toml").exists() else "path/to/marl-envs"
        raise MissingExtraError(
            f"This needs {module}, which can't be imported ({error}). Install it with: "
            f"pip install {shlex.quote(f'{place}[{extra}]')}"
        ) from error
