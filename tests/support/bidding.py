"""A game in which the data shows who played."""

import torch
from torchrl.data import Categorical, Unbounded

from marl_envs import Group, MultiAgentEnv


class Bidding(MultiAgentEnv):
    """Each step, an agent earns its action times its place, counted from 1, plus the row's luck.

    Agents see the luck, and the episode's length, which is from 1 to 4 steps.
    """

    def __init__(self, batch_size, sizes=None, **kwargs):
        self.sizes = sizes or {"players": 2}
        groups = {name: Group(n, Unbounded(2), Categorical(9)) for name, n in self.sizes.items()}
        super().__init__(groups, batch_size, **kwargs)
        self.luck = torch.zeros(self.batch_size)
        self.length = torch.zeros(self.batch_size, dtype=torch.int64)

    def on_reset(self, mask):
        self.luck = torch.where(mask, self.random.uniform(), self.luck)
        self.length = torch.where(mask, self.random.integers(1, 5), self.length)

    def on_step(self, actions):
        rewards = {
            name: {"reward": x * torch.arange(1, x.shape[-1] + 1) + self.luck[..., None]}
            for name, x in actions.items()
        }
        return {**rewards, "terminated": self.steps >= self.length}

    def observe(self):
        seen = torch.stack([self.luck, self.length.float()], -1).unsqueeze(-2)
        return {name: seen.expand(*self.batch_size, n, 2) for name, n in self.sizes.items()}


def bid(value, *groups):
    def policy(data):
        for group in groups or ["players"]:
            data[group, "action"] = torch.full(data[group].shape, value)
        return data

    return policy
