"""Indices into arrays: the checks that NumPy makes, and the way to one number.

Hooks mostly pick single numbers, and Numba takes twice the code for that.
"""

from __future__ import annotations

from functools import reduce
from typing import Any

from numba import types
from numba.core import cgutils
from numba.core.errors import TypingError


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
    places, outside = [], []
    for own, value, size in zip(_parts(index[0]), _values(builder, *index), shape, strict=True):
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


def check_masks(context: Any, builder: Any, array: tuple[Any, Any], index: tuple[Any, Any]) -> None:
    """Numba takes a mask that is too short as if the rest were false."""
    parts = _parts(index[0])
    if not isinstance(array[0], types.Array) or not any(map(_is_mask, parts)):
        return
    if any(x.ndim > 1 for x in filter(_is_mask, parts)):
        raise TypingError(
            "A mask may have only one dimension here. Write loops, or use np.where, as in "
            "a[:] = np.where(mask, 0, a)."
        )
    spans = [x.ndim if _is_mask(x) else int(x not in (types.none, types.ellipsis)) for x in parts]
    shape, dim = _shape(context, builder, *array), 0
    for part, value, span in zip(parts, _values(builder, *index), spans, strict=True):
        own = _shape(context, builder, part, value) if _is_mask(part) else []
        for size, wanted in zip(own, shape[dim:], strict=False):
            with cgutils.if_unlikely(builder, builder.icmp_signed("!=", size, wanted)):
                message = "a boolean index must be as long as the dimension that it selects from"
                context.call_conv.return_user_exc(builder, IndexError, (message,))
        dim += len(shape) - sum(spans) if part == types.ellipsis else span


def _is_mask(part: Any) -> bool:
    return isinstance(part, types.Array) and part.dtype == types.boolean


def _shape(context: Any, builder: Any, kind: Any, value: Any) -> list[Any]:
    shape = context.make_array(kind)(context, builder, value).shape
    return list(cgutils.unpack_tuple(builder, shape, kind.ndim))


def _parts(index: Any) -> list[Any]:
    return list(index) if isinstance(index, types.BaseTuple) else [index]


def _values(builder: Any, kind: Any, index: Any) -> list[Any]:
    is_tuple = isinstance(kind, types.BaseTuple)
    return list(cgutils.unpack_tuple(builder, index, len(kind))) if is_tuple else [index]
