"""Teaches Numba what a `row` is: a table with the address of each of the row's slots.

Shapes are part of the type. So loops have constant lengths, most bounds checks fold away, and
nothing is copied or reference-counted between the batch's arrays and the author's code.
"""

from __future__ import annotations

import hashlib
import inspect
import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import from_dtype, typeof, types
from numba.core import cgutils
from numba.core.errors import TypingError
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

from marl_envs.authoring.kernel import draws, phases
from marl_envs.authoring.kernel.compiler.emit import move_bytes
from marl_envs.authoring.kernel.fields import Copies, Field, Namespace, Random
from marl_envs.authoring.streams import ELEMENT_WEIGHT

# Put before an attribute's name once it is typed, since Numba has checks for names like "view".
ESCAPE = "."


class _TableType(types.Type):
    def __init__(self, title: str, node: Any) -> None:
        self.node = node
        tag = hashlib.blake2b(repr(node).encode(), digest_size=8).hexdigest()
        super().__init__(f"{title}<{tag}>")


class RowType(_TableType):
    """`row` itself, or a part of it such as `row.red`."""

    def __init__(self, part: Namespace) -> None:
        super().__init__(part.title, part)


class _CopiesType(_TableType):
    def __init__(self, copies: Copies) -> None:
        super().__init__("copies", copies)


class _RandomType(types.Type):
    """The address of the place in the row's stream."""

    def __init__(self) -> None:
        super().__init__("row.random")


class _RowAttributes(AttributeTemplate):
    key = RowType

    def generic_resolve(self, row: RowType, name: str) -> Any:
        return _type_of(_node(row, name))


def _node(row: RowType, name: str) -> Any:
    name = name.removeprefix(ESCAPE)
    if name not in row.node.names:
        raise TypingError(row.node.no_attribute(name))
    return row.node.names[name]


def _type_of(node: Any) -> Any:
    if isinstance(node, Field):
        item, rank = from_dtype(np.dtype(node.dtype)), len(node.shape)
        return types.Array(item, rank, "C", readonly=not node.writable) if rank else item
    if isinstance(node, Namespace):
        return RowType(node)
    if isinstance(node, Copies):
        return _CopiesType(node)
    return _RandomType() if isinstance(node, Random) else typeof(node)


def _address(builder: Any, table: Any, slot: int) -> Any:
    addresses = builder.bitcast(table, cgutils.voidptr_t.as_pointer())
    return builder.load(cgutils.gep_inbounds(builder, addresses, slot))


def _pointer(context: Any, builder: Any, table: Any, field: Field) -> Any:
    item = context.get_data_type(from_dtype(np.dtype(field.dtype)))
    return builder.bitcast(_address(builder, table, field.slot), item.as_pointer())


def _get(context: Any, builder: Any, row: RowType, table: Any, name: str) -> Any:
    node = _node(row, name)
    result = _type_of(node)
    if isinstance(node, Namespace | Copies):
        return table
    if isinstance(node, Random):
        return _address(builder, table, node.slot)
    if not isinstance(node, Field):
        return context.get_constant(result, node)
    pointer = _pointer(context, builder, table, node)
    if not node.shape:
        return context.unpack_value(builder, result, pointer)
    whole, itemsize = cgutils.intp_t, np.dtype(node.dtype).itemsize
    strides = [itemsize * math.prod(node.shape[dim + 1 :]) for dim in range(result.ndim)]
    model, dims = context.data_model_manager[result], ir.ArrayType(whole, result.ndim)
    kind = model.get_value_type()
    members = [member(None) for member in kind.elements]  # It has no owner.
    known = {"nitems": whole(math.prod(node.shape)), "itemsize": whole(itemsize)}
    known.update(shape=dims(list(node.shape)), strides=dims(strides))
    for member, value in known.items():
        members[model.get_field_position(member)] = value
    return builder.insert_value(kind(members), pointer, model.get_field_position("data"))


def _set(context: Any, builder: Any, signature: Any, arguments: Any, name: str) -> None:
    row, given = signature.args
    field = _node(row, name)
    value = context.cast(builder, arguments[1], given, _type_of(field))
    pointer = _pointer(context, builder, arguments[0], field)
    context.pack_value(builder, _type_of(field), value, pointer)


def _each(typing: Any, parts: Any, function: Any, one: Any, two: Any) -> Any:
    calls = [
        function.get_call_type(typing, (RowType(part), one, two), {})
        for part in parts.node.names.values()
    ]

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        table, _, *others = arguments
        total = cgutils.intp_t(0)
        for call in calls:
            value = context.get_function(function, call)(builder, (table, *others))
            total = builder.or_(total, context.cast(builder, value, call.return_type, types.intp))
        return total

    return types.intp(parts, function, one, two), generate


def _copy(typing: Any, copies: Any, piece: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        table, index = arguments
        for target, source, size, itemsize in copies.node.moves:
            count = index.type(size // copies.node.pieces)
            offset = [builder.mul(index, count)]
            to, start = (
                x if x is None else builder.gep(_address(builder, table, x), offset, inbounds=True)
                for x in (target, source)
            )
            move_bytes(builder, to, start, count, itemsize)
        return context.get_dummy_value()

    return types.none(copies, types.intp), generate


def _advance(typing: Any, random: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = builder.bitcast(arguments[0], cgutils.intp_t.as_pointer())
        place = builder.load(pointer)
        builder.store(builder.add(place, place.type(ELEMENT_WEIGHT)), pointer)
        return place

    return types.uint64(random), generate


PRIMITIVES = {phases.each: intrinsic(_each), phases.copy: intrinsic(_copy)}
_next_place = intrinsic(_advance)


def _add_draw(draw: Any) -> None:
    def choose(*args: Any, **kwargs: Any) -> Any:
        return draw

    choose.__signature__ = inspect.signature(draw)  # type: ignore[attr-defined]
    overload_method(_RandomType, draw.__name__)(choose)


for _kind in RowType, _CopiesType, _RandomType:
    register_model(_kind)(models.OpaqueModel)
infer_getattr(_RowAttributes)
lower_getattr_generic(RowType)(_get)
lower_setattr_generic(RowType)(_set)
overload_method(_RandomType, "advance")(lambda random: lambda random: _next_place(random))
for _draw in draws.DRAWS:
    _add_draw(_draw)
