"""LLVM clears a long stretch of a GPU's memory byte by byte. This clears it in whole words."""

from __future__ import annotations

import math
import re

_LEAST = 128  # bytes, which one round of the loop clears. LLVM does well with fewer.
_CLEARING = re.compile(r"call void @llvm\.memset\.p0\.i64\((.*), i8 0, i64 (\d+), i1 false\)")
_FUNCTION = """
define internal void @clear.{size}(ptr %start) alwaysinline {{
entry:
  %address = ptrtoint ptr %start to i64
  %rest = and i64 %address, {low_bits}
  %is_aligned = icmp eq i64 %rest, 0
  br i1 %is_aligned, label %words, label %bytes, !prof !{{!"branch_weights", i32 2000, i32 1}}
words:
  %at = phi i32 [0, %entry], [%next, %words]
  %target = getelementptr inbounds i8, ptr %start, i32 %at
  store <32 x i32> zeroinitializer, ptr %target, align {width}
  %next = add nuw nsw i32 %at, 128
  %more = icmp ult i32 %next, {whole}
  br i1 %more, label %words, label %last
last:
  %tail = getelementptr inbounds i8, ptr %start, i32 {whole}
  call void @llvm.memset.p0.i64(ptr align {width} %tail, i8 0, i64 {left}, i1 false)
  br label %end
bytes:
  call void @llvm.memset.p0.i64(ptr %start, i8 0, i64 {size}, i1 false)
  br label %end
end:
  ret void
}}
"""


def with_wide_clears(text: str) -> str:
    """For optimised code, which no longer clears what it then writes to."""
    functions: dict[int, str] = {}

    def widened(call: re.Match[str]) -> str:
        size = int(call[2])
        if not _LEAST <= size < 2**31 or (width := math.gcd(size, 16)) < 4:
            return call[0]
        left = size % _LEAST
        form = {"size": size, "whole": size - left, "left": left, "width": width}
        functions[size] = _FUNCTION.format(**form, low_bits=width - 1)
        return f"call void @clear.{size}({call[1]})"

    return _CLEARING.sub(widened, text) + "".join(functions.values())
