"""`from_envpool`."""

from __future__ import annotations

from typing import Any

from marl_envs import limits
from marl_envs.adapters.base import SimulatorEnv
from marl_envs.adapters.envpool.engines import OnePlayerEngine, PlayersEngine
from marl_envs.core.errors import InputError, suggest
from marl_envs.core.seeding import checked_seed
from marl_envs.env.base import Env
from marl_envs.extras import require


def from_envpool(pool: Any, *, seed: int | None = None, info_keys: Any = ()) -> Env:
    """The result of `envpool.make`, with batch size `(num_envs,)`.

    Args:
        pool: a synchronous pool. Step and reset it only through the env returned.
        seed: seeds every row. By default the pool keeps the seed that it was made with.
        info_keys: as for `from_gymnasium`.
    """
    if not isinstance(pool, require("envpool.python.envpool", "envpool").EnvPoolMixin):
        raise InputError(
            f"from_envpool takes what envpool.make(...) returns, with no wrapper; got "
            f"{type(pool).__name__}. For an id, use make('envpool/ID')."
        )
    return _adapted(pool, seed=seed, info_keys=info_keys)


def make_envpool(
    name: str,
    num_envs: int,
    seed: int | None = None,
    device: Any = None,
    info_keys: Any = (),
    **options: Any,
) -> Env:
    limits.SIMULATORS.check(num_envs)
    envpool = require("envpool", "envpool")
    if name not in envpool.list_all_envs():
        hint = suggest(name, envpool.list_all_envs(), cutoff=0)
        raise InputError(f"EnvPool has no env {name!r}. {hint}")
    try:
        pool = envpool.make(name, env_type="gymnasium", num_envs=num_envs, **options)
    except (AssertionError, TypeError) as error:
        raise InputError(f"envpool/{name} refuses the options {options}: {error}") from error
    return _adapted(pool, seed=checked_seed(seed), info_keys=info_keys, device=device)


def _adapted(pool: Any, **settings: Any) -> Env:
    if pool.is_async:
        raise InputError(
            "This pool is asynchronous: each call returns whichever rows are ready, and a step "
            "here is of all rows. Leave batch_size out of envpool.make."
        )
    several = pool.config["max_num_players"] > 1
    return SimulatorEnv((PlayersEngine if several else OnePlayerEngine)(pool, **settings))
