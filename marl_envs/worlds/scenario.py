"""What an id stands for. Free of torch and Numba."""

from __future__ import annotations

from typing import Any, NamedTuple


class Scenario(NamedTuple):
    world: str  # "module:class", inside this package
    options: str  # the names of those that `make` takes
    arguments: dict[str, Any]  # An option of the same name overrides one.
