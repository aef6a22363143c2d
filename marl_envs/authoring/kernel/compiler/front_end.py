"""Compiles an env's hooks and the phases around them, and explains what can't be compiled."""

from __future__ import annotations

import hashlib
import linecache
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm
import numba
import numpy as np
from numba import types
from numba.core import cgutils, errors
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from marl_envs.authoring.kernel import phases
from marl_envs.authoring.kernel.calls import Code
from marl_envs.authoring.kernel.compiler import cache as disk
from marl_envs.authoring.kernel.compiler.emit import pass_on_error
from marl_envs.authoring.kernel.compiler.library import Library
from marl_envs.authoring.kernel.compiler.numpy_checks import READ_ONLY
from marl_envs.authoring.kernel.compiler.pipeline import jit
from marl_envs.authoring.kernel.compiler.reshape import inline_reshapes
from marl_envs.authoring.kernel.compiler.row_type import PRIMITIVES, RowType
from marl_envs.authoring.kernel.declaration import HOOKS
from marl_envs.authoring.kernel.fields import Namespace
from marl_envs.authoring.kernel.program import Program
from marl_envs.authoring.kernel.source import Source
from marl_envs.core import rules, seeding
from marl_envs.core.errors import ContractError

_ON_CPU = (
    "A kernel may use what Numba's nopython mode supports; debug=True runs it as plain Python."
)
_ON_CUDA = (
    "On CUDA a kernel can't allocate, print or use Python objects. Write array expressions as "
    "loops, and declare working arrays with scratch=."
)
_DRAWS = (
    "row.random draws one number at a time. It has uniform(low, high), normal(mean, std), "
    "integers(high), integers(low, high), shuffle(array), and choice(weights), which gives an "
    "index into an array of weights."
)


# The two functions that a back end calls, each with the types of its result and arguments.
SIGNATURES = {
    "bad_actions": types.intp(types.voidptr, types.intp),
    "run_phase": types.boolean(types.voidptr, types.intp, types.intp),
}


def call(builder: Any, name: str, signature: Any, *values: Any) -> tuple[Any, Any]:
    """Numba's status and the result, of a function that is linked in later."""
    convention, kinds = cpu_target.target_context.call_conv, (signature.return_type, signature.args)
    function = cgutils.get_or_insert_function(
        builder.module, convention.get_function_type(*kinds), name
    )
    result: tuple[Any, Any] = convention.call_function(builder, function, *kinds, values)
    return result


class FrontEnd:
    """`target` names what the code is made for, and `key` all that it depends on."""

    def __init__(self, code: Code, target: object, on_cpu: bool) -> None:
        self._code, self._on_cpu = code, on_cpu
        self._hooks: list[Any] = []  # Numba drops what `print` needs along with the function.
        self._sources = {name: Source(hook) for name, hook in code.hooks.items()}
        self.key = _key({x: y.fingerprint for x, y in self._sources.items()}, code.program, target)

    @contextmanager
    def compiling(self) -> Iterator[Library]:
        """Gives a library with the functions of `SIGNATURES`."""
        where = "the CPU" if self._on_cpu else "CUDA"
        with _announced(f"Compiling {self._code.name} for {where}"), global_compiler_lock:
            library = Library(cpu_target.target_context.codegen(), "step")
            hooks = [self._hook(name) for name in self._sources]
            library.add_llvm_module(_phases(self._code.program))
            for hook in hooks:
                library.add_linking_library(hook)
            library.finalize()
            inline_reshapes(library.module)
            yield library

    def refusal(self, places: list[tuple[str, int]], cause: str, hook: str = "") -> ContractError:
        """At the first of `places` that is the author's."""
        sources = [self._sources[hook]] if hook else list(self._sources.values())
        files = {Path(file).resolve(): file for source in sources for file in source.files}
        own = ((files.get(Path(file).resolve()), line) for file, line in places)
        file, line = next((x for x in own if x[0]), sources[0].start)
        name = f"{self._code.name}.{hook}" if hook else self._code.name
        return ContractError(
            f"{name} can't be compiled{'' if self._on_cpu else ' for CUDA'}.\n"
            f'  File "{file}", line {line}\n    {linecache.getline(str(file), line).strip()}\n'
            f"{cause}\n{_ON_CPU if self._on_cpu else _ON_CUDA}"
        )

    def _hook(self, name: str) -> Library:
        try:
            return self._typed_hook(name, ())
        except ContractError:
            # A variable has one type here. With Python's results, it may be given two.
            for kept in ("clips",), ("clips", "differences"):
                with suppress(ContractError):
                    return self._typed_hook(name, kept)
            raise

    def _typed_hook(self, name: str, kept: tuple[str, ...]) -> Library:
        wrap = partial(jit, key=self.key, on_cpu=self._on_cpu, kept=kept)
        hook, row = self._sources[name].rebuilt(wrap), self._code.program.row.names[name]
        assert isinstance(row, Namespace)
        self._hooks.append(hook)
        errors.loc_info.clear()
        try:
            hook.compile((RowType(row),))
        except Exception as error:
            message = re.sub(r"\x1b\[\d+m|<[0-9a-f]{16}>", "", str(error))
            found = re.finditer(r'File "(.+?)", line (\d+)|(?:at|from) (.+?) \((\d+)\)', message)
            places = [(x[1] or x[3], int(x[2] or x[4])) for x in found]
            if lowered := getattr(error, "source_place", None):
                places.insert(0, (lowered.filename, lowered.line))
            places += self._sources[name].unknown_names
            if latest := errors.loc_info.get("loc"):
                places.append((latest.filename, latest.line))
            raise self.refusal(places, _cause(error, message), name) from None
        return _compiled(wrap(phases.checked(hook)), f"hook_{name}", RowType(row))


def _compiled(function: Any, name: str, *arguments: Any) -> Library:
    function.compile(arguments)
    result = function.overloads[arguments]
    library: Library = result.library
    if name not in (x.name for x in library.module.functions):  # An earlier env may have had it.
        library.get_function(result.fndesc.llvm_func_name).name = name
    return library


def _phases(program: Program) -> Any:
    """They call the hooks by name. So they are cached apart, and an edit of a hook spares them."""
    key = _key(program.row)
    if (stored := disk.load(key)) is not None:
        return llvm.parse_bitcode(stored)
    library = Library(cpu_target.target_context.codegen(), "phases")
    for name, signature in SIGNATURES.items():
        part = _compiled(_phase(name), name, RowType(program.row), *signature.args[1:])
        library.add_llvm_module(part.module)
    for function in library.module.functions:
        if not function.is_declaration and function.name not in SIGNATURES:
            function.linkage = "internal"  # Numba's own names differ from process to process.
    disk.store(key, library.module.as_bitcode())
    return library.module


@cache
def _phase(name: str) -> Any:
    """One for all envs, so that the rules, and the code for groups that are alike, compile once."""
    given = {**PRIMITIVES, **{getattr(phases, hook): _caller(f"hook_{hook}") for hook in HOOKS}}
    return Source(getattr(phases, name), given).rebuilt(partial(jit, key=name, on_cpu=False))


def _caller(name: str) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        status, result = call(builder, name, signature, *arguments)
        pass_on_error(context, builder, status)
        return result

    return intrinsic(lambda typing, row: (types.none(row), generate))


def _key(*parts: object) -> str:
    return hashlib.blake2b(repr((parts, _own_version())).encode(), digest_size=12).hexdigest()


def _cause(error: Exception, message: str) -> str:
    """Numba's message, cut down to what an author can use."""
    if re.search(r">>> setitem\(readonly", message):
        return READ_ONLY
    if re.search(r">>> choose\(row.random|of type row.random", message):
        return _DRAWS
    if re.search(r">>> clip\((?:float|u?int|Literal)", message):
        return "np.clip takes only arrays here. For one number, use min(max(x, low), high)."
    if isinstance(error, AttributeError) and error.name == "args":
        return "An operation in place can't change an array's type. Write it as a[:] = a - 1."
    cause = re.split(r'\n\s*(?:File "|During: |There are \d+ candidate)', message)[0]
    cause = re.sub(r"Failed in nopython mode pipeline.*\n", "", cause).strip()
    if not isinstance(error, errors.NumbaError | errors.UnsupportedBytecodeError):
        cause = f"Numba fails on this line, with {type(error).__name__}: {cause[:300]}"
    return f"{cause}\nUse an enum member's .value." if "Enum<" in message else cause


@contextmanager
def _announced(work: str) -> Iterator[None]:
    on_terminal, start = sys.stderr is not None and sys.stderr.isatty(), time.perf_counter()
    if on_terminal:
        print(f"{work} ...", end="", file=sys.stderr, flush=True)
    try:
        yield
    finally:
        if on_terminal:
            print(f" {time.perf_counter() - start:.1f} s", file=sys.stderr)


@cache
def _own_version() -> object:
    files = sorted(Path(phases.__file__).parent.rglob("*.py"))
    files += [Path(rules.__file__), Path(seeding.__file__)]
    own = hashlib.blake2b(b"".join(file.read_bytes() for file in files)).hexdigest()
    machine = cpu_target.target_context.codegen().magic_tuple()
    return own, machine, sys.version, np.__version__, numba.__version__, llvmlite.__version__
