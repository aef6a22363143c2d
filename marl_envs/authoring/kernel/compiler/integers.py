"""What gives an `int` in Python. In Numba, `int(a) - int(b)` of two `uint8` is never below 0."""

from __future__ import annotations

import math
import operator
from typing import Any

from numba import types
from numba.core import cgutils, ir, ir_utils
from numba.core.compiler_machinery import FunctionPass, register_pass
from numba.extending import intrinsic

from marl_envs.authoring.kernel.compiler.numpy_checks import require_integer
from marl_envs.authoring.kernel.compiler.rewriting import (
    attribute,
    call_of,
    callee_of,
    calls,
    first_argument,
    insert,
)

# Functions and methods that give a `uint64` only if they widen their arguments, or are given one.
_ARITHMETIC = "sum", "prod", "min", "max", "abs"
_GIVE_INTS = range, math.floor, math.ceil, math.trunc, math.gcd
_NEGATIVE = "This difference of unsigned numbers is negative. Convert them, as in range(int(n))."


def _signed_int(typing: Any, value: Any, terms: Any) -> Any:
    """Numba widens a sum of narrow `terms`. Only a `uint64` of the author's may need every bit."""
    if isinstance(value, types.Integer) and not value.signed:
        is_own = any(getattr(term, "dtype", term) == types.uint64 for term in terms)
        if value.bitwidth < 64 or not is_own:
            return types.int64(value, terms), _widen
    function = typing.resolve_value_type(int)
    signature = typing.resolve_function_type(function, (value,), {})

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        require_integer(context, builder, (value, arguments[0]))
        number = context.cast(builder, arguments[0], value, signature.args[0])
        return context.get_function(function, signature)(builder, [number])

    return None if signature is None else (signature.return_type(value, terms), generate)


def _signed(typing: Any, value: Any) -> Any:
    if isinstance(value, types.Integer) and not value.signed:
        return types.int64(value), _extend_sign
    return value(value), first_argument


def _unsigned(typing: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        is_negative = builder.icmp_signed("<", arguments[0], arguments[0].type(0))
        with cgutils.if_unlikely(builder, is_negative):
            context.call_conv.return_user_exc(builder, OverflowError, (_NEGATIVE,))
        return arguments[0]

    is_unsigned = isinstance(value, types.Integer) and not value.signed
    return value(value), generate if is_unsigned else first_argument


def _extend_sign(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
    return builder.sext(arguments[0], cgutils.intp_t)


def _widen(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
    return builder.zext(arguments[0], cgutils.intp_t)


def _parts(variable: Any, definitions: Any) -> list[Any]:
    """What `variable` is computed from by one step of arithmetic, if it is."""
    own, *others = definitions[variable.name]
    if others or not isinstance(own, ir.Var | ir.Expr):
        return []
    if isinstance(own, ir.Var):
        return [own]
    if own.op == "call" and not own.kws:
        callee = definitions[own.func.name][0]
        if isinstance(callee, ir.Global) and callee.value in (sum, min, max, abs):
            return list(own.args)
        if attribute(callee) in _ARITHMETIC:
            return list(own.args or [callee.value])  # `np.sum(a)` or `a.sum()`
    return list(own.list_vars()) if own.op in ("binop", "inplace_binop", "unary") else []


def _terms(variables: list[Any], definitions: Any) -> list[Any]:
    """The numbers and arrays that all that arithmetic starts from, each once."""
    terms, seen, waiting = [], set(), list(variables)
    while waiting:
        if (variable := waiting.pop()).name not in seen:
            seen.add(variable.name)
            waiting += (parts := _parts(variable, definitions))
            terms += [] if parts else [variable]
    return terms


def _is_pythons_int(variable: Any, definitions: Any) -> bool:
    """Whether it is the counter of a `range`, or comes from a call that gives an `int`."""
    own, *others = definitions[variable.name]
    if others or not isinstance(own, ir.Var | ir.Expr):
        return False
    if isinstance(own, ir.Var) or own.op in ("pair_first", "iternext", "getiter"):
        return _is_pythons_int(own if isinstance(own, ir.Var) else own.value, definitions)
    if own.op != "call":
        return False
    callee, name = callee_of(own, definitions), attribute(definitions[own.func.name][0])
    return any(callee is x for x in _GIVE_INTS) or (callee is None and name == "item")


def _may_be_negative(value: Any, definitions: Any) -> bool:
    """A difference of Python's ints. They themselves stay unsigned, since Numba makes a float of
    a variable that is given both a `uint64` and an `int64`."""
    if not (isinstance(value, ir.Expr) and value.op in ("binop", "inplace_binop", "unary")):
        return False
    subtracts = value.fn in (operator.sub, operator.isub, operator.neg)
    terms = _terms(value.list_vars(), definitions) if subtracts else []
    return bool(terms) and all(_is_pythons_int(term, definitions) for term in terms)


_INT, _SIGNED, _UNSIGNED = intrinsic(_signed_int), intrinsic(_signed), intrinsic(_unsigned)


class SignedInts(FunctionPass):
    """Runs before inference. It changes only calls of `int`, since that also serves as a dtype."""

    _name = "marl_envs_signed_ints"

    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        definitions = ir_utils.build_definitions(state.func_ir.blocks)
        for block, step in calls(state.func_ir):
            call, own = step.value, definitions[step.value.func.name]
            is_plain = len(call.args) == len(own) == 1 and call.func.is_temp
            if is_plain and isinstance(own[0], ir.Global) and own[0].value is int:
                terms = ir.Expr.build_tuple(_terms(call.args, definitions), call.loc)
                own[0].value, call.args = _INT, [*call.args, insert(block, step, terms)]
        exact = _UNSIGNED if "differences" in state.func_id.func.kept else _SIGNED
        for block in state.func_ir.blocks.values():
            for step in list(block.find_insts(ir.Assign)):
                if _may_be_negative(step.value, definitions):
                    step.value = call_of(block, step, exact, [insert(block, step, step.value)])
        return True


register_pass(mutates_CFG=False, analysis_only=False)(SignedInts)
