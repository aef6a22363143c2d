"""A time limit for envs that have none of their own, and how to find the one that an env has."""

from __future__ import annotations

import contextlib

import torchrl.envs
from torchrl.envs import EnvBase

from marl_envs.core.errors import InputError
from marl_envs.env.base import Env
from marl_envs.transforms.counters import StepCounter


def time_limit(max_steps: int) -> StepCounter:
    """It adds no key, which leaves "step_count" to the user's own counter or the collector's."""
    return StepCounter(max_steps, step_count_key="_step_count")


def known_time_limit(env: EnvBase) -> int | None:
    """The lowest limit that `env` and its wrappers state. The envs in a batch are not asked."""
    counters = StepCounter, torchrl.envs.StepCounter
    limits = [part.max_steps for part in env.modules() if isinstance(part, counters)]
    while isinstance(inner := dict(env.named_children()).get("base_env"), EnvBase):
        env = inner
    if isinstance(env, Env):
        with contextlib.suppress(InputError):  # An engine that can't be saved has no settings.
            limits.append(env._boundary.engine.state().settings.get("max_steps"))
        if hasattr(type(env), "simulator") or "simulator" in vars(env):
            limits.append(getattr(env.simulator, "max_episode_length", None))  # Isaac Lab's
    return min((int(limit) for limit in limits if limit), default=None)
