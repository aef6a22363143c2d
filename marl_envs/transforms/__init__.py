"""Transforms that know about rows, episodes and lives."""

from torchrl.envs import Compose

from marl_envs.transforms.counters import InitTracker, RewardSum, StepCounter

__all__ = ["Compose", "InitTracker", "RewardSum", "StepCounter"]
