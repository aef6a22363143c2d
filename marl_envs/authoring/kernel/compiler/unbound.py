"""Python's `UnboundLocalError`. Numba reads a local that has no value yet as any number."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from numba import types
from numba.core import analysis, cgutils, ir, ir_utils
from numba.core.compiler_machinery import FunctionPass, register_pass
from numba.extending import intrinsic


class UnboundLocals(FunctionPass):
    """Runs before SSA. Each local that may be read too early gets a flag, which reads check."""

    _name = "marl_envs_unbound_locals"

    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        blocks = state.func_ir.blocks
        early: dict[int, list[str]] = {}  # by the `id` of the step that reads them
        for label, bound in _bound_at_starts(blocks).items():
            for step in blocks[label].body:
                if names := [x for x in _reads(step) if x not in bound]:
                    early[id(step)] = names
                bound |= _binds([step])
        if not early:
            return False
        entry = blocks[min(blocks)]
        doubtful = dict.fromkeys(name for names in early.values() for name in names)
        flags = {name: entry.scope.redefine(f"{name}$bound", entry.loc) for name in doubtful}
        for block in blocks.values():
            body = []
            for step in block.body:
                for name in early.get(id(step), ()):
                    body += _check(block.scope, name, flags[name], step.loc)
                body.append(step)
                for name in _binds([step]) & flags.keys():
                    body.append(ir.Assign(ir.Const(True, step.loc), flags[name], step.loc))
            block.body = body
        entry.body[:0] = [ir.Assign(ir.Const(False, x.loc), x, x.loc) for x in flags.values()]
        state.func_ir._definitions = ir_utils.build_definitions(blocks)
        return True


def _binds(steps: list[Any]) -> set[str]:
    return {step.target.name for step in steps if isinstance(step, ir.Assign)}


def _reads(step: Any) -> Iterator[str]:
    """The author's own locals, and none of Numba's."""
    source = step.value if isinstance(step, ir.Assign) else step
    if isinstance(source, ir.Var | ir.Inst):
        variables = [source] if isinstance(source, ir.Var) else source.list_vars()
        yield from dict.fromkeys(x.name for x in variables if "$" not in x.name)


def _bound_at_starts(blocks: dict[int, Any]) -> dict[int, set[str]]:
    """For each block, the locals that have a value on every way to it."""
    graph = analysis.compute_cfg_from_blocks(blocks)
    own = {label: _binds(blocks[label].body) for label in graph.nodes()}
    bound = {label: set[str]().union(*own.values()) for label in own}
    bound[graph.entry_point()] = set()
    changed = True
    while changed:
        changed = False
        for label in own:
            ways = (bound[before] | own[before] for before, _ in graph.predecessors(label))
            if (now := bound[label].intersection(*ways)) != bound[label]:
                bound[label], changed = now, True
    return bound


def _check(scope: Any, name: str, flag: Any, place: Any) -> list[Any]:
    function, text, result = (scope.make_temp(place) for _ in range(3))
    return [
        ir.Assign(ir.Global("require_bound", _REQUIRE, place), function, place),
        ir.Assign(ir.Const(name.partition(".")[0], place), text, place),
        ir.Assign(ir.Expr.call(function, [flag, text], (), place), result, place),
    ]


def _require_bound(typing: Any, is_bound: Any, name: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        message = f"the local variable {name.literal_value!r} is read before it has a value"
        with cgutils.if_unlikely(builder, builder.not_(arguments[0])):
            context.call_conv.return_user_exc(builder, UnboundLocalError, (message,))
        return context.get_dummy_value()

    return types.none(types.boolean, name), generate


_REQUIRE = intrinsic(prefer_literal=True)(_require_bound)
register_pass(mutates_CFG=False, analysis_only=False)(UnboundLocals)
