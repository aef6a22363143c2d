"""Gets a factory into a worker: closures by value, shared objects as themselves."""

from __future__ import annotations

import io
import pickle
from multiprocessing import connection, queues, sharedctypes, synchronize
from typing import Any, NamedTuple

import cloudpickle
from torch import Tensor

from marl_envs.batching.shard import Recipe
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


class PackedRecipe(NamedTuple):
    data: bytes
    shared: list[Any]  # left to multiprocessing, which knows how to hand these to a new process

    @classmethod
    def of(cls, recipe: Recipe) -> PackedRecipe:
        buffer = io.BytesIO()
        shared: list[Any] = []

        class Pickler(cloudpickle.Pickler):
            def persistent_id(self, value: Any) -> int | None:
                if is_shared(value):
                    shared.append(value)
                    return len(shared) - 1
                return None

        try:
            Pickler(buffer).dump(recipe)
        except Exception as error:
            raise InputError(
                f"create_env_fn or its kwargs can't be sent to a worker: {error}. "
                "Create that object inside the factory."
            ) from error
        return cls(buffer.getvalue(), shared)

    def unpack(self) -> Recipe:
        shared = self.shared

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, index: int) -> Any:
                return shared[index]

        recipe: Recipe = Unpickler(io.BytesIO(self.data)).load()
        return recipe
