"""Transforms that know about rows, episodes and lives."""

from torchrl.envs import Compose

from marl_envs.transforms.action_masks import SafeActionMask
from marl_envs.transforms.counters import InitTracker, RewardSum, StepCounter
from marl_envs.transforms.custom import AgentTransform
from marl_envs.transforms.identity import AgentId, LifeId
from marl_envs.transforms.memory import FrameStack, PreviousAction
from marl_envs.transforms.normalize import NormalizeObservation, NormalizeReward
from marl_envs.transforms.recurrent import RecurrentState
from marl_envs.transforms.rewards import TeamReward

__all__ = [
    "AgentId",
    "AgentTransform",
    "Compose",
    "FrameStack",
    "InitTracker",
    "LifeId",
    "NormalizeObservation",
    "NormalizeReward",
    "PreviousAction",
    "RecurrentState",
    "RewardSum",
    "SafeActionMask",
    "StepCounter",
    "TeamReward",
]
