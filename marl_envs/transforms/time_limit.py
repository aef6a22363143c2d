"""A time limit for envs that have none of their own."""

from __future__ import annotations

from marl_envs.transforms.counters import StepCounter


def time_limit(max_steps: int) -> StepCounter:
    """It adds no key, which leaves "step_count" to the user's own counter or the collector's."""
    return StepCounter(max_steps, step_count_key="_step_count")
