"""A PettingZoo env's global state."""

from __future__ import annotations

from typing import Any

from marl_envs.adapters.pettingzoo.api import name_of
from marl_envs.adapters.spaces import Leaf, leaves_like, leaves_of
from marl_envs.core.errors import ContractError
from marl_envs.core.keys import STATE
from marl_envs.env.internals import overrides
from marl_envs.extras import loaded_classes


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
    passive = loaded_classes("pettingzoo.utils.conversions", "aec_to_parallel_wrapper")
    passive += loaded_classes(
        "pettingzoo.utils.wrappers",
        "OrderEnforcingWrapper",
        "AssertOutOfBoundsWrapper",
        "ClipOutOfBoundsWrapper",
    )
    while type(env) in passive and vars(env).keys().isdisjoint(("state", "observe", "step")):
        env = env.aec_env if "aec_env" in vars(env) else env.env
    stock = loaded_classes("mpe2._mpe_utils.simple_env", "SimpleEnv")
    if not isinstance(env, stock) or overrides(env, stock[0], "state", "observe"):
        return False
    # A user's scenario might observe with noise, or keep count.
    return all(type(x).__module__.startswith("mpe2.") for x in (env, vars(env)["scenario"]))
