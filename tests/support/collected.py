"""Envs and policies whose batches are compared between collectors."""

import inspect

import pytest
import torch
import torchrl.collectors
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl.modules import GRUModule, ProbabilisticActor

from marl_envs import InGroup, TransformedEnv, make
from marl_envs import transforms as ours
from marl_envs.testing import CountingEnv
from support import Walk


class Greedy(torch.nn.Module):
    def __init__(self, inputs, actions):
        super().__init__()
        self.linear = torch.nn.Linear(inputs, actions)

    def forward(self, observation):
        logits = self.linear(observation)
        return logits, logits.argmax(-1)


def greedy(env, group, source="observation", inputs=None):
    torch.manual_seed(0)
    inputs = inputs or env.observation_spec[group, source].shape[-1]
    network = Greedy(inputs, env.full_action_spec[group, "action"].space.n).to(env.device)
    return TensorDictModule(network, [(group, source)], [(group, "logits"), (group, "action")])


def sampling(env, group):
    logits = TensorDictModule(
        greedy(env, group).module.linear, [(group, "observation")], [(group, "logits")]
    )
    return ProbabilisticActor(
        logits,
        {"logits": (group, "logits")},
        [(group, "action")],
        distribution_class=torch.distributions.Categorical,
        return_log_prob=True,
    )


def walk(device=None, size=(2, 3)):
    env = Walk(size, seed=1, max_steps=5, device=device)
    return env, greedy(env, "walkers")


def lives(device=None):
    lifetimes = [[2, 9], [3, 1], [9, 9], [4, 2]]
    base = CountingEnv([3, 9, 5, 7], 2, lifetimes=lifetimes, respawn=True, device=device)
    parts = [ours.InitTracker(), ours.StepCounter(6), ours.RewardSum(), ours.FrameStack(2)]
    parts += [ours.PreviousAction(), ours.LifeId(), ours.AgentId(), ours.TeamReward(0.5)]
    env = TransformedEnv(base, [*parts, ours.NormalizeObservation(), ours.NormalizeReward()])
    return env, greedy(env, "agents")


def recurrent(device=None):
    torch.manual_seed(0)
    base = Walk(3, seed=1, max_steps=6, device=device)
    memory = GRUModule(2, 4, in_key="observation", out_key="memory", device=device)
    head = greedy(base, "walkers", "memory", 4)
    policy = TensorDictSequential(InGroup("walkers", memory), head)
    return TransformedEnv(base, [ours.InitTracker(), ours.RecurrentState(policy)]), policy


def spread(device=None, id="mpe/simple_spread", parts=()):
    env = make(id, 5, seed=1, max_steps=4, device=device)
    env = TransformedEnv(env, [part() for part in parts]) if parts else env
    return env, greedy(env, "agent")


CAPTURED = {
    "tensors": walk,
    "an empty wrapper": lambda device=None: (TransformedEnv((x := walk(device))[0]), x[1]),
    "no batch": lambda device=None: walk(device, ()),
    "lives and transforms": lives,
    "recurrent": recurrent,
    "tensor world": lambda device=None: spread(device, "mpe/simple_spread_tensor"),
    "kernel": spread,
    "kernel and transforms": lambda device=None: spread(
        device, parts=[lambda: ours.StepCounter(3), ours.RewardSum]
    ),
}


def assert_same_batch(batch, expected):
    assert (batch.batch_size, batch.names) == (expected.batch_size, expected.names)
    assert batch.device == expected.device
    assert set(batch.keys(True)) == set(expected.keys(True))
    for key, value in expected.items(True):
        assert batch[key].shape == value.shape, key
        if isinstance(value, torch.Tensor):
            torch.testing.assert_close(batch[key], value, msg=lambda x, key=key: f"{key}: {x}")


def require_option(name):
    if name not in inspect.signature(torchrl.collectors.Collector.__init__).parameters:
        pytest.skip(f"this version of TorchRL has no {name}")
