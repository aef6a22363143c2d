"""An env whose agents die."""

import torch
from torchrl.data import Categorical, Unbounded

from marl_envs import Group, MultiAgentEnv


class Game(MultiAgentEnv):
    """Two players add their action to a total in turns. Who makes the last move wins."""

    def __init__(self, moves):
        players = Group(2, Unbounded(1), Categorical(9), takes_turns=True, action_mask=True)
        super().__init__({"players": players}, len(moves))
        self.moves, self.total = torch.tensor(moves), torch.zeros(len(moves))

    def on_reset(self, mask):
        self.total[mask] = 0

    def on_step(self, actions):
        self.total += actions["players"].sum(-1)
        over, mover = self.steps >= self.moves, (self.steps - 1)[:, None] % 2 == torch.arange(2)
        return {"players": {"reward": over[:, None] * (mover * 2.0 - 1)}, "terminated": over}

    def observe(self):
        acting = self.steps[:, None] % 2 == torch.arange(2)
        legal = acting[..., None] & (torch.arange(9) > 0)
        seen = self.total[:, None].expand(-1, 2)
        return {"players": {"observation": seen, "acting": acting, "action_mask": legal}}
