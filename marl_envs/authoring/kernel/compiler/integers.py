"""Python's `int(x)`. Numba's leaves a `uint8` unsigned, so `int(a) - int(b)` is never below 0."""

from __future__ import annotations

from typing import Any

from numba import types
from numba.core import cgutils, ir, ir_utils
from numba.core.compiler_machinery import FunctionPass, register_pass
from numba.extending import intrinsic


def _signed_int(typing: Any, value: Any) -> Any:
    if isinstance(value, types.Integer) and not value.signed:  # A sum of such has 64 bits.
        return types.int64(value), lambda context, builder, _, x: builder.zext(x[0], cgutils.intp_t)
    function = typing.resolve_value_type(int)
    signature = typing.resolve_function_type(function, (value,), {})

    def generate(context: Any, builder: Any, own: Any, arguments: Any) -> Any:
        return context.get_function(function, own)(builder, arguments)

    return None if signature is None else (signature, generate)


_INT = intrinsic(_signed_int)


class SignedInts(FunctionPass):
    """Runs before inference. It changes only calls, since `int` also serves as a dtype."""

    _name = "marl_envs_signed_ints"

    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        definitions = ir_utils.build_definitions(state.func_ir.blocks)
        for block in state.func_ir.blocks.values():
            for call in block.find_exprs("call"):
                own = definitions[call.func.name]
                is_plain = len(call.args) == len(own) == 1 and call.func.is_temp
                if is_plain and isinstance(own[0], ir.Global) and own[0].value is int:
                    own[0].value = _INT
        return True


register_pass(mutates_CFG=False, analysis_only=False)(SignedInts)
