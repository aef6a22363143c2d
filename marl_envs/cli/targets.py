"""What a command is to run: an id, with or without its family, or an env of the user's own."""

from __future__ import annotations

import ast
import contextlib
import importlib.util
import os
import re
import sys
import traceback
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from marl_envs.core.errors import ContractError, InputError, WorkerError, suggest
from marl_envs.entries import Entry
from marl_envs.registry import full_ids, is_factory, make_entry, require_id

if TYPE_CHECKING:
    from marl_envs.env.base import Env

_WORDS = {"true": True, "false": False, "none": None, "inf": float("inf"), "-inf": float("-inf")}
_HAS_A_FLAG = {
    "num_envs": "--envs",
    "batch_size": "--envs",
    "num_workers": "--workers",
    "seed": "--seed",
    "max_steps": "--max-steps",
    "device": "--device",
}


@dataclass(frozen=True)
class OwnEntry(Entry):
    """`factory` is "module:name" or "/path/file.py:name". Each worker imports it for itself."""

    folder: str = ""

    def load(self) -> Callable[..., Any]:
        source, _, name = str(self.factory).rpartition(":")
        if self.folder not in sys.path:
            sys.path.insert(0, self.folder)
        try:
            module = _file(Path(source)) if source.endswith(".py") else import_module(source)
        except (ImportError, SyntaxError) as error:
            raise InputError(f"Can't import {source!r} from {self.folder}: {error}.") from None
        try:
            factory: Any = reduce(getattr, name.split("."), module)
        except AttributeError:
            raise InputError(f"{source} has no {name!r}. {suggest(name, dir(module), 0)}") from None
        if not is_factory(factory):
            raise InputError(
                f"{name} must be a function or a class that makes an env; it is a "
                f"{type(factory).__name__}."
            )
        loaded: Callable[..., Any] = factory
        return loaded


@dataclass(frozen=True)
class Target:
    id: str
    entry: Entry
    options: dict[str, Any]

    @classmethod
    def of(cls, text: str, options: Sequence[str] | None) -> Target:
        if entry := _own(text):
            return cls(text, entry, _options(options or ()))
        ids = full_ids(text)
        if len(ids) > 1:
            raise InputError(f"{text} is in several families. Choose from: {', '.join(ids)}.")
        id = ids[0] if ids else text
        return cls(id, require_id(id), _options(options or ()))

    def make(self, num_envs: int = 1, **settings: Any) -> Env:
        with self.making():
            return make_entry(self.id, self.entry, self.options, num_envs, **settings)

    @contextlib.contextmanager
    def making(self) -> Iterator[None]:
        """A factory with `**options` shows only by failing that it doesn't take one of them."""
        self.entry.load()  # What goes wrong in an import is no fault of the options.
        try:
            yield
        except Exception as error:
            cause = error.__cause__ if isinstance(error, WorkerError) else error
            if isinstance(cause, InputError):
                raise cause from None
            if not self.options or cause is None or isinstance(cause, OSError | ContractError):
                raise
            given = " ".join(f"--option {name}={x!r}" for name, x in self.options.items())
            frames = traceback.extract_tb(cause.__traceback__)[-1:]
            place = "".join(f" ({x.filename}, line {x.lineno})" for x in frames)
            said = " ".join(f"{type(cause).__name__}: {cause}".split())
            raise InputError(f"Can't make {self.id} with {given}. {said}{place}") from None


def _own(text: str) -> OwnEntry | None:
    source, _, name = text.rpartition(":")
    if text.endswith(".py") or source.endswith(".py"):
        if not source or not name:
            raise InputError(f"Name the env in that file too, as in {text.rstrip(':')}:MyEnv.")
        path = Path(os.path.expanduser(source)).resolve()
        if not path.is_file():
            raise InputError(f"There is no file {path}.")
        return OwnEntry(f"{path}:{name}", folder=str(path.parent))
    if re.fullmatch(r"\w[\w.]*", source) and re.fullmatch(r"[\w.]+", name):
        return OwnEntry(text, folder=os.getcwd())
    return None


def _file(path: Path) -> ModuleType:
    """Under its own name if that leads to it. A file may be called `random.py`, or `env.v2.py`."""
    found = (
        None if "." in path.stem or path.stem == "__main__" else importlib.util.find_spec(path.stem)
    )
    if found and found.origin and Path(found.origin).resolve() == path:
        return import_module(path.stem)
    name = f"marl_envs_file_{zlib.crc32(os.fsencode(path)):x}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _options(words: Sequence[str]) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for word in words:
        name, equals, text = word.partition("=")
        name = name.strip().replace("-", "_")
        if not equals or not name.isidentifier():
            raise InputError(f"--option takes NAME=VALUE, as in --option N=5; got {word!r}.")
        if name in _HAS_A_FLAG:
            raise InputError(f"{name} is no option of the env's own; use {_HAS_A_FLAG[name]}.")
        if name in options:
            raise InputError(f"--option {name} is given twice.")
        options[name] = _value(text)
    return options


def _value(text: str) -> Any:
    """A Python literal; anything else is text."""
    if text.strip().lower() in _WORDS:
        return _WORDS[text.strip().lower()]
    try:
        return ast.literal_eval(text.strip())
    except (ValueError, SyntaxError, TypeError):
        return text
