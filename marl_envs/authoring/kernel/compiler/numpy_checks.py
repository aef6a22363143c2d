"""Checks for where Numba would silently differ from NumPy or Python."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils, ir
from numba.core.errors import TypingError
from numba.extending import register_jitable

READ_ONLY = "This array is read-only in this hook."
_NEGATIVE_POWER = "A whole number can't have a negative power. Make it a float, as in 2.0 ** -k."
_LOST_FRACTION = "A list of whole numbers can't hold this float. Start it as [0.0] * n."
_NO_INTEGER = "A whole number can't be infinite, NaN or above 2**63. Use a large number, or floats."
_WHOLE = types.Integer, types.Boolean

# Each with the names of its arguments, and the one that it writes to.
_WRITERS = {np.fill_diagonal: (("a",), "a"), np.dot: (("a", "b", "out"), "out")}
_TAKERS = {
    np.take: ("a", "indices", "axis"),
    np.take_along_axis: ("arr", "indices", "axis"),
    (types.Array, "take"): ("indices", "axis"),
}


def refuse_writes_to_read_only(block: Any, type_of: Any) -> None:
    """A constant that one row changed would reach the next."""
    for step in block.find_insts((ir.SetItem, ir.StaticSetItem)):
        if isinstance(flat := type_of[step.target.name], types.NumpyFlatType):
            _require_writable(flat.array_type, step)
    for call in block.find_exprs("call"):
        function = getattr(type_of[call.func.name], "typing_key", None)
        if function is np.nan_to_num:
            given = _arguments(call, ("x", "copy"))
            if "copy" in given and type_of[given["copy"].name] != types.literal(True):
                _require_writable(type_of[given["x"].name], call)
        elif function in _WRITERS:
            names, target = _WRITERS[function]
            if (array := _arguments(call, names).get(target)) is not None:
                _require_writable(type_of[array.name], call)


def refuse_lost_fraction(context: Any, builder: Any, into: Any, value: tuple[Any, Any]) -> None:
    """Python's list takes a float as it is, and Numba's list of whole numbers would cut it."""
    if isinstance(into, types.List) and cuts_floats(into, value[0]):
        with cgutils.if_unlikely(builder, is_cut(context, builder, into, value)):
            context.call_conv.return_user_exc(builder, ValueError, (_LOST_FRACTION,))


def cuts_floats(container: Any, kind: Any) -> bool:
    return isinstance(container.dtype, _WHOLE) and kind in types.real_domain


def is_cut(context: Any, builder: Any, container: Any, value: tuple[Any, Any]) -> Any:
    """Whether a float changes on its way to the type of the container's elements."""
    kind, number = value
    kept = builder.select(_is_beyond_integers(builder, number), number.type(0), number)
    for old, new in pairwise([kind, types.int64, container.dtype, kind]):
        kept = context.cast(builder, kept, old, new)
    return builder.fcmp_unordered("!=", kept, number)


def refuse_infinite_integer(context: Any, builder: Any, into: Any, value: tuple[Any, Any]) -> None:
    is_whole = isinstance(into, types.Array) and isinstance(into.dtype, types.Integer)
    if is_whole and into.dtype != types.uint64:
        require_integer(context, builder, value)


def require_integer(context: Any, builder: Any, value: tuple[Any, Any]) -> None:
    """For a float that no integer holds, LLVM leaves the conversion undefined, and drops writes."""
    if value[0] in types.real_domain:
        with cgutils.if_unlikely(builder, _is_beyond_integers(builder, value[1])):
            context.call_conv.return_user_exc(builder, OverflowError, (_NO_INTEGER,))


def _is_beyond_integers(builder: Any, number: Any) -> Any:
    is_low = builder.fcmp_unordered("<", number, number.type(-(2.0**63)))
    return builder.or_(is_low, builder.fcmp_ordered(">=", number, number.type(2.0**63)))


def refuse_negative_power(context: Any, builder: Any, base: Any, exponent: Any) -> None:
    """Each is a type and a value. Of whole numbers, Numba would give 0."""
    if isinstance(base[0], _WHOLE) and isinstance(exponent[0], types.Integer):
        base, exponent = (context.cast(builder, x, own, types.int64) for own, x in (base, exponent))
        is_fraction = builder.and_(
            cgutils.is_neg_int(builder, exponent),
            builder.icmp_signed("!=", builder.mul(base, base), base.type(1)),
        )
        with cgutils.if_unlikely(builder, is_fraction):
            context.call_conv.return_user_exc(builder, ValueError, (_NEGATIVE_POWER,))


def taken_along_an_axis(call: Any, function: Any) -> list[Any]:
    """The variables for `require_in_range`, if this call takes elements by index."""
    if (names := _TAKERS.get(function)) is None:
        return []
    given = _arguments(call, names)
    if not given.keys() >= set(names):  # With no axis, Numba checks them.
        return []
    return [*([call.func] if len(names) == 2 else []), *(given[name] for name in names)]


def require_in_range(array: Any, indices: Any, axis: Any) -> None:
    size = array.size if axis is None else array.shape[axis]
    for index in np.asarray(indices).ravel():
        if not -size <= index < size:
            raise IndexError("index is out of bounds")


register_jitable(require_in_range)


def _arguments(call: Any, names: tuple[str, ...]) -> dict[str, Any]:
    return dict(zip(names, call.args, strict=False)) | dict(call.kws)


def _require_writable(array: Any, step: Any) -> None:
    if isinstance(array, types.Array) and not array.mutable:
        raise TypingError(READ_ONLY, loc=step.loc)
