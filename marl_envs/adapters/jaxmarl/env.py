"""`from_jaxmarl`."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from marl_envs.adapters.base import SimulatorEnv
from marl_envs.core.errors import InputError, suggest
from marl_envs.core.keys import whole_number
from marl_envs.core.seeding import checked_seed
from marl_envs.env.base import Env
from marl_envs.extras import require


def from_jaxmarl(
    env: Any,
    *,
    num_envs: int = 1,
    seed: int | None = None,
    max_steps: int | None = None,
    group_map: Any = None,
    info_keys: Any = (),
    terminated: Callable[[Any], Any] | None = None,
) -> Env:
    """A JaxMARL env, with batch size `(num_envs,)`, on JAX's default device.

    Args:
        env: what `jaxmarl.make` returns, or a `MultiAgentEnv` of your own, with no wrapper.
        num_envs: the number of rows.
        seed: seeds every row.
        max_steps: a time limit besides the env's own, reported as a truncation.
        group_map: group names with their agents' names. By default "ally_0" joins "ally".
        info_keys: the names of the infos to keep under "info".
        terminated: for an env of your own, a function that says of an episode's last state whether
            it is a true ending. Other endings are truncations. By default an ending is true unless
            the episode has taken `env.max_steps` steps.
    """
    if not isinstance(env, _import_jaxmarl().environments.MultiAgentEnv):
        wrapped = hasattr(env, "step_env")
        way = "Pass the env inside it, and use transforms." if wrapped else _BY_NAME
        raise InputError(
            f"from_jaxmarl takes a MultiAgentEnv with no wrapper; got {type(env).__name__}. {way}"
        )
    if terminated is not None and not callable(terminated):
        raise InputError(f"terminated must be a function of the env's state; got {terminated!r}.")
    from marl_envs.adapters.jaxmarl.engine import JaxEngine
    from marl_envs.adapters.jaxmarl.game import Game

    count = whole_number("num_envs", num_envs, 1)
    limit = None if max_steps is None else whole_number("max_steps", max_steps, 1)
    game = Game(env, count, group_map, info_keys, limit, terminated)
    return SimulatorEnv(JaxEngine(game, checked_seed(seed)))


_BY_NAME = "For a name, use make('jaxmarl/NAME')."


def make_jaxmarl(
    name: str,
    num_envs: int,
    seed: int | None = None,
    max_steps: int | None = None,
    group_map: Any = None,
    info_keys: Any = (),
    **options: Any,
) -> Env:
    jaxmarl = _import_jaxmarl()
    if name not in jaxmarl.registered_envs:
        hint = suggest(name, jaxmarl.registered_envs, cutoff=0)
        raise InputError(f"JaxMARL has no env {name!r}. {hint}")
    from marl_envs.adapters.jaxmarl.families import arguments_for

    arguments = arguments_for(name, options, max_steps)
    try:
        env = jaxmarl.make(name, **arguments)
    except (AssertionError, ImportError, TypeError, ValueError) as error:
        raise InputError(
            f"Can't make jaxmarl/{name} with the options {options}: {error}"
        ) from error
    settings = {"max_steps": max_steps, "group_map": group_map, "info_keys": info_keys}
    return from_jaxmarl(env, num_envs=num_envs, seed=seed, **settings)


def _import_jaxmarl() -> Any:
    # Its import sets both streams to the process's own, which would cut off a notebook's output.
    # It then prints, and stdout belongs to the user's program.
    streams = {name: vars(sys)[name] for name in ("stdout", "stderr", "__stdout__")}
    vars(sys).update(stdout=sys.stderr, __stdout__=sys.stderr)
    try:
        return require("jaxmarl", "jaxmarl")
    finally:
        vars(sys).update(streams)
