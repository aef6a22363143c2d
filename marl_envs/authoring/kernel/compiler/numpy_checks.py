"""Checks that NumPy's functions make, and Numba's versions of them leave out."""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import types
from numba.core import ir
from numba.core.errors import TypingError
from numba.extending import register_jitable

READ_ONLY = "This array is read-only in this hook."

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
