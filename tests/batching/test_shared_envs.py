"""A factory that wraps one env again and again would have the rows step each other."""

import copy
import warnings
from functools import partial

import gymnasium
import pytest
import torchrl.envs
import vmas
from mpe2 import simple_spread_v4
from pettingzoo.utils.conversions import aec_to_parallel
from torchrl.envs.libs import GymWrapper, PettingZooWrapper, VmasWrapper

import marl_envs as m
from marl_envs.testing import CountingEnv

WRAPPERS = [m.TransformedEnv, torchrl.envs.TransformedEnv, m.AgentsAsBatch, m.FlatBatch, copy.copy]


@pytest.mark.parametrize("wrap", WRAPPERS)
@pytest.mark.filterwarnings("ignore:copy.copy")
def test_one_of_our_envs_is_refused_under_any_wrapper(wrap):
    with pytest.raises(m.InputError, match="gave one twice"):
        m.SerialEnv(3, partial(wrap, CountingEnv([9, 9])))
    env = m.SerialEnv(3, lambda: wrap(CountingEnv([9, 9])))
    assert env.rollout(2).shape[0] == 3


def test_so_is_one_inside_batches():
    env = CountingEnv()
    with pytest.raises(m.InputError, match="gave one twice"):
        m.SerialEnv(2, lambda: m.SerialEnv(1, lambda: env))


@pytest.mark.parametrize(
    "batch",
    [
        lambda make: m.from_gymnasium(make, num_envs=2),
        lambda make: m.from_gymnasium(gymnasium.vector.SyncVectorEnv([make] * 2)),
        lambda make: m.SerialEnv(2, lambda: m.from_gymnasium(make())),
        lambda make: m.SerialEnv(2, lambda: m.from_gymnasium(make)),
    ],
)
def test_one_simulator_under_many_wrappers_gets_a_warning(batch):
    simulator = gymnasium.make("CartPole-v1")
    with pytest.warns(UserWarning, match="If that CartPoleEnv has state"):
        batch(lambda: gymnasium.wrappers.TimeLimit(simulator, 5))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The factory")
        batch(partial(gymnasium.make, "CartPole-v1"))


def test_so_does_one_under_pettingzoos_conversions():
    with pytest.warns(UserWarning, match="the rows step each other"):
        m.from_pettingzoo(partial(aec_to_parallel, simple_spread_v4.env()), num_envs=2)


def test_a_plain_env_may_have_no_state_and_gets_a_warning():
    plain = GymWrapper(gymnasium.make("CartPole-v1"))
    with pytest.warns(UserWarning, match="the rows step each other"):
        m.SerialEnv(2, partial(m.TransformedEnv, plain))


@pytest.mark.parametrize(
    ("wrap", "make"),
    [
        (GymWrapper, partial(gymnasium.make, "CartPole-v1")),
        (PettingZooWrapper, simple_spread_v4.parallel_env),
        (VmasWrapper, partial(vmas.make_env, "simple_spread", num_envs=2)),
    ],
)
@pytest.mark.filterwarnings("ignore:PettingZoo in TorchRL")
def test_one_simulator_under_several_of_torchrls_adapters_gets_a_warning(wrap, make):
    with pytest.warns(UserWarning, match="the rows step each other"):
        m.SerialEnv(2, partial(wrap, make()))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The factory")
        m.SerialEnv(2, lambda: wrap(make()))
