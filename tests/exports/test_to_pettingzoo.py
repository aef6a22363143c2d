"""`to_pettingzoo`, and what it shares with `to_rllib`."""

import pickle
import warnings
from collections import defaultdict
from functools import partial

import numpy as np
import pettingzoo
import pytest
import torch
from gymnasium import spaces
from pettingzoo.test import api_test, parallel_api_test, parallel_seed_test, seed_test
from support.exported import (
    LIVES,
    SEED,
    Arena,
    Nested,
    assert_starts_of,
    choose,
    legal,
    native,
    place_of,
    played,
    transition,
)
from support.tree_env import TreeEnv
from torchrl.data import Bounded, Categorical, Unbounded
from torchrl.envs import VmasEnv

from marl_envs import (
    CallOrderError,
    ContractError,
    Group,
    InputError,
    MultiAgentEnv,
    from_pettingzoo,
    make,
    split_lives,
    to_pettingzoo,
)
from marl_envs.exports import match
from marl_envs.testing import CountingEnv

KINDS = pytest.mark.parametrize("kind", LIVES)
pytestmark = pytest.mark.filterwarnings("ignore:Ignoring the reset option 'options'")


class Unlike(MultiAgentEnv):
    """Two unlike scouts and a boss. Each earns the sum of its action."""

    def __init__(self):
        scouts = Group(2, [Unbounded(3), Unbounded(5)], [Categorical(4), Categorical(6)])
        boss = Group(1, Unbounded(4), Bounded(-1, 2, (2,)), names=["boss"])
        super().__init__({"scout": scouts, "hq": boss}, max_steps=2)

    def on_reset(self, mask):
        pass

    def on_step(self, actions):
        scouts = torch.stack(actions["scout"]).float()
        return {"scout": {"reward": scouts}, "hq": {"reward": actions["hq"].sum(-1)}}

    def observe(self):
        return {"scout": [torch.full((3,), 3.0), torch.full((5,), 5.0)], "hq": torch.ones(1, 4)}


def collect(env, steps):
    found, (seen, _) = defaultdict(list), env.reset(seed=SEED)
    for _ in range(steps):
        actions = {name: choose(seen[name]) for name in env.agents}
        following, rewards, terminated, truncated, _ = env.step(actions)
        for name, action in actions.items():
            results = rewards[name], following[name], terminated[name], truncated[name]
            found[place_of(name)].append(transition(seen[name], action, *results))
        seen = following if env.agents else env.reset()[0]
    return dict(found)


@KINDS
@pytest.mark.parametrize("length", [4, [7]])
def test_transitions_equal_ours(kind, length):
    found = collect(to_pettingzoo(Arena(length, **LIVES[kind], seed=0)), 20)
    assert found == native(Arena(length, **LIVES[kind]), 20)


@pytest.mark.parametrize(
    "factory",
    [
        *(partial(Arena, 7, **lives, masks=True) for lives in LIVES.values()),
        partial(CountingEnv, 6, 1, lifetimes=[2], respawn=True),
        partial(make, "vmas/simple_tag", max_steps=3),
        partial(make, "gymnasium/CartPole-v1"),
        partial(VmasEnv, "simple_speaker_listener", num_envs=1, max_steps=3),
        partial(TreeEnv, {(): None}),
        Nested,
        Unlike,
    ],
)
def test_pettingzoos_own_tests_pass(factory):
    env = to_pettingzoo(factory())
    assert isinstance(env, pettingzoo.ParallelEnv)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", module="pettingzoo")
        warnings.filterwarnings("ignore", "Ignoring the reset option 'options'")
        parallel_api_test(env, 30)
    for name, seen in env.reset()[0].items():
        assert seen in env.observation_space(name)
    if getattr(factory, "args", [None])[0] not in ("vmas/simple_tag", "simple_speaker_listener"):
        # Two VMAS envs in one process share a generator.
        parallel_seed_test(lambda: to_pettingzoo(factory()), 30)


@KINDS
@pytest.mark.parametrize("lifetimes", [None, [1]])
def test_turn_based_envs_pass_pettingzoos_own_tests(kind, lifetimes):
    settings = {**LIVES[kind], "turns": True, "masks": True}
    if lifetimes:
        settings.update(lifetimes=lifetimes, cut=False, masks=False)
    env = to_pettingzoo(Arena(7, **settings))
    assert isinstance(env, pettingzoo.AECEnv)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # advice on the spaces
        api_test(env, 30)
    seed_test(lambda: to_pettingzoo(Arena(7, **settings)), 30)


def test_a_respawn_is_a_new_agent():
    env = to_pettingzoo(CountingEnv(9, 2, lifetimes=[2, 9], respawn=True), lives=2)
    assert env.possible_agents == ["agents_0", "agents_1", "agents_0:2", "agents_1:2"]
    env.reset()
    steps = [env.step(dict.fromkeys(env.agents, 0)) for _ in range(4)]
    seen, rewards, terminated, _, _ = steps[1]
    assert seen == {"agents_0": 2, "agents_1": 2, "agents_0:2": 0}
    assert rewards == {"agents_0": 1, "agents_1": 1, "agents_0:2": 0}
    assert terminated == {"agents_0": True, "agents_1": False, "agents_0:2": False}
    assert env.agents == ["agents_1", "agents_0:3"] and env.possible_agents[-1] == "agents_0:3"
    assert list(env.reset()[0]) == env.agents == ["agents_0", "agents_1"]


def test_steps_with_nobody_alive_do_not_end_the_episode(monkeypatch):
    settings = {"lengths": 7, "lifetimes": [1, 1], "joins_at": 3}
    assert_starts_of(collect(to_pettingzoo(Arena(**settings)), 8), native(Arena(**settings), 30))
    monkeypatch.setattr(match, "MOST_IDLE_STEPS", 20)
    env = to_pettingzoo(CountingEnv(99, lifetimes=[1]))
    env.reset()
    with pytest.raises(ContractError, match="No agent was to act for 20 steps"):
        env.step({"agents_0": 0})


@pytest.mark.parametrize("kind", ["together", "deaths", "mixed", "late"])
@pytest.mark.parametrize("turns", [False, True])
def test_importing_again_changes_no_transition(kind, turns):
    settings = {**LIVES[kind], "turns": turns}
    if turns:  # A step on which nobody moves is not one of PettingZoo's.
        settings["lifetimes"] = [4, 9, 9]
    env = from_pettingzoo(to_pettingzoo(Arena(7, **settings)), seed=SEED)
    assert played(env, 16, ("red",)) == native(Arena(7, **settings), 16)
    assert env.current_input()["state"].tolist() == [7, 1]


def test_importing_respawns_again_gives_each_life_a_place():
    exported = to_pettingzoo(Arena(7, **LIVES["respawns"]), lives=3)
    names = list(exported.possible_agents)
    found = played(from_pettingzoo(exported, seed=SEED, group_map={"red": names}), 15, ("red",))
    for place, own in native(Arena(7, **LIVES["respawns"]), 15).items():
        lives = [x for row in found if place_of(names[row]) == place for x in found[row]]
        assert sorted(lives) == sorted(own)


def test_each_move_gets_all_that_is_earned_until_the_next():
    env, found, last = to_pettingzoo(Arena(7, turns=True)), defaultdict(list), {}
    env.reset(seed=SEED)
    for name in env.agent_iter():
        seen, reward, terminated, truncated, _ = env.last()
        if name in last:
            found[name].append(transition(*last[name], reward, seen, terminated, truncated))
        last[name] = seen, None if terminated or truncated else choose(seen)
        env.step(last[name][1])

    def policy(data):
        return data.set(("red", "action"), torch.as_tensor(choose(data["red", "observation"])))

    for life in split_lives(Arena(7, turns=True).rollout(9, policy), "red"):
        keys = "observation", "action", ("next", "reward"), ("next", "observation")
        keys += ("next", "terminated"), ("next", "truncated")
        expected = [transition(*(x[key] for key in keys)) for x in life[life["mask"]]]
        assert found.pop(f"red_{life['agent'][0].item()}") == expected
    assert not found
    with pytest.raises(CallOrderError, match="episode is over"):
        env.step(0)


def test_agents_that_act_together_are_asked_one_by_one():
    class Pairs(Arena):
        def observe(self):
            seen = super().observe()
            seen["red"]["acting"] = ~seen["red"]["acting"]
            return seen

    env = to_pettingzoo(Pairs(7, turns=True))
    env.reset()
    with pytest.raises(InputError, match="from 0 to 4"):
        env.step(5)
    order = []
    for action in 1, 2, 3, 4:
        order.append((env.agent_selection, env.state()[1]))
        env.step(action)
    assert order == [("red_1", 0), ("red_2", 0), ("red_0", 1), ("red_2", 1)]
    assert env.rewards == {"red_0": 70 + 3 / 8, "red_1": 71, "red_2": 72 + 4 / 8}


def test_masks_are_where_pettingzoo_looks_for_them():
    env = to_pettingzoo(Arena(7, masks=True))
    seen = env.reset()[0]["red_1"]
    assert seen["observation"][0] == 71 and seen["action_mask"].dtype == np.int8
    assert np.array_equal(seen["action_mask"], legal(0))
    env = to_pettingzoo(Nested())
    info = env.reset()[1]["red_1"]
    assert info["level"] == 0.5
    for _ in range(10):
        assert env.action_space("red_1").sample(info["action_mask"])["say"].tolist() == [1, 2]


def test_unlike_agents_have_spaces_of_their_own():
    env = to_pettingzoo(Unlike())
    assert env.action_spaces == {
        "scout_0": spaces.Discrete(4),
        "scout_1": spaces.Discrete(6),
        "boss": spaces.Box(-1, 2, (2,)),
    }
    env.reset()
    seen, rewards, *_ = env.step({"scout_0": 3, "scout_1": np.int32(5), "boss": [0.5, 2]})
    assert rewards == {"scout_0": 3, "scout_1": 5, "boss": 2.5}
    assert [x.tolist() for x in seen.values()] == [[3] * 3, [5] * 5, [1] * 4]
    assert env.render_mode is None and env.render() is None
    with pytest.raises(NotImplementedError):
        env.state()


def test_state_picture_options_and_copies():
    env = to_pettingzoo(Arena(2))
    with pytest.warns(UserWarning, match="Did you mean 'bonus'"):
        env.reset(options={"bonus": 100.0, "bonsu": 1})
    env.step(dict.fromkeys(env.agents, 0))
    for each in pickle.loads(pickle.dumps(env)), env:
        assert each.step(dict.fromkeys(each.agents, 0))[1]["red_0"] == 120
        assert each.state().tolist() == [2, 2] and each.state() in each.state_space
    assert env.render().shape == (2, 3, 3) and env.metadata["render_modes"] == ["rgb_array"]
    env.close()
    assert env.base_env.is_closed


def test_bad_input_is_refused_and_changes_nothing():
    with pytest.raises(InputError, match="num_envs=1"):
        to_pettingzoo(Arena())
    with pytest.raises(InputError, match="no done flag at its root"):
        to_pettingzoo(TreeEnv({("red",): 2}))
    with pytest.raises(InputError, match=r"must be a torchrl\.envs\.EnvBase"):
        to_pettingzoo("mpe/simple_spread")
    env = to_pettingzoo(CountingEnv(1, 2))
    with pytest.raises(CallOrderError, match="not been reset"):
        env.step({})
    env.reset()
    for actions, message in (
        ({"agents_0": 0}, "'agents_1' has no action"),
        ({"agents_0": 0, "agent_1": 0}, "Did you mean 'agents_1'"),
        ({"agents_0": 0, "agents_1": [0, 1]}, "For 'agents_1', .* must have shape"),
        ({"agents_0": 0, "agents_1": 2}, "from 0 to 1"),
        ([0, 0], "a dict by agent"),
    ):
        with pytest.raises(InputError, match=message):
            env.step(actions)
    assert env.step({"agents_0": 0, "agents_1": 1})[0] == {"agents_0": 1, "agents_1": 1}
    with pytest.raises(CallOrderError, match="episode is over"):
        env.step({})


class Deal(MultiAgentEnv):
    """Nobody acts on the first step, on which `busts(episode)` lose 5 and end. Other steps pay 1.

    The team's reward is the step's number, and the last two agents then take turns.
    """

    def __init__(self, busts):
        group = Group(3, Unbounded(1), Categorical(2), takes_turns=True)
        super().__init__({"p": group}, (), max_steps=5, reward=Unbounded(1))
        self.busts, self.episode = busts, 0

    def on_reset(self, mask):
        self.episode += 1

    def on_step(self, actions):
        out = torch.tensor(self.busts(self.episode)) & (self.steps == 1)
        own = {"reward": torch.where(out, -5.0, 1.0), "terminated": out}
        return {"p": own, "reward": self.steps.float()}

    def observe(self):
        acting = (torch.arange(3) == 1 + self.steps % 2) & (self.steps > 0)
        return {"p": {"observation": torch.zeros(3, 1), "acting": acting}}


def sums_over_last(env):
    sums = defaultdict(lambda: [0, 0])
    env.reset()
    assert not any(env.terminations.values())
    for agent in env.agent_iter():
        _, reward, terminated, truncated, info = env.last()
        sums[agent][0] += reward
        sums[agent][1] += info["team_reward"].item()
        env.step(None if terminated or truncated else 0)
    return sums


def test_last_gives_all_pay_between_turns_and_before_the_first():
    env = to_pettingzoo(Deal(lambda episode: [episode == 2, False, False]))
    for episode in 1, 2, 3:
        first = [-5, 1] if episode == 2 else [5, 15]
        assert sums_over_last(env) == {"p_0": first, "p_1": [5, 15], "p_2": [5, 15]}


def test_an_episode_with_no_move_is_left_out_with_a_warning():
    env = to_pettingzoo(Deal(lambda episode: [episode == 1] * 3))
    with pytest.warns(UserWarning, match="ended before any agent was to act"):
        assert sums_over_last(env)["p_0"] == [5, 15]
