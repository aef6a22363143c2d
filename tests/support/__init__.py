"""Envs and helpers that several test files use."""

from functools import partial

import torch
from tensordict import TensorDict
from torchrl.data import Categorical, Composite, Unbounded
from torchrl.envs import EnvBase

from marl_envs import Group, MultiAgentEnv, ParallelEnv, SerialEnv
from marl_envs.testing import CountingEnv

FLAGS = ("done", "terminated", "truncated")
BATCHES = [SerialEnv, ParallelEnv]


def flag(*shape):
    return Categorical(2, (*shape, 1), dtype=torch.bool)


def flat(data, *key):
    return data[key].flatten().tolist()


def step(env, data):
    return env.step_and_maybe_reset(env.rand_action(data))


def run(env, steps, data=None):
    """Each step's transition and next input."""
    data = env.reset() if data is None else data
    pairs = []
    for _ in range(steps):
        transition, data = step(env, data)
        pairs.append((transition, data.clone()))
    return pairs


def same(one, other):
    keys = set(one.keys(True, True))
    assert keys == set(other.keys(True, True))
    # The comparison key by key is slow, and is only there to name them.
    assert (one == other).all(), [x for x in keys if not (one.select(x) == other.select(x)).all()]
    return True


def counting(batch, lengths, **kwargs):
    """One counting row for each length: in one env if `batch` is None, else one env each."""
    if batch is None:
        return CountingEnv(lengths, **kwargs)
    return batch(len(lengths), [partial(CountingEnv, length, **kwargs) for length in lengths])


class TwoAgentEnv(EnvBase):
    """Plain TorchRL and unbatched. agent_1 is done on every step; the root at step `length`."""

    def __init__(self, length=4):
        super().__init__()
        self.length = length
        self.counter = self.resets = 0
        self.observation_spec = Composite(observation=Unbounded(1))
        self.action_spec = Categorical(2)
        self.reward_spec = Unbounded(1)
        self.done_spec = Composite(
            done=flag(), agent_1=Composite(done=flag()), agent_2=Composite(done=flag())
        )

    def _reset(self, tensordict, **kwargs):
        self.counter = 0
        self.resets += 1
        return self._data(agent_1_done=False)

    def _step(self, tensordict):
        self.counter += 1
        return self._data(agent_1_done=True).set("reward", torch.ones(1))

    def _set_seed(self, seed):
        self.seed_given = seed

    def _data(self, agent_1_done):
        return TensorDict(
            observation=torch.tensor([float(self.counter)]),
            done=torch.tensor([self.counter >= self.length]),
            agent_1={"done": torch.tensor([agent_1_done])},
            agent_2={"done": torch.tensor([False])},
        )


class Walk(MultiAgentEnv):
    """Random starts, noisy steps and noisy observations; it ends when an agent strays far."""

    def __init__(self, batch_size=(), **kwargs):
        group = Group(3, Unbounded(2), Categorical(3))
        super().__init__({"walkers": group}, batch_size, state=Unbounded(3), **kwargs)
        self.position = torch.zeros(*self.batch_size, 3, device=self.device)

    def on_reset(self, mask):
        start = self.random.uniform(-1, 1, 3)
        self.position = torch.where(mask[..., None], start, self.position)

    def on_step(self, actions):
        self.position = self.position + (actions["walkers"] - 1) + self.random.normal(0, 0.3, 3)
        far = self.position.abs() > 2
        return {"walkers": {"reward": -self.position.abs(), "terminated": far}}

    def observe(self):
        seen = torch.stack([self.position, self.random.uniform(shape=3)], -1)
        return {"walkers": seen, "state": self.position}


def go_right(td):
    return td.set(("walkers", "action"), torch.full(td["walkers"].shape, 2))
