"""An env whose agents differ in shape."""

import torch
from torchrl.data import Categorical, Unbounded

from marl_envs import (
    Group,
    MultiAgentEnv,
)


class Unlike(MultiAgentEnv):
    """Two agents see 3 and 5 copies of their age, and earn their action."""

    def __init__(self, lengths, actions=None):
        actions = actions or [Categorical(2), Categorical(4)]
        super().__init__({"pair": Group(2, [Unbounded(3), Unbounded(5)], actions)}, len(lengths))
        self.lengths, self.age = torch.tensor(lengths), torch.zeros(len(lengths), 2)

    def on_reset(self, mask):
        self.age[mask] = 0

    def on_spawn(self, group, mask):
        self.age[mask] = 0

    def on_step(self, actions):
        self.age += 1
        earned = torch.stack([x.reshape(len(x), -1).sum(-1) for x in actions["pair"]], -1)
        return {"pair": {"reward": earned}, "terminated": self.steps >= self.lengths}

    def observe(self):
        return {"pair": [self.age[:, i, None].expand(-1, width) for i, width in enumerate((3, 5))]}
