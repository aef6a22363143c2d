"""Gets a factory into a worker: closures by value, shared objects as themselves."""

from __future__ import annotations

import io
import pickle
import sys
from contextlib import suppress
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


def shared_tensors(value: Any) -> list[Tensor]:
    """Those in `value`, as far as it can be pickled."""
    found = []

    class Finder(cloudpickle.Pickler):
        def persistent_id(self, part: Any) -> int | None:
            if isinstance(part, Tensor) and is_shared(part):
                found.append(part)
            return 0 if isinstance(part, Tensor | np.ndarray) else None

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
