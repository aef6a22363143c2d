"""Copies all of a step's tensors into `[rows, time]` ones, in one call of machine code.

For a small batch, torch's calls take several times as long as the copies.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from functools import cache, partial
from struct import Struct
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from torch import Tensor

from marl_envs.authoring.kernel.compiler.emit import ADDRESS, WORD, move_bytes, prefetch
from marl_envs.env.memory import CACHE_LINE

_HEAD = 3  # words of the table: the numbers of columns, rows and steps
_WIDTHS = 1, 2, 4, 8, 16, 32, CACHE_LINE  # A row moves as the widest of these that fits in it.
_AHEAD = 16  # rows
_address = Tensor.data_ptr


class CompiledScatter:
    """A `Scatter`. After its head, the table has each column's size, address and source."""

    def __init__(self, columns: list[Tensor], rows: int, length: int) -> None:
        count, sizes = len(columns), [x.nbytes // (rows * length) for x in columns]
        words = [count, rows, length, *sizes, *map(_address, columns), *[0] * count]
        self._columns, self._table = columns, np.array(words, np.int64)
        start = self._table[-count:].data
        self._point_to = partial(Struct(f"{count}q").pack_into, start, 0)
        self._copy = partial(_compiled()[0], self._table.ctypes.data)

    def __call__(self, at: int, values: Sequence[Tensor]) -> None:
        self._point_to(*map(_address, values))
        self._copy(at)


@cache
def _compiled() -> tuple[Callable[[int, int], None], Any]:
    """The function, and the library that keeps it."""
    with global_compiler_lock:
        library = cpu_target.target_context.codegen().create_library("scatter")
        module = library.create_ir_module("scatter")
        function = ir.Function(module, ir.FunctionType(ir.VoidType(), [WORD, WORD]), "scatter")
        function.attributes.add("optsize")  # Unrolling would only take time to compile.
        _emit(ir.IRBuilder(function.append_basic_block()), *function.args)
        library.add_ir_module(module)
        address = library.get_pointer_to_function("scatter")
    return ctypes.PYFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)(address), library


def _emit(builder: Any, table: Any, time: Any) -> None:
    def word(at: Any) -> Any:
        return builder.load(builder.gep(builder.inttoptr(table, WORD.as_pointer()), [at]))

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
    builder.ret_void()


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
