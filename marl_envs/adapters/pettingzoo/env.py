"""`from_pettingzoo`."""

from __future__ import annotations

import warnings
from copy import deepcopy
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from marl_envs.adapters import factories
from marl_envs.adapters.base import SimulatorEngine, SimulatorEnv
from marl_envs.adapters.pettingzoo.engine import ParallelEngine, TurnEngine
from marl_envs.core.errors import InputError, suggest
from marl_envs.env.base import Env
from marl_envs.extras import require


def from_pettingzoo(
    env: Any,
    *,
    num_envs: int | None = None,
    num_workers: int = 0,
    seed: int | None = None,
    group_map: Any = None,
    info_keys: Any = (),
    return_state: bool = True,
) -> Env:
    """A PettingZoo env, parallel or turn-based, with its agents in groups.

    Args:
        env: an env, for batch size `()`; a function that makes one; or a list of such functions,
            one for each row.
        num_envs: the total number of rows to make with the function.
        num_workers: the number of worker processes to spread them over.
        seed: seeds every row. By default the envs keep their own random state.
        group_map: group names with their agents' names. By default "red_0" joins "red".
        info_keys: what to keep under `(group, "info")`, as for `from_gymnasium`.
        return_state: whether to give "state", if the env has a `state()`.
    """
    require("pettingzoo", "pettingzoo")
    engine = partial(
        _engine, seed=seed, group_map=group_map, info_keys=info_keys, return_state=return_state
    )
    if factories.is_factory(env):
        return factories.from_factories(engine, env, num_envs, num_workers)
    factories.require_no_counts("from_pettingzoo", num_envs, num_workers)
    return SimulatorEnv(engine([env], ()))


def make_pettingzoo(
    name: str,
    num_envs: int,
    seed: int | None = None,
    device: Any = None,
    group_map: Any = None,
    info_keys: Any = (),
    return_state: bool = True,
    **options: Any,
) -> Env:
    module = _module(name)
    factory = getattr(module, "parallel_env", None) or module.env

    def make() -> Any:
        try:
            return factory(**deepcopy(options))
        except (AssertionError, TypeError) as error:
            raise InputError(f"pettingzoo/{name} refuses the options {options}: {error}") from error

    settings = {"group_map": group_map, "info_keys": info_keys, "return_state": return_state}
    engine = partial(_engine, seed=seed, device=device, **settings)
    return factories.in_this_process(engine, [make] * num_envs)


def _engine(envs: list[Any], size: tuple[int, ...], **settings: Any) -> SimulatorEngine:
    pettingzoo = require("pettingzoo", "pettingzoo")
    if all(isinstance(env, pettingzoo.ParallelEnv) for env in envs):
        return ParallelEngine(envs, size, **settings)
    if all(isinstance(env, pettingzoo.AECEnv) for env in envs):
        return TurnEngine(envs, size, **settings)
    got = ", ".join(dict.fromkeys(type(env).__name__ for env in envs))
    raise InputError(
        f"from_pettingzoo takes envs that are all ParallelEnv or all AECEnv; got {got}. For a "
        "module's name, use make('pettingzoo/mpe2.simple_tag_v4')."
    )


def _module(name: str) -> Any:
    """The module `name`, as in "mpe2.simple_tag_v4"; PettingZoo's own need no "pettingzoo."."""
    own = Path(require("pettingzoo", "pettingzoo").__file__).parent
    known = {f"{file.parent.name}.{file.stem}": file for file in own.glob("*/*_v[0-9]*.py")}
    paths = {short: f"pettingzoo.{short}" for short in known}
    if name.startswith("mpe2."):
        files = Path(require("mpe2", "pettingzoo").__file__).parent.glob("*_v[0-9]*.py")
        paths = {f"mpe2.{file.stem}": f"mpe2.{file.stem}" for file in files}
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # It prefers its own registry.
            module = import_module(paths.get(name, name))
    except ImportError as error:
        hint = "Install it." if name in paths else suggest(name, paths, cutoff=0)
        raise InputError(f"Can't make pettingzoo/{name}: {error}. {hint}") from error
    if not (hasattr(module, "parallel_env") or callable(getattr(module, "env", None))):
        raise InputError(f"The module {name} has no parallel_env() or env() to make an env with.")
    return module
