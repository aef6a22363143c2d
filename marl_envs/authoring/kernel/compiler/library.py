"""Leaves each function as LLVM code, for the back end to finish.

Numba would optimise each function with all that it calls, and make machine code of it. Doing that
once, for the whole step, is several times quicker.
"""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any, NamedTuple

import llvmlite.binding as llvm
from numba.core import cgutils, codegen

# A row's arrays have no reference count. With the test inlined, nothing is left of these calls.
_COUNTER = """
define linkonce_odr void @"counted_NAME"(ptr %owner) alwaysinline {
  %unowned = icmp eq ptr %owner, null
  br i1 %unowned, label %end, label %count
count:
  call void @NRT_NAME(ptr %owner)
  br label %end
end:
  ret void
}
declare void @NRT_NAME(ptr)
"""


class Need(NamedTuple):
    """What one line calls that is defined elsewhere."""

    place: Any
    symbols: list[str]
    libraries: list[Any]


class Library(codegen.JITCodeLibrary):
    """A function with all that it calls, as it was lowered."""

    codegen = SimpleNamespace(set_env=lambda name, env: None)  # Nothing is loaded yet.

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.needs: list[Need] = []

    def add_ir_module(self, module: Any) -> None:
        text = str(module)
        for name in "incref", "decref":
            text = text.replace(f'call void @"NRT_{name}"', f'call void @"counted_{name}"')
            declared = f'@"NRT_{name}"' in text
            counter = _COUNTER.replace("NAME", name)
            text += counter.rpartition("declare")[0] if declared else counter
        self.add_llvm_module(llvm.parse_assembly(cgutils.normalize_ir_text(text)))

    def add_llvm_module(self, module: Any) -> None:
        self._final_module.link_in(module, preserve=True)

    @property
    def module(self) -> Any:
        return self._final_module

    def get_pointer_to_function(self, name: str) -> int:
        self._ensure_finalized()
        return 0

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True

    def all_needs(self) -> list[Need]:
        """Those of the innermost functions come first."""
        inner = [x for x in dict.fromkeys(self._linking_libraries) if isinstance(x, Library)]
        return [*(need for library in inner for need in library.all_needs()), *self.needs]
