"""A time limit for envs that have none of their own, and how to find the one that an env has."""

from __future__ import annotations

import contextlib
import math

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
    limits: list[int | None] = []
    if isinstance(inner := dict(env.named_children()).get("base_env"), EnvBase):
        limits.append(known_time_limit(inner))
        for part in env.transform.modules() if isinstance(env, torchrl.envs.TransformedEnv) else ():
            if isinstance(part, StepCounter | torchrl.envs.StepCounter):
                limits.append(part.max_steps)
            elif isinstance(part, torchrl.envs.FrameSkipTransform):
                limits = [math.ceil(limit / part.frame_skip) for limit in limits if limit]
    elif isinstance(env, Env):
        with contextlib.suppress(InputError):  # An engine that can't be saved has no settings.
            settings = env._boundary.engine.state().settings
            limits += map(settings.get, ("max_steps", "our max_steps"))  # JaxMARL's have both.
        if hasattr(type(env), "simulator") or "simulator" in vars(env):
            limits.append(getattr(env.simulator, "max_episode_length", None))  # Isaac Lab's
    return min((int(limit) for limit in limits if limit), default=None)
