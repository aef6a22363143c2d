"""`split_lives` on a collector's batches, whose trajectory ids may change with no reset."""

import pytest
import torch
from tensordict import TensorDict
from torchrl.data import Binary, Categorical, Composite, Unbounded
from torchrl.envs import EnvBase

from marl_envs import Collector, InputError, split_lives
from marl_envs.testing import CountingEnv

LIFETIMES = torch.tensor([[1, 2, 4], [3, 6, 2]])[..., None]


class Mortal(EnvBase):
    """With a root done the dead wait for it. With none, each starts anew by itself."""

    def __init__(self, has_root):
        super().__init__(batch_size=[2])
        self.has_root, self.age = has_root, torch.zeros(2, 3, 1)

        def agents(**specs):
            return Composite(agents=Composite(specs, shape=(2, 3)), shape=(2,))

        self.observation_spec = agents(observation=Unbounded((2, 3, 1)))
        self.action_spec = agents(action=Categorical(2, (2, 3)))
        self.reward_spec = agents(reward=Unbounded((2, 3, 1)))
        flags = agents(done=Binary(shape=(2, 3, 1), dtype=torch.bool))
        self.done_spec = flags.update({"done": flags["agents", "done"][:, 0]} if has_root else {})

    def _set_seed(self, seed):
        pass

    def _reset(self, tensordict, **kwargs):
        key = "_reset" if self.has_root else ("agents", "_reset")
        mask = None if tensordict is None else tensordict.get(key, None)
        self.age = self.age * (0 if mask is None else ~mask.view(2, -1, 1))
        return self._data()

    def _step(self, tensordict):
        reward, self.age = (self.age < LIFETIMES).float(), self.age + 1
        return self._data().set(("agents", "reward"), reward)

    def _data(self):
        done = self.age >= LIFETIMES
        agents = TensorDict(observation=self.age, done=done, batch_size=[2, 3])
        return TensorDict({"agents": agents, **({"done": done.all(1)} if self.has_root else {})}, 2)


@pytest.mark.parametrize("has_root", [True, False])
def test_one_agents_death_cuts_no_other_life(has_root):
    batch = next(iter(Collector(Mortal(has_root), frames_per_batch=24)))
    lives = split_lives(batch)
    expected = [
        own
        for row in LIFETIMES[..., 0].tolist()
        for own in row
        for _ in range(12 // (max(row) if has_root else own))
    ]
    assert lives["next", "reward"].sum((1, 2)).tolist() == expected


def test_a_load_between_batches_cuts_lives_even_if_an_agent_is_dead_on_both_sides():
    env = CountingEnv([20], 2, lifetimes=[1, 20])
    batches = iter(Collector(env, frames_per_batch=3))
    next(batches)
    saved, second = env.state_dict(), next(batches)
    env.load_state_dict(saved)
    lives = split_lives(torch.cat([second, next(batches)], 1))
    assert lives["mask"].sum(1).tolist() == [3, 3]


def test_a_batch_with_time_first_is_refused_though_it_has_ids():
    batch = next(iter(Collector(CountingEnv([2, 3, 5]), frames_per_batch=9)))
    with pytest.raises(InputError, match="Time must be the last"):
        split_lives(batch.permute(1, 0))
