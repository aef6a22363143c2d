"""`check_env` and whole episodes on each adapter."""

import envpool
import gymnasium
import pytest
import torch
from brax.envs.wrappers import training
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper
from support.brax_env import Drift
from support.by_hand import Count, counts
from support.isaac_stand_in import Direct, several
from support.marks import slow
from support.pettingzoo_envs import LIVES
from tianshou.env import DummyVectorEnv

import marl_envs as m

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
FROZEN, STATE_IN_C = {"frozen rows"}, {"snapshots"}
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
        STATE_IN_C,
    ),
    "players": (lambda: m.make("envpool/TicTacToe-v1", 3), STATE_IN_C),
    "tianshou": (lambda: m.from_tianshou(DummyVectorEnv(counts())), set()),
    "brax": (lambda: m.from_brax(training.wrap(Drift(), 4), num_envs=3), STATE_IN_C),
    "isaaclab": (lambda: m.from_isaaclab(Direct()), SHARED_STREAM | STATE_IN_C),
    "isaaclab agents": (lambda: m.from_isaaclab(several()), SHARED_STREAM | STATE_IN_C),
}


@pytest.mark.parametrize("name", [slow(x) if x == "brax" else x for x in SOURCES])
def test_the_rules_hold(name):
    factory, untestable = SOURCES[name]
    report = m.check_env(factory)  # It leaves out only what the source can't do.
    assert report.untested.keys() - {"dead agents", "new lives"} == untestable


@pytest.mark.parametrize("name", SOURCES)
def test_whole_episodes_whether_or_not_rows_can_wait(name):
    data = m.collect_episodes(SOURCES[name][0](), episodes=7, seed=0)
    ends = data["next", "done"][..., 0] & data["mask"]
    assert ends.sum(1).tolist() == [1] * 7
    assert torch.equal(ends.int().argmax(1) + 1, data["mask"].sum(1))


@pytest.mark.parametrize(
    "build",
    [
        lambda n: m.from_gymnasium(counts()[:n]),
        lambda n: m.from_gymnasium(
            VectorWrapper(SyncVectorEnv(counts()[:n], autoreset_mode="SameStep"))
        ),
        lambda n: m.from_gymnasium(gymnasium.make_vec("CartPole-v1", n)),
        lambda n: m.from_tianshou(DummyVectorEnv([lambda: Count(2)] * n)),
        lambda n: m.from_brax(training.wrap(Drift(), 4), num_envs=n),
        lambda n: m.make("pettingzoo/mpe2.simple_v3", n, max_cycles=2),
    ],
)
def test_an_episodes_start_does_not_depend_on_the_batch_size(build):
    few, many = (m.collect_episodes(build(n), episodes=7, seed=3)[:, 0] for n in (2, 3))
    key = next(x for x in ("state", ("observation", "at"), "observation") if x in few.keys(True))
    assert torch.equal(few[key], many[key]) and len(few[key].unique(dim=0)) == 7
