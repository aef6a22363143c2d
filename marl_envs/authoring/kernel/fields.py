"""What a `row` is made of: the arrays in memory, and the names under which code finds them."""

from __future__ import annotations

import enum
import math
from typing import NamedTuple

import numpy as np

from marl_envs.authoring.group import SPAWN
from marl_envs.core import keys
from marl_envs.core.errors import suggest
from marl_envs.core.keys import nested_key


class Home(enum.Enum):
    """Who owns an array, and how long its values last."""

    STATE = "the engine's, for each row"
    INPUT = "for each row, and only read"
    SHARED = "one for all rows, and only read"
    RESULT = "for each row of a block, until the block's results have been copied out"
    PRIVATE = "for one phase of one row"


class Slot(NamedTuple):
    """One array in memory."""

    home: Home
    dtype: str
    shape: tuple[int, ...]  # of one row

    @property
    def itemsize(self) -> int:
        return np.dtype(self.dtype).itemsize

    @property
    def size(self) -> int:
        """One row's bytes."""
        return math.prod(self.shape) * self.itemsize


class Field(NamedTuple):
    """A slot as code sees it: an array, or a single number if the shape is empty."""

    slot: int
    dtype: str
    shape: tuple[int, ...]
    writable: bool = False


class Move(NamedTuple):
    target: int
    source: int | None  # None for zeros
    size: int  # in bytes
    itemsize: int


class Copies(NamedTuple):
    """Work for `phases.copy`."""

    moves: tuple[Move, ...]
    pieces: int = 1  # equal parts of each slot, one of which is copied in a call


class Random(NamedTuple):
    """`row.random`. The slot has its place in the row's stream."""

    slot: int


class Namespace(NamedTuple):
    """`row` itself, or something with attributes, such as `row.red`. Plain values are constants."""

    names: dict[str, Field | Copies | Random | Namespace | bool | np.uint64]
    path: tuple[str, ...] = ()  # from the author's `row`

    @property
    def title(self) -> str:
        return ".".join(("row", *self.path))

    def no_attribute(self, name: str) -> str:
        problem = f"{self.title} has no {name!r} in this hook."
        if name in (keys.TERMINATED, keys.TRUNCATED, SPAWN):
            flag = nested_key((*self.path, name))
            return f"{problem} on_step can set it if flags= lists {flag!r}."
        if not self.path and name in (keys.REWARD, keys.INFO, keys.STATE):
            hook = "on_step" if name == keys.REWARD else "observe"
            return f"{problem} {hook} can write it if the env is given its spec as {name}=."
        if name == keys.DONE:
            return f"{problem} Set 'terminated' or 'truncated'."
        return f"{problem} {suggest(name, self.names, cutoff=0.7)}"

    def not_assignable(self, name: str, is_float: bool) -> str | None:
        """Why `part.<name> = value` is refused, if it is."""
        if name not in self.names:
            return self.no_attribute(name)
        field, full = self.names[name], f"{self.title}.{name}"
        if not isinstance(field, Field) or not field.writable:
            return f"{full} is read-only in this hook."
        if field.shape:
            return f"{full} is an array. Write into it: {full}[:] = ..."
        if is_float and "float" not in field.dtype:
            return (
                f"{full} holds {field.dtype}, which would cut this float short. Declare it as a "
                "float, such as 0.0, or round the value with int()."
            )
        return None
