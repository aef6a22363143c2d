"""`check_env` on each adapter. What it leaves untested is what the source can't do."""

import envpool
import gymnasium
import pytest
from brax.envs.wrappers import training
from by_hand import counts
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper
from isaac_stand_in import Direct, several
from test_from_brax import Drift
from test_from_pettingzoo import LIVES
from tianshou.env import DummyVectorEnv

import marl_envs as m

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
FROZEN = {"frozen rows"}
SHARED_STREAM = FROZEN | {"untouched rows", "no leak between episodes"}


def wrapped(mode):
    return lambda: m.from_gymnasium(VectorWrapper(SyncVectorEnv(counts(), autoreset_mode=mode)))


SOURCES = {
    "gymnasium": (lambda: m.from_gymnasium(counts(reuse=True)), set()),
    "next step": (wrapped(AutoresetMode.NEXT_STEP), FROZEN),
    "same step": (wrapped(AutoresetMode.SAME_STEP), FROZEN),
    "make_vec": (
        lambda: m.from_gymnasium(gymnasium.make_vec("CartPole-v1", 3, max_episode_steps=12)),
        set(),
    ),
    "lives": (lambda: m.from_pettingzoo(LIVES), set()),
    "mpe2": (lambda: m.make("pettingzoo/mpe2.simple_tag_v4", 2, max_cycles=3), set()),
    "turns": (lambda: m.make("pettingzoo/classic.tictactoe_v3", 3), set()),
    "envpool": (
        lambda: m.from_envpool(
            envpool.make_gymnasium("CartPole-v1", num_envs=3, max_episode_steps=12)
        ),
        set(),
    ),
    "players": (lambda: m.make("envpool/TicTacToe-v1", 3), set()),
    "tianshou": (lambda: m.from_tianshou(DummyVectorEnv(counts())), set()),
    "brax": (lambda: m.from_brax(training.wrap(Drift(), 4), num_envs=3), set()),
    "isaaclab": (lambda: m.from_isaaclab(Direct()), SHARED_STREAM),
    "isaaclab agents": (lambda: m.from_isaaclab(several()), SHARED_STREAM),
}


@pytest.mark.parametrize("name", SOURCES)
def test_the_rules_hold(name):
    factory, untestable = SOURCES[name]
    report = m.check_env(factory)
    assert report.untested.keys() - {"dead agents", "new lives"} == untestable
