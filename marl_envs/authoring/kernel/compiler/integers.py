"""What gives an `int` in Python. In Numba, `int(a) - int(b)` of two `uint8` is never below 0."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils, imputils, ir, ir_utils
from numba.core.compiler_machinery import FunctionPass, register_pass
from numba.extending import intrinsic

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
    return value(value, terms), _unchanged


def _unchanged(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return imputils.impl_ret_borrowed(context, builder, signature.return_type, arguments[0])


def _widen(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
    return builder.zext(arguments[0], cgutils.intp_t)


def _attribute(definition: Any) -> str | None:
    return (
        definition.attr if isinstance(definition, ir.Expr) and definition.op == "getattr" else None
    )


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
        if _attribute(callee) in _ARITHMETIC:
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
    return is_global or "uint64" in map(_attribute, own)


_INT, _SIGNED = intrinsic(_signed_int), intrinsic(_signed)


def _callee(call: Any, definitions: Any) -> Any:
    """The function, if it is a global or one of `math`."""
    own, *others = definitions[call.func.name]
    if (name := _attribute(own)) and not others:
        holder = definitions[own.value.name][0]
        is_math = isinstance(holder, ir.Global | ir.FreeVar) and holder.value is math
        return getattr(math, name, None) if is_math else None
    return own.value if isinstance(own, ir.Global) and not others else None


def _insert(block: Any, step: Any, value: Any) -> Any:
    """A new variable, which gets `value` just before `step`."""
    name = block.scope.redefine("$signed", step.loc)
    block.body.insert(block.body.index(step), ir.Assign(value, name, step.loc))
    return name


def _as_signed(block: Any, step: Any, number: Any, terms: list[Any]) -> Any:
    parts = ir.Global("signed", _SIGNED, step.loc), ir.Expr.build_tuple(terms, step.loc)
    function, terms = (_insert(block, step, x) for x in parts)
    return ir.Expr.call(function, [number, terms], (), step.loc)


class SignedInts(FunctionPass):
    """Runs before inference. It changes only calls, since `int` also serves as a dtype."""

    _name = "marl_envs_signed_ints"

    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        definitions = ir_utils.build_definitions(state.func_ir.blocks)
        signs_ranges = not _uses_uint64(definitions)
        for block in state.func_ir.blocks.values():
            for step in list(block.find_insts(ir.Assign)):
                if not (isinstance(call := step.value, ir.Expr) and call.op == "call"):
                    continue
                own, callee = definitions[call.func.name][0], _callee(call, definitions)
                if callee is int and len(call.args) == 1 and call.func.is_temp:
                    terms = ir.Expr.build_tuple(_terms(call.args, definitions), call.loc)
                    own.value, call.args = _INT, [*call.args, _insert(block, step, terms)]
                elif callee is range and signs_ranges:  # A counter has the type of the arguments.
                    call.args = [
                        x
                        if isinstance(definitions[x.name][0], ir.Const) and x.is_temp
                        else _insert(block, step, _as_signed(block, step, x, []))
                        for x in call.args
                    ]
                elif any(callee is x for x in _GIVE_INTS) or _attribute(own) == "item":
                    terms = _terms(call.args if callee else [own.value], definitions)
                    step.value = _as_signed(block, step, _insert(block, step, call), terms)
        return True


register_pass(mutates_CFG=False, analysis_only=False)(SignedInts)
