"""Python's order of evaluation.

Numba joins the array operations of one expression into a loop, which runs where the last one stood.
In `a * 2 + move(row)`, it would read `a` after `move` has changed it.
"""

from __future__ import annotations

import operator
from typing import Any

from numba import types
from numba.core import ir
from numba.core.compiler_machinery import FunctionPass, register_pass


def _may_write(step: Any, type_of: Any) -> bool:
    """Helpers can write to arrays, and inner functions have been inlined."""
    if not isinstance(step, ir.Assign):
        return isinstance(step, ir.SetItem | ir.StaticSetItem)
    op = step.value.op if isinstance(step.value, ir.Expr) else None
    is_helper = op == "call" and isinstance(type_of[step.value.func.name], types.Dispatcher)
    return is_helper or op == "inplace_binop"


def _is_joined(step: Any, type_of: Any) -> bool:
    """Whether Numba may join it to a later operation, and it has the same value if kept apart.

    The joined loop widens narrow integers and counts booleans, and an array in between would not.
    """
    if not (isinstance(step, ir.Assign) and isinstance(step.value, ir.Expr)):
        return False
    kind, op = type_of[step.target.name], step.value.op
    if not (step.target.is_temp and isinstance(kind, types.Array)):
        return False
    if kind.dtype == types.boolean and op == "binop":
        return step.value.fn is not operator.add
    is_narrow = isinstance(kind.dtype, types.Integer) and kind.dtype.bitwidth < 64
    return op in ("binop", "unary", "call") and not is_narrow


class InOrder(FunctionPass):
    """Runs after inference. A result that passes through a second variable is not joined."""

    _name = "marl_envs_in_order"

    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        type_of = state.typemap
        for block in state.func_ir.blocks.values():
            unread: dict[str, Any] = {}  # the steps whose arrays nothing has used yet
            for step in list(block.body):
                for variable in step.list_vars():
                    unread.pop(variable.name, None)
                if _may_write(step, type_of):
                    for earlier in unread.values():
                        _settle(block, earlier, type_of)
                    unread.clear()
                if _is_joined(step, type_of):
                    unread[step.target.name] = step
        return True


def _settle(block: Any, step: Any, type_of: Any) -> None:
    result, step.target = step.target, block.scope.redefine("$settled", step.loc)
    type_of[step.target.name] = type_of[result.name]
    block.body.insert(block.body.index(step) + 1, ir.Assign(step.target, result, step.loc))


register_pass(mutates_CFG=False, analysis_only=False)(InOrder)
