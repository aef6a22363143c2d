"""Numba's compiler, with our passes and our lowering."""

from __future__ import annotations

from types import FunctionType
from typing import Any

import numba
from numba import types
from numba.core import compiler, ir, typed_passes
from numba.core.compiler_machinery import FunctionPass, register_pass
from numba.core.errors import TypingError
from numba.core.untyped_passes import ReconstructSSA

from marl_envs.authoring.kernel.compiler import numpy_checks
from marl_envs.authoring.kernel.compiler.clip import ExactClips
from marl_envs.authoring.kernel.compiler.integers import SignedInts
from marl_envs.authoring.kernel.compiler.library import Library
from marl_envs.authoring.kernel.compiler.lowering import Lower
from marl_envs.authoring.kernel.compiler.order import InOrder
from marl_envs.authoring.kernel.compiler.row_type import ESCAPE, RowType
from marl_envs.authoring.kernel.compiler.unbound import UnboundLocals


class _CheckRows(FunctionPass):
    """Runs right after inference, the last stage at which an assigned value has its own type."""

    _name = "marl_envs_check_rows"

    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        type_of = state.typemap
        for block in state.func_ir.blocks.values():
            numpy_checks.refuse_writes_to_read_only(block, type_of)
            for step in block.find_insts(ir.SetAttr):
                if isinstance(row := type_of[step.target.name], RowType):
                    is_float = isinstance(type_of[step.value.name], types.Float)
                    if problem := row.node.not_assignable(step.attr, is_float):
                        raise TypingError(problem, loc=step.loc)
            for step in block.find_exprs("getattr"):
                if isinstance(type_of[step.value.name], RowType):
                    step.attr = ESCAPE + step.attr
        return True


class _Lowering(typed_passes.BaseNativeLowering):
    _name = "marl_envs_lowering"
    lowering_class = Lower

    def run_pass(self, state: Any) -> Any:
        state.library = Library(state.targetctx.codegen(), state.func_id.func_qualname)
        return super().run_pass(state)


class _Compiler(compiler.CompilerBase):
    def define_pipelines(self) -> list[Any]:
        passes = compiler.DefaultPassBuilder.define_nopython_pipeline(self.state)
        passes.passes = [
            (_Lowering if kind is typed_passes.NativeLowering else kind, text)
            for kind, text in passes.passes
        ]
        inference = [kind for kind, _ in passes.passes].index(typed_passes.NopythonTypeInference)
        passes.passes.insert(inference, (SignedInts, "signed ints"))
        passes.passes.insert(inference, (ExactClips, "exact clips"))
        ssa = [kind for kind, _ in passes.passes].index(ReconstructSSA)
        passes.passes.insert(ssa, (UnboundLocals, "unbound locals"))
        passes.add_pass_after(_CheckRows, typed_passes.NopythonTypeInference)
        passes.add_pass_after(InOrder, _CheckRows)
        passes.finalize()
        return [passes]


register_pass(mutates_CFG=False, analysis_only=False)(_CheckRows)
register_pass(mutates_CFG=True, analysis_only=False)(_Lowering)


def jit(function: FunctionType, key: str, on_cpu: bool, kept: tuple[str, ...] = ()) -> Any:
    """The `kept` kinds of result have Numba's type, and raise for a value that needs Python's."""
    # Numba links by name, so functions that differ must not share one across cached files.
    function.__qualname__ = f"{function.__name__}_{key}{len(kept)}"
    vars(function).update(on_cpu=on_cpu, kept=kept)
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return numba.njit(function, pipeline_class=_Compiler, boundscheck=True, **options)
