"""Follows a hook to the functions and values that it uses.

Numba freezes globals into the code, and its own cache notices changes to one file only. So the
cache is keyed here by everything that a hook can reach.
"""

from __future__ import annotations

import dis
import enum
import hashlib
import secrets
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from marl_envs.core.errors import ContractError

# Not the author's code. Numba has its own versions of these packages' functions, or none.
_BUILT_IN = frozenset({*sys.stdlib_module_names, "numba", "numpy", "scipy", "torch"})


class Source:
    """One hook, with the plain functions that it calls, directly or not."""

    def __init__(self, hook: types.FunctionType) -> None:
        self._hook = hook
        self._uses: dict[types.FunctionType, dict[tuple[str, ...], Any]] = {}
        self._hash = hashlib.blake2b(digest_size=12)
        self._visit(hook)

    @property
    def files(self) -> set[str]:
        return {function.__code__.co_filename for function in self._uses}

    @property
    def start(self) -> tuple[str, int]:
        return self._hook.__code__.co_filename, self._hook.__code__.co_firstlineno

    def fingerprint(self, *more: object) -> str:
        whole = self._hash.copy()
        whole.update(repr(more).encode())
        return whole.hexdigest()

    def rebuilt(self, wrap: Callable[[types.FunctionType], Any]) -> Any:
        """The hook, with `wrap` applied to a copy of it and of each function that it calls."""
        copies = {function: _copy(function) for function in self._uses}
        wrapped = {function: wrap(copy) for function, copy in copies.items()}
        for function, uses in self._uses.items():
            copy, scope = copies[function], dict[str, Any]()
            for names, value in uses.items():
                holder = scope
                for name in names[:-1]:  # a stand-in for the module, with only what is used
                    holder = vars(holder.setdefault(name, types.ModuleType(name)))
                own = _own_function(value)
                holder[names[-1]] = value if own is None else wrapped[own]
            copy.__globals__.update(scope)
            for name, cell in zip(copy.__code__.co_freevars, copy.__closure__ or (), strict=True):
                cell.cell_contents = scope.get(name)
        return wrapped[self._hook]

    def _visit(self, function: types.FunctionType) -> None:
        uses = self._uses[function] = dict(_uses(function))
        defaults = _describe((function.__defaults__, *(function.__kwdefaults__ or {}).items()))
        self._hash.update(repr((_describe(function.__code__), defaults)).encode())
        for names, value in uses.items():
            own = _own_function(value)
            if own is not None and own not in self._uses:
                self._visit(own)
            what = _describe(value) if own is None else list(self._uses).index(own)
            self._hash.update(repr((names, what)).encode())


def _uses(function: types.FunctionType) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Each outside value that `function` loads, by its name, or by its way through modules."""
    code = function.__code__
    cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
    scopes = {
        "LOAD_GLOBAL": function.__globals__,
        "LOAD_DEREF": {name: cell.cell_contents for name, cell in cells},
    }
    for part in _with_inner(code):
        steps = [x for x in dis.get_instructions(part) if x.opname != "EXTENDED_ARG"]
        for at, step in enumerate(steps):
            if step.opname not in scopes or step.argval not in scopes[step.opname]:
                continue
            names, value = [step.argval], scopes[step.opname][step.argval]
            built_in = None
            for following in steps[at + 1 :]:
                _refuse_generator(value, part, step)
                is_attribute = following.opname in ("LOAD_ATTR", "LOAD_METHOD")
                if not (is_attribute and isinstance(value, types.ModuleType)):
                    break
                if built_in is None and _package(value) in _BUILT_IN:
                    built_in = tuple(names), value
                if not hasattr(value, following.argval):
                    break
                names.append(following.argval)
                value = getattr(value, following.argval)
            loose = built_in is None and isinstance(value, types.ModuleType)
            if loose and _package(value) not in _BUILT_IN:
                raise ContractError(
                    f"{_place(part, step)}: a kernel can use the module {value.__name__} only "
                    f"as `{'.'.join(names)}.name`, with a name that it has."
                )
            yield built_in or (tuple(names), value)


def _refuse_generator(value: Any, code: types.CodeType, step: dis.Instruction) -> None:
    owner = getattr(value, "__self__", value)
    name = owner.__name__ if isinstance(owner, types.ModuleType) else type(owner).__module__
    if name.startswith("numpy.random") or name == "random":
        raise ContractError(
            f"{_place(code, step)}: a global random generator would ignore the env's seed, and "
            "tie the rows together. Use row.random.uniform, .normal or .integers."
        )


def _place(code: types.CodeType, step: dis.Instruction) -> str:
    line = step.positions.lineno if step.positions else code.co_firstlineno
    return f'File "{code.co_filename}", line {line}'


def _with_inner(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _with_inner(constant)


def _package(value: Any) -> str:
    name = value.__name__ if isinstance(value, types.ModuleType) else value.__module__
    return str(name).partition(".")[0]


def _own_function(value: Any) -> types.FunctionType | None:
    """The author's function that `value` is, or that `numba.njit` made it from."""
    if _package(type(value)) == "numba":
        value = getattr(value, "py_func", None)
    is_own = isinstance(value, types.FunctionType) and _package(value) not in _BUILT_IN
    return value if is_own else None


def _copy(function: types.FunctionType) -> types.FunctionType:
    code = function.__code__
    cells = tuple(types.CellType() for _ in code.co_freevars)
    scope = {"__builtins__": __builtins__, "__name__": __name__}
    copy = types.FunctionType(code, scope, None, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _describe(value: Any) -> Any:
    """A form of `value` whose repr changes with it, and is the same in every process."""
    if isinstance(value, types.CodeType):
        arguments = value.co_argcount, value.co_kwonlyargcount, value.co_varnames
        return (
            value.co_code,
            value.co_names,
            value.co_freevars,
            arguments,
            _describe(value.co_consts),
        )
    if isinstance(value, np.ndarray):
        return str(value.dtype), value.shape, hashlib.blake2b(value.tobytes()).digest()
    if isinstance(value, tuple):
        return getattr(value, "_fields", ()), [_describe(item) for item in value]
    if isinstance(value, frozenset):
        return sorted(map(repr, value))
    if isinstance(value, enum.EnumMeta):
        return list(map(repr, value))
    if isinstance(value, type) and issubclass(value, tuple):
        return repr(value), getattr(value, "_fields", ()), getattr(value, "_field_defaults", ())
    if isinstance(value, types.FunctionType) and _package(value) in _BUILT_IN:
        return value.__module__, value.__qualname__
    if isinstance(value, np.generic):
        return str(value.dtype), value.tobytes()
    plain = types.ModuleType | int | float | complex | str | bytes | enum.Enum | slice | None
    named = value if isinstance(value, type | types.BuiltinFunctionType) else type(value)
    if isinstance(value, plain) or _package(named) in ("builtins", "cmath", "math", "numpy"):
        return repr(value)
    # There is no telling when such a value has changed, so code that uses it is never reused.
    return secrets.token_hex()
