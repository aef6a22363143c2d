"""NumPy's `clip` of integers to float bounds. Numba's rounds the result to the array's type."""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import types
from numba.core import ir_utils
from numba.core.compiler_machinery import FunctionPass, register_pass
from numba.extending import intrinsic

from marl_envs.authoring.kernel.compiler import rewriting

_NAMES = "a", "a_min", "a_max"


def _in_floats(result: Any, array: Any, low: Any, high: Any) -> Any:
    return np.clip(array.astype(np.float64), low, high)


def _unrounded(typing: Any, result: Any, array: Any, low: Any, high: Any) -> Any:
    kinds = result, array, low, high
    is_whole = isinstance(array, types.Array) and array.dtype not in types.real_domain
    if not (is_whole and any(getattr(x, "dtype", x) in types.real_domain for x in (low, high))):
        return result(*kinds), rewriting.first_argument

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return context.compile_internal(builder, _in_floats, signature, arguments)

    return result.copy(dtype=types.float64)(*kinds), generate


_UNROUNDED = intrinsic(_unrounded)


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
            named = dict(zip((*_NAMES, "out"), given, strict=False)) | dict(call.kws)
            if named.keys() == set(_NAMES):
                arguments = [rewriting.insert(block, step, call), *map(named.get, _NAMES)]
                step.value = rewriting.call_of(block, step, _UNROUNDED, arguments)
        return True


register_pass(mutates_CFG=False, analysis_only=False)(ExactClips)
