"""An env with text in its data."""

import torch
from torchrl.data import Bounded, Composite, NonTensor, Unbounded

from support import TwoAgentEnv


class Named(TwoAgentEnv):
    """Has text to pass, and keeps a total in TorchRL's `state_spec`."""

    def __init__(self, length):
        super().__init__(length)
        self.observation_spec = Composite(
            observation=Bounded(0, length, (1,)), text=NonTensor(shape=())
        )
        self.state_spec = Composite(total=Unbounded(1))

    def _data(self, agent_1_done):
        return super()._data(agent_1_done).set_non_tensor("text", f"{self.counter}/{self.length} é")

    def _reset(self, tensordict, **kwargs):
        return super()._reset(tensordict).set("total", torch.tensor([kwargs.get("start", 10.0)]))

    def _step(self, tensordict):
        return super()._step(tensordict).set("total", tensordict["total"] + 1)
