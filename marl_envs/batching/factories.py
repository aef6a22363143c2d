"""Gives each env its factory: closures by value, shared objects as themselves."""

from __future__ import annotations

import io
import pickle
import sys
import warnings
from contextlib import suppress
from copy import deepcopy
from functools import cache
from multiprocessing import connection, queues, sharedctypes, synchronize
from types import FunctionType
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
from torch import Tensor

from marl_envs.batching.shard import EnvFactory
from marl_envs.core.errors import InputError

_INHERITED = (
    synchronize.SemLock,
    synchronize.Condition,
    synchronize.Event,
    synchronize.Barrier,
    sharedctypes.SynchronizedBase,
    queues.Queue,
    queues.SimpleQueue,
    connection.Connection,
)


def is_shared(value: Any) -> bool:
    """Whether `value` is meant to be the same object in every env, and not a copy."""
    if isinstance(value, Tensor):
        return value.is_cpu and value.untyped_storage().is_shared()
    return isinstance(value, _INHERITED)


def own_copy(factory: EnvFactory) -> EnvFactory:
    """For one env of this process, which must not share a list or a tensor by accident."""
    return factory._replace(kwargs={name: _copy(name, x) for name, x in factory.kwargs.items()})


def _copy(name: str, value: Any) -> Any:
    """An argument that holds a lock or a queue can't be copied, and is meant to be shared."""
    if is_shared(value):
        return value
    parts = _parts_of(value)
    # A copy of a pipe's end would close the user's when it is dropped.
    kept = [x for x in parts if isinstance(x, Tensor | connection.Connection) and is_shared(x)]
    with suppress(TypeError, RuntimeError):
        return deepcopy(value, {id(part): part for part in kept})
    if not all(map(is_shared, parts)):
        warnings.warn(
            f"The argument {name!r} can't be copied, so the envs share the tensors in it. If an "
            "env writes to one, pass the lock or queue that it holds as an argument of its own.",
            stacklevel=1,
        )
    return value


def _parts_of(value: Any) -> list[Any]:
    """The tensors and the `multiprocessing` objects in `value`, as far as it can be pickled."""
    found = []

    class Finder(cloudpickle.Pickler):
        def persistent_id(self, part: Any) -> int | None:
            if isinstance(part, (Tensor, *_INHERITED)):
                found.append(part)
            return 0 if isinstance(part, (Tensor, np.ndarray, *_INHERITED)) else None

    with suppress(Exception):
        Finder(io.BytesIO()).dump(value)
    return found


@cache
def _only_here(module: str) -> bool:
    """Whether a new process couldn't import `module`, as when it was loaded from a path."""
    package = module.partition(".")[0]
    return package != "__main__" and not any(x.find_spec(package, None) for x in sys.meta_path)


class PackedFactory(NamedTuple):
    data: bytes
    shared: list[Any]  # left to multiprocessing, which knows how to hand these to a new process

    @classmethod
    def of(cls, factory: EnvFactory) -> PackedFactory:
        buffer = io.BytesIO()
        shared: list[Any] = []

        class Pickler(cloudpickle.Pickler):
            def persistent_id(self, value: Any) -> int | None:
                if is_shared(value):
                    shared.append(value)
                    return len(shared) - 1
                return None

            def reducer_override(self, value: Any) -> Any:
                if isinstance(value, type | FunctionType):
                    module = sys.modules.get(value.__module__)
                    if module is not None and _only_here(module.__name__):
                        cloudpickle.register_pickle_by_value(module)
                return super().reducer_override(value)

        try:
            Pickler(buffer).dump(factory)
        except Exception as error:
            raise InputError(
                f"create_env_fn or its kwargs can't be sent to a worker: {error}. "
                "Create that object inside the factory."
            ) from error
        return cls(buffer.getvalue(), shared)

    def unpack(self) -> EnvFactory:
        shared = self.shared

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, index: int) -> Any:
                return shared[index]

        factory: EnvFactory = Unpickler(io.BytesIO(self.data)).load()
        return factory
