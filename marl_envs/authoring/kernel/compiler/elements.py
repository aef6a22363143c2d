"""Finds one number in an array. Hooks mostly do that, and Numba takes twice the code for it."""

from __future__ import annotations

from functools import reduce
from typing import Any

from numba import types
from numba.core import cgutils


def is_element(array: Any, index: Any) -> bool:
    """Whether an index of this type picks one number from an array of that type."""
    if type(array) is not types.Array or not isinstance(array.dtype, types.Number | types.Boolean):
        return False
    parts = _parts(index)
    return 0 < len(parts) == array.ndim and all(isinstance(x, types.Integer) for x in parts)


def address(context: Any, builder: Any, array: tuple[Any, Any], index: tuple[Any, Any]) -> Any:
    """Each argument is a type and a value. An index out of range raises."""
    kind, model = array[0], context.data_model_manager[array[0]]

    def member(name: str, *inner: int) -> Any:
        return builder.extract_value(array[1], [model.get_field_position(name), *inner])

    shape = [member("shape", dim) for dim in range(kind.ndim)]
    is_tuple = isinstance(index[0], types.BaseTuple)
    given = cgutils.unpack_tuple(builder, index[1], kind.ndim) if is_tuple else [index[1]]
    places, outside = [], []
    for own, value, size in zip(_parts(index[0]), given, shape, strict=True):
        at = context.cast(builder, value, own, types.intp if own.signed else types.uintp)
        if own.signed:
            at = builder.select(builder.icmp_signed("<", at, at.type(0)), builder.add(at, size), at)
        places.append(at)
        outside.append(builder.icmp_unsigned(">=", at, size))
    with cgutils.if_unlikely(builder, reduce(builder.or_, outside)):
        context.call_conv.return_user_exc(builder, IndexError, ("index is out of bounds",))
    strides = [member("strides", dim) for dim in range(kind.ndim) if kind.layout == "A"]
    data = member("data")
    return cgutils.get_item_pointer2(context, builder, data, shape, strides, kind.layout, places)


def _parts(index: Any) -> list[Any]:
    return list(index) if isinstance(index, types.BaseTuple) else [index]
