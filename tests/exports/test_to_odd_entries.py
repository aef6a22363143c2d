"""Entries whose names, shapes or absence an export could get wrong."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from support.pettingzoo_envs import Lives
from tensordict import TensorDict
from torchrl.data import Categorical, Composite, Unbounded
from torchrl.envs import EnvBase

import marl_envs as m


class Shadowed(EnvBase):
    """The root and the agents have an "observation" each, of which one is nested."""

    def __init__(self, nests_own):
        super().__init__()
        root, own = torch.full((3,), 9.0), torch.tensor([[1.0], [2.0]])
        root, own = (root, {"part": own}) if nests_own else ({"part": root}, own)
        self.seen = TensorDict(observation=root, agents=TensorDict({"observation": own}, [2]))
        self.observation_spec = Composite(agents=Composite(shape=(2,)))
        for key, value in self.seen.items(True, True):
            self.observation_spec[key] = Unbounded(value.shape)
        self.action_spec = Composite(agents=Composite(action=Categorical(2, (2,)), shape=(2,)))
        self.reward_spec = Composite(agents=Composite(reward=Unbounded((2, 1)), shape=(2,)))

    def _reset(self, tensordict=None):
        return self.seen.clone()

    def _step(self, tensordict):
        return self._reset().update(self.full_reward_spec.zero()).update(self.full_done_spec.zero())

    def _set_seed(self, seed):
        pass


@pytest.mark.parametrize("nests_own", [True, False])
def test_an_agents_observation_hides_the_roots_however_they_nest(nests_own):
    def values(seen):
        return (seen["part"] if nests_own else seen).tolist()

    by_name = m.to_pettingzoo(Shadowed(nests_own)).reset()[0]
    assert [values(x) for x in by_name.values()] == [[1], [2]]
    assert values(m.to_sb3(Shadowed(nests_own)).reset()) == [[1], [2]]
    data = m.AgentsAsBatch(Shadowed(nests_own)).rollout(2)[:, -1]
    assert values(data["next", "observation"]) == [[1], [2]]


class Reports(gymnasium.Env):
    observation_space = spaces.Dict(nothing=spaces.Box(0, 1, (0,)), time=spaces.Discrete(9))
    action_space = spaces.Discrete(2)

    def __init__(self, length):
        self.length = length

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return {"nothing": np.zeros(0, np.float32), "time": 0}, {}

    def step(self, action):
        self.time += 1
        ended = self.time == self.length
        info = {"episode": {"r": 50.0}, "faulted": True} if ended else {}
        return {"nothing": np.zeros(0, np.float32), "time": self.time}, 1.0, ended, False, info


REPORTS = [lambda: Reports(2), lambda: Reports(3)]
INFO_KEYS = [[("episode", "r"), "faulted"], {"episode": spaces.Dict(r=spaces.Box(0, 99, ()))}]


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
@pytest.mark.parametrize("info_keys", INFO_KEYS)
def test_gymnasiums_masks_say_which_infos_were_given(info_keys, mode):
    ours = m.to_gymnasium(m.from_gymnasium(REPORTS, info_keys=info_keys), mode)
    found = []
    for env in ours, gymnasium.vector.SyncVectorEnv(REPORTS, autoreset_mode=mode):
        infos = [env.reset()[1]] + [env.step(np.zeros(2, int))[4] for _ in range(9)]
        infos += [x.get("final_info", {}) for x in infos]
        masks = [(x.get("_episode"), x.get("episode", {}).get("_r")) for x in infos]
        found.append([[np.flatnonzero([] if x is None else x).tolist() for x in y] for y in masks])
    assert found[0] == found[1] and [[1], [1]] in found[0]


@pytest.mark.parametrize("info_keys", INFO_KEYS)
def test_sb3_is_told_of_true_episodes_alone(info_keys):
    env = m.to_sb3(m.from_gymnasium(REPORTS, info_keys=info_keys))
    assert env.reset()["nothing"].shape == (2, 0)
    infos = [info for _ in range(6) for info in env.step(np.zeros(2, int))[3]]
    ended = [x for x in infos if "episode" in x]
    assert [x["episode"]["r"] for x in ended] == [2, 3, 2, 2, 3]
    assert all(x["own_episode"]["r"] == 50 for x in ended)


def test_a_mask_over_combinations_is_not_cut_into_parts():
    legal = np.int8([[0, 1, 0], [0, 0, 1]])

    class Joint(Lives):
        def _observe(self, actions):
            seen = super()._observe({})[0]
            return seen, {name: {"action_mask": legal} for name in seen}

    def env():
        return m.from_pettingzoo(Joint((9, 9), action=spaces.MultiDiscrete([2, 3])))

    assert m.to_pettingzoo(env()).reset()[1]["unit_1"]["action_mask"].tolist() == legal.tolist()
    with pytest.raises(m.InputError, match="combinations"):
        m.to_sb3(env()).action_masks()
