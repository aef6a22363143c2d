"""`a[:] = b` as a loop of our own, and NumPy's rule for operands that overlap their result.

Numba's version formats its error message in compiled code, which takes seconds to compile, and
needs an allocator that a GPU lacks.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import reduce
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.np import arrayobj

from marl_envs.authoring.kernel.compiler.emit import ADDRESS, WORD, smaller

_MISMATCH = "cannot assign slice from input of different size"


class _Array(NamedTuple):
    kind: Any
    data: Any
    shape: Sequence[Any]
    strides: Sequence[Any]

    @classmethod
    def of(cls, context: Any, builder: Any, kind: Any, value: Any) -> _Array:
        array = context.make_array(kind)(context, builder, value)
        lists = (cgutils.unpack_tuple(builder, x, kind.ndim) for x in (array.shape, array.strides))
        return cls(kind, array.data, *lists)

    def pointer(self, context: Any, builder: Any, index: Sequence[Any]) -> Any:
        address = builder.bitcast(self.data, ADDRESS)
        for at, stride in zip(index, self.strides, strict=True):
            address = builder.gep(address, [builder.mul(at, stride)], inbounds=True)
        return builder.bitcast(address, self.data.type)


def assign(
    context: Any, builder: Any, on_cpu: bool, kinds: Sequence[Any], values: Sequence[Any]
) -> None:
    """Copy an array, or a tuple of numbers, into an array. NumPy's rules hold."""
    target = _Array.of(context, builder, kinds[0], values[0])
    if isinstance(kinds[1], types.BaseTuple):
        source = _from_tuple(context, builder, kinds[1], values[1], target.kind.dtype)
        _copy(context, builder, target, _broadcast(context, builder, source, target.shape))
        return
    source = _Array.of(context, builder, kinds[1], values[1])
    alike = {(x.dtype, x.ndim, x.layout) for x in kinds} == {(kinds[0].dtype, kinds[0].ndim, "C")}
    if not (on_cpu and alike):  # A GPU would move a block byte by byte.
        _assign_array(context, builder, target, source)
        return
    same, size = cgutils.true_bit, _itemsize(context, target)
    for own, other in zip(target.shape, source.shape, strict=True):
        same = builder.and_(same, builder.icmp_signed("==", own, other))
        size = builder.mul(size, own)
    with builder.if_else(same, likely=True) as (as_one_block, by_element):
        with as_one_block:
            cgutils.raw_memmove(builder, target.data, source.data, size, 1)
        with by_element:
            _assign_array(context, builder, target, source)


def _assign_array(context: Any, builder: Any, target: _Array, source: _Array) -> None:
    source = _broadcast(context, builder, source, target.shape)
    overlap = _overlap(context, builder, target, source)
    with builder.if_else(overlap, likely=False) as (overlapping, apart):
        with apart:
            _copy(context, builder, target, source)
        with overlapping, builder.if_else(_shifted(context, builder, target, source)) as (yes, no):
            with yes:
                addresses = (builder.ptrtoint(x.data, WORD) for x in (target, source))
                _copy(context, builder, target, source, builder.icmp_unsigned(">", *addresses))
            with no:
                between = _copy_on_heap(context, builder, source)
                _copy(context, builder, target, between)
                _free(builder, between.data)


def _from_tuple(context: Any, builder: Any, kind: Any, value: Any, dtype: Any) -> _Array:
    array, item = types.Array(dtype, 1, "C"), context.get_data_type(dtype)
    data = cgutils.alloca_once(builder, item, len(kind))
    for at, (own, part) in enumerate(zip(kind, cgutils.unpack_tuple(builder, value), strict=True)):
        pointer = cgutils.gep_inbounds(builder, data, at)
        arrayobj.store_item(
            context, builder, array, context.cast(builder, part, own, dtype), pointer
        )
    return _Array(array, data, [WORD(len(kind))], [WORD(context.get_abi_sizeof(item))])


def _broadcast(
    context: Any, builder: Any, source: _Array, shape: Sequence[Any], message: str = _MISMATCH
) -> _Array:
    lacking = len(shape) - len(source.shape)
    sizes = [*[WORD(1)] * lacking, *source.shape]
    wanted = [*[WORD(1)] * -lacking, *shape]
    strides = [*[WORD(0)] * lacking, *source.strides]
    for at, (size, other) in enumerate(zip(sizes, wanted, strict=True)):
        repeats = builder.icmp_signed("!=", size, other)
        with cgutils.if_unlikely(
            builder, builder.and_(repeats, builder.icmp_signed("!=", size, WORD(1)))
        ):
            context.call_conv.return_user_exc(builder, ValueError, (message,))
        strides[at] = builder.select(repeats, WORD(0), strides[at])
    return source._replace(shape=shape, strides=strides[len(strides) - len(shape) :])


def _itemsize(context: Any, array: _Array) -> Any:
    return WORD(context.get_abi_sizeof(array.data.type.pointee))


def _extent(context: Any, builder: Any, array: _Array) -> tuple[Any, Any]:
    """The lowest address, and the one after the highest. Those of an empty array don't matter."""
    start = builder.ptrtoint(array.data, WORD)
    stop = builder.add(start, _itemsize(context, array))
    for size, stride in zip(array.shape, array.strides, strict=True):
        reach = builder.mul(builder.sub(size, WORD(1)), stride)
        down = smaller(builder, reach, WORD(0))
        start, stop = builder.add(start, down), builder.add(stop, builder.sub(reach, down))
    return start, stop


def _shifted(context: Any, builder: Any, target: _Array, source: _Array) -> Any:
    """Whether both have the same strides, with addresses that rise from element to element."""
    same = cgutils.true_bit if target.kind.dtype == source.kind.dtype else cgutils.false_bit
    span = _itemsize(context, target)
    for size, own, other in reversed(
        list(zip(target.shape, target.strides, source.strides, strict=True))
    ):
        fits = builder.and_(
            builder.icmp_signed("==", own, other), builder.icmp_signed(">=", own, span)
        )
        same = builder.and_(same, fits)
        span = builder.add(span, builder.mul(own, builder.sub(size, WORD(1))))
    return same


def _copy(
    context: Any, builder: Any, target: _Array, source: _Array, backwards: Any = None
) -> None:
    with cgutils.loop_nest(builder, target.shape, WORD) as index:
        if backwards is not None:
            index = [
                builder.select(backwards, builder.sub(builder.sub(size, WORD(1)), at), at)
                for size, at in zip(target.shape, index, strict=True)
            ]
        pointers = [x.pointer(context, builder, index) for x in (target, source)]
        value = arrayobj.load_item(context, builder, source.kind, pointers[1])
        value = context.cast(builder, value, source.kind.dtype, target.kind.dtype)
        arrayobj.store_item(context, builder, target.kind, value, pointers[0])


def apart_from(
    context: Any, builder: Any, result: tuple[Any, Any], operand: tuple[Any, Any]
) -> AbstractContextManager[Any]:
    """Gives `operand`, or a copy if writing `result` could change what has yet to be read.

    Each is a type and a value. Numba's `a += b` reads `b` while it writes `a`, and past the end of
    a `b` that is too short.
    """
    target, source = (_Array.of(context, builder, *x) for x in (result, operand))
    _broadcast(context, builder, source, target.shape, "an operand does not fit its result's shape")
    overlap = _overlap(context, builder, target, source)
    if (target.kind.dtype, target.kind.ndim) == (source.kind.dtype, source.kind.ndim):
        own, other = ((x.data, *x.shape, *x.strides) for x in (target, source))
        differs = (builder.icmp_unsigned("!=", *pair) for pair in zip(own, other, strict=True))
        overlap = builder.and_(overlap, reduce(builder.or_, differs))
    return _copied_if(context, builder, operand, overlap)


def index_apart_from(
    context: Any, builder: Any, result: tuple[Any, Any], index: tuple[Any, Any]
) -> AbstractContextManager[Any]:
    """The same for an array that says where `result` is written."""
    target, source = (_Array.of(context, builder, *x) for x in (result, index))
    return _copied_if(context, builder, index, _overlap(context, builder, target, source))


@contextmanager
def _copied_if(context: Any, builder: Any, operand: tuple[Any, Any], overlap: Any) -> Iterator[Any]:
    source = _Array.of(context, builder, *operand)
    array = context.make_array(source.kind)(context, builder, operand[1])
    with builder.if_then(overlap, likely=False):
        copy = _copy_on_heap(context, builder, source)
        array.data, array.strides = copy.data, cgutils.pack_array(builder, copy.strides, WORD)
    yield array._getvalue()
    with builder.if_then(overlap, likely=False):
        _free(builder, array.data)


def forwards(context: Any, builder: Any, kind: Any, value: Any) -> Any:
    """The same elements of an array with one dimension, in the order of their addresses."""
    line = _Array.of(context, builder, kind, value)
    array = context.make_array(kind)(context, builder, value)
    is_reversed = cgutils.is_neg_int(builder, line.strides[0])
    last = line.pointer(context, builder, [builder.sub(line.shape[0], WORD(1))])
    array.data = builder.select(is_reversed, last, line.data)
    stride = builder.select(is_reversed, builder.neg(line.strides[0]), line.strides[0])
    array.strides = cgutils.pack_array(builder, [stride], WORD)
    return array._getvalue()


def _overlap(context: Any, builder: Any, one: _Array, other: _Array) -> Any:
    extents = (*_extent(context, builder, one), *_extent(context, builder, other))
    return arrayobj.extents_may_overlap(context, builder, *extents)


def _copy_on_heap(context: Any, builder: Any, source: _Array) -> _Array:
    """For the rare `a[:] = a[::-1]`. CUDA has `malloc` and `free` too."""
    strides, size = list(source.strides), _itemsize(context, source)
    dims = range(len(strides))
    for dim in dims if source.kind.layout == "F" else reversed(dims):
        strides[dim], size = size, builder.mul(size, source.shape[dim])
    room = _call(builder, "malloc", ADDRESS, builder.add(size, WORD(1)))
    with cgutils.if_unlikely(builder, cgutils.is_null(builder, room)):
        message = "No memory is left for a copy between overlapping slices. Use a scratch array."
        context.call_conv.return_user_exc(builder, MemoryError, (message,))
    copy = source._replace(data=builder.bitcast(room, source.data.type), strides=strides)
    _copy(context, builder, copy, source)
    return copy


def _free(builder: Any, data: Any) -> None:
    _call(builder, "free", ir.VoidType(), builder.bitcast(data, ADDRESS))


def _call(builder: Any, name: str, result: Any, argument: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), [argument])
