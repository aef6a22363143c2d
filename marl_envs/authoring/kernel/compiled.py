"""Compiles a hook into a loop over rows, and caches it in memory and on disk."""

from __future__ import annotations

import linecache
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
import numpy as np
from numba.core.errors import NumbaError, UnsupportedBytecodeError
from torch import Tensor

from marl_envs.authoring.kernel.fields import Fields
from marl_envs.authoring.kernel.plain import RETURNED
from marl_envs.authoring.kernel.row_type import byte_at, row_opener
from marl_envs.authoring.kernel.source import Source
from marl_envs.authoring.kernel.threads import Splitter
from marl_envs.core.errors import ContractError
from marl_envs.core.seeding import ELEMENT_WEIGHT, TERM_WEIGHTS

_LOOPS: dict[str, Any] = {}
_address = Tensor.data_ptr
_NO_WRAPPERS = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}  # Only the loop calls them.

# `_loop` is a template: each copy of it has its own values of these two.
hook: Any = None
open_row: Any = None


def _loop(addresses: Any, mask: int, salt: int, start: int, stop: int) -> None:
    for index in range(start, stop):
        if mask != 0 and byte_at(mask + index) == 0:
            continue
        if hook(open_row(addresses, index, salt)) is not None:
            raise ContractError(RETURNED)


class CompiledKernel:
    """The caller vouches that each tensor is contiguous, and has its field's form in every row."""

    def __init__(self, name: str, function: FunctionType, fields: Fields, rows: int) -> None:
        self._recipe = name, function, fields, rows
        source = Source(function)
        key = source.fingerprint(fields, _own_version())
        if key not in _LOOPS:
            _LOOPS[key] = _compile(name, source, fields, key)
        self._name, self._loop, self._splitter = name, _LOOPS[key], Splitter(rows)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._recipe

    def __call__(self, tensors: Sequence[Tensor], mask: Tensor | None, salt: int) -> None:
        arguments = tuple(map(_address, tensors)), 0 if mask is None else _address(mask), salt
        try:
            self._splitter.run(self._loop, arguments, (tensors, mask))
        except Exception as error:
            error.add_note(f"Raised in {self._name}. Make the env with debug=True to see the line.")
            raise


def _compile(name: str, source: Source, fields: Fields, key: str) -> Any:
    def jit(function: FunctionType) -> Any:
        # Numba links by name, so functions that differ must not share one across cached files.
        function.__qualname__ = f"{function.__name__}_{key}"
        return numba.njit(function, forceinline=True, boundscheck=True, **_NO_WRAPPERS)

    scope = {**globals(), "hook": source.rebuilt(jit), "open_row": row_opener(fields)}
    template = FunctionType(_loop.__code__, scope)
    template.__qualname__ = f"kernel_{key}"  # and so the name of its cache file
    loop = numba.njit(template, nogil=True)
    with suppress(RuntimeError):  # There is no folder to write to.
        loop.enable_caching()
    whole = numba.types.intp
    addresses = numba.types.UniTuple(whole, len(fields))
    try:
        return loop.compile((addresses, whole, numba.types.int64, whole, whole))
    except (NumbaError, UnsupportedBytecodeError) as error:
        raise ContractError(_explain(name, source, str(error))) from None


def _explain(name: str, source: Source, message: str) -> str:
    """Numba's message, cut down to the cause and the innermost of the author's lines."""
    message = re.sub(r"\x1b\[\d+m|<[0-9a-f]{16}>", "", message)
    files = {Path(file).resolve(): file for file in source.files}
    places = re.finditer(r'File "(.+?)", line (\d+)|at (\S+) \((\d+)\)', message)
    lines = ((files.get(Path(x[1] or x[3]).resolve()), int(x[2] or x[4])) for x in places)
    file, line = next((x for x in lines if x[0]), source.start)
    cause = re.split(r'\n\s*(?:File "|During: |There are \d+ candidate)', message)[0]
    cause = re.sub(r"Failed in nopython mode pipeline.*\n", "", cause).strip()
    if "setitem(readonly" in cause:
        cause = "This array is read-only in this hook."
    return (
        f'{name} can\'t be compiled.\n  File "{file}", line {line}\n'
        f"    {linecache.getline(str(file), line).strip()}\n{cause}\n"
        "A kernel may use what Numba's nopython mode supports; debug=True runs it as plain Python."
    )


@cache
def _own_version() -> object:
    """What compiled code depends on, besides the author's source and what Numba checks itself."""
    files = sorted(Path(__file__).parent.glob("*.py"))
    return [file.read_bytes() for file in files], TERM_WEIGHTS, ELEMENT_WEIGHT, np.__version__
