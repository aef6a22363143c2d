"""An env with every kind of reward, whose figures can be worked out by hand."""

import torch
from torchrl.data import Binary, Categorical, Unbounded

from marl_envs import Group, MultiAgentEnv


class Raid(MultiAgentEnv):
    """An episode lasts its option "length", and is won if that is even.

    Each raider earns 1 for a win; the first dies at once. The guard earns the vector (1, 10) a
    step, and the team as a whole 0.5.
    """

    def __init__(self, batch_size, rewards_after_death=True, **kwargs):
        groups = {
            "raiders": Group(
                2, Unbounded(1), Categorical(2), rewards_after_death=rewards_after_death
            ),
            "guards": Group(1, Unbounded(1), Categorical(2), reward=Unbounded(2)),
        }
        info = {"won": Binary(1, dtype=torch.bool), "place": Unbounded(2)}
        super().__init__(
            groups, batch_size, reward=Unbounded(1), info=info, options={"length": 2}, **kwargs
        )

    def on_reset(self, mask):
        pass

    def won(self):
        return (self.steps >= self.options["length"]) & (self.steps % 2 == 0)

    def on_step(self, actions):
        size = self.batch_size
        return {
            "raiders": {
                "reward": self.won()[..., None].expand(*size, 2).float(),
                "terminated": torch.tensor([True, False]).expand(*size, 2),
            },
            "guards": {"reward": torch.tensor([1.0, 10.0]).expand(*size, 1, 2)},
            "reward": 0.5,
            "terminated": self.steps >= self.options["length"],
        }

    def observe(self):
        length = self.options["length"][..., None].float()
        place = torch.stack([self.steps, -self.steps], -1).float()
        return {
            "raiders": length.expand(*self.batch_size, 2),
            "guards": length,
            "info": {"won": self.won(), "place": place},
        }
