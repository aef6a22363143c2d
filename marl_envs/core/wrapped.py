"""Our envs inside TorchRL's wrappers and collectors, which don't see the agents' flags."""

from __future__ import annotations

import sys
import warnings
from types import FrameType
from typing import Any, TypeVar, cast

from tensordict import TensorDictBase
from torchrl.envs import Compose, EnvBase, TransformedEnv

from marl_envs.core import internals
from marl_envs.core.errors import InputError
from marl_envs.core.keys import nested_key
from marl_envs.core.layout import Layout
from marl_envs.core.masks import passed_down

Method = TypeVar("Method")


class _NotForwarded:
    def __init__(self, method: Any) -> None:
        self._method = method

    def __get__(self, env: Any, owner: Any = None) -> Any:
        caller = sys._getframe(1)
        wrapper = caller.f_locals.get("self") if caller.f_code.co_name == "__getattr__" else None
        if isinstance(wrapper, TransformedEnv) and wrapper is not env:
            raise InputError(
                f"TorchRL's TransformedEnv would pass {self._method.__name__} on to the env "
                "inside it, and so skip its transforms. Use marl_envs.TransformedEnv."
            )
        return self._method.__get__(env, owner)


def not_forwarded(method: Method) -> Method:
    """For a method that TorchRL's wrapper lacks, and would look up in the env that it wraps."""
    return cast(Method, _NotForwarded(method))


def pass_endings_down(layout: Layout, after: TensorDictBase) -> None:
    """Give the agents in `after` an ending that was added to the root from outside."""
    tree = layout.tree
    keys = [key for level in tree.levels.values() for key in level.flags]
    keys += [level.alive for level in tree.below if level.has_alive]
    keys += [level.spawning for level in tree.below if level.spawns]
    frame = {key: after.get(nested_key(key), None) for key in keys}
    # An outer transform may have renamed, dropped or reshaped them.
    if all(x is not None and x.shape == layout.observed[key].shape for key, x in frame.items()):
        for key, value in passed_down(tree, frame).items():
            after.set(nested_key(key), value)


def check_wrapper(env: EnvBase, layout: Layout, caller: FrameType) -> None:
    """Warn once about an outer step limit: only some calls let us pass it down."""
    if vars(env).get("_wrapper_checked"):
        return
    vars(env)["_wrapper_checked"] = True
    wrapper = caller.f_locals.get("self")
    if not isinstance(wrapper, TransformedEnv) or not layout.tree.below or env.collector:
        return
    parts = wrapper.transform if isinstance(wrapper.transform, Compose) else [wrapper.transform]
    if any(getattr(part, "max_steps", None) for part in parts):
        warnings.warn(
            "TorchRL's TransformedEnv sets a step limit on a marl_envs env. The agents' flags show "
            "the limit in collectors and step_and_maybe_reset, but not after a plain step(), which "
            "a rollout ends with. Use marl_envs.TransformedEnv, or the env's max_steps.",
            stacklevel=2,
        )


def check_collector(env: EnvBase, layout: Layout) -> None:
    collector = env.collector
    if collector is None:
        return
    if internals.numbers_alone(collector) and getattr(collector, "postproc", None) is None:
        warnings.warn(
            "Each of these collectors numbers its trajectories from 0, so different episodes get "
            "the same id. Give collector i of n the postproc marl_envs.DistinctIds(i, n).",
            stacklevel=2,
        )
    if layout.tree.below and getattr(collector, "set_truncated", False):
        warnings.warn(
            "A collector's set_truncated=True marks the end of a batch at the root only; the "
            "agents' flags stay unset there. Cut sequences by the root's flags as well.",
            stacklevel=2,
        )
