"""Users' tensor envs and transforms. Stored snapshots depend on every name here."""

import dataclasses

import numpy as np
import torch
from torchrl.data import Bounded, Categorical, Unbounded

from marl_envs import Group, MultiAgentEnv
from marl_envs.transforms import AgentTransform


class Herd(MultiAgentEnv):
    """Wolves respawn, and sheep join late. Its state is tensors, alone and in a dict."""

    def __init__(self, batch_size=(), **settings):
        groups = {
            "wolves": Group(2, Unbounded(3), Categorical(3), respawn=True),
            "sheep": Group(3, Unbounded(3), Categorical(3), joins_late=True),
        }
        super().__init__(groups, batch_size, state=Unbounded(2), options={"wind": 0.0}, **settings)
        self.place = {
            name: torch.zeros(*self.batch_size, x.n, device=self.device)
            for name, x in groups.items()
        }
        self.length = torch.zeros(self.batch_size, dtype=torch.int64, device=self.device)

    def on_reset(self, mask):
        self.length = torch.where(mask, self.random.integers(2, 8), self.length)
        for name, place in self.place.items():
            start = self.random.uniform(-1, 1, place.shape[-1])
            self.place[name] = torch.where(mask[..., None], start, place)
        return {"sheep": {"alive": torch.tensor([True, True, False]).expand(*mask.shape, 3)}}

    def on_spawn(self, group, mask):
        start = self.random.normal(5, 1, mask.shape[-1])
        self.place[group] = torch.where(mask, start, self.place[group])

    def on_step(self, actions):
        result = {"terminated": self.steps >= self.length}
        for name, place in self.place.items():
            place += actions[name] - 1 + self.options["wind"][..., None]
            dies = self.random.uniform(shape=place.shape[-1]) < 0.25
            result[name] = {"reward": place + 0.5, "terminated": dies}
        result["sheep"]["spawn"] = self.random.uniform(shape=3) < 0.4
        return result

    def observe(self):
        seen = {
            name: torch.stack([x, x * x, self.random.normal(shape=x.shape[-1])], -1)
            for name, x in self.place.items()
        }
        return {**seen, "state": torch.stack([self.length, self.steps], -1)}


class Walk(MultiAgentEnv):
    """One group. With `length`, every episode takes that many steps."""

    def __init__(self, batch_size=(), length=None, **settings):
        group = Group(2, Unbounded(2), Bounded(-1, 1, (1,)))
        super().__init__({"walkers": group}, batch_size, **settings)
        self.length, self.place = length, torch.zeros(*self.batch_size, 2, device=self.device)

    def on_reset(self, mask):
        self.place = torch.where(mask[..., None], self.random.uniform(-1, 1, 2), self.place)

    def on_step(self, actions):
        self.place = self.place + actions["walkers"][..., 0]
        ends = self.steps >= self.length if self.length else self.random.uniform() < 0.25
        return {"walkers": {"reward": self.place.abs()}, "terminated": ends}

    def observe(self):
        return {"walkers": torch.stack([self.place, self.random.uniform(shape=2)], -1)}


@dataclasses.dataclass
class Tank:
    level: np.ndarray
    valves: list


class Plant(MultiAgentEnv):
    """NumPy, generators, nested objects, and arrays that are reached under two names."""

    def __init__(self, rows, seed=None, **settings):
        group = Group(2, Unbounded(3), Categorical(2))
        super().__init__({"pumps": group}, rows, seed=seed, **settings)
        self.tank = Tank(np.zeros((rows, 2)), [{"wear": torch.zeros(rows, 2)}])
        self.level = self.tank.level
        self.left = self.tank.level[:, 0]
        self.wear = self.tank.valves[0]["wear"]
        self.first_wear = self.wear[:, :1]
        self.weather = np.random.default_rng(seed)
        self.noise = torch.Generator().manual_seed(seed)
        self.calls = 0

    def on_reset(self, mask):
        self.tank.level[mask.numpy()] = 1.0
        self.wear[mask] = 0

    def on_step(self, actions):
        self.calls += 1
        self.level += actions["pumps"].numpy() + self.weather.random()
        self.tank.valves[0]["wear"] += torch.rand(self.wear.shape, generator=self.noise)
        reward = torch.from_numpy(self.tank.level) + self.calls
        return {"pumps": {"reward": reward}, "terminated": torch.from_numpy(self.left > 5)}

    def observe(self):
        left = torch.from_numpy(self.left).float()[:, None].expand(-1, 2)
        return {"pumps": torch.stack([left, self.wear, self.first_wear.expand(-1, 2)], -1)}


class Unlike(MultiAgentEnv):
    """Two agents of different shapes in one group, who take turns."""

    def __init__(self, batch_size=(), **settings):
        pair = Group(2, [Unbounded(1), Unbounded(3)], Categorical(3), takes_turns=True)
        super().__init__({"pair": pair}, batch_size, **settings)
        self.score = torch.zeros(*self.batch_size, 2, device=self.device)

    def on_reset(self, mask):
        self.score = torch.where(mask[..., None], self.random.uniform(shape=2), self.score)

    def on_step(self, actions):
        self.score = self.score + actions["pair"] + 0.5
        return {"pair": {"reward": self.score}, "terminated": self.score.sum(-1) > 8}

    def observe(self):
        seen = [self.score[..., :1], self.score[..., 1:] * torch.arange(3, device=self.device)]
        return {
            "pair": {
                "observation": seen,
                "acting": self.steps[..., None] % 2 == torch.arange(2, device=self.device),
            }
        }


class Peak(AgentTransform):
    """It shows one value, hides another, and has attributes of its own."""

    def __init__(self, decay):
        super().__init__(groups=["wolves"])
        self.decay = decay
        self.totals = {"steps": 0}
        self.register_buffer("drift", torch.zeros(()))

    def on_reset(self, agents):
        return {"peak": agents["observation"], "_earned": agents["observation"][..., :1] * 0}

    def on_step(self, agents, last):
        self.totals["steps"] += 1
        self.drift += 0.25
        peak = torch.maximum(self.decay * last["peak"], agents["observation"] + last["_earned"])
        return {
            "peak": peak + self.drift,
            "_earned": last["_earned"] + agents["reward"],
            "reward": agents["reward"] + self.totals["steps"],
        }
