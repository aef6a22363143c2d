"""The counting env as a TorchRL user would write it, with the same data as ours."""

import torch
from tensordict import TensorDict
from torchrl.data import Categorical, Composite, Unbounded
from torchrl.envs import EnvBase

FLAGS = ("done", "terminated", "truncated")


class PlainCountingEnv(EnvBase):
    def __init__(self, lengths, n_agents):
        super().__init__(batch_size=lengths.shape, device="cpu")
        rows = self.batch_size
        self.group_size = torch.Size((*rows, n_agents))
        self.lengths = lengths.unsqueeze(-1)
        self.count = torch.zeros_like(self.lengths)

        def flags(size, names=FLAGS):
            return {name: Categorical(2, (*size, 1), dtype=torch.bool) for name in names}

        def group(**specs):
            return Composite(agents=Composite(specs, shape=self.group_size), shape=rows)

        value = Unbounded((*self.group_size, 1))
        self.observation_spec = group(observation=value, **flags(self.group_size, ["alive"]))
        self.action_spec = group(action=Categorical(2, self.group_size))
        self.reward_spec = group(reward=value.clone())
        self.done_spec = group(**flags(self.group_size)).update(flags(rows))

    def _reset(self, tensordict, **kwargs):
        mask = None if tensordict is None else tensordict.get("_reset", None)
        self.count = self.count * 0 if mask is None else self.count.masked_fill(mask, 0)
        return self._data()

    def _step(self, tensordict):
        self.count = self.count + 1
        return self._data(reward=torch.ones(*self.group_size, 1))

    def _set_seed(self, seed):
        pass

    def _data(self, **more):
        def flags(done):
            return {"done": done, "terminated": done.clone(), "truncated": torch.zeros_like(done)}

        def per_agent(value):
            return value.unsqueeze(-1).expand(*self.group_size, 1)

        done = self.count >= self.lengths
        agents = {**flags(per_agent(done).clone()), "alive": ~per_agent(done), **more}
        agents["observation"] = per_agent(self.count).float()
        agents = TensorDict(agents, self.group_size, device=self.device)
        return TensorDict({"agents": agents, **flags(done)}, self.batch_size, device=self.device)
