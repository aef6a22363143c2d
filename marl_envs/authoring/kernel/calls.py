"""What the engine and a back end exchange: a call's destinations, and what went wrong in it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from struct import Struct
from types import FunctionType
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from marl_envs.authoring.kernel.fields import Home
from marl_envs.authoring.kernel.program import Program
from marl_envs.core.engine import Scatter
from marl_envs.core.layout import Specs
from marl_envs.env.memory import Allocator

_ALIGNMENT = 16
_MOST_ON_STACK = 512  # bytes of one slot
_address = Tensor.data_ptr

# `(length, time)`: a step's destinations are `[rows, length, ...]`, and it writes at that time.
Place = tuple[int, int]
ONE_STEP = 1, 0


class Code(NamedTuple):
    """What is compiled."""

    name: str  # of the env's class
    hooks: dict[str, FunctionType]
    program: Program


class Fault(NamedTuple):
    """Why a call stopped. With no `error`, the row had a bad action, and no row has moved."""

    row: int
    error: BaseException | None


class Allocators(NamedTuple):
    """Each makes new tensors for a call to write to."""

    after: Allocator  # a step's results
    first: Allocator  # a reset's
    both: Allocator  # in that order


class Backend(ABC):
    """Runs the phases over all rows. The engine vouches for each tensor's form and device."""

    was_captured = False  # A graph may then move the rows at any time, with no call.
    defers = False  # whether faults wait for `take_fault`, as they do in a graph
    takes_unkept = False  # the mode `UNKEPT`
    takes_columns = False  # any `place` but `ONE_STEP`
    scatter: Scatter | None = None

    def __init__(self, code: Code, rows: int) -> None:
        self.code, self.rows = code, rows

    def allocators(self, after: Specs, first: Specs, device: torch.device) -> Allocators:
        one, other = self._allocator(after, device), self._allocator(first, device)
        return Allocators(one, other, lambda: one() + other())

    def _allocator(self, specs: Specs, device: torch.device) -> Allocator:
        likes = [torch.empty(x.shape, dtype=x.dtype, device=device) for x in specs.values()]
        return lambda: [*map(torch.empty_like, likes)]

    @abstractmethod
    def bind(self, memory: dict[int, Tensor]) -> None:
        """Use these contiguous tensors for the slots with these numbers, from now on."""

    @abstractmethod
    def run(
        self, mode: int, inputs: Sequence[Tensor], outputs: Sequence[Tensor], place: Place
    ) -> Fault | None:
        """`inputs` are for the first slots. `outputs` are the destinations of each phase in `mode`.

        Both are contiguous. `inputs` may stop after the actions: the masks are then those of the
        call before. A fault may be deferred to `take_fault`.
        """

    def take_fault(self) -> Fault | None:
        return None

    def release(self) -> None:  # noqa: B027
        """Let go of the outputs that were made ahead, or are still held."""


class Table:
    """The one argument of compiled code: the address of each slot, and of each destination."""

    def __init__(self, program: Program, more: int = 0) -> None:
        self.first_output = len(program.slots)
        self.size = self.first_output + sum(map(len, program.outputs))
        self.words = np.zeros(self.size + more, np.int64)
        self.address = self.words.ctypes.data
        # These take half as long as NumPy does to store a list.
        self._writers = [Struct(f"{count}q").pack_into for count in range(self.size + 1)]
        self._bytes = self.words.data.cast("B")
        self._first_of_reset = self.first_output + len(program.outputs[0])
        self._memory: dict[int, Tensor] = {}  # keeps what the addresses point to

    def bind(self, memory: dict[int, Tensor]) -> None:
        self._memory.update(memory)
        self.words[list(memory)] = list(map(_address, memory.values()))

    def point_to(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], steps: int) -> None:
        first = self.first_output if steps else self._first_of_reset
        self._writers[len(inputs)](self._bytes, 0, *map(_address, inputs))
        self._writers[len(outputs)](self._bytes, 8 * first, *map(_address, outputs))

    def point_to_known(self, inputs: Sequence[Tensor], outputs: bytes, steps: int) -> None:
        """The same, for outputs whose addresses are at hand."""
        start = 8 * (self.first_output if steps else self._first_of_reset)
        self._writers[len(inputs)](self._bytes, 0, *map(_address, inputs))
        self._bytes[start : start + len(outputs)] = outputs


def on_stack(program: Program) -> set[int]:
    """Small private slots, which the compiler can then keep in registers."""
    slots = enumerate(program.slots)
    return {at for at, x in slots if x.home is Home.PRIVATE and x.size <= _MOST_ON_STACK}


def in_work_area(program: Program) -> list[int]:
    """The other slots that no tensor stands behind. Each block of rows needs room for them."""
    homes, stack = (Home.RESULT, Home.PRIVATE), on_stack(program)
    return [at for at, x in enumerate(program.slots) if x.home in homes and at not in stack]


def packed(program: Program, slots: Iterable[int], rows: int) -> tuple[dict[int, int], int]:
    """Where `rows` rows of each of `slots` start in one area, and the area's bytes."""
    offsets, end = {}, 0
    for at in slots:
        offsets[at] = end
        end += aligned(program.slots[at].size * rows)
    return offsets, end


def aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
