"""`KernelEnv`: an env written for one row in plain Python."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from marl_envs.authoring.env import AuthoredEnv
from marl_envs.authoring.group import Group, Root, read_groups
from marl_envs.authoring.kernel.boundary import KernelBoundary
from marl_envs.authoring.kernel.calls import Backend, Code
from marl_envs.authoring.kernel.crop import crop
from marl_envs.authoring.kernel.declaration import (
    HOOKS,
    Declaration,
    read_flags,
    read_hook,
    read_values,
)
from marl_envs.authoring.kernel.engine import KernelEngine
from marl_envs.authoring.kernel.memory import require_memory, row_bytes
from marl_envs.authoring.kernel.plain import PlainBackend
from marl_envs.core.errors import InputError
from marl_envs.core.keys import whole_number
from marl_envs.env.base import default_device
from marl_envs.extras import MissingExtraError, install_command


class KernelEnv(AuthoredEnv):
    """Subclass this, declare one row, and write `on_reset`, `on_step` and `observe` for it.

    The hooks are static methods that take `row`, and may call plain functions. Numba compiles
    them. `row` has each variable, constant and scratch array, each group,
    `steps`, `options` and `random`.

    Args:
        groups: each group's name and `Group`.
        batch_size: the number of rows, or a shape; `()` for a single one.
        variables: one row's state: numbers and arrays, with the values that each episode starts
            from. `env.variables` has them for all rows.
        constants: numbers and arrays that all rows share, and no hook changes.
        scratch: working arrays that every hook may write. They are no state: each call of a
            hook finds them with the values given here.
        flags: those that `on_step` sets: "terminated" and "truncated" for the episode, and
            `(group, "terminated")`, `(group, "truncated")` and `(group, "spawn")` for agents.
        debug: run the hooks as plain Python.
        state: the spec of one row's global state, which `observe` then writes to `row.state`.
        reward: the spec of a reward for the whole team, which `on_step` writes to `row.reward`.
        info: the spec of a row's further values, which `observe` writes to `row.info`.
        max_steps, ends_when, options, seed: as for `MultiAgentEnv`.
        device: "cpu", or a CUDA device, on which the same hooks run.
    """

    _lives: KernelEngine
    _boundary_type = KernelBoundary
    crop = staticmethod(crop)

    def __init__(
        self,
        groups: Mapping[Any, Group],
        batch_size: int | Sequence[int] = (),
        *,
        variables: Mapping[str, Any] | None = None,
        constants: Mapping[str, Any] | None = None,
        flags: Iterable[Any] = (),
        debug: bool = False,
        state: Any = None,
        max_steps: int | None = None,
        ends_when: Any = None,
        options: Mapping[str, Any] | None = None,
        seed: int | None = None,
        device: Any = None,
        scratch: Mapping[str, Any] | None = None,
        reward: Any = None,
        info: Any = None,
    ) -> None:
        name, paths = type(self).__name__, read_groups(groups)
        device = _checked_device(name, device)
        sizes = batch_size if isinstance(batch_size, Sequence) else (batch_size,)
        rows = math.prod(whole_number("batch_size", n, 1) for n in sizes)
        declared = self.__dict__["_declared"] = Declaration(
            name,
            {hook: read_hook(f"{name}.{hook}", getattr(self, hook)) for hook in HOOKS},
            read_values("variable", variables),
            read_values("constant", constants),
            read_values("scratch array", scratch),
            read_flags(flags, paths),
            debug,
        )
        own_bytes = sum(value.nbytes for value in declared.variables.values())
        require_memory(name, rows, row_bytes(paths, Root(state, reward, info), own_bytes), device)
        super().__init__(
            groups,
            batch_size,
            state=state,
            max_steps=max_steps,
            ends_when=ends_when,
            options=options,
            seed=seed,
            device=device,
            reward=reward,
            info=info,
        )

    @property
    def variables(self) -> dict[str, Tensor]:
        """Each variable for all rows, as tensors that you may read and write."""
        self._share_variables()
        variables: dict[str, Tensor] = vars(self)["variables"]
        return variables

    @variables.setter
    def variables(self, values: dict[str, Tensor]) -> None:
        self._share_variables()
        self.__dict__["variables"] = values

    @staticmethod
    @abstractmethod
    def on_reset(row: Any) -> None:
        """Start an episode. The variables have their declared values.

        In a group that joins late, clear `row.<group>.alive[i]` for agents that are absent.
        """

    @staticmethod
    @abstractmethod
    def on_step(row: Any) -> None:
        """Read `row.<group>.action`, change the variables, and write `row.<group>.reward`.

        The team's reward, if declared, is the array `row.reward`. Rewards start at 0, and the
        declared flags at false.
        """

    @staticmethod
    @abstractmethod
    def observe(row: Any) -> None:
        """Write `row.<group>.observation`, and whatever else is declared. All start at 0.

        To save time, it may pass over agents whose `row.<group>.wanted[i]` is false.
        """

    @staticmethod
    def on_spawn(row: Any) -> None:
        """Start a new life for each agent whose `row.<group>.spawn[i]` is true."""

    def _can_spawn(self) -> bool:
        return type(self).on_spawn is not KernelEnv.on_spawn

    def _engine(self, *settings: Any) -> KernelEngine:
        declared = self.__dict__.pop("_declared")
        backend = PlainBackend if declared.debug else partial(compiled_backend, self.device)
        engine = KernelEngine(self, declared, backend, *settings)
        if type(self).variables is not KernelEnv.variables:  # A subclass hides the property.
            engine.keep_observations()
        return engine

    def _share_variables(self) -> None:
        if "_lives" in vars(self):  # A subclass may use the name before it calls `__init__`.
            self._lives.keep_observations()


def _checked_device(name: str, device: Any) -> torch.device:
    kind = torch.device("cpu" if device is None else device).type
    if kind not in ("cpu", "cuda"):
        raise InputError(
            f"{name} is compiled for the CPU or for CUDA; got device={device!r}. Leave device "
            "out, and give the collector a policy_device."
        )
    if kind == "cuda" and not torch.cuda.is_available():
        raise InputError(
            f"{name} can't run on {device}: torch {torch.__version__} finds no GPU. Install a "
            "CUDA build of torch on a machine that has one, or leave device out."
        )
    return default_device(device) if kind == "cuda" else torch.device("cpu")


def require_numba(name: str) -> None:
    if find_spec("numba") is None:
        raise MissingExtraError(
            f"{name} is compiled by Numba, which is not installed. With debug=True it runs "
            f"without, slowly. Install it with: {install_command('numba')}"
        )


def compiled_backend(device: torch.device, code: Code, rows: int) -> Backend:
    require_numba(code.name)
    if device.type == "cuda":
        from marl_envs.authoring.kernel.cuda.backend import CudaBackend

        return CudaBackend(code, rows, device)
    from marl_envs.authoring.kernel.cpu import CpuBackend

    return CpuBackend(code, rows)
