"""Python's `int(x)`. Numba's leaves a `uint8` unsigned, so `int(a) - int(b)` is never below 0."""

from __future__ import annotations

from typing import Any

from numba import types
from numba.core import cgutils, ir, ir_utils
from numba.core.compiler_machinery import FunctionPass, register_pass
from numba.extending import intrinsic

# Functions and methods that give a `uint64` only if they widen their arguments, or are given one.
_ARITHMETIC = "sum", "prod", "min", "max", "abs"


def _signed_int(typing: Any, value: Any, terms: Any) -> Any:
    """Numba widens a sum of narrow `terms`. Only a `uint64` of the author's may need every bit."""
    if isinstance(value, types.Integer) and not value.signed:
        is_own = any(getattr(term, "dtype", term) == types.uint64 for term in terms)
        if value.bitwidth < 64 or not is_own:
            return types.int64(value, terms), _widen
    function = typing.resolve_value_type(int)
    signature = typing.resolve_function_type(function, (value,), {})

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        number = context.cast(builder, arguments[0], value, signature.args[0])
        return context.get_function(function, signature)(builder, [number])

    return None if signature is None else (signature.return_type(value, terms), generate)


def _widen(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
    return builder.zext(arguments[0], cgutils.intp_t)


def _terms(variable: Any, definitions: Any) -> list[Any]:
    """The numbers and arrays that `variable` is computed from by arithmetic, or else itself."""
    own, *others = definitions[variable.name]
    if not others and isinstance(own, ir.Var):
        return _terms(own, definitions)
    op = own.op if not others and isinstance(own, ir.Expr) else None
    parts = own.list_vars() if op in ("binop", "inplace_binop", "unary") else []
    if op == "call" and not own.kws:
        callee = definitions[own.func.name][0]
        if isinstance(callee, ir.Global) and callee.value in (sum, min, max, abs):
            parts = own.args
        elif getattr(callee, "attr", None) in _ARITHMETIC:
            parts = own.args or [callee.value]  # `np.sum(a)` or `a.sum()`
    return [term for part in parts for term in _terms(part, definitions)] or [variable]


_INT = intrinsic(_signed_int)


class SignedInts(FunctionPass):
    """Runs before inference. It changes only calls, since `int` also serves as a dtype."""

    _name = "marl_envs_signed_ints"

    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        definitions = ir_utils.build_definitions(state.func_ir.blocks)
        for block in state.func_ir.blocks.values():
            for step in list(block.find_insts(ir.Assign)):
                if not (isinstance(call := step.value, ir.Expr) and call.op == "call"):
                    continue
                own = definitions[call.func.name]
                is_plain = len(call.args) == len(own) == 1 and call.func.is_temp
                if is_plain and isinstance(own[0], ir.Global) and own[0].value is int:
                    terms = ir.Expr.build_tuple(_terms(call.args[0], definitions), call.loc)
                    name = block.scope.redefine("$terms", call.loc)
                    block.body.insert(block.body.index(step), ir.Assign(terms, name, call.loc))
                    own[0].value, call.args = _INT, [*call.args, name]
        return True


register_pass(mutates_CFG=False, analysis_only=False)(SignedInts)
