"""Batched multi-agent environments for TorchRL, with exact partial resets."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from marl_envs import transforms
    from marl_envs.adapters.brax import from_brax
    from marl_envs.adapters.envpool.env import from_envpool
    from marl_envs.adapters.gymnasium.env import from_gymnasium
    from marl_envs.adapters.isaaclab.env import from_isaaclab
    from marl_envs.adapters.jaxmarl.env import from_jaxmarl
    from marl_envs.adapters.pettingzoo.env import from_pettingzoo
    from marl_envs.adapters.tianshou import from_tianshou
    from marl_envs.adapters.vmas.env import from_vmas
    from marl_envs.authoring.env import MultiAgentEnv
    from marl_envs.authoring.group import Group
    from marl_envs.authoring.kernel.env import KernelEnv
    from marl_envs.batching.envs import ParallelEnv, SerialEnv
    from marl_envs.batching.ray.env import RayEnv
    from marl_envs.collection.collector import Collector
    from marl_envs.core.errors import CallOrderError, ContractError, InputError, WorkerError
    from marl_envs.env.base import Env
    from marl_envs.episodes.collect import collect_episodes, iter_episodes
    from marl_envs.episodes.cross_play import cross_play
    from marl_envs.episodes.distinct_ids import DistinctIds
    from marl_envs.episodes.evaluate import evaluate
    from marl_envs.episodes.lives import split_lives
    from marl_envs.episodes.options import ResetOptions
    from marl_envs.episodes.results import Evaluation
    from marl_envs.episodes.seats import Seats
    from marl_envs.episodes.stats import EpisodeStats
    from marl_envs.exports.benchmarl import to_benchmarl
    from marl_envs.exports.gymnasium import to_gymnasium
    from marl_envs.exports.pettingzoo import to_pettingzoo
    from marl_envs.exports.rllib import to_rllib
    from marl_envs.exports.rsl_rl import to_rsl_rl
    from marl_envs.exports.sb3 import to_sb3
    from marl_envs.exports.skrl import to_skrl
    from marl_envs.exports.tianshou import to_tianshou
    from marl_envs.registry import list_envs, make, register
    from marl_envs.testing.check import check_env
    from marl_envs.transforms.env import TransformedEnv
    from marl_envs.transforms.recurrent import InGroup
    from marl_envs.views.agents_as_batch import AgentsAsBatch
    from marl_envs.views.flat_batch import FlatBatch
    from marl_envs.views.padded_agents import PaddedAgents
    from marl_envs.viz.timeline import draw_timeline

__version__ = "0.2.0"
__all__ = [
    "AgentsAsBatch",
    "CallOrderError",
    "Collector",
    "ContractError",
    "DistinctIds",
    "Env",
    "EpisodeStats",
    "Evaluation",
    "FlatBatch",
    "Group",
    "InGroup",
    "InputError",
    "KernelEnv",
    "MultiAgentEnv",
    "PaddedAgents",
    "ParallelEnv",
    "RayEnv",
    "ResetOptions",
    "Seats",
    "SerialEnv",
    "TransformedEnv",
    "WorkerError",
    "check_env",
    "collect_episodes",
    "cross_play",
    "draw_timeline",
    "evaluate",
    "from_brax",
    "from_envpool",
    "from_gymnasium",
    "from_isaaclab",
    "from_jaxmarl",
    "from_pettingzoo",
    "from_tianshou",
    "from_vmas",
    "iter_episodes",
    "list_envs",
    "make",
    "register",
    "split_lives",
    "to_benchmarl",
    "to_gymnasium",
    "to_pettingzoo",
    "to_rllib",
    "to_rsl_rl",
    "to_sb3",
    "to_skrl",
    "to_tianshou",
    "transforms",
]

# Names load on first use: torch takes seconds to import, and `marl-envs --help` doesn't need it.
_MODULES = {
    "adapters.brax": ["from_brax"],
    "adapters.envpool.env": ["from_envpool"],
    "adapters.gymnasium.env": ["from_gymnasium"],
    "adapters.isaaclab.env": ["from_isaaclab"],
    "adapters.jaxmarl.env": ["from_jaxmarl"],
    "adapters.pettingzoo.env": ["from_pettingzoo"],
    "adapters.tianshou": ["from_tianshou"],
    "adapters.vmas.env": ["from_vmas"],
    "authoring.env": ["MultiAgentEnv"],
    "authoring.group": ["Group"],
    "authoring.kernel.env": ["KernelEnv"],
    "batching.envs": ["ParallelEnv", "SerialEnv"],
    "views.agents_as_batch": ["AgentsAsBatch"],
    "views.padded_agents": ["PaddedAgents"],
    "batching.ray.env": ["RayEnv"],
    "views.flat_batch": ["FlatBatch"],
    "collection.collector": ["Collector"],
    "env.base": ["Env"],
    "episodes.collect": ["collect_episodes", "iter_episodes"],
    "episodes.distinct_ids": ["DistinctIds"],
    "episodes.evaluate": ["evaluate"],
    "episodes.results": ["Evaluation"],
    "episodes.options": ["ResetOptions"],
    "episodes.stats": ["EpisodeStats"],
    "episodes.seats": ["Seats"],
    "episodes.cross_play": ["cross_play"],
    "episodes.lives": ["split_lives"],
    "exports.benchmarl": ["to_benchmarl"],
    "exports.gymnasium": ["to_gymnasium"],
    "exports.pettingzoo": ["to_pettingzoo"],
    "exports.rllib": ["to_rllib"],
    "exports.rsl_rl": ["to_rsl_rl"],
    "exports.sb3": ["to_sb3"],
    "exports.skrl": ["to_skrl"],
    "exports.tianshou": ["to_tianshou"],
    "viz.timeline": ["draw_timeline"],
    "testing.check": ["check_env"],
    "transforms.recurrent": ["InGroup"],
    "core.errors": ["CallOrderError", "ContractError", "InputError", "WorkerError"],
    "registry": ["list_envs", "make", "register"],
    "transforms.env": ["TransformedEnv"],
}


def __getattr__(name: str) -> Any:
    if name in ("transforms", "testing"):
        return import_module(f"{__name__}.{name}")
    for module, names in _MODULES.items():
        if name in names:
            globals()[name] = getattr(import_module(f"{__name__}.{module}"), name)
            return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
