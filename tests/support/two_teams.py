"""An env with two teams."""

import torch
from torchrl.data import Categorical, Unbounded

from marl_envs import Group, MultiAgentEnv


class TwoTeams(MultiAgentEnv):
    """Two counting groups. `sensor` is cached, and `observe` hands out the cache itself."""

    def __init__(self, lifetimes, batch_size=(), **kwargs):
        groups = {
            name: Group(len(own), Unbounded(1), Categorical(2)) for name, own in lifetimes.items()
        }
        super().__init__(groups, batch_size, state=Unbounded(1), **kwargs)
        self.lifetimes = lifetimes
        self.sensor = torch.zeros(*self.batch_size, 1)

    def on_reset(self, mask):
        self.sensor[mask] = 0

    def on_step(self, actions):
        self.sensor += 10
        age = self.steps[..., None]
        return {
            name: {"reward": 1.0, "terminated": age >= torch.tensor(own)}
            for name, own in self.lifetimes.items()
        }

    def observe(self):
        age = self.steps[..., None].float()
        seen = {
            name: age.expand(*self.batch_size, len(own)) for name, own in self.lifetimes.items()
        }
        return {**seen, "state": self.sensor}
