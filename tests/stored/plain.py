"""Users' plain TorchRL envs. Stored snapshots depend on every name here."""

import collections
import enum
import random

import numpy as np
import torch
from tensordict import TensorDict
from torchrl.data import Categorical, Composite, Unbounded
from torchrl.envs import EnvBase

Spot = collections.namedtuple("Spot", "x y")


class Phase(enum.Enum):
    DAY, NIGHT = 0, 1


class Crate:
    def __init__(self, weight):
        self.weight = weight


class Store(EnvBase):
    """One row, with state in every ordinary Python form."""

    def __init__(self, seed):
        super().__init__()
        self.observation_spec = Composite(observation=Unbounded(4))
        self.action_spec, self.reward_spec = Categorical(3), Unbounded(1)
        self.phase, self.crates, self.grid = Phase.DAY, [Crate(1)], np.zeros((2, 2))
        self.corner, self.carried = self.grid[0], self.crates[0]
        self.recent, self.visited = collections.deque([0], maxlen=3), set()
        self.spot, self.left = Spot(0, 0.5), 0
        self._set_seed(seed)

    def _set_seed(self, seed):
        self.dice = (
            torch.Generator().manual_seed(seed),
            random.Random(seed),
            np.random.default_rng(seed),
            np.random.RandomState(seed % 2**32),
        )

    def _reset(self, tensordict, **kwargs):
        self.left = self.dice[1].randint(2, 6)
        self.visited.clear()
        return self._data()

    def _step(self, tensordict):
        torchs, pythons, numpys, old = self.dice
        action = int(tensordict["action"])
        self.left -= 1
        self.phase = Phase(1 - self.phase.value)
        self.carried.weight += 1
        self.crates.append(Crate(np.float32(pythons.random())))
        self.carried = self.crates[int(numpys.integers(len(self.crates)))]
        self.grid += old.rand()
        self.recent.append(action)
        self.visited.add(action)
        self.spot = Spot(self.spot.x + action, self.spot.y)
        return self._data().set("reward", torch.rand(1, generator=torchs))

    def _data(self):
        weight = sum(crate.weight for crate in self.crates)
        counts = sum(self.recent) + 10 * len(self.visited) + 100 * self.phase.value
        seen = [float(x) for x in (weight, self.corner[0], counts, sum(self.spot))]
        return TensorDict(observation=torch.tensor(seen), done=torch.tensor([self.left <= 0]))


class Drift(EnvBase):
    """A batch of its own, with a buffer and a `TensorDict` for its state."""

    def __init__(self, rows, seed):
        super().__init__(batch_size=(rows,))
        self.observation_spec = Composite(observation=Unbounded((rows, 2)), shape=(rows,))
        self.action_spec, self.reward_spec = Categorical(3, (rows,)), Unbounded((rows, 1))
        self.register_buffer("place", torch.zeros(rows, 1))
        self.clock = TensorDict(left=torch.zeros(rows, 1), batch_size=(rows,))
        self.generator = torch.Generator().manual_seed(seed)

    def _set_seed(self, seed):
        self.generator.manual_seed(seed)

    def _reset(self, tensordict, **kwargs):
        mask = None if tensordict is None else tensordict.get("_reset", None)
        mask = torch.ones_like(self.place, dtype=torch.bool) if mask is None else mask
        length = torch.randint(2, 7, mask.shape, generator=self.generator)
        self.place = torch.where(mask, 0.0, self.place)
        self.clock["left"] = torch.where(mask, length, self.clock["left"])
        return self._data()

    def _step(self, tensordict):
        self.place += tensordict["action"][:, None]
        self.clock["left"] -= 1
        return self._data().set("reward", self.place + 1)

    def _data(self):
        left = self.clock["left"]
        seen = torch.cat([self.place, left], -1)
        return TensorDict(observation=seen, done=left <= 0, batch_size=self.batch_size)
