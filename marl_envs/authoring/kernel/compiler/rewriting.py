"""For the passes that change calls before types are known."""

from __future__ import annotations

from collections.abc import Iterator
from types import ModuleType
from typing import Any

from numba.core import imputils, ir


def calls(function: Any) -> Iterator[tuple[Any, Any]]:
    """Each step that makes a call, with its block."""
    for block in function.blocks.values():
        for step in list(block.find_insts(ir.Assign)):
            if isinstance(step.value, ir.Expr) and step.value.op == "call":
                yield block, step


def attribute(definition: Any) -> str | None:
    is_attribute = isinstance(definition, ir.Expr) and definition.op == "getattr"
    return definition.attr if is_attribute else None


def callee_of(call: Any, definitions: Any) -> Any:
    """The function, if it is a global or a module's."""
    own, *others = definitions[call.func.name]
    if (name := attribute(own)) and not others:
        holder = definitions[own.value.name][0]
        is_known = isinstance(holder, ir.Global | ir.FreeVar)
        is_module = is_known and isinstance(holder.value, ModuleType)
        return getattr(holder.value, name, None) if is_module else None
    return own.value if isinstance(own, ir.Global) and not others else None


def insert(block: Any, step: Any, value: Any) -> Any:
    """A new variable, which gets `value` just before `step`."""
    name = block.scope.redefine("$inserted", step.loc)
    block.body.insert(block.body.index(step), ir.Assign(value, name, step.loc))
    return name


def call_of(block: Any, step: Any, function: Any, arguments: list[Any]) -> Any:
    """An expression for `step`, or for one just before it."""
    own = insert(block, step, ir.Global(function.__name__, function, step.loc))
    return ir.Expr.call(own, arguments, (), step.loc)


def first_argument(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """The code of an intrinsic that has nothing to do for these types."""
    return imputils.impl_ret_borrowed(context, builder, signature.return_type, arguments[0])
