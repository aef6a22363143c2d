"""What the registry knows of an env id. Free of torch, so that listing ids is quick."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any


@dataclass(frozen=True)
class Entry:
    """`factory` is as for `register`, or "module:name" to import it only when it is needed."""

    factory: Callable[..., Any] | str
    arguments: tuple[Any, ...] = ()  # come first in each call
    check_options: Callable[[list[str]], None] | None = None  # if the signature doesn't tell

    def load(self) -> Callable[..., Any]:
        factory: Any = self.factory
        if isinstance(factory, str):
            module, name = factory.split(":")
            factory = getattr(import_module(module), name)
        loaded: Callable[..., Any] = (
            partial(factory, *self.arguments) if self.arguments else factory
        )
        return loaded
