"""Attributes and methods of the envs inside a batch."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from marl_envs.batching.engine import BatchEngine
from marl_envs.batching.selection import Selection
from marl_envs.core.errors import WorkerError

Path = tuple[str, ...]


def look_up(engine: BatchEngine | Selection, path: Path) -> Any:
    """The attribute at `path` of every env. Calling the result gives a plain list."""
    if path[-1].startswith("__"):
        raise AttributeError(path[-1])
    try:
        values = engine.call_all("attribute", path)
    except WorkerError as error:
        if isinstance(error.__cause__, AttributeError):
            raise AttributeError(*error.__cause__.args) from None
        raise
    if any(callable(value) and not isinstance(value, list) for value in values):
        return _Remote(engine, path)
    return _Values(engine, path, values)


class _Remote:
    def __init__(self, engine: BatchEngine | Selection, path: Path) -> None:
        self._engine, self._path = engine, path

    def __call__(self, *args: Any, **kwargs: Any) -> list[Any]:
        return self._engine.call_all("invoke", self._path, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name in ("_engine", "_path"):
            raise AttributeError(name)
        return look_up(self._engine, (*self._path, name))

    def __iter__(self) -> Iterator[Any]:
        return iter(self._engine.call_all("attribute", self._path))


class _Values(list[Any], _Remote):
    """A list, as TorchRL's SerialEnv gives, that can be called, as its ParallelEnv expects."""

    def __init__(self, engine: BatchEngine | Selection, path: Path, values: list[Any]) -> None:
        list.__init__(self, values)
        _Remote.__init__(self, engine, path)

    def __getattr__(self, name: str) -> Any:
        # NumPy and torch probe their arguments for private names and for these.
        if name.startswith("_") or name in ("dtype", "shape", "ndim"):
            raise AttributeError(name)
        return super().__getattr__(name)

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)
