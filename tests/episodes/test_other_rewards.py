"""`split_lives` on rewards that aren't called "reward"."""

import pytest
import torch
from support.game_env import Game
from torchrl.data import Categorical, Unbounded
from torchrl.envs import RenameTransform, RewardScaling

from marl_envs import Group, InputError, MultiAgentEnv, TransformedEnv, split_lives

REWARD, OTHER = ("players", "reward"), ("players", "other")
pytestmark = pytest.mark.filterwarnings("error:If .* is a reward")


class Heirs(MultiAgentEnv):
    """Each of two players earns 1 a step for 5 steps, and the first dies on step 2."""

    def __init__(self):
        players = Group(2, Unbounded(1), Categorical(2), rewards_after_death=True)
        super().__init__({"players": players}, 1, reward=Unbounded(1), max_steps=5)

    def on_reset(self, mask):
        pass

    def on_step(self, actions):
        dies = self.steps[:, None] >= torch.tensor([2, 9])
        return {"players": {"reward": 1, "terminated": dies}, "reward": 10}

    def observe(self):
        return {"players": 0}


def played(env, transform):
    env = TransformedEnv(env, transform)
    return env.rollout(20), env.reward_keys


def returns(lives, name):
    return lives["next", name].sum((1, 2)).tolist()


@pytest.mark.parametrize(("make", "expected"), [(Heirs, [15, 15]), (lambda: Game([5]), [3, -3])])
def test_they_are_added_up_if_declared_and_get_a_warning_if_not(make, expected):
    data, keys = played(make(), RewardScaling(0, 3, in_keys=[REWARD], out_keys=[OTHER]))
    assert returns(split_lives(data, reward_keys=keys), "other") == expected
    with pytest.warns(UserWarning, match="If 'other' is a reward"):
        split_lives(data)


@pytest.mark.parametrize("name", ["other", ("info", "other")])
def test_so_is_one_at_the_root(name):
    data, keys = played(Heirs(), RewardScaling(0, 3, in_keys=["reward"], out_keys=[name]))
    lives = split_lives(data, reward_keys=keys)
    assert returns(lives, name) == [150, 150] and returns(lives, "team_reward") == [50, 50]


@pytest.mark.parametrize("name", [("other",), ("pay", "main")])
def test_a_renamed_reward_needs_declaring(name):
    data, keys = played(Game([5]), RenameTransform([REWARD], [("players", *name)]))
    with pytest.raises(InputError, match=r"reward_keys=env\.reward_keys"):
        split_lives(data)
    assert returns(split_lives(data, reward_keys=keys), name) == [1, -1]
    with pytest.raises(InputError, match="'next' doesn't"):
        split_lives(data, reward_keys=[REWARD])
