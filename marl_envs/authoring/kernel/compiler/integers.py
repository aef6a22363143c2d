"""What gives an `int` in Python. In Numba, `int(a) - int(b)` of two `uint8` is never below 0."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils, ir, ir_utils
from numba.core.compiler_machinery import FunctionPass, register_pass
from numba.extending import intrinsic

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
_GIVE_INTS = math.floor, math.ceil, math.trunc, math.gcd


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


def _signed(typing: Any, value: Any, terms: Any) -> Any:
    """The same for an unsigned number, and any other value as it is."""
    if isinstance(value, types.Integer) and not value.signed:
        return _signed_int(typing, value, terms)
    return value(value, terms), first_argument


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


def _uses_uint64(definitions: Any) -> bool:
    """As a hash does. Numba makes a float of a variable that is given both that and an `int64`."""
    own = [x for each in definitions.values() for x in each]
    values = [x.value for x in own if isinstance(x, ir.Global | ir.FreeVar)]
    is_global = any(x is np.uint64 or isinstance(x, np.uint64) for x in values)
    return is_global or "uint64" in map(attribute, own)


_INT, _SIGNED = intrinsic(_signed_int), intrinsic(_signed)


def _as_signed(block: Any, step: Any, number: Any, terms: list[Any]) -> Any:
    """With no `terms`, even a `uint64` is made signed."""
    own = insert(block, step, ir.Expr.build_tuple(terms, step.loc))
    return call_of(block, step, _SIGNED, [number, own])


class SignedInts(FunctionPass):
    """Runs before inference. It changes only calls, since `int` also serves as a dtype."""

    _name = "marl_envs_signed_ints"

    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        definitions = ir_utils.build_definitions(state.func_ir.blocks)
        signs_ranges = not _uses_uint64(definitions)
        for block, step in calls(state.func_ir):
            call = step.value
            own, callee = definitions[call.func.name][0], callee_of(call, definitions)
            is_plain = isinstance(own, ir.Global) and len(call.args) == 1 and call.func.is_temp
            if callee is int and is_plain:
                terms = ir.Expr.build_tuple(_terms(call.args, definitions), call.loc)
                own.value, call.args = _INT, [*call.args, insert(block, step, terms)]
            elif callee is range and signs_ranges:  # A counter has the type of the arguments.
                call.args = [
                    x
                    if isinstance(definitions[x.name][0], ir.Const) and x.is_temp
                    else insert(block, step, _as_signed(block, step, x, []))
                    for x in call.args
                ]
            elif any(callee is x for x in _GIVE_INTS) or attribute(own) == "item":
                terms = _terms(call.args if callee else [own.value], definitions)
                step.value = _as_signed(block, step, insert(block, step, call), terms)
        return True


register_pass(mutates_CFG=False, analysis_only=False)(SignedInts)
