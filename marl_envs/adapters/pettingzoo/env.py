"""`from_pettingzoo`."""

from __future__ import annotations

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from types import ModuleType
from typing import Any

from marl_envs.adapters import factories
from marl_envs.adapters.base import SimulatorEngine, SimulatorEnv, seeding_episodes
from marl_envs.adapters.pettingzoo import api, ids
from marl_envs.adapters.pettingzoo.engine import ParallelEngine, TurnEngine
from marl_envs.core.errors import InputError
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
    seed_each_episode: bool | None = None,
) -> Env:
    """An env with PettingZoo's API, parallel or turn-based, with its agents in groups.

    Args:
        env: an env, for batch size `()`; a function that makes one, or the module that has it; or
            a list of such functions, one for each row.
        num_envs: the total number of rows to make with the function.
        num_workers: the number of worker processes to spread them over.
        seed: seeds every row. By default the envs keep their own random state.
        group_map: group names with their agents' names. By default "red_0" joins "red".
        info_keys: what to keep under `(group, "info")`, as for `from_gymnasium`.
        return_state: whether to give "state", if the env has a `state()`.
        seed_each_episode: as for `from_gymnasium`.
    """
    require("gymnasium.spaces", "pettingzoo")
    settings = {"group_map": group_map, "info_keys": info_keys, "return_state": return_state}
    settings["seed_each_episode"] = seed_each_episode
    engine: Callable[..., SimulatorEngine] = partial(_engine, seed=seed, **settings)
    if isinstance(env, ModuleType):
        env = ids.factory_in(env)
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
    seed_each_episode: bool | None = None,
    **options: Any,
) -> Env:
    factory = ids.factory_named(name)

    def make() -> Any:
        try:
            return factory(**deepcopy(options))
        except (AssertionError, TypeError) as error:
            raise InputError(f"pettingzoo/{name} refuses the options {options}: {error}") from error

    settings = {"group_map": group_map, "info_keys": info_keys, "return_state": return_state}
    engine = partial(
        _engine, seed=seed, device=device, seed_each_episode=seed_each_episode, **settings
    )
    return factories.in_this_process(engine, [make] * num_envs)


def _engine(
    envs: list[Any], size: tuple[int, ...], *, seed_each_episode: bool | None, **settings: Any
) -> SimulatorEngine:
    got = ", ".join(dict.fromkeys(type(env).__name__ for env in envs))
    if not all(map(api.has_api, envs)):
        raise InputError(
            "from_pettingzoo takes an env that has reset(), step() and action_space(agent); got "
            f"{got}. For a module's name, use make('pettingzoo/mpe2.simple_tag_v4'); for an env "
            "with one action_space, from_gymnasium."
        )
    turns = set(map(api.takes_turns, envs))
    if len(turns) > 1:
        raise InputError(
            f"from_pettingzoo takes envs that are all ParallelEnv or all AECEnv; got {got}. "
            "Convert the parallel ones with pettingzoo.utils.parallel_to_aec."
        )
    engine = TurnEngine if True in turns else ParallelEngine
    return seeding_episodes(engine(envs, size, **settings), seed_each_episode)
