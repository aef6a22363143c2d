"""Small tensor envs."""

import torch
from torchrl.data import Categorical, Unbounded

from marl_envs import Group, MultiAgentEnv
from marl_envs.testing import CountingEnv


class Scripted(MultiAgentEnv):
    """Its hooks are the functions that it is given."""

    def __init__(self, groups=None, step=None, observe=None, reset=None, batch_size=5, **kwargs):
        super().__init__(
            groups or {"red": Group(2, Unbounded(3), Categorical(2))}, batch_size, **kwargs
        )
        self.hooks = step, observe, reset

    def on_reset(self, mask):
        return self.hooks[2] and self.hooks[2](self, mask)

    def on_step(self, actions):
        self.actions = actions
        return self.hooks[0](self) if self.hooks[0] else {x: {"reward": 0} for x in self.group_map}

    def observe(self):
        return (
            self.hooks[1](self) if self.hooks[1] else {"red": torch.zeros(*self.batch_size, 2, 3)}
        )


class Goals(CountingEnv):
    def __init__(self, lengths):
        super().__init__(lengths, options={"goal": 0, "corner": [0.0, 0.0]})

    def observe(self):
        return {"agents": self.options["goal"][..., None]}
