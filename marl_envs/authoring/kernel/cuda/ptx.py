"""Makes PTX of an env's step. It needs no GPU and no toolkit: LLVM's NVPTX target emits it."""

from __future__ import annotations

import pickle
import re
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite.binding as llvm

from marl_envs.authoring.kernel.calls import Code
from marl_envs.authoring.kernel.compiler import cache as disk
from marl_envs.authoring.kernel.compiler import reshape
from marl_envs.authoring.kernel.compiler.front_end import FrontEnd
from marl_envs.authoring.kernel.compiler.library import Library, Need
from marl_envs.authoring.kernel.cuda.clears import with_wide_clears
from marl_envs.authoring.kernel.cuda.kernels import Form, kernels_module
from marl_envs.core.errors import InputError
from marl_envs.extras import MissingExtraError, install_command

# A driver compiles PTX for any later card, so newer ones take the last of these.
CAPABILITIES = 70, 72, 75, 80, 86, 87, 89, 90
KERNELS = "check", "run"

_PTX_VERSION = "+ptx81"  # CUDA 12.1, from which a kernel may have more than 4 KiB of arguments
_LIBDEVICE = "nvidia-nvvm", "nvidia/cu13/nvvm/libdevice/libdevice.10.bc"
_ON_DEVICE = "malloc", "free", "__nvvm_reflect"
_HOST_ADDRESS = "numba.dynamic.globals"
# LLVM has no instruction for these on a GPU, and would abort on meeting one.
_LIBRARY_MATH = r"a?(?:sin|cos|tan)h?|atan2|exp2?|exp10|log2?|log10|powi?|ldexp"
_EXACT = {"__nv_sqrtf": "__nv_fsqrt_rn"}  # libdevice's own choice is an approximation.
_UNKNOWN_ERROR = pickle.dumps((RuntimeError, ("Compiled code has failed.",), None))
# Numba's is in C, and is left with the arrays that are not contiguous.
_NO_RESHAPE = f"define internal i32 @{reshape.IN_C}({reshape.ARGUMENTS}) {{\n  ret i32 0\n}}"


class Ptx(NamedTuple):
    text: str
    errors: list[bytes]  # by number: pickles of a class, its arguments, and where it was raised


_MADE: dict[str, Ptx] = {}


def arch_for(capability: int) -> str:
    if capability < CAPABILITIES[0]:
        raise InputError(
            f"Kernels need a GPU of sm_{CAPABILITIES[0]} or later; got sm_{capability}."
        )
    return f"sm_{max(x for x in CAPABILITIES if x <= capability)}"


def form_for(arch: str, threads: int) -> Form:
    return Form(threads, overlaps=int(arch.removeprefix("sm_")) >= 90)


def ptx_of(code: Code, arch: str, form: Form) -> Ptx:
    front = FrontEnd(code, (arch, form, _libdevice_package().version), on_cpu=False)
    if front.key not in _MADE:
        stored = disk.load(front.key)
        if stored is None:
            with front.compiling() as step:
                machine, (text, errors) = machine_for(arch), linked(code, form, step)
                module = retargeted(front, text, machine, step)
                stored = pickle.dumps((machine.emit_assembly(module), errors))
            disk.store(front.key, stored)
        _MADE[front.key] = Ptx(*pickle.loads(stored))
    return _MADE[front.key]


def linked(code: Code, form: Form, step: Library) -> tuple[str, list[bytes]]:
    """The kernels with all that they call, for no machine in particular; and their errors."""
    module = llvm.parse_assembly(kernels_module(code.program, form))
    part = step._get_module_for_linking()
    module.triple, module.data_layout = part.triple, part.data_layout
    module.link_in(part, preserve=True)
    text = re.sub(r'^target .*|"(target|tune)-(cpu|features)"="[^"]*"', "", str(module), flags=re.M)
    # Nothing is allocated there, so nothing has a count of references.
    text = re.sub(r"(?:tail )?call void @(?:NRT|counted)_(?:in|de)cref\(.*", "", text)
    text = re.sub(rf"^declare i32 @{reshape.IN_C}.*", _NO_RESHAPE, text, flags=re.M)
    found = re.findall(r'^@\.const\.pickledata\.(\w+)[.\d]* = .*? c"(.*)"', text, re.M)
    pickles = {name: _bytes_of(literal) for name, literal in found}
    numbers = {name: at for at, name in enumerate(pickles, 1)}
    text = re.sub(
        r"(?<!\n)@\.const\.picklebuf\.(\w+)[.\d]*",
        lambda use: f"inttoptr (i64 {numbers[use[1]]} to ptr)",
        text,
    )
    return text, [_UNKNOWN_ERROR, *pickles.values()]


def _bytes_of(literal: str) -> bytes:
    def unescaped(escape: re.Match[bytes]) -> bytes:
        return b"\\" if escape[1] == b"\\" else bytes.fromhex(escape[1].decode())

    return re.sub(rb"\\(\\|[0-9A-F]{2})", unescaped, literal.encode())


def machine_for(arch: str) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple("nvptx64-nvidia-cuda")
    return target.create_target_machine(arch, _PTX_VERSION, opt=3)


def retargeted(front: FrontEnd, text: str, machine: Any, step: Library) -> Any:
    """The linked code as an optimised module for that GPU."""
    library = llvm.parse_bitcode(
        Path(str(_libdevice_package().locate_file(_LIBDEVICE[1]))).read_bytes()
    )
    module = llvm.parse_assembly(_with_libdevice_math(text, {x.name for x in library.functions}))
    for part in module, library:
        part.triple, part.data_layout = machine.triple, str(machine.target_data)
    for function in library.functions:
        if not function.is_declaration:
            function.linkage = "linkonce_odr"  # Only what is used is linked.
    module.link_in(library)
    for value in *module.functions, *module.global_variables:
        if not (value.is_declaration or value.name in KERNELS or value.name.startswith("llvm.")):
            value.linkage = "internal"
    _optimise(module, machine)
    _refuse_host_code(front, module, step.all_needs())
    # Loops are unrolled late, so only a second round drops their loads of what they just stored.
    module = llvm.parse_assembly(with_wide_clears(str(module)))
    _optimise(module, machine)
    return module


def _optimise(module: Any, machine: Any) -> None:
    builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(3))
    builder.getModulePassManager().run(module, builder)


def _with_libdevice_math(text: str, known: set[str]) -> str:
    """Calls of the C library, of Numba's helpers and of LLVM's intrinsics go to libdevice."""
    # The instruction `frem` is inexact on a GPU when the quotient is large.
    for kind, name in ("double", "numba_fmod"), ("float", "numba_fmodf"):
        call = rf"= call {kind} @{name}({kind} \1, {kind} \2)"
        text, count = re.subn(rf"= frem {kind} (\S+), (\S+)", call, text)
        if count and f"declare {kind} @{name}(" not in text:
            text += f"\ndeclare {kind} @{name}({kind}, {kind})"
    declared = set()
    for line, name in re.findall(r"^(declare .*? @([\w.]+)\(.*)", text, re.M):
        base = re.sub("^(numba|npy)_", "", name)
        if intrinsic := re.fullmatch(rf"llvm\.({_LIBRARY_MATH})\.f(32|64)(\.i32)?", name):
            base = intrinsic[1] + "f" * (".f32" in name)
        twin = "__nv_" + re.sub("^gamma", "tgamma", base)
        twin = _EXACT.get(twin, twin)
        if twin in known:
            text = text.replace(line, "") if twin in declared else text
            text = text.replace(f"@{name}(", f"@{twin}(")
            declared.add(twin)
    return text


def _refuse_host_code(front: FrontEnd, module: Any, needs: list[Need]) -> None:
    """Whatever is still undefined after optimisation has no twin on a GPU."""
    values = *module.functions, *module.global_variables
    names = [value.name for value in values if _is_host_code(value)]
    if not names:
        return
    # Code that allocates needs the others too, and so may a line that is sound.
    names = [name for name in names if name.startswith("NRT_MemInfo_")] or names
    lines = [(need, [name for name in names if _calls(need, name)]) for need in needs]
    lines = [(need, own) for need, own in lines if own]
    name = lines[0][1][0] if lines else names[0]
    if name.startswith(_HOST_ADDRESS):
        cause = "This array is too large, or too scattered, to compile in. Pass it as constants=."
    elif name.startswith("NRT_"):
        cause = "This line allocates memory."
    else:
        cause = f"This line needs {name}, which runs only on the CPU."
    raise front.refusal([(need.place.filename, need.place.line) for need, _ in lines], cause)


def _is_host_code(value: Any) -> bool:
    if value.name.startswith("llvm."):
        return bool(
            re.match(rf"llvm\.(x86|aarch64|frexp|sincos|modf|{_LIBRARY_MATH})\.", value.name)
        )
    undefined = value.is_declaration and value.name not in _ON_DEVICE
    return bool(undefined or value.name.startswith(_HOST_ADDRESS))


def _calls(need: Need, name: str) -> bool:
    return name in need.symbols or any(f"@{name}" in x.get_llvm_str() for x in need.libraries)


@cache
def _libdevice_package() -> metadata.Distribution:
    try:
        return metadata.distribution(_LIBDEVICE[0])
    except metadata.PackageNotFoundError:
        raise MissingExtraError(
            f"Compiling for CUDA needs {_LIBDEVICE[0]}. Install it with: {install_command('cuda')}"
        ) from None
