"""Runs the CUDA back end with no GPU: its own kernels, compiled for this machine.

Only the driver is replaced. A block's threads take turns from barrier to barrier, the last one
first, so a missing barrier shows as wrong data. Shared memory keeps what the last block left.
"""

import ctypes
import re
import threading
from contextlib import contextmanager
from functools import partial
from unittest import mock

import llvmlite.binding as llvm
import torch

from marl_envs.authoring.kernel import env as kernel_env
from marl_envs.authoring.kernel.compiler.front_end import FrontEnd
from marl_envs.authoring.kernel.cuda import backend, clears, kernels, ptx, staging
from marl_envs.core.internals import empty_on_cpu

RUN_THREADS = 4  # in two warps, since Python's threads are slow
REGISTERS = {name: ctypes.c_int32() for name in ("tid", "ctaid")}
_turns, _built = [], {}


@ctypes.CFUNCTYPE(None, ctypes.c_int32)
def _barrier(_):
    thread = REGISTERS["tid"].value
    _turns[thread - 1].release()
    _turns[thread].acquire()
    REGISTERS["tid"].value = thread


def _portable(text):
    text = re.sub(r'^target .*|"target-(cpu|features)"="[^"]*"', "", text, flags=re.M)
    text = re.sub(r"(?:tail )?call [^@\n]*(i32 @llvm\.nvvm\.read[\w.]+\(\)).*", r"call \1", text)
    return text.replace("internal unnamed_addr addrspace", "internal addrspace")


def _build(front, code, optimised):
    with front.compiling() as step, mock.patch.object(staging, "WARP", 2):
        text, errors = ptx.linked(code, kernels.Form(RUN_THREADS, overlaps=False), step)
        if optimised:
            text = _portable(str(ptx.retargeted(front, text, ptx.machine_for("sm_90"), step)))
        else:
            text = clears.with_wide_clears(text)
    text = re.sub(r"^declare .*@llvm\.nvvm.*", "", text, flags=re.M)
    text = re.sub(
        r"call i32 @llvm\.nvvm\.read\.ptx\.sreg\.(\w+)\.x\(\)", r"load i32, ptr @gpu_\1", text
    )
    text = text.replace("llvm.nvvm.barrier.cta.sync.aligned.all", "gpu_barrier")
    text = text.replace("ptx_kernel ", "") + "\ndeclare void @gpu_barrier(i32)"
    text = re.sub(r"^(@\w+) = internal addrspace", r"\1 = addrspace", text, flags=re.M)
    for name, register in REGISTERS.items():
        text += f"\n@gpu_{name} = external global i32"
        llvm.add_symbol(f"gpu_{name}", ctypes.addressof(register))
    llvm.add_symbol("gpu_barrier", ctypes.cast(_barrier, ctypes.c_void_p).value)
    machine = llvm.Target.from_default_triple().create_target_machine(opt=0, jit=True)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(text), machine)
    engine.finalize_object()
    kind = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(kernels.parameters(code.program)))
    return engine, {x: kind(engine.get_function_address(x)) for x in ptx.KERNELS}, errors


class HostDriver:
    graph = None  # a list, while launches are captured

    def __init__(self, code, device, rows, arguments, optimised=False):
        runs = staging.staging_of(code.program).blocks(rows)
        self._blocks = {"check": -(-rows // kernels.CHECK_THREADS), "run": runs}
        self._arguments = arguments
        front = FrontEnd(code, ("a stand-in for a GPU", optimised), on_cpu=False)
        if front.key not in _built:
            _built[front.key] = _build(front, code, optimised)
        _, self._functions, self.errors = _built[front.key]

    def eager_stream(self):
        return 0 if HostDriver.graph is None else None

    def new_tensors(self, forms):
        return [empty_on_cpu(*form) for form in forms]

    def new_alarm(self):
        return torch.zeros(1, dtype=torch.uint8)

    def launch(self, meanwhile):
        count = len(self._functions["run"].argtypes)
        addresses = (ctypes.c_int64 * count).from_address(self._arguments)
        values = [ctypes.c_int64.from_address(x).value for x in addresses]

        def run():
            for name, count in self._blocks.items():
                for REGISTERS["ctaid"].value in reversed(range(count)):
                    run_block = _one_by_one if name == "check" else _in_turns
                    run_block(self._functions[name], values)

        run() if HostDriver.graph is None else HostDriver.graph.append(run)
        if meanwhile is not None:
            meanwhile(0)


def _one_by_one(function, values):
    for REGISTERS["tid"].value in reversed(range(kernels.CHECK_THREADS)):
        function(*values)


def _in_turns(function, values):
    def run(thread):
        _turns[thread].acquire()
        REGISTERS["tid"].value = thread
        function(*values)
        _turns[thread - 1].release()

    _turns[:] = [threading.Semaphore(x == RUN_THREADS - 1) for x in range(RUN_THREADS)]
    threads = [threading.Thread(target=run, args=(x,)) for x in range(RUN_THREADS)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


@contextmanager
def host_gpu(enabled=True, optimised=False):
    """Envs that are made within this use the CUDA back end, on the CPU's tensors.

    With `optimised` they run the very code from which PTX is made, which must need no libdevice.
    """
    if not enabled:
        yield
        return

    def cuda_backend(device, code, rows):
        return backend.CudaBackend(code, rows, device)

    with (
        mock.patch.object(backend, "Driver", partial(HostDriver, optimised=optimised)),
        mock.patch.object(kernel_env, "compiled_backend", cuda_backend),
    ):
        yield


@contextmanager
def captured():
    """Gives a function that replays the launches within, with the addresses that they had."""
    launches = HostDriver.graph = []
    try:
        yield lambda: [run() for run in launches]
    finally:
        HostDriver.graph = None
