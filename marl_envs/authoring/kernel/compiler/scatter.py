"""A `Scatter`: it stores a step, and numbers its trajectories, in one call of machine code each.

For a small batch, torch's and NumPy's calls take several times as long as the work.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from functools import cache, partial
from struct import Struct
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba.core import cgutils
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from torch import Tensor

from marl_envs.authoring.kernel.compiler.emit import ADDRESS, WORD, move_bytes, prefetch
from marl_envs.env.memory import CACHE_LINE, cpu_allocator

_HEAD = 3  # words of the table: the numbers of columns, rows and steps
_WIDTHS = 1, 2, 4, 8, 16, 32, CACHE_LINE  # A row moves as the widest of these that fits in it.
_AHEAD = 16  # rows
_address = Tensor.data_ptr


class CompiledScatter:
    @staticmethod
    def copier(
        columns: list[Tensor], rows: int, length: int
    ) -> Callable[[int, Sequence[Tensor]], None]:
        """After its head, the table has each column's size, address and source."""
        sizes = [x.nbytes // (rows * length) for x in columns]
        head = [len(columns), rows, length, *sizes, *map(_address, columns)]
        return _Call("scatter", head, len(columns), columns).run

    @staticmethod
    def renumberer(
        ended: Tensor, rows: int, length: int, counter: Tensor
    ) -> Callable[[int, Tensor], Tensor]:
        head = [rows, length, _address(ended), _address(counter)]
        run = _Call("renumber", head, 2, [ended, counter]).run
        allocate = cpu_allocator([(ended.shape[:-2], torch.int64)])

        def renumbered(at: int, ids: Tensor) -> Tensor:
            (new,) = allocate()
            run(at, (ids, new))
            return new

        return renumbered


class _Call:
    """Of a `function(table, time)`. The table ends with the addresses of `count` tensors."""

    def __init__(self, function: str, head: list[int], count: int, kept: list[Tensor]) -> None:
        self._kept, self._table = kept, np.array([*head, *[0] * count], np.int64)
        self._point_to = partial(Struct(f"{count}q").pack_into, self._table[-count:].data, 0)
        kind = ctypes.PYFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)
        self._function = partial(kind(_compiled()[0][function]), self._table.ctypes.data)

    def run(self, at: int, tensors: Sequence[Tensor]) -> None:
        self._point_to(*map(_address, tensors))
        self._function(at)


@cache
def _compiled() -> tuple[dict[str, int], Any]:
    """The functions' addresses, and the library that keeps them."""
    emitters = {"scatter": _emit_copy, "renumber": _emit_renumbering}
    with global_compiler_lock:
        library = cpu_target.target_context.codegen().create_library("scatter")
        module = library.create_ir_module("scatter")
        for name, emit in emitters.items():
            function = ir.Function(module, ir.FunctionType(ir.VoidType(), [WORD, WORD]), name)
            function.attributes.add("optsize")  # Unrolling would only take time to compile.
            builder, (table, time) = ir.IRBuilder(function.append_basic_block()), function.args
            emit(builder, builder.inttoptr(table, WORD.as_pointer()), time)
            builder.ret_void()
        library.add_ir_module(module)
        return {name: library.get_pointer_to_function(name) for name in emitters}, library


def _emit_renumbering(builder: Any, table: Any, time: Any) -> None:
    rows, length, *addresses = (builder.load(builder.gep(table, [WORD(at)])) for at in range(6))
    ended = builder.gep(builder.inttoptr(addresses[0], ADDRESS), [time])
    counter, old, new = (builder.inttoptr(x, WORD.as_pointer()) for x in addresses[1:])
    with cgutils.for_range(builder, rows) as row:
        flag = builder.load(builder.gep(ended, [builder.mul(row.index, length)]))
        flag, fresh = cgutils.is_not_null(builder, flag), builder.load(counter)
        kept = builder.load(builder.gep(old, [row.index]))
        builder.store(builder.select(flag, fresh, kept), builder.gep(new, [row.index]))
        builder.store(builder.add(fresh, builder.zext(flag, WORD)), counter)


def _emit_copy(builder: Any, table: Any, time: Any) -> None:
    def word(at: Any) -> Any:
        return builder.load(builder.gep(table, [at]))

    count, rows, length = (word(WORD(at)) for at in range(_HEAD))
    with cgutils.for_range(builder, count) as column:
        first = builder.add(column.index, WORD(_HEAD))
        size, *ends = (word(builder.add(first, builder.mul(count, WORD(k)))) for k in range(3))
        target, source = (builder.inttoptr(x, ADDRESS) for x in ends)
        target, pitch = builder.gep(target, [builder.mul(time, size)]), builder.mul(size, length)
        for width in _WIDTHS:
            fits = builder.icmp_unsigned(">=", size, WORD(width))
            if width < _WIDTHS[-1]:
                fits = builder.and_(fits, builder.icmp_unsigned("<", size, WORD(2 * width)))
            with builder.if_then(fits), cgutils.for_range(builder, rows) as row:
                to = builder.gep(target, [builder.mul(row.index, pitch)])
                origin = builder.gep(source, [builder.mul(row.index, size)])
                _move_row(builder, to, origin, size, width, builder.mul(pitch, WORD(_AHEAD)))


def _move_row(builder: Any, target: Any, source: Any, size: Any, width: int, ahead: Any) -> None:
    """The last move may overlap the one before, so that none reaches past the row."""

    def move(offset: Any) -> None:
        to, origin = (builder.gep(x, [offset]) for x in (target, source))
        prefetch(builder, builder.gep(to, [ahead]), 1)
        move_bytes(builder, to, origin, WORD(width), 1)

    last = builder.sub(size, WORD(width))
    with cgutils.for_range_slice(builder, WORD(0), last, WORD(width)) as (offset, _):
        move(offset)
    move(last)
