"""Envs by id. Listing and looking up ids doesn't import torch."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from marl_envs import limits
from marl_envs.adapters import catalogue as adapters
from marl_envs.core.errors import InputError, suggest
from marl_envs.entries import Entry
from marl_envs.worlds import catalogue as worlds

if TYPE_CHECKING:
    from marl_envs.env.base import Env

_SIZE_PARAMETERS = ("num_envs", "batch_size")


# Modules with `ids()` and `entry(id)`. A family may have entries that it doesn't list.
_CATALOGUES: list[Any] = [adapters, worlds]
_REGISTERED: dict[str, Entry] = {}
# How two libraries spell their names. Asking them would mean importing them.
_FORMS = {"gymnasium": r"([\w.]+:)?(\w+/)?[\w.-]+-v\d+", "pettingzoo": r"\w+\.[\w.]+_v\d+"}


def register(id: str, factory: Callable[..., Any]) -> None:
    """Give `make` an id of the form `family/name`.

    `factory` returns a TorchRL env, and gets `make`'s options. If it has a parameter `num_envs` or
    `batch_size`, it makes that many rows at once; otherwise it is called once for each row.
    """
    if not isinstance(id, str) or not re.fullmatch(r"[^/\s]+/\S+", id):
        raise InputError(f"An id has the form 'family/name'; got {id!r}.")
    if id in list_envs():
        raise InputError(f"The id {id!r} is taken. Choose another.")
    if not is_factory(factory):
        raise InputError(f"The factory of {id!r} must be a function or a class that makes an env.")
    _REGISTERED[id] = Entry(factory)


def is_factory(value: Any) -> bool:
    """An env that is made already can be called too, since it is a module."""
    return callable(value) and (isinstance(value, type) or not hasattr(value, "batch_size"))


def list_envs() -> list[str]:
    """The ids that `make` knows."""
    return sorted({*_REGISTERED, *(id for catalogue in _CATALOGUES for id in catalogue.ids())})


def require_id(id: str) -> Entry:
    entry = _find(id) if isinstance(id, str) else None
    if entry is None:
        meant = full_ids(id) if isinstance(id, str) else []
        hint = suggest(id, meant[:1] or list_envs(), cutoff=0)
        raise InputError(f"Unknown env {id!r}. {hint}")
    return entry


def full_ids(name: str) -> list[str]:
    """The ids that `name` may stand for: itself, or those that have a family before it."""
    if _find(name):
        return [name]
    listed = [known for known in list_envs() if known.partition("/")[2] == name]
    unlisted = [f"{family}/{name}" for family, form in _FORMS.items() if re.fullmatch(form, name)]
    has_family = any(known.startswith(name.partition("/")[0] + "/") for known in list_envs())
    return listed or ([] if has_family else unlisted)


def takes_option(id: str, name: str) -> bool:
    """Whether the env is known to have this option. A factory's `**options` don't tell."""
    entry = require_id(id)
    if entry.check_options is None:
        return name in _parameters(entry.load())[0]
    try:
        entry.check_options([name])
    except InputError:
        return False
    return True


def _find(id: str) -> Entry | None:
    found = (catalogue.entry(id) for catalogue in _CATALOGUES)
    return _REGISTERED.get(id) or next(filter(None, found), None)


def make(
    id: str,
    num_envs: int = 1,
    num_workers: int = 0,
    seed: int | None = None,
    max_steps: int | None = None,
    device: Any = None,
    backend: str = "process",
    *,
    worker_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> Env:
    """Make `num_envs` rows in all: `(num_envs,)` in this process, or `(num_workers, rows each)`.

    Args:
        id: one of `list_envs()`.
        num_envs: the total number of rows.
        num_workers: the number of worker processes to spread them over.
        seed: seeds every row.
        max_steps: a time limit, reported as a truncation.
        device: where the env runs.
        backend: "process", for workers on this machine; or "ray", for actors on a Ray cluster.
        worker_options: arguments of `ParallelEnv` or `RayEnv`, such as `on_failure` and `timeout`.
        options: the env's own, such as a VMAS scenario's `n_agents`.

    Example:
        >>> env = make("vmas/navigation", 64, num_workers=2, seed=0, n_agents=3)
        >>> env.batch_size
        torch.Size([2, 32])
    """
    settings = num_envs, num_workers, seed, max_steps, device, backend, worker_options
    return make_entry(id, require_id(id), options, *settings)


def make_entry(
    id: str,
    entry: Entry,
    options: dict[str, Any],
    num_envs: int = 1,
    num_workers: int = 0,
    seed: int | None = None,
    max_steps: int | None = None,
    device: Any = None,
    backend: str = "process",
    worker_options: Mapping[str, Any] | None = None,
) -> Env:
    """`make`, for an entry that need not be registered. `id` is its name in messages."""
    from marl_envs.batching.envs import ParallelEnv
    from marl_envs.batching.ray.env import RayEnv
    from marl_envs.core.keys import whole_number

    factory = entry.load()
    backends = {"process": ParallelEnv, "ray": RayEnv}
    if backend not in backends:
        raise InputError(f"Unknown backend {backend!r}. {suggest(backend, backends)}")
    total, workers = (
        whole_number("num_envs", num_envs, 1),
        whole_number("num_workers", num_workers, 0),
    )
    limits.ROWS.check(total)
    (limits.ACTORS if backend == "ray" else limits.WORKERS).check(workers)
    if workers and total % workers:
        nearest = max(1, round(total / workers)) * workers
        raise InputError(
            f"{total} envs can't be shared equally by {workers} workers. The number of envs is "
            f"the total; try {nearest}."
        )
    if not workers and (worker_options or backend != "process"):
        name = "worker_options" if worker_options else f"backend={backend!r}"
        raise InputError(f"{name} needs workers; set num_workers.")
    seed = None if seed is None else whole_number("seed", seed, 0)
    limit = None if max_steps is None else whole_number("max_steps", max_steps, 1)
    (entry.check_options or partial(_check_options, id, factory))(list(options))
    build = partial(_build, entry, total // max(workers, 1), seed, limit, device, options)
    env: Env = backends[backend](workers, build, **(worker_options or {})) if workers else build()
    if seed is not None:
        env.set_seed(seed)
    return env


def _signature(factory: Callable[..., Any]) -> list[inspect.Parameter]:
    target = factory.__init__ if isinstance(factory, type) else factory  # type: ignore[misc]
    return list(inspect.signature(target).parameters.values())[isinstance(factory, type) :]


def _required(factory: Callable[..., Any]) -> list[str]:
    named = _parameters(factory)[0]
    return [x.name for x in _signature(factory) if x.name in named and x.default is x.empty]


def _parameters(factory: Callable[..., Any]) -> tuple[list[str], bool]:
    """The factory's named parameters, and whether it takes others too."""
    found = _signature(factory)
    named = [x.name for x in found if x.kind in (x.POSITIONAL_OR_KEYWORD, x.KEYWORD_ONLY)]
    return named, any(x.kind is x.VAR_KEYWORD for x in found)


def _check_options(id: str, factory: Callable[..., Any], names: list[str]) -> None:
    known, takes_any = _parameters(factory)
    for name in names:
        if name in _SIZE_PARAMETERS:
            raise InputError(f"Give the number of rows as num_envs, not {name}.")
        if name not in known and not takes_any:
            raise InputError(f"{id} has no option {name!r}. {suggest(name, known)}")


def _build(
    entry: Entry,
    rows: int,
    seed: int | None,
    max_steps: int | None,
    device: Any,
    options: dict[str, Any],
) -> Env:
    """One process's share of the rows."""
    from marl_envs.authoring.env import AuthoredEnv
    from marl_envs.batching.envs import SerialEnv
    from marl_envs.env.base import Env, require_env
    from marl_envs.transforms.env import TransformedEnv
    from marl_envs.transforms.time_limit import time_limit

    factory = entry.load()
    named, takes_any = _parameters(factory)
    if takes_any and isinstance(factory, type) and issubclass(factory, AuthoredEnv):
        named = [*named, "batch_size", "device"]  # It passes them on to its base class.
    settings = {"seed": seed, "max_steps": max_steps, "device": device}
    kwargs = {name: x for name, x in settings.items() if name in named and x is not None}
    size = next((name for name in _SIZE_PARAMETERS if name in named), None)
    for name in _required(factory):
        if name not in (*kwargs, *options, size):
            raise InputError(f"The env needs the option {name!r}.")
    if size is None:
        env = SerialEnv(rows, factory, {**kwargs, **options})
    else:
        kwargs[size] = rows if size == "num_envs" else (rows,)
        env = require_env(factory(**kwargs, **options), "What the factory returns")
    if env.batch_size[:1] != (rows,):
        raise InputError(
            f"The factory was asked for {rows} rows, but made {tuple(env.batch_size)}."
        )
    if device is not None and "device" not in kwargs:
        env = env.to(device)
    if max_steps is not None and "max_steps" not in kwargs:
        return TransformedEnv(env, time_limit(max_steps))
    return env if isinstance(env, Env) else TransformedEnv(env)
