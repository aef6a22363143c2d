"""NumPy's `clip` of integers to float bounds. Numba's rounds the result to the array's type."""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import types
from numba.core import ir, ir_utils
from numba.core.compiler_machinery import FunctionPass, register_pass
from numba.core.imputils import impl_ret_borrowed
from numba.extending import intrinsic

from marl_envs.authoring.kernel.compiler import rewriting

_NAMES = "a", "a_min", "a_max"


def _in_floats(result: Any, array: Any, low: Any, high: Any) -> Any:
    return np.clip(array.astype(np.float64), low, high)


def _if_uncut(result: Any, array: Any, low: Any, high: Any) -> Any:
    if (result != np.clip(array.astype(np.float64), low, high)).any():
        raise ValueError("This clip gives a fraction, and the hook needs whole numbers of it.")
    return result


def _unrounded(keeps_types: bool) -> Any:
    def exact_clip(typing: Any, result: Any, array: Any, low: Any, high: Any) -> Any:
        kinds = result, array, low, high
        is_whole = isinstance(array, types.Array) and array.dtype not in types.real_domain
        if not (is_whole and any(getattr(x, "dtype", x) in types.real_domain for x in (low, high))):
            return result(*kinds), rewriting.first_argument

        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            function = _if_uncut if keeps_types else _in_floats
            return context.compile_internal(builder, function, signature, arguments)

        return (result if keeps_types else result.copy(dtype=types.float64))(*kinds), generate

    return intrinsic(exact_clip)


_UNROUNDED = {keeps_types: _unrounded(keeps_types) for keeps_types in (False, True)}


def _item_or_none(typing: Any, values: Any, index: Any) -> Any:
    at = index.literal_value
    kind = values[at] if at < len(values) else types.none

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        if at >= len(values):
            return context.get_dummy_value()
        return impl_ret_borrowed(context, builder, kind, builder.extract_value(arguments[0], at))

    return kind(values, index), generate


_ITEM = intrinsic(prefer_literal=True)(_item_or_none)


def _item(block: Any, step: Any, values: Any, at: int) -> Any:
    index = rewriting.insert(block, step, ir.Const(at, step.loc))
    return rewriting.insert(block, step, rewriting.call_of(block, step, _ITEM, [values, index]))


class ExactClips(FunctionPass):
    """Runs before inference."""

    _name = "marl_envs_exact_clips"

    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        definitions = ir_utils.build_definitions(state.func_ir.blocks)
        for block, step in rewriting.calls(state.func_ir):
            call, own = step.value, definitions[step.value.func.name][0]
            callee = rewriting.callee_of(call, definitions)
            is_method = callee is None and rewriting.attribute(own) == "clip"
            if not (is_method or callee is np.clip):
                continue
            given = [own.value, *call.args] if is_method else call.args
            if call.vararg is not None and "out" not in dict(call.kws):
                rest = range(len(_NAMES) - len(given) - len(dict(call.kws).keys() & _NAMES))
                given = [*given, *(_item(block, step, call.vararg, at) for at in rest)]
            named = dict(zip((*_NAMES, "out"), given, strict=False)) | dict(call.kws)
            if "a" in named and named.keys() <= set(_NAMES):
                parts = call, ir.Const(None, step.loc)
                result, none = (rewriting.insert(block, step, x) for x in parts)
                arguments = [result, *(named.get(name, none) for name in _NAMES)]
                exact = _UNROUNDED["clips" in state.func_id.func.kept]
                step.value = rewriting.call_of(block, step, exact, arguments)
        return True


register_pass(mutates_CFG=False, analysis_only=False)(ExactClips)
