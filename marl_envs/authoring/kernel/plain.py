"""The back end of `debug=True`: the phases and the hooks as plain Python, a row at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from marl_envs.authoring.kernel import draws, phases
from marl_envs.authoring.kernel.calls import Backend, Code, Fault, Place
from marl_envs.authoring.kernel.fields import Copies, Field, Home, Namespace, Random
from marl_envs.authoring.kernel.source import Source
from marl_envs.authoring.streams import ELEMENT_WEIGHT

_Memory = list[Any]  # each slot's bytes, for one row


class PlainBackend(Backend):
    def __init__(self, code: Code, rows: int) -> None:
        super().__init__(code, rows)
        given: dict[Any, Any] = {phases.each: _each, phases.copy: _copy}
        for name, hook in code.hooks.items():
            given[getattr(phases, name)] = phases.checked(Source(hook).rebuilt(_as_it_is))
        self._bad_actions, self._run_phase = (
            Source(function, given).rebuilt(_as_it_is)
            for function in (phases.bad_actions, phases.run_phase)
        )
        self._memory: dict[int, Tensor] = {}

    def bind(self, memory: dict[int, Tensor]) -> None:
        self._memory.update(memory)

    def run(
        self, mode: int, inputs: Sequence[Tensor], outputs: Sequence[Tensor], place: Place
    ) -> Fault | None:
        """Tensors on another device are copied to the CPU and back."""
        given = self._memory = self._memory | dict(enumerate(inputs))
        tensors, results = {at: x.cpu() for at, x in given.items()}, [x.cpu() for x in outputs]
        fault = self._run(mode, tensors, results)
        written = [(given[at], x) for at, x in tensors.items() if self._home(at) is Home.STATE]
        for target, source in (*written, *zip(outputs, results, strict=True)):
            if target is not source:
                target.copy_(source)
        return fault

    def _home(self, slot: int) -> Home:
        return self.code.program.slots[slot].home

    def _run(self, mode: int, tensors: dict[int, Tensor], results: list[Tensor]) -> Fault | None:
        program = self.code.program
        whole = [
            _bytes(tensors[at], 1 if slot.home is Home.SHARED else self.rows, self.rows)
            if at in tensors
            else [np.zeros(slot.size, np.uint8)] * self.rows
            for at, slot in enumerate(program.slots)
        ]
        destinations = [_bytes(x, self.rows, self.rows) for x in results]
        memories = [[slot[index] for slot in whole] for index in range(self.rows)]
        rows = [_Row(program.row, memory) for memory in memories]
        for index, row in enumerate(rows):
            if self._bad_actions(row, mode):
                return Fault(index, None)
        for index, (row, memory) in enumerate(zip(rows, memories, strict=True)):
            targets = iter(destinations)
            for phase, bits in enumerate((phases.STEP, phases.AUTORESET | phases.RESET)):
                if mode & bits:
                    try:
                        self._run_phase(row, phase, mode)
                    except Exception as error:
                        return Fault(index, error)
                    for at in program.outputs[phase]:
                        next(targets)[index][:] = memory[at]
        return None


def _as_it_is(function: Any) -> Any:
    return function


def _bytes(tensor: Tensor, own_rows: int, rows: int) -> Any:
    array = tensor.numpy().reshape(-1).view(np.uint8).reshape(own_rows, tensor.nbytes // own_rows)
    return array if own_rows == rows else [array[0]] * rows


def _each(parts: _Row, function: Callable[[Any, Any, Any], Any], one: Any, two: Any) -> int:
    total = 0
    for name in parts._part.names:
        total |= int(function(getattr(parts, name), one, two))
    return total


def _copy(copies: tuple[Copies, _Memory], piece: int) -> None:
    (moves, pieces), memory = copies
    for target, source, size, _ in moves:
        span = slice(piece * size // pieces, (piece + 1) * size // pieces)
        memory[target][span] = 0 if source is None else memory[source][span]


class _Row:
    _part: Namespace
    _memory: _Memory

    def __init__(self, part: Namespace, memory: _Memory) -> None:
        vars(self).update(_part=part, _memory=memory)

    def __getattr__(self, name: str) -> Any:
        if name not in self._part.names:
            raise AttributeError(self._part.no_attribute(name))
        node = self._part.names[name]
        value: Any = node
        if isinstance(node, Field):
            value = self._array(node)
            if not node.shape:
                return value[()]
        elif isinstance(node, Namespace):
            value = _Row(node, self._memory)
        elif isinstance(node, Random):
            value = _Random(self._memory[node.slot].view(np.uint64))
        elif isinstance(node, Copies):
            value = node, self._memory
        vars(self)[name] = value
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        if problem := self._part.not_assignable(name, isinstance(value, float | np.floating)):
            raise AttributeError(problem)
        field = self._part.names[name]
        assert isinstance(field, Field)
        self._array(field)[()] = value

    def __dir__(self) -> list[str]:
        return list(self._part.names)

    def _array(self, field: Field) -> Any:
        array = self._memory[field.slot].view(field.dtype).reshape(field.shape)
        array.flags.writeable = field.writable
        return array


class _Random:
    bits, uniform, normal, integers, shuffle, choice = draws.DRAWS

    def __init__(self, place: Any) -> None:
        self._place = place

    def advance(self) -> Any:
        place = self._place[0]
        self._place[0] = (int(place) + ELEMENT_WEIGHT) % 2**64
        return place
