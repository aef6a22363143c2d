"""Teaches Numba what a `row` is: the addresses of a call's arrays, and a row's index.

Shapes are part of the type. So loops have constant lengths, most bounds checks fold away, and
nothing is copied or reference-counted between the batch's arrays and the author's code.
"""

from __future__ import annotations

import hashlib
import inspect
from typing import Any

import numpy as np
from numba import from_dtype, types
from numba.core import cgutils, ir
from numba.core.errors import TypingError
from numba.core.rewrites import Rewrite, register_rewrite
from numba.core.typing.templates import AttributeTemplate
from numba.extending import (
    infer_getattr,
    intrinsic,
    lower_getattr_generic,
    lower_setattr_generic,
    models,
    overload_method,
    register_model,
)

from marl_envs.authoring.kernel import draws
from marl_envs.authoring.kernel.fields import (
    RANDOM,
    Field,
    Fields,
    children,
    dotted,
    no_attribute,
    not_assignable,
)
from marl_envs.core.seeding import ELEMENT_WEIGHT, TERM_WEIGHTS


class RowType(types.Type):
    """`row` itself, or a part of it such as `row.red`."""

    def __init__(self, fields: Fields, path: tuple[str, ...] = ()) -> None:
        self.fields, self.path = fields, path
        tag = hashlib.blake2b(repr(fields).encode(), digest_size=8).hexdigest()
        super().__init__(f"{dotted(path)}<{tag}>")


class RandomType(types.Type):
    def __init__(self) -> None:
        super().__init__("row.random")


_STREAM = types.CPointer(types.int64)


class _RowModel(models.StructModel):
    def __init__(self, manager: Any, row: RowType) -> None:
        addresses = types.UniTuple(types.intp, len(row.fields))
        members = [("addresses", addresses), ("index", types.intp), ("stream", _STREAM)]
        super().__init__(manager, row, members)


class _RandomModel(models.StructModel):
    def __init__(self, manager: Any, random: RandomType) -> None:
        super().__init__(manager, random, [("stream", _STREAM)])


class _RowAttributes(AttributeTemplate):
    key = RowType

    def generic_resolve(self, row: RowType, name: str) -> Any:
        return _attribute_type(row, name)


class _AssignmentCheck(Rewrite):
    """Rewrites nothing. This is the last stage at which a value's own type is known."""

    def match(self, function: Any, block: Any, type_of: Any, signatures: Any) -> bool:
        for step in block.find_insts(ir.SetAttr):
            row, is_float = (
                type_of[step.target.name],
                isinstance(type_of[step.value.name], types.Float),
            )
            if isinstance(row, RowType):
                problem = not_assignable(row.fields, row.path, step.attr, is_float)
                if problem:
                    raise TypingError(problem, loc=step.loc)
        return False


def _attribute_type(row: RowType, name: str) -> Any:
    if name == RANDOM and not row.path:
        return RandomType()
    places = children(row.fields, row.path)
    if name not in places:
        raise TypingError(no_attribute(row.fields, row.path, name))
    at = places[name]
    if at is None:
        return RowType(row.fields, (*row.path, name))
    field = row.fields[at]
    item = from_dtype(np.dtype(field.dtype))
    if not field.shape:
        return item
    return types.Array(item, len(field.shape), "C", readonly=not field.writable)


def _pointer(context: Any, builder: Any, parts: Any, field: Field, at: int) -> Any:
    """Where this row's values of a field start."""
    item = context.get_data_type(from_dtype(np.dtype(field.dtype)))
    start = builder.inttoptr(builder.extract_value(parts.addresses, at), item.as_pointer())
    if field.shared:
        return start
    count = parts.index.type(field.size // np.dtype(field.dtype).itemsize)
    return builder.gep(start, [builder.mul(parts.index, count)], inbounds=True)


def _get(context: Any, builder: Any, row: RowType, value: Any, name: str) -> Any:
    result = _attribute_type(row, name)
    if isinstance(result, RowType):
        return value
    parts = cgutils.create_struct_proxy(row)(context, builder, value=value)
    if isinstance(result, RandomType):
        random = cgutils.create_struct_proxy(result)(context, builder)
        random.stream = parts.stream
        return random._getvalue()
    at = children(row.fields, row.path)[name]
    assert at is not None
    field = row.fields[at]
    pointer = _pointer(context, builder, parts, field, at)
    if not field.shape:
        return context.unpack_value(builder, result, pointer)
    whole, itemsize = parts.index.type, np.dtype(field.dtype).itemsize
    strides = [itemsize * int(np.prod(field.shape[dim + 1 :])) for dim in range(result.ndim)]
    array = context.make_array(result)(context, builder)
    context.populate_array(
        array,
        data=pointer,
        shape=list(map(whole, field.shape)),
        strides=list(map(whole, strides)),
        itemsize=whole(itemsize),
        meminfo=None,
    )
    return array._getvalue()


def _set(context: Any, builder: Any, signature: Any, arguments: Any, name: str) -> None:
    row, given = signature.args
    at, item = children(row.fields, row.path)[name], _attribute_type(row, name)
    assert at is not None
    parts = cgutils.create_struct_proxy(row)(context, builder, value=arguments[0])
    value = context.cast(builder, arguments[1], given, item)
    context.pack_value(builder, item, value, _pointer(context, builder, parts, row.fields[at], at))


def row_opener(fields: Fields) -> Any:
    """`open_row(addresses, index, salt)`, which also sets the fields that start afresh."""
    row = RowType(fields)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        parts = cgutils.create_struct_proxy(row)(context, builder)
        parts.addresses, parts.index, place = arguments
        pointers = [_pointer(context, builder, parts, x, at) for at, x in enumerate(fields)]
        for pointer, weight in zip(pointers, TERM_WEIGHTS, strict=False):
            place = builder.add(place, builder.mul(builder.load(pointer), place.type(weight)))
        parts.stream = cgutils.alloca_once_value(builder, place)
        for field, pointer in zip(fields, pointers, strict=True):
            size = parts.index.type(field.size)
            if field.copy_of is not None:
                cgutils.raw_memcpy(builder, pointer, pointers[field.copy_of], size, 1)
            elif field.fill is not None:
                cgutils.memset(builder, pointer, size, field.fill)
        return parts._getvalue()

    def open_row(typing: Any, addresses: Any, index: Any, salt: Any) -> Any:
        return row(addresses, types.intp, types.int64), generate

    return intrinsic(open_row)


def _byte_at(typing: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(builder.inttoptr(arguments[0], cgutils.voidptr_t))

    return types.uint8(types.intp), generate


def _next_bits(typing: Any, random: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        stream = cgutils.create_struct_proxy(random)(context, builder, value=arguments[0]).stream
        bits = builder.load(stream)
        word = bits.type
        builder.store(builder.add(bits, word(ELEMENT_WEIGHT)), stream)
        for shift, factor in draws.MIX_ROUNDS:
            bits = builder.mul(builder.xor(bits, builder.lshr(bits, word(shift))), word(factor))
        bits = builder.xor(bits, builder.lshr(bits, word(draws.MIX_LAST_SHIFT)))
        return builder.and_(bits, word(2**63 - 1))

    return types.int64(random), generate


byte_at, next_bits = intrinsic(_byte_at), intrinsic(_next_bits)


def _add_draw(draw: Any) -> None:
    def choose(*args: Any, **kwargs: Any) -> Any:
        return draw

    choose.__signature__ = inspect.signature(draw)  # type: ignore[attr-defined]
    overload_method(RandomType, draw.__name__)(choose)


register_model(RowType)(_RowModel)
register_model(RandomType)(_RandomModel)
infer_getattr(_RowAttributes)
register_rewrite("after-inference")(_AssignmentCheck)
lower_getattr_generic(RowType)(_get)
lower_setattr_generic(RowType)(_set)
overload_method(RandomType, "bits")(lambda random: lambda random: next_bits(random))
for _draw in draws.uniform, draws.normal, draws.integers:
    _add_draw(_draw)
