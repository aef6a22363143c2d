"""An env whose every value can be worked out by hand."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torchrl.data import Categorical, Unbounded

from marl_envs.authoring.env import MultiAgentEnv
from marl_envs.authoring.group import Group
from marl_envs.core.errors import InputError


class CountingEnv(MultiAgentEnv):
    """Each agent observes the steps of its life, earns 1 a step, and ends at a given length.

    The group is "agents". Actions are `Categorical(num_actions)` and have no effect.

    Args:
        lengths: each row's episode length. Its shape is the batch size.
        n_agents: the size of the group.
        lifetimes: the step of its life on which each agent terminates, `(n_agents,)` or
            `(*batch_size, n_agents)`. By default they all live as long as the episode.
        respawn: dead agents start a new life at once.
        kwargs: passed to `MultiAgentEnv`: `max_steps`, `ends_when`, `seed`, `device`.
    """

    def __init__(
        self,
        lengths: int | Sequence[Any] | Tensor = 5,
        n_agents: int = 1,
        *,
        lifetimes: Sequence[Any] | Tensor | None = None,
        respawn: bool = False,
        num_actions: int = 2,
        **kwargs: Any,
    ) -> None:
        lengths = torch.as_tensor(lengths)
        group = Group(n_agents, Unbounded(1), Categorical(num_actions), respawn=respawn)
        super().__init__({"agents": group}, lengths.shape, **kwargs)
        self.lengths = lengths.to(self.device, copy=True).unsqueeze(-1)
        self.lifetimes = None
        if lifetimes is not None:
            if torch.as_tensor(lifetimes).shape not in ((n_agents,), (*lengths.shape, n_agents)):
                raise InputError(f"lifetimes needs one number for each of {n_agents} agents.")
            self.lifetimes = torch.as_tensor(lifetimes).to(self.device, copy=True).unsqueeze(-1)
        self.age = torch.zeros((*lengths.shape, n_agents, 1), device=self.device)
        self.count = torch.zeros_like(self.lengths)
        self.one = torch.ones_like(self.count)
        self.reward = torch.ones_like(self.age)
        self.declare_state(per_row=["age", "count", "lengths"], ignored=["one", "reward"])
        if self.lifetimes is not None and self.lifetimes.ndim == 2:
            self.declare_state(settings=["lifetimes"])

    def on_reset(self, mask: Tensor) -> None:
        rows = mask.unsqueeze(-1)
        self.count.masked_fill_(rows, 0)
        self.age.masked_fill_(rows.unsqueeze(-1), 0)

    def on_spawn(self, group: Any, mask: Tensor) -> None:
        self.age.masked_fill_(mask.unsqueeze(-1), 0)

    def on_step(self, actions: dict[Any, Any]) -> dict[Any, Any]:
        self.count.add_(self.one)
        self.age.add_(self.reward)
        agents = {"reward": self.reward}
        if self.lifetimes is not None:
            agents["terminated"] = self.age >= self.lifetimes
        return {"agents": agents, "terminated": self.count >= self.lengths}

    def observe(self) -> dict[Any, Any]:
        return {"agents": self.age}
