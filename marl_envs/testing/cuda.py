"""`compile_for_cuda`."""

from __future__ import annotations

import re

from marl_envs.authoring.kernel.env import KernelEnv, require_numba
from marl_envs.core.errors import InputError


def compile_for_cuda(env: KernelEnv, arch: str = "sm_90") -> str:
    """The PTX of a `KernelEnv`'s step. It needs the extra `cuda`, and no GPU.

    A hook that can't run on CUDA raises a `ContractError` with its line.

    Args:
        env: the env, on any device. Its batch size plays no part.
        arch: the GPU, from "sm_70" on. Those after "sm_90" run its PTX.
    """
    if isinstance(env, type):
        raise InputError(f"compile_for_cuda takes an env, and not a class: {env.__name__}(...).")
    if not isinstance(env, KernelEnv):
        raise InputError(
            f"compile_for_cuda takes a KernelEnv; got {type(env).__name__}. Make it with no "
            "workers, and pass the env inside any wrapper."
        )
    if not (capability := re.fullmatch(r"sm_(\d+)[a-z]?", str(arch))):
        raise InputError(f"arch has the form 'sm_90'; got {arch!r}.")
    require_numba(type(env).__name__)
    from marl_envs.authoring.kernel.cuda.ptx import arch_for, form_for, ptx_of
    from marl_envs.authoring.kernel.cuda.staging import MOST_THREADS

    arch = arch_for(int(capability[1]))
    return ptx_of(env._lives.code, arch, form_for(arch, MOST_THREADS)).text
