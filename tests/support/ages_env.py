"""Agents that respawn, with a global state that shows it."""

import torch
from torchrl.data import Categorical, Unbounded

from marl_envs import Group, MultiAgentEnv

LIFETIMES, LENGTHS = torch.tensor([[2, 9], [3, 4], [9, 9]]), torch.tensor([7, 5, 6])


class Ages(MultiAgentEnv):
    """The state has each agent's age."""

    def __init__(self, rows=slice(None)):
        group = Group(2, Unbounded(1), Categorical(3), respawn=True)
        specs = {"state": Unbounded(2), "info": {"sum": Unbounded(1)}, "reward": Unbounded(1)}
        super().__init__({"a": group}, LENGTHS[rows].shape, **specs)
        self.lifetimes, self.lengths = LIFETIMES[rows], LENGTHS[rows]
        self.age = torch.zeros(self.lifetimes.shape)

    def on_reset(self, mask):
        self.age[mask] = 0

    def on_spawn(self, group, mask):
        self.age[mask] = 0

    def on_step(self, actions):
        self.age += 1
        own = {"reward": self.age, "terminated": self.age >= self.lifetimes}
        reward = torch.ones(self.batch_size)
        return {"a": own, "reward": reward, "terminated": self.steps >= self.lengths}

    def observe(self):
        return {"a": self.age, "state": self.age, "info": {"sum": self.age.sum(-1)}}
