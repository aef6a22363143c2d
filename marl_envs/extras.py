"""Imports an optional package, or says how to install it."""

from __future__ import annotations

import json
import shlex
import sys
from importlib import import_module, metadata
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from marl_envs.core.errors import InputError

_NAME = "marl-envs"


class MissingExtraError(InputError, ImportError):
    """An optional package is not installed."""


def require(module: str, extra: str) -> Any:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"This needs {module}, which can't be imported ({error}). Install it with: "
            f"{install_command(extra)}"
        ) from error


def loaded_classes(module: str, *names: str) -> tuple[type, ...]:
    """Those that an optional package has. If nobody has imported it, they have no instances."""
    found = vars(sys.modules[module]) if module in sys.modules else {}
    return tuple(found[name] for name in names if name in found)


def install_command(extra: str) -> str:
    """It names where this copy came from: on PyPI, the bare name would be a stranger's package."""
    return f"pip install {shlex.quote(_requirement(extra))}"


def _requirement(extra: str) -> str:
    project = Path(__file__).parents[1]
    settings = project / "pyproject.toml"
    if settings.is_file() and f'name = "{_NAME}"'.encode() in settings.read_bytes():
        return f"{project}[{extra}]"
    origin = _recorded_origin()
    url = origin.get("url", "")
    if vcs := origin.get("vcs_info"):
        url = url.replace("file:///", "file://localhost/")  # pip 23 wants a host after a name.
        return f"{_NAME}[{extra}] @ {vcs['vcs']}+{url}@{vcs['commit_id']}"
    if url and not url.startswith("file:"):
        return f"{_NAME}[{extra}] @ {url}"
    place = unquote(urlsplit(url).path)
    return f"{place if place and Path(place).exists() else f'path/to/{_NAME}'}[{extra}]"


def _recorded_origin() -> dict[str, Any]:
    """What the installer noted about the path or the URL that it was given."""
    try:
        return dict(json.loads(metadata.distribution(_NAME).read_text("direct_url.json") or "{}"))
    except (metadata.PackageNotFoundError, ValueError):
        return {}
