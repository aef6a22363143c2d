"""Follows a hook to the functions and values that it uses.

Numba freezes globals into the code, and its own cache notices changes to one file only. So the
cache is keyed here by everything that a hook can reach.
"""

from __future__ import annotations

import builtins
import dis
import enum
import hashlib
import secrets
import sys
import sysconfig
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from marl_envs.core.errors import ContractError, suggest

# Not the author's code. Numba has its own versions of these packages' functions, or none.
_LIBRARIES = "numba", "numpy", "scipy", "torch"
# By their values, and for good: compiled code has only the address of a large array.
_FROZEN: dict[Any, Any] = {}


class Source:
    """One function, with the plain functions that it calls, directly or not.

    `given` has functions that are not followed, and what stands in their place when it is rebuilt.
    """

    def __init__(self, root: Any, given: Mapping[Any, Any] | None = None) -> None:
        self._root, self._given = root, given or {}
        self._uses: dict[types.FunctionType, dict[tuple[str, ...], Any]] = {}
        self._visit(root)

    @property
    def files(self) -> set[str]:
        return {function.__code__.co_filename for function in self._uses}

    @property
    def start(self) -> tuple[str, int]:
        return self._root.__code__.co_filename, self._root.__code__.co_firstlineno

    @property
    def names(self) -> set[str]:
        """Every attribute that the code could ask for: its names, and its strings."""
        codes = [part for function in self._uses for part in _with_inner(function.__code__)]
        values = [x for code in codes for x in (*code.co_names, *code.co_consts)]
        return {x for x in _flattened([*values, *self._values]) if isinstance(x, str)}

    @property
    def is_whole(self) -> bool:
        """False if it can reach a function that was not followed: one in a tuple, or a default."""
        return all(own is None or own in self._uses for own in map(_own_function, self._values))

    @property
    def unknown_names(self) -> list[tuple[str, int]]:
        """The places of globals that don't exist."""
        return [
            (part.co_filename, _line(part, step))
            for function in self._uses
            for part in _with_inner(function.__code__)
            for step in dis.get_instructions(part)
            if step.opname == "LOAD_GLOBAL"
            and step.argval not in function.__globals__.keys() | vars(builtins).keys()
        ]

    @property
    def fingerprint(self) -> str:
        whole, numbers = hashlib.blake2b(), {function: at for at, function in enumerate(self._uses)}
        for function, uses in self._uses.items():
            keywords = tuple(function.__kwdefaults__ or ())
            whole.update(
                repr(_describe((function.__code__, keywords, _defaults(function)))).encode()
            )
            for names, value in uses.items():
                own = _own_function(value)
                whole.update(repr((names, numbers[own] if own else _describe(value))).encode())
        return whole.hexdigest()

    def rebuilt(self, wrap: Callable[[types.FunctionType], Any]) -> Any:
        """The root, with `wrap` applied to a copy of it and of each function that it calls."""
        copies = {function: _copy(function) for function in self._uses}
        wrapped = {**self._given, **{function: wrap(copy) for function, copy in copies.items()}}
        for function, uses in self._uses.items():
            copy, scope = copies[function], dict[str, Any]()
            for names, value in sorted(uses.items(), key=lambda use: -len(use[0])):
                holder = scope
                for name in names[:-1]:  # a stand-in for a module or class, with what is used
                    holder = vars(holder.setdefault(name, types.ModuleType(name)))
                own = _own_function(value)
                holder[names[-1]] = _frozen(value) if own is None else wrapped[own]
            copy.__globals__.update(scope)
            for name, cell in zip(copy.__code__.co_freevars, copy.__closure__ or (), strict=True):
                cell.cell_contents = scope.get(name)
        return wrapped[self._root]

    @property
    def _values(self) -> list[Any]:
        used = [x for uses in self._uses.values() for x in uses.values()]
        return list(_flattened([*used, *map(_defaults, self._uses)]))

    def _visit(self, function: types.FunctionType) -> None:
        uses = self._uses[function] = dict(_uses(function))
        for own in map(_own_function, uses.values()):
            if own is not None and own not in self._uses and own not in self._given:
                self._visit(own)


@lru_cache(maxsize=1024)
def _instructions(code: types.CodeType) -> list[dis.Instruction]:
    return [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]


def _uses(function: types.FunctionType) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Each outside value that `function` loads: by its name, or by way of modules and classes."""
    code = function.__code__
    cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
    scopes = {
        "LOAD_GLOBAL": function.__globals__,
        "LOAD_DEREF": {name: cell.cell_contents for name, cell in cells},
    }
    for part in _with_inner(code):
        steps = _instructions(part)
        for at, step in enumerate(steps):
            if step.opname not in scopes or step.argval not in scopes[step.opname]:
                continue
            names, value = [step.argval], scopes[step.opname][step.argval]
            library = None
            for following in steps[at + 1 :]:
                _refuse_generator(value, part, step)
                if following.opname not in ("LOAD_ATTR", "LOAD_METHOD") or not _holds_names(value):
                    break
                if library is None and _is_library(value):
                    library = tuple(names), value
                if not hasattr(value, following.argval):
                    if isinstance(value, type) and library is None:
                        hint = suggest(following.argval, dir(value), cutoff=0)
                        raise ContractError(
                            f"{_place(part, step)}: the class {value.__name__} has no "
                            f"{following.argval!r}. {hint}"
                        )
                    break
                names.append(following.argval)
                value = getattr(value, following.argval)
            loose = library is None and isinstance(value, types.ModuleType)
            if loose and not _is_library(value):
                raise ContractError(
                    f"{_place(part, step)}: a kernel can use the module {value.__name__} only "
                    f"as `{'.'.join(names)}.name`, with a name that it has."
                )
            yield library or (tuple(names), value)


def _holds_names(value: Any) -> bool:
    """A module, or a class of the author's that Numba has no type for, such as the env's own."""
    if isinstance(value, type):
        return not issubclass(value, enum.Enum | tuple | BaseException) and not _is_library(value)
    return isinstance(value, types.ModuleType)


def _defaults(function: types.FunctionType) -> tuple[Any, ...]:
    return *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()


def _flattened(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        yield from _flattened(value) if isinstance(value, tuple) else [value]


def _refuse_generator(value: Any, code: types.CodeType, step: dis.Instruction) -> None:
    owner = getattr(value, "__self__", value)
    name = owner.__name__ if isinstance(owner, types.ModuleType) else type(owner).__module__
    if name.startswith("numpy.random") or name == "random":
        raise ContractError(
            f"{_place(code, step)}: a global random generator would ignore the env's seed, and "
            "tie the rows together. Use row.random.uniform, .integers, .choice and the like."
        )


def _place(code: types.CodeType, step: dis.Instruction) -> str:
    return f'File "{code.co_filename}", line {_line(code, step)}'


def _line(code: types.CodeType, step: dis.Instruction) -> int:
    return (step.positions and step.positions.lineno) or code.co_firstlineno


def _with_inner(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _with_inner(constant)


def _is_library(value: Any) -> bool:
    """Whether a module, class or function is Python's or of `_LIBRARIES`.

    The file decides, since an author's module may have any name.
    """
    if isinstance(value, types.FunctionType):
        file = value.__globals__.get("__file__", "")
    else:
        module = value if isinstance(value, types.ModuleType) else sys.modules.get(value.__module__)
        if module is None:
            return False
        if getattr(module.__spec__, "origin", None) in ("built-in", "frozen"):
            return True
        file = getattr(module, "__file__", "")
    return bool(file) and _is_library_file(file)


@cache
def _is_library_file(file: str) -> bool:
    path, standard = Path(file).resolve(), Path(sysconfig.get_path("stdlib")).resolve()
    if path.is_relative_to(standard) and "site-packages" not in path.relative_to(standard).parts:
        return True
    homes = (getattr(sys.modules.get(name), "__path__", ()) for name in _LIBRARIES)
    return any(path.is_relative_to(Path(folder).resolve()) for home in homes for folder in home)


def _own_function(value: Any) -> types.FunctionType | None:
    """The author's function that `value` is, or that `numba.njit` made it from."""
    if not isinstance(value, types.FunctionType | types.ModuleType) and _is_library(type(value)):
        value = getattr(value, "py_func", None)
    return value if isinstance(value, types.FunctionType) and not _is_library(value) else None


def _copy(function: types.FunctionType) -> types.FunctionType:
    code = function.__code__
    cells = tuple(types.CellType() for _ in code.co_freevars)
    scope = {"__builtins__": __builtins__, "__name__": __name__}
    copy = types.FunctionType(code, scope, None, _frozen(function.__defaults__), cells)
    if function.__kwdefaults__:
        copy.__kwdefaults__ = {name: _frozen(x) for name, x in function.__kwdefaults__.items()}
    return copy


def _frozen(value: Any) -> Any:
    """`value`, with copies of its arrays that nobody can change."""
    if isinstance(value, tuple):
        return tuple.__new__(type(value), map(_frozen, value)) if _has_arrays(value) else value
    if not isinstance(value, np.ndarray):
        return value
    copy = value.copy()
    copy.flags.writeable = False
    return _FROZEN.setdefault(_describe(copy), copy)


def _has_arrays(values: tuple[Any, ...]) -> bool:
    return any(isinstance(value, np.ndarray) for value in _flattened(values))


def _describe(value: Any) -> Any:
    """A form of `value` whose repr changes with it, and is the same in every process."""
    if isinstance(value, types.CodeType):
        arguments = value.co_argcount, value.co_kwonlyargcount, value.co_varnames
        return (
            value.co_filename,  # Compiled errors name their lines.
            [line for _, _, line in value.co_lines()],
            value.co_exceptiontable,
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
        members: Any = value.__members__
        return issubclass(value, int), [(name, _describe(x.value)) for name, x in members.items()]
    if isinstance(value, enum.Enum):
        return value.name, _describe(type(value))
    if isinstance(value, type) and issubclass(value, tuple):
        defaults = tuple(getattr(value, "_field_defaults", {}).items())
        return repr(value), getattr(value, "_fields", ()), _describe(defaults)
    if isinstance(value, type) and issubclass(value, BaseException) and _is_importable(value):
        return repr(value)
    if isinstance(value, types.FunctionType) and _is_library(value):
        return value.__module__, value.__qualname__
    if isinstance(value, np.generic):
        return str(value.dtype), value.tobytes()
    plain = types.ModuleType | int | float | complex | str | bytes | slice | range | None
    named = types.BuiltinFunctionType | types.EllipsisType | np.ufunc | np.dtype | type(np.sum)
    if isinstance(value, plain | named) or (isinstance(value, type) and _is_library(value)):
        return repr(value)
    # There is no telling when such a value has changed, so code that uses it is never reused.
    return secrets.token_hex()


def _is_importable(kind: type) -> bool:
    """Compiled code has a pickle of each error class, which for any other holds a mere copy."""
    module = sys.modules.get(kind.__module__)
    return kind.__module__ != "__main__" and getattr(module, kind.__qualname__, None) is kind
