"""Every call works inside and outside `torch.inference_mode`, in any order."""

import random
from contextlib import nullcontext

import pytest
import torch
import torchrl.envs
from support import TwoAgentEnv, Walk, same

import marl_envs
from marl_envs import PaddedAgents, SerialEnv, TransformedEnv, make, transforms
from marl_envs.testing import CountingEnv


class InPlace(Walk):
    def on_reset(self, mask):
        self.position[mask] = 0.5


ENVS = {
    "tensors": lambda: InPlace(3, max_steps=3),
    "kernel": lambda: make("mpe/simple_spread", 3, max_steps=3),
    "batch": lambda: SerialEnv(2, lambda: TwoAgentEnv(3)),
    "view": lambda: PaddedAgents(CountingEnv([2, 3, 4], 2, lifetimes=[2, 9])),
    "transforms": lambda: TransformedEnv(
        SerialEnv(2, lambda: InPlace(2, max_steps=3)),
        [transforms.NormalizeObservation(), transforms.FrameStack(2), torchrl.envs.RewardSum()],
    ),
    "gymnasium": lambda: make("gymnasium/CartPole-v1", 3, max_steps=3),
    "vmas": lambda: make("vmas/navigation", 3, max_steps=3),
}


def acted(env):
    return env.rand_action(env.current_input())


CALLS = [
    lambda env: env.reset(),
    lambda env: env.reset_rows(range(env.batch_size[-1])),
    lambda env: env.step(acted(env)),
    lambda env: env.step_and_maybe_reset(acted(env))[0],
    lambda env: env.maybe_reset(env.current_input()),
    lambda env: (env.send(acted(env)), env.recv(len(env.pending_workers))[0])[1],
    lambda env: env.rollout(4, break_when_any_done=False),
    lambda env: env.rollout(4, break_when_all_done=True),
    lambda env: (env.load_state_dict(env.state_dict()), env.current_input())[1],
    lambda env: (env.set_seed(5), env.reset())[1],
    lambda env: (marl_envs.evaluate(env, episodes=2, seed=1), env.reset())[1],
]


def play(name, mode):
    torch.manual_seed(0)
    with mode():
        env = ENVS[name]()
        env.set_seed(0)
        env.reset()
    results = []
    for call in random.Random(0).sample(CALLS * 3, 3 * len(CALLS)):
        with mode():
            results.append(call(env))
    return results


@pytest.mark.parametrize("name", ENVS)
def test_the_mode_changes_no_result(name):
    turns = iter([True, *random.Random(1).choices([True, False], k=99)])
    mixed = play(name, lambda: torch.inference_mode(next(turns)))
    assert all(map(same, mixed, play(name, nullcontext)))
