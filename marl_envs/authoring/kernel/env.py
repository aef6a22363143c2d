"""`KernelEnv`: an env written for one row in plain Python."""

from __future__ import annotations

import inspect
import math
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from importlib.util import find_spec
from types import FunctionType
from typing import Any

from torch import Tensor

from marl_envs.authoring.env import AuthoredEnv
from marl_envs.authoring.group import Group, read_groups
from marl_envs.authoring.kernel.engine import Declaration, Kernel, KernelEngine
from marl_envs.authoring.kernel.fields import Fields, read_values
from marl_envs.authoring.kernel.memory import require_memory, row_bytes
from marl_envs.authoring.kernel.plain import PlainKernel
from marl_envs.core.env import default_device
from marl_envs.core.errors import ContractError, InputError
from marl_envs.core.extras import MissingExtraError, install_command
from marl_envs.core.keys import whole_number


class KernelEnv(AuthoredEnv):
    """Subclass this, declare one row, and write `on_reset`, `on_step` and `observe` for it.

    The hooks are static methods that take `row`, and may call plain functions. Numba compiles
    them. `row` has each variable and constant, each group, `steps`, `options` and `random`.

    Args:
        groups: each group's name and `Group`.
        batch_size: the number of rows, or a shape; `()` for a single one.
        variables: one row's state: numbers and arrays, with the values that each episode starts
            from. `env.variables` has them for all rows.
        constants: numbers and arrays that all rows share, and no hook changes.
        flags: those that `on_step` sets: "terminated" and "truncated" for the episode, and
            `(group, "terminated")`, `(group, "truncated")` and `(group, "spawn")` for agents.
        debug: run the hooks as plain Python.
        state: the spec of one row's global state, which `observe` then writes to `row.state`.
        max_steps, ends_when, options, seed: as for `MultiAgentEnv`.
        device: only the CPU.
    """

    variables: dict[str, Tensor]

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
    ) -> None:
        name = type(self).__name__
        if device is not None and not str(device).startswith("cpu"):
            raise InputError(
                f"{name} is compiled for the CPU; got device={device!r}. Leave device out, and "
                "give the collector a policy_device."
            )
        sizes = batch_size if isinstance(batch_size, Sequence) else (batch_size,)
        rows = math.prod(whole_number("batch_size", n, 1) for n in sizes)
        initial = read_values("variable", variables)
        own_bytes = sum(value.nbytes for value in initial.values())
        require_memory(name, rows, row_bytes(read_groups(groups), state, own_bytes))

        def kernel(hook: str, fields: Fields) -> Kernel | None:
            if hook == "on_spawn" and not self._can_spawn():
                return None
            return _kernel(f"{name}.{hook}", getattr(self, hook), fields, rows, debug)

        shared = read_values("constant", constants)
        self.__dict__["_declared"] = Declaration(initial, shared, flags, kernel)
        super().__init__(
            groups,
            batch_size,
            state=state,
            max_steps=max_steps,
            ends_when=ends_when,
            options=options,
            seed=seed,
            device=default_device(None),
        )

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

        Rewards start at 0, and the declared flags at false.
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
        return KernelEngine(self, self.__dict__.pop("_declared"), *settings)


def _kernel(name: str, hook: Any, fields: Fields, rows: int, debug: bool) -> Kernel:
    hook = getattr(hook, "py_func", hook)
    if not isinstance(hook, FunctionType) or len(inspect.signature(hook).parameters) != 1:
        raise ContractError(
            f"{name} must be a @staticmethod that takes only `row`. Compiled code can't see "
            "`self`: pass what it needs as variables= or constants=."
        )
    if debug:
        return PlainKernel(hook, fields, rows)
    if find_spec("numba") is None:
        raise MissingExtraError(
            f"{name} is compiled by Numba, which is not installed. With debug=True it runs "
            f"without, slowly. Install it with: {install_command('numba')}"
        )
    from marl_envs.authoring.kernel.compiled import CompiledKernel

    return CompiledKernel(name, hook, fields, rows)
