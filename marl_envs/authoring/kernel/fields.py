"""What each hook of a kernel env finds on its `row`."""

from __future__ import annotations

import keyword
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from marl_envs.authoring.group import Group
from marl_envs.authoring.lives import SPAWN
from marl_envs.core import keys
from marl_envs.core.errors import InputError, suggest
from marl_envs.core.keys import Key, as_key, nested_key, show
from marl_envs.core.layout import Layout, Specs

RANDOM, STEPS, OPTIONS, WANTED = "random", "steps", "options", "wanted"

_DTYPES = "bool uint8 int8 int16 int32 int64 float32 float64".split()  # noqa: SIM905
_RESERVED = (RANDOM, STEPS, OPTIONS, keys.STATE, *keys.FLAGS)


class Field(NamedTuple):
    """One array of a hook's call. Its place among the fields is that of its address."""

    path: tuple[str, ...]  # the attributes that lead to it from `row`; empty if it is hidden
    dtype: str
    shape: tuple[int, ...]  # of one row
    writable: bool = False
    shared: bool = False  # one value for all rows
    fill: int | None = None  # the byte that each of its bytes is set to before the hook runs
    copy_of: int | None = None  # or the place of the field that it is set to

    @property
    def size(self) -> int:
        """One row's bytes."""
        return int(np.prod(self.shape, dtype=np.int64)) * np.dtype(self.dtype).itemsize


Fields = tuple[Field, ...]

# Every call starts with the terms of `RowClock`.
CLOCK = tuple(Field(path, "int64", ()) for path in ((), (), (STEPS,), ()))


class Plan(NamedTuple):
    """A hook's fields: clock, variables, constants, options, then these, in this order."""

    fields: Fields
    inputs: list[Key]
    outputs: list[Key]


def read_values(role: str, values: Mapping[str, Any] | None) -> dict[str, Tensor]:
    """An author's variables or constants, as private contiguous tensors."""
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


def plans_of(
    layout: Layout,
    groups: dict[Key, Group],
    seen: Specs,
    variables: dict[str, Tensor],
    constants: dict[str, Tensor],
    flags: Iterable[Any],
) -> dict[str, Plan]:
    if layout.agent_dims:
        raise InputError(
            f"{show(next(iter(layout.agent_dims)))} lists a spec for each agent, which a KernelEnv "
            "can't compile. Make a group of each kind of agent."
        )
    _check_names([*dict.fromkeys(path[0] for path in groups), *variables, *constants])
    rank = len(layout.batch_size)
    specs = {**layout.outputs, **layout.actions}
    marks = {(*x, name): layout.flags[(*x, keys.DONE)] for x in groups for name in (SPAWN, WANTED)}
    specs.update(marks)
    # These have a last dimension of 1 in the env's data, and none in a kernel.
    narrow = {*layout.flags, *layout.rewards, *marks}
    narrow.update((*path, name) for path in groups for name in (keys.ALIVE, keys.ACTING))

    def field(key: Key, **access: Any) -> Field:
        shape = specs[key].shape[rank : -1 if key in narrow else None]
        return _field(key, specs[key].dtype, shape, **access)

    def plan(hook: str, inputs: list[Key], outputs: list[Key]) -> Plan:
        changes, resets = hook != "observe", hook == "on_reset"
        own = [_field((name,), x.dtype, x.shape, writable=changes) for name, x in variables.items()]
        rest = [_field((name,), x.dtype, x.shape, shared=True) for name, x in constants.items()]
        rest += [_field((OPTIONS, name), x[1], x[0]) for name, x in layout.options.items()]
        rest += [field(key) for key in inputs]
        rest += [field(key, writable=True, fill=int(resets)) for key in outputs]
        if resets:  # The declared values come last, and each episode starts from them.
            first = len(CLOCK) + len(own) + len(rest)
            rest += [Field((), x.dtype, x.shape, shared=True) for x in own]
            own = [x._replace(copy_of=first + at) for at, x in enumerate(own)]
        return Plan((*CLOCK, *own, *rest), inputs, outputs)

    alive = [(*path, keys.ALIVE) for path in groups]
    acting = [(*path, keys.ACTING) for path, group in groups.items() if group.takes_turns]
    late = [(*path, keys.ALIVE) for path, group in groups.items() if group.joins_late]
    results = [*layout.rewards, *_read_flags(flags, groups)]
    return {
        "on_reset": plan("on_reset", [], late),
        "on_step": plan("on_step", [*layout.actions, *alive, *acting], results),
        "on_spawn": plan("on_spawn", [*alive, *((*path, SPAWN) for path in groups)], []),
        "observe": plan("observe", [*alive, *((*path, WANTED) for path in groups)], list(seen)),
    }


def children(fields: Fields, path: tuple[str, ...]) -> dict[str, int | None]:
    """The attributes at `path`: a field's place, or None for one with attributes of its own."""
    depth = len(path)
    return {
        x.path[depth]: at if len(x.path) == depth + 1 else None
        for at, x in enumerate(fields)
        if len(x.path) > depth and x.path[:depth] == path
    }


def no_attribute(fields: Fields, path: tuple[str, ...], name: str) -> str:
    problem = f"{dotted(path)} has no {name!r} in this hook."
    if name in (keys.TERMINATED, keys.TRUNCATED, SPAWN):
        return f"{problem} on_step can set it if flags= lists {nested_key((*path, name))!r}."
    if name == keys.DONE:
        return f"{problem} Set 'terminated' or 'truncated'."
    return f"{problem} {suggest(name, children(fields, path), cutoff=0.7)}"


def not_assignable(fields: Fields, path: tuple[str, ...], name: str, is_float: bool) -> str | None:
    """Why `row.<path>.<name> = value` is refused, if it is."""
    places, full = children(fields, path), dotted((*path, name))
    if name not in places:
        return no_attribute(fields, path, name)
    at = places[name]
    if at is None or not fields[at].writable:
        return f"{full} is read-only in this hook."
    if fields[at].shape:
        return f"{full} is an array. Write into it: {full}[:] = ..."
    if is_float and "float" not in fields[at].dtype:
        return (
            f"{full} holds {fields[at].dtype}, which would cut this float short. Declare it as a "
            "float, such as 0.0, or round the value with int()."
        )
    return None


def dotted(path: tuple[str, ...]) -> str:
    return ".".join(("row", *path))


def _field(key: Key, dtype: torch.dtype, shape: Iterable[int], **access: Any) -> Field:
    name = str(dtype).removeprefix("torch.")
    if name not in _DTYPES:
        raise InputError(f"{show(key)} holds {dtype}; a KernelEnv takes {', '.join(_DTYPES)}.")
    for part in key:
        if not str(part).isidentifier() or keyword.iskeyword(str(part)) or str(part)[0] == "_":
            raise InputError(
                f"{part!r} becomes an attribute of `row`, so it must be a Python name that starts "
                "with a letter. Rename it."
            )
    return Field(tuple(map(str, key)), name, tuple(shape), **access)


def _check_names(names: list[Any]) -> None:
    for at, name in enumerate(names):
        if name in _RESERVED or name in names[:at]:
            raise InputError(
                f"row.{name} would mean two things. Groups, variables and constants need "
                f"different names, and none of {', '.join(_RESERVED)}."
            )


def _read_flags(flags: Iterable[Any], groups: dict[Key, Group]) -> list[Key]:
    endings = keys.TERMINATED, keys.TRUNCATED
    known: list[Key] = [(*path, name) for path in (keys.ROOT, *groups) for name in endings]
    known += [(*path, SPAWN) for path, x in groups.items() if x.respawn or x.joins_late]
    declared = [as_key(flag) for flag in ([flags] if isinstance(flags, str) else flags)]
    for key in declared:
        if key not in known:
            choices = ", ".join(map(show, known))
            raise InputError(f"flags= can't list {show(key)}. It is a list of some of: {choices}.")
    return [key for key in known if key in declared]
