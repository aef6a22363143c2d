"""PettingZoo's API, on an env that need not be of PettingZoo's classes."""

from __future__ import annotations

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import numpy as np

from marl_envs.adapters.rewards import objectives_in
from marl_envs.adapters.trial import trial
from marl_envs.core.errors import ContractError, InputError
from marl_envs.core.keys import ACTION_MASK
from marl_envs.env.internals import overrides
from marl_envs.extras import loaded_classes


def has_api(env: Any) -> bool:
    methods = all(callable(getattr(env, name, None)) for name in ("reset", "step"))
    by_agent = callable(getattr(env, "action_space", None)) or hasattr(env, "action_spaces")
    return methods and by_agent and not isinstance(env, type)


def takes_turns(env: Any) -> bool:
    # The class first: a parallel wrapper may pass on the attributes of a turn-based env inside.
    is_parallel = isinstance(env, loaded_classes("pettingzoo.utils.env", "ParallelEnv"))
    return not is_parallel and callable(getattr(env, "last", None))


def has_own_last(env: Any) -> bool:
    """PettingZoo's `last()` shows `_cumulative_rewards`; another may show anything."""
    stock = loaded_classes("pettingzoo.utils.env", "AECEnv")
    stock += loaded_classes("pettingzoo.utils.conversions", "parallel_to_aec_wrapper")
    return all(overrides(env, kind, "last") for kind in stock)


def kept_sum(env: Any, id: Any) -> Any:
    """What PettingZoo's own `last()` would show; None if the env keeps no such sum."""
    return getattr(env, "_cumulative_rewards", {}).get(id)


def name_of(env: Any) -> str:
    return type(getattr(env, "unwrapped", env)).__name__


def start(env: Any, turns: bool, **arguments: Any) -> tuple[Any, Any]:
    """Reset `env`. Returns its infos, after its observations unless it is turn-based."""
    result = env.reset(**arguments)
    if turns:
        return None, env.infos
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise ContractError(
            f"{name_of(env)}.reset() must return observations and infos, as it does from "
            f"PettingZoo 1.23 on; got a {type(result).__name__}. Return `observations, {{}}`."
        )
    return result[0], result[1] or {}


def first_observations(env: Any, turns: bool, **arguments: Any) -> Any:
    observations, _ = start(env, turns, **arguments)
    return [env.observe(id) for id in env.agents] if turns else observations


def spaces_of(env: Any) -> dict[Any, tuple[Any, Any]]:
    """Each agent's spaces, for observations and actions. `env` must have been reset."""
    ids = getattr(env, "possible_agents", None) or getattr(env, "agents", None)
    if not ids:
        raise InputError(
            f"{name_of(env)} has no possible_agents, and a batch needs a fixed place for each "
            "agent. List every agent that may join."
        )
    return {id: (_space(env, "observation", id), _space(env, "action", id)) for id in ids}


def declared_objectives(env: Any, ids: list[Any]) -> dict[Any, int]:
    declares = callable(getattr(env, "reward_space", None)) or hasattr(env, "reward_spaces")
    return {id: objectives_in(_space(env, "reward", id)) if declares else 1 for id in ids}


def pays_numbers(env: Any, turns: bool) -> bool:
    """A wrapper may turn a vector of rewards into a number, and still show the `reward_space`."""
    with trial(env):
        try:
            rewards = _first_turns(env) if turns else _first_step(env)
        except Exception:  # It can't be tried, so its declaration stands.
            return False
        return all(np.size(reward) == 1 for reward in rewards)


def _space(env: Any, kind: str, id: Any) -> Any:
    method = getattr(env, f"{kind}_space", None)
    return method(id) if callable(method) else getattr(env, f"{kind}_spaces")[id]


def _first_step(env: Any) -> list[Any]:
    observations, infos = start(env, turns=False)
    actions = {id: _legal(env, id, observations[id], infos.get(id)) for id in env.agents}
    return list(env.step(actions)[1].values())


def _first_turns(env: Any) -> list[Any]:
    env.reset()
    rewards = []
    for _ in range(len(env.agents) + 1):
        observation, reward, terminated, truncated, info = env.last()
        rewards.append(reward)
        if terminated or truncated:
            break
        env.step(_legal(env, env.agent_selection, observation, info))
    return rewards


def _legal(env: Any, id: Any, observation: Any, info: Any) -> Any:
    space = deepcopy(_space(env, "action", id))
    space.seed(0)
    for holder in observation, info:
        if hasattr(space, "n") and isinstance(holder, Mapping) and ACTION_MASK in holder:
            return space.sample(np.ravel(holder[ACTION_MASK]).astype(np.int8))
    return space.sample()
