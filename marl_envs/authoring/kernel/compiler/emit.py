"""Small pieces of LLVM code that the back ends' loops are made of."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from marl_envs.authoring.kernel.calls import on_stack
from marl_envs.authoring.kernel.fields import Home
from marl_envs.authoring.kernel.program import Program
from marl_envs.env.memory import CACHE_LINE

WORD, ADDRESS = cgutils.intp_t, cgutils.voidptr_t


def at_row(builder: Any, start: Any, row: Any, size: int) -> Any:
    return builder.gep(start, [builder.mul(row, WORD(size), flags=["nsw"])], inbounds=True)


def has_bits(builder: Any, mode: Any, bits: int) -> Any:
    return builder.icmp_unsigned("!=", builder.and_(mode, WORD(bits)), WORD(0))


def smaller(builder: Any, one: Any, other: Any) -> Any:
    return builder.select(builder.icmp_signed("<", one, other), one, other)


def pass_on_error(context: Any, builder: Any, status: Any) -> None:
    """Return from the function being built, if the call with this status has raised."""
    with cgutils.if_unlikely(builder, status.is_error):
        context.call_conv.return_status_propagate(builder, status)


def move_bytes(builder: Any, target: Any, source: Any, count: Any, alignment: int) -> None:
    """Copy `count` bytes; with no `source`, clear them."""
    aligned = ir.values.ArgumentAttributes()
    aligned.align = alignment
    kinds = [ADDRESS, WORD] if source is None else [ADDRESS, ADDRESS, WORD]
    function = builder.module.declare_intrinsic(
        "llvm.memset" if source is None else "llvm.memcpy", kinds
    )
    arguments = [target, cgutils.int8_t(0) if source is None else source, count, cgutils.false_bit]
    call = builder.call(function, arguments)
    call.arg_attributes = dict.fromkeys([0] if source is None else [0, 1], aligned)


def stream_bytes(builder: Any, target: Any, source: Any, count: Any) -> None:
    """Copy past the caches, so that the target's old bytes are not read first. Needs a fence."""
    kind = ir.FunctionType(ir.VoidType(), [ADDRESS, ADDRESS, WORD])
    function = cgutils.get_or_insert_function(builder.module, kind, "stream_bytes")
    if function.is_declaration:
        function.linkage = "internal"
        function.attributes.add("noinline")
        _stream(ir.IRBuilder(function.append_basic_block()), *function.args)
    builder.call(function, [target, source, count])


def _stream(builder: Any, target: Any, source: Any, count: Any) -> None:
    """Only whole cache lines can pass, so the two ends are copied as usual."""
    head = smaller(builder, to_next_line(builder, target), count)
    stop = smaller(builder, line_before(builder, target, count), count)
    stream_lines(builder, target, source, head, stop)
    move_bytes(builder, target, source, head, 1)
    tail = builder.sub(count, stop)
    move_bytes(builder, builder.gep(target, [stop]), builder.gep(source, [stop]), tail, 1)
    builder.ret_void()


def stream_lines(builder: Any, target: Any, source: Any, start: Any, stop: Any) -> None:
    """The bytes from `start` to `stop`, which must be whole cache lines of the target."""
    line = ir.VectorType(WORD, CACHE_LINE // 8).as_pointer()
    with cgutils.for_range_slice(builder, start, stop, WORD(CACHE_LINE)) as (at, _):
        to, origin = (builder.bitcast(builder.gep(x, [at]), line) for x in (target, source))
        store = builder.store(builder.load(origin, align=1), to, align=CACHE_LINE)
        store.set_metadata("nontemporal", builder.module.add_metadata([cgutils.int32_t(1)]))


def to_next_line(builder: Any, address: Any) -> Any:
    return builder.urem(builder.neg(builder.ptrtoint(address, WORD)), WORD(CACHE_LINE))


def line_before(builder: Any, address: Any, offset: Any) -> Any:
    """The last offset, up to this one, at which a cache line starts. With none, the first."""
    first = to_next_line(builder, address)
    beyond = builder.sub(offset, smaller(builder, first, offset))
    return builder.add(first, builder.and_(beyond, WORD(-CACHE_LINE)))


def prefetch(builder: Any, start: Any, size: int) -> None:
    """Ask for memory that will be written. Any address will do, since this never faults."""
    kind = ir.FunctionType(ir.VoidType(), [ADDRESS, *[cgutils.int32_t] * 3])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    for offset in range(0, size, CACHE_LINE):
        builder.call(
            function, [builder.gep(start, [WORD(offset)]), *map(cgutils.int32_t, (1, 3, 1))]
        )


def open_row(builder: Any, program: Program, starts: Mapping[int, Any], index: Any) -> Any:
    """The table of the row `index` rows after `starts`. Inlining leaves nothing of it."""
    table, stack = cgutils.alloca_once(builder, ADDRESS, len(program.slots)), on_stack(program)
    for at, slot in enumerate(program.slots):
        if at in stack:
            room = cgutils.alloca_once(builder, ir.ArrayType(cgutils.int8_t, slot.size))
            room.align = slot.itemsize
            address = builder.bitcast(room, ADDRESS)
        elif at in starts:
            size = 0 if slot.home is Home.SHARED else slot.size
            address = at_row(builder, starts[at], index, size)
        else:
            continue
        builder.store(address, cgutils.gep_inbounds(builder, table, at))
    return builder.bitcast(table, ADDRESS)
