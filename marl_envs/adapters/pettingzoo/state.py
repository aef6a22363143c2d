"""A PettingZoo env's global state."""

from __future__ import annotations

from typing import Any

from marl_envs.adapters.pettingzoo.api import name_of
from marl_envs.adapters.spaces import Leaf, leaves_like, leaves_of
from marl_envs.core.errors import ContractError
from marl_envs.core.keys import STATE

# What mpe2 wraps its envs in. None of them changes an observation.
_PASSIVE = {
    "aec_to_parallel_wrapper",
    "OrderEnforcingWrapper",
    "AssertOutOfBoundsWrapper",
    "ClipOutOfBoundsWrapper",
}


def state_leaves(env: Any) -> list[Leaf]:
    """The state's arrays, if `env` has one. It must have been reset."""
    try:
        has_method = callable(getattr(getattr(env, "unwrapped", env), "state", None))
        state = env.state() if has_method else None
    except NotImplementedError:
        return []
    except Exception as error:
        # The stock method needs `metadata`, just to say that it has no state.
        if isinstance(error, AttributeError) and error.name == "metadata":
            return []
        raise state_failure(env, error) from error
    if state is None:
        return []
    space = getattr(env, "state_space", None)
    return leaves_like(state, (STATE,)) if space is None else leaves_of(space, (STATE,))


def state_failure(env: Any, error: Exception) -> ContractError:
    return ContractError(
        f"{name_of(env)}.state() failed ({type(error).__name__}: {error}). To do without the "
        "state, pass return_state=False."
    )


def state_is_observations(env: Any) -> bool:
    """Whether `state()` would only observe again for each agent, as a stock mpe2 env's does."""
    while type(env).__module__.startswith("pettingzoo.") and type(env).__name__ in _PASSIVE:
        env = env.aec_env if "aec_env" in vars(env) else env.env
    parts = env, getattr(env, "scenario", None)
    return (
        all(type(part).__module__.startswith("mpe2.") for part in parts)
        and getattr(env.state, "__qualname__", "") == "SimpleEnv.state"
        and getattr(env.observe, "__qualname__", "") == "SimpleEnv.observe"
    )
