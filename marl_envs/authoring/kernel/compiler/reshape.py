"""`reshape` and `ravel` of contiguous arrays, as code that the optimiser can see through.

Numba works out the new strides in C. That call hides the shape, and a GPU can't make it.
"""

from __future__ import annotations

from typing import Any

import llvmlite.binding as llvm

IN_C = "numba_attempt_nocopy_reshape"
ARGUMENTS = (
    "i64 %old_rank, ptr %old_shape, ptr %old_strides, i64 %rank, ptr %shape, ptr %strides, "
    "i64 %itemsize, i32 %order"
)
_OURS = "reshape_strides"
_CODE = f"""
declare i32 @{IN_C}({ARGUMENTS})
define i32 @{_OURS}({ARGUMENTS}) alwaysinline {{
start:
  br label %test_old
test_old:
  %old_left = phi i64 [%old_rank, %start], [%old_dim, %check]
  %wanted = phi i64 [%itemsize, %start], [%next_wanted, %check]
  %all_checked = icmp eq i64 %old_left, 0
  br i1 %all_checked, label %test_new, label %check
check:
  %old_dim = sub i64 %old_left, 1
  %old_size_at = getelementptr i64, ptr %old_shape, i64 %old_dim
  %old_size = load i64, ptr %old_size_at
  %old_stride_at = getelementptr i64, ptr %old_strides, i64 %old_dim
  %old_stride = load i64, ptr %old_stride_at
  %next_wanted = mul i64 %wanted, %old_size
  %as_wanted = icmp eq i64 %old_stride, %wanted
  %unused = icmp eq i64 %old_size, 1
  %fits = or i1 %as_wanted, %unused
  br i1 %fits, label %test_old, label %not_contiguous
test_new:
  %left = phi i64 [%rank, %test_old], [%dim, %set]
  %stride = phi i64 [%itemsize, %test_old], [%next_stride, %set]
  %all_set = icmp eq i64 %left, 0
  br i1 %all_set, label %end, label %set
set:
  %dim = sub i64 %left, 1
  %stride_at = getelementptr i64, ptr %strides, i64 %dim
  store i64 %stride, ptr %stride_at
  %size_at = getelementptr i64, ptr %shape, i64 %dim
  %size = load i64, ptr %size_at
  %next_stride = mul i64 %stride, %size
  br label %test_new
end:
  ret i32 1
not_contiguous:
  %found = call i32 @{IN_C}({ARGUMENTS})
  ret i32 %found
}}
"""


def inline_reshapes(module: Any) -> None:
    """Have `module` call ours in place of Numba's."""
    if any(function.name == IN_C for function in module.functions):
        for function in module.functions:
            if not function.is_declaration and f"@{IN_C}(" in str(function):
                function.add_function_attribute("alwaysinline")
        module.get_function(IN_C).name = _OURS
        own = llvm.parse_assembly(_CODE)
        own.triple, own.data_layout = module.triple, module.data_layout
        module.link_in(own)
