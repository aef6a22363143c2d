"""Sizes beyond the stated limits are refused before anything is made."""

import pytest
from support import Walk

import marl_envs
from marl_envs import InputError, make
from marl_envs.worlds.connect_four import ConnectFour


def never():
    pytest.fail("The work began.")


@pytest.mark.parametrize(
    ("call", "what"),
    [
        (lambda: make("mpe/simple_spread_tensor", 10**10), "16,777,216 rows"),
        (lambda: make("vmas/simple", 10**10), "16,777,216 rows"),
        (lambda: make("gymnasium/CartPole-v1", 10**6), "65,536 single envs"),
        (lambda: make("pettingzoo/mpe2.simple_v3", 10**6), "65,536 single envs"),
        (lambda: make("envpool/CartPole-v1", 10**6), "65,536 single envs"),
        (lambda: make("vmas/simple", 10**4, 10**4), "1,024 worker processes"),
        (lambda: make("vmas/simple", 10**4, 10**4, backend="ray"), "8,192 Ray actors"),
        (lambda: Walk((2**32, 2**32)), "16,777,216 rows"),
        (lambda: ConnectFour(2**24 + 1), "16,777,216 rows"),
        (lambda: marl_envs.SerialEnv(10**10, never), "65,536 single envs"),
        (lambda: marl_envs.ParallelEnv(10**4, never), "1,024 worker processes"),
        (lambda: marl_envs.RayEnv(10**4, never), "8,192 Ray actors"),
        (lambda: marl_envs.from_gymnasium(never, num_envs=10**10), "16,777,216 rows"),
        (lambda: marl_envs.from_gymnasium(never, num_envs=10**6, num_workers=2), "65,536 single"),
        (lambda: marl_envs.from_pettingzoo(never, num_workers=10**10), "1,024 worker processes"),
        (lambda: marl_envs.collect_episodes(Walk(), episodes=10**10), "10,000,000 episodes"),
        (lambda: marl_envs.iter_episodes(Walk(), min_steps=10**12), "1,000,000,000 steps"),
    ],
)
def test_a_size_beyond_its_limit(call, what):
    with pytest.raises(InputError, match=f"The limit is {what}"):
        call()
