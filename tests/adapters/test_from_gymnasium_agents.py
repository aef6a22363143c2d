"""Gymnasium envs of several agents, and rewards of several objectives."""

from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv, VectorWrapper
from support.by_hand import Count, assert_same, seeds
from torchrl.envs.utils import check_env_specs

from marl_envs import ContractError, InputError, check_env, from_gymnasium, make
from marl_envs.transforms import RewardSum


class Drivers(gymnasium.Env):
    """As highway-env's: each agent ends by itself, and the limit is one flag for all."""

    observation_space = spaces.Tuple([spaces.Box(0, 99, (2,))] * 3)
    action_space = spaces.Tuple([spaces.Discrete(3, start=1)] * 3)

    def __init__(self, ends=(1, 3, 2), limit=9, pay=lambda x: x):
        self.ends, self.limit, self.pay, self.resets = ends, limit, pay, 0

    def reset(self, *, seed=None, options=None):
        self.time, self.resets = 0, self.resets + 1
        return [np.zeros(2)] * 3, {}

    def step(self, action):
        assert action in self.action_space
        self.time, self.action = self.time + 1, action
        seen = tuple(np.float32([self.time, x]) for x in action)
        ended = tuple(self.time == end for end in self.ends)  # Its flags don't last.
        return seen, self.pay([1.0, 2.0, 3.0]), ended, self.time == self.limit, {"time": self.time}


class Team(Drivers):
    def step(self, action):
        seen, _, _, truncated, info = super().step(action)
        return seen, 5.0, False, truncated, info


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("lbforaging:Foraging-5x5-2p-1f-v3", {}),
        ("rware:rware-tiny-2ag-v2", {"msg_bits": 1, "max_inactivity_steps": 6}),
    ],
)
def test_epymarls_envs_by_id(name, options):
    env = make(f"gymnasium/{name}", 2, seed=1, max_episode_steps=9, **options)
    assert env.group_map == {"agents": ["agent_0", "agent_1"]}
    singles = [
        gymnasium.make(name, max_episode_steps=9, disable_env_checker=True, **options) for _ in "ab"
    ]
    seen = [x.reset(seed=seed)[0] for x, seed in zip(singles, seeds(1, 2), strict=True)]
    data, ends = env.reset(), 0
    for _ in range(40):
        active = torch.rand(2) < 0.85
        transition, data = env.step_and_maybe_reset(env.rand_action(data).set("_step", active))
        for row, (own, single) in enumerate(zip(transition.unbind(0), singles, strict=True)):
            assert_same(own["agents", "observation"], np.stack(seen[row]))
            rewards, flags, after = [0, 0], [False, False], own["next"]
            if active[row]:
                seen[row], rewards, *flags, _ = single.step(tuple(own["agents", "action"].numpy()))
            assert_same(after["agents", "observation"], np.stack(seen[row]))
            assert_same(after["agents", "reward"][:, 0], np.float32(rewards))
            assert [after["agents", x].all() for x in ("terminated", "truncated")] == flags
            assert after["done"] == any(flags)
            if any(flags):
                seen[row], ends = single.reset()[0], ends + 1
    assert ends >= 6


FORMS = [Drivers, partial(Drivers, (2, 9, 1), 4), partial(Drivers, (2, 2, 2))]


@pytest.mark.parametrize("source", [lambda: FORMS, lambda: SyncVectorEnv(FORMS)])
def test_agents_end_one_by_one(source):
    env = from_gymnasium(source(), info_keys=["time"])
    data = env.rollout(12, break_when_any_done=False)
    after = data["next"]
    assert after["agents", "reward"][0, :6, :, 0].tolist() == [[1, 2, 3], [0, 2, 3], [0, 2, 0]] * 2
    assert after["agents", "observation"][0, 2, :, 0].tolist() == [1, 3, 2]
    assert after["agents", "terminated"][1, 3, :, 0].tolist() == [True, False, True]
    assert after["agents", "truncated"][1, 3, :, 0].tolist() == [False, True, False]
    assert after["terminated"].sum(1)[:, 0].tolist() == [4, 0, 6]
    assert after["truncated"].sum(1)[:, 0].tolist() == [0, 3, 0]
    assert after["info", "time"][1, :, 0].tolist() == [1, 2, 3, 4] * 3
    alive = data["agents", "alive"][..., 0]
    assert torch.equal(
        after["agents", "observation"][alive][:, 1], data["agents", "action"][alive] + 1.0
    )
    first = getattr(env.simulator, "envs", env.simulator)[0]
    assert first.action[::2] == (1, 1) and first.resets == 4  # The dead are idle.


def test_the_rules_hold_and_one_env_has_no_batch():
    assert check_env(
        lambda: from_gymnasium([partial(Drivers, (3, 9, 5), x) for x in (6, 7, 12)])
    ).untested.keys() == {"new lives"}
    env = from_gymnasium(Drivers(), group_map={"a": ["agent_2", "agent_0"], "b": ["agent_1"]})
    after = env.rollout(9)["next"]
    assert after["a", "reward"][..., 0].tolist() == [[3, 1], [3, 0], [0, 0]]
    check_env_specs(env)


def test_an_env_with_one_reward_stays_one_agent_unless_it_is_told():
    single = from_gymnasium(Team()).rollout(2)
    assert single["next", "reward"].tolist() == [[5], [5]] and ("action", "2") in single.keys(True)
    several = from_gymnasium(Team(), tuple_as_agents=True).rollout(2)
    assert several["next", "agents", "reward"].tolist() == [[[5]] * 3] * 2


class Objectives(Count):
    def __init__(self, declared=True):
        super().__init__(3)
        self.paid = np.zeros(2)
        if declared:
            self.reward_space = spaces.Box(-9, 9, (2,))

    def step(self, action):
        seen, reward, *rest = super().step(action)
        self.paid[:] = reward, -1
        return seen, self.paid, *rest


def test_a_vector_reward_is_carried_and_summed():
    env = from_gymnasium(Objectives, num_envs=2).append_transform(RewardSum())
    data = env.rollout(6, break_when_any_done=False)
    assert torch.equal(data["next", "reward"][..., 0], data["action"] + 1.0)
    assert data["next", "episode_reward"][..., 1].tolist() == [[-1, -2, -3] * 2] * 2
    check_env_specs(env)


def test_a_wrapper_that_makes_a_number_of_it_is_believed():
    env = from_gymnasium(gymnasium.wrappers.TransformReward(Objectives(), sum))
    data = env.rollout(3)
    assert torch.equal(data["next", "reward"][:, 0], data["action"].float())


def test_each_agent_may_have_a_vector():
    source = Drivers(pay=lambda x: np.outer(x, [1, 10]))
    source.reward_space = spaces.Box(0, 99, (2,))
    after = from_gymnasium(source).rollout(2)["next", "agents", "reward"]
    assert after[1].tolist() == [[0, 0], [2, 20], [3, 30]]


class Picky(Drivers):
    """It can't be tried out with a random action."""

    def step(self, action):
        assert action == (1, 1, 1)
        return super().step(action)


def test_each_refusal_names_a_way_that_works():
    with pytest.raises(ContractError, match="give the env a reward_space"):
        from_gymnasium(Objectives(declared=False)).rollout(1)

    def play(env):
        return env.rollout(2, lambda data: data.update(env.full_action_spec.zero()))

    with pytest.raises(ContractError, match="tuple_as_agents=True"):
        play(from_gymnasium(Picky))
    assert play(from_gymnasium(Picky, tuple_as_agents=True))["next", "agents", "reward"].sum() == 11
    with pytest.raises(InputError, match="Pass a function"):
        from_gymnasium(VectorWrapper(SyncVectorEnv([Team])), tuple_as_agents=True)
    with pytest.raises(InputError, match="or set tuple_as_agents=True"):
        from_gymnasium(Team(), group_map={})
    with pytest.raises(InputError, match="Tuples of one length"):
        from_gymnasium(Count(), tuple_as_agents=True)
    with pytest.raises(InputError, match="'gymnasium/PACKAGE:Unheard-v0'"):
        make("gymnasium/Unheard-v0")
    with pytest.raises(ContractError, match="each of its 3 agents; got 2"):
        from_gymnasium(Drivers(pay=lambda x: x[:2]), tuple_as_agents=True).rollout(1)
