"""Reads and checks what a `KernelEnv` declares, beyond what any authored env does."""

from __future__ import annotations

import inspect
import keyword
from collections.abc import Iterable, Mapping
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from marl_envs.authoring.group import SPAWN, Group
from marl_envs.core import keys
from marl_envs.core.errors import ContractError, InputError
from marl_envs.core.keys import Key, as_key, show
from marl_envs.core.layout import Layout

RANDOM, STEPS, OPTIONS = "random", "steps", "options"
HOOKS = "on_reset", "on_step", "on_spawn", "observe"

_DTYPES = "bool uint8 int8 int16 int32 int64 float32 float64".split()  # noqa: SIM905
_RESERVED = (RANDOM, STEPS, OPTIONS, keys.STATE, *keys.FLAGS)


class Declaration(NamedTuple):
    name: str  # of the env's class
    hooks: dict[str, FunctionType]
    variables: dict[str, Tensor]  # one row's, as each episode starts
    constants: dict[str, Tensor]
    scratch: dict[str, Tensor]  # one row's, as each hook starts
    flags: list[Key]
    debug: bool

    def check(self, layout: Layout) -> None:
        if layout.agent_dims:
            raise InputError(
                f"{show(next(iter(layout.agent_dims)))} lists a spec for each agent, which a "
                "KernelEnv can't compile. Make a group of each kind of agent."
            )
        groups = dict.fromkeys(level.path[0] for level in layout.tree.below)
        names = [*groups, *self.variables, *self.constants, *self.scratch]
        roots = {key[0] for key in layout.outputs} - groups.keys()
        reserved = [*_RESERVED, *(name for name in (keys.REWARD, keys.INFO) if name in roots)]
        for at, name in enumerate(names):
            if name in reserved or name in names[:at]:
                raise InputError(
                    f"row.{name} would mean two things. Groups, variables, constants and scratch "
                    f"arrays need different names, and none of {', '.join(reserved)}."
                )
        dtypes = {key: spec.dtype for key, spec in {**layout.outputs, **layout.actions}.items()}
        dtypes.update({(OPTIONS, name): dtype for name, (_, dtype) in layout.options.items()})
        for key, dtype in dtypes.items():
            if dtype_name(dtype) not in _DTYPES:
                raise InputError(
                    f"{show(key)} holds {dtype}; a KernelEnv takes {', '.join(_DTYPES)}."
                )
        for part in (*names, *(part for key in dtypes for part in key)):
            if not str(part).isidentifier() or keyword.iskeyword(str(part)) or str(part)[0] == "_":
                raise InputError(
                    f"{part!r} becomes an attribute of `row`, so it must be a Python name that "
                    "starts with a letter. Rename it."
                )


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def read_hook(name: str, hook: Any) -> FunctionType:
    hook = getattr(hook, "py_func", hook)
    if not isinstance(hook, FunctionType) or len(inspect.signature(hook).parameters) != 1:
        raise ContractError(
            f"{name} must be a @staticmethod that takes only `row`. Compiled code can't see "
            "`self`: pass what it needs as variables= or constants=."
        )
    return hook


def read_values(role: str, values: Mapping[str, Any] | None) -> dict[str, Tensor]:
    """An author's variables, constants or scratch arrays, as private contiguous tensors."""
    tensors = {}
    for name, value in (values or {}).items():
        try:
            array = np.array(value.detach().cpu().numpy() if isinstance(value, Tensor) else value)
        except (TypeError, ValueError):
            array = np.array(None)
        if array.dtype.name not in _DTYPES:
            raise InputError(
                f"The {role} {name!r} must be a number or an array of {', '.join(_DTYPES)}; "
                f"got {value!r}."
            )
        tensors[name] = torch.from_numpy(array.astype(array.dtype.name, order="C"))
    return tensors


def read_flags(flags: Iterable[Any], groups: dict[Key, Group]) -> list[Key]:
    endings = keys.TERMINATED, keys.TRUNCATED
    known: list[Key] = [(*path, name) for path in (keys.ROOT, *groups) for name in endings]
    known += [(*path, SPAWN) for path, x in groups.items() if x.respawn or x.joins_late]
    declared = [as_key(flag) for flag in ([flags] if isinstance(flags, str) else flags)]
    for key in declared:
        if key not in known:
            choices = ", ".join(map(show, known))
            raise InputError(f"flags= can't list {show(key)}. It is a list of some of: {choices}.")
    return [key for key in known if key in declared]
