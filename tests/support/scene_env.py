"""A plain TorchRL env with an entry of every kind that TorchRL's transforms work on."""

import numpy as np
import torch
from tensordict import TensorDict
from torchrl.data import Binary, Bounded, Categorical, Composite, OneHot, Unbounded
from torchrl.envs import EnvBase


class Scene(EnvBase):
    """Its batch size is the shape of `lengths`. All that it shows follows from its actions."""

    def __init__(self, lengths=4, action="box"):
        lengths = torch.as_tensor(lengths)
        super().__init__(batch_size=(size := lengths.shape))
        self.lengths = lengths[..., None]
        self.time, self.episode = torch.zeros(*size, 1), torch.zeros(*size, 1)
        self.place = torch.zeros(*size, 3)
        self.observation_spec = Composite(
            observation=Unbounded((*size, 3)),
            other=Unbounded((*size, 3)),
            precise=Unbounded((*size, 1), dtype=torch.float64),
            pixels=Bounded(0, 255, (*size, 4, 4, 3), dtype=torch.uint8),
            image=Bounded(0, 255, (*size, 3, 4, 4)),
            success=Categorical(2, (*size, 1), dtype=torch.bool),
            legal=Binary(4, (*size, 4), dtype=torch.bool),
            shape=size,
        )
        self.action_spec = {
            "box": Bounded(-2, 2, (*size, 2)),
            "grid": Bounded(-2, 2, (*size, 2, 2)),
            "choice": Categorical(4, size),
            "one-hot": OneHot(4, (*size, 4)),
        }[action]
        self.reward_spec = Unbounded((*size, 1))
        flag = Categorical(2, (*size, 1), dtype=torch.bool)
        self.done_spec = Composite(done=flag, terminated=flag, truncated=flag, shape=size)

    @property
    def lives(self):
        return (3 - self.time.squeeze(-1) // 2).long()

    def render(self):
        return self._shown()["pixels"].numpy().astype(np.uint8)

    def _reset(self, tensordict=None, **kwargs):
        mask = None if tensordict is None else tensordict.get("_reset", None)
        mask = torch.ones_like(self.time, dtype=torch.bool) if mask is None else mask
        self.episode = self.episode + mask
        self.time = torch.where(mask, 0, self.time)
        self.place = torch.where(mask, self.episode * self.lengths + torch.arange(3), self.place)
        return self._shown().update(self.full_done_spec.zero())

    def _step(self, tensordict):
        moves = tensordict.get("_step", torch.ones(self.batch_size, dtype=torch.bool))
        moves = moves.reshape(self.time.shape)
        push = tensordict["action"].float().reshape(*self.batch_size, -1).sum(-1, keepdim=True)
        self.time, self.place = self.time + moves, self.place + moves * push * torch.arange(3)
        return self._shown().set("reward", moves * (push + self.time / 4))

    def _set_seed(self, seed):
        pass

    def _shown(self):
        ramp = torch.arange(48.0).view(4, 4, 3)
        pixels = (ramp + self.place[..., None, None, :].abs() * 7).remainder(256).to(torch.uint8)
        done = self.time >= self.lengths
        return TensorDict(
            observation=self.place.clone(),
            other=self.time - self.place,
            precise=self.time.double() / 3,
            pixels=pixels,
            image=pixels.movedim(-1, -3).float(),
            success=self.time == 2,
            legal=(torch.arange(4) + self.time) % 3 > 0,
            done=done,
            terminated=done.clone(),
            truncated=torch.zeros_like(done),
            batch_size=self.batch_size,
        )
