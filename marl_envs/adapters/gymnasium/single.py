"""What has to be found out about a single Gymnasium env by trying it."""

from __future__ import annotations

from copy import deepcopy
from typing import Any

import numpy as np

from marl_envs.adapters.reseeding import reseeds_itself
from marl_envs.adapters.rewards import objectives_in
from marl_envs.adapters.trial import can_be_undone, trial
from marl_envs.core.errors import InputError
from marl_envs.extras import require


def single_env_reseeds(env: Any, options: dict[str, Any]) -> bool:
    """`options` are keyword arguments of its reset."""
    # Wrappers count and record episodes, so they stay out of a trial that can't be taken back.
    tried = env if can_be_undone(env) else getattr(env, "unwrapped", env)
    return reseeds_itself(tried, lambda seed: tried.reset(seed=seed, **deepcopy(options))[0])


def spaces_by_agent(env: Any) -> list[tuple[Any, Any]]:
    """The pairs of spaces that the env's would be if it had several agents; else none."""
    kinds = require("gymnasium.spaces", "gymnasium").Tuple, list, tuple
    both = env.observation_space, env.action_space
    if all(isinstance(space, kinds) for space in both) and len(both[0]) == len(both[1]):
        return list(zip(*both, strict=True))
    return []


def read_rewards(env: Any, tuple_as_agents: bool | None) -> tuple[bool, int]:
    """Whether the env has several agents, and how many objectives a reward has."""
    agents = len(spaces_by_agent(env))
    try:
        declared = objectives_in(env.get_wrapper_attr("reward_space"))
    except AttributeError:
        declared = 1
    if tuple_as_agents and not agents:
        raise InputError(
            "tuple_as_agents=True needs an observation space and an action space that are Tuples "
            f"of one length; got {env.observation_space} and {env.action_space}. Leave it out."
        )
    if tuple_as_agents is False or (agents < 2 and not tuple_as_agents):
        agents = 0
    if declared == 1 and (tuple_as_agents or not agents):
        return bool(agents), 1
    # A wrapper may have made a number of the declared vector.
    shape = _first_reward_shape(env)
    if shape is None:
        return bool(tuple_as_agents), declared
    if agents and shape == (agents, declared) and declared > 1:
        return True, declared
    if tuple_as_agents or (agents and declared == 1 and shape[:1] == (agents,)):
        return True, 1
    return False, 1 if shape in ((), (1,)) else declared


def _first_reward_shape(env: Any) -> tuple[int, ...] | None:
    parts = [deepcopy(action) for _, action in spaces_by_agent(env)]
    spaces = parts or [deepcopy(env.action_space)]
    for space in spaces:
        space.seed(0)
    action = tuple(space.sample() for space in spaces)
    with trial(env):
        try:
            env.reset()
            return tuple(np.shape(env.step(action if parts else action[0])[1]))
        except Exception:  # The action may have been illegal.
            return None
