"""What a captured collector must do. These run on a GPU, and on the CPU with a stand-in graph."""

import itertools
import random

import numpy as np
import pytest
import torch
import torchrl.envs
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torchrl.modules import ProbabilisticActor, TanhNormal

from marl_envs import Collector, InputError, TransformedEnv, make
from support import Walk
from support.collected import CAPTURED, assert_same_batch, greedy, sampling

STEPS = 12


def collectors(case, capture=True):
    """A captured collector and an eager one, each with an env and a policy of its own."""
    for own in capture, False:
        env, policy = case()
        yield Collector(env, policy, frames_per_batch=STEPS * env.batch_size.numel(), capture=own)


def assert_next_alike(captured, eager):
    assert_same_batch(captured.rollout(), eager.rollout())


def batches_are_the_eager_ones(name, device):
    captured, eager = collectors(lambda: CAPTURED[name](device))
    for _ in range(3):
        assert_next_alike(captured, eager)
    assert_same_batch(captured.env.current_input(), eager.env.current_input())


def changes_between_batches_are_seen(device):
    scale = 1.0

    def case():
        env, network = CAPTURED["recurrent"](device)
        network.register_forward_hook(lambda _, __, x: x.set("scaled", x["state"] * scale))
        return env, network

    both = list(collectors(case))
    assert_next_alike(*both)
    snapshot = both[1].state_dict()
    for change in "weights", "number", "reset", "seed", "load":
        scale += change == "number"
        for collector in both:
            if change == "weights":
                for parameter in collector.policy.parameters():
                    parameter.data.mul_(-1.5)
            elif change == "reset":
                collector.reset(index=[1])
            elif change == "seed":
                collector.set_seed(7)
            elif change == "load":
                collector.load_state_dict(snapshot)
        assert_next_alike(*both)


class Shares(Walk):
    """It has a view that each step makes anew, and an alias that only the first step makes."""

    def __init__(self, *args, **settings):
        super().__init__(*args, **settings)
        self.wind, self.known_wind = torch.ones(1, device=self.device), None
        self.declare_state(shared=["wind", "known_wind"])

    def on_reset(self, mask):
        super().on_reset(mask)
        self.first = self.position[..., :1]

    def on_step(self, actions):
        if self.known_wind is None:
            self.known_wind = self.wind.view(1)
        self.before, self.position = self.position, self.position + self.known_wind
        self.position = self.position + self.first.contiguous().add_(1) - self.first
        return super().on_step(actions)


def attributes_are_as_eager_steps_leave_them(device):
    both = list(collectors(lambda: plain(Shares(3, seed=1, max_steps=5, device=device))))
    kept = []
    for _ in range(4):
        assert_next_alike(*both)
        for collector in both:
            collector.env.wind.mul_(-0.5)
            collector.env.first.zero_()
        kept.append([collector.env.position for collector in both])
    for positions in kept:
        torch.testing.assert_close(*positions)


def a_cache_of_weights_follows_them(device):
    def case():
        env, policy = CAPTURED["recurrent"](device)
        policy.copies = TensorDict.from_module(policy).data.clone()
        return env, policy

    both = list(collectors(case))
    for _ in range(4):
        losses = []
        for policy in (collector.policy for collector in both):
            with policy.copies.to_module(policy), torch.no_grad():  # as a target network does
                policy(both[1].env.current_input())
            losses.append(sum(x.square().sum() for x in policy.parameters()))
        assert_next_alike(*both)
        for loss, collector in zip(losses, both, strict=True):
            loss.backward()  # This fails if anything has written to the weights.
            torch.optim.SGD(collector.policy.parameters(), 0.1).step()


def a_tanh_normal_policy_is_captured(device):
    env = make("mpe/simple_spread", 16, seed=0, continuous_actions=True, device=device)
    key, box = env.action_key, env.full_action_spec_unbatched[env.action_key].space
    network = torch.nn.Sequential(torch.nn.Linear(18, 10), NormalParamExtractor()).to(device)
    policy = ProbabilisticActor(
        TensorDictModule(network, [("agent", "observation")], ["loc", "scale"]),
        ["loc", "scale"],
        [key],
        distribution_class=TanhNormal,
        distribution_kwargs={"low": box.low, "high": box.high},
        return_log_prob=True,
        log_prob_key="score",
    )
    collector = Collector(env, policy, frames_per_batch=16 * STEPS, capture=True)
    for _ in range(2):
        batch = collector.rollout()
        scores = TanhNormal(batch["loc"], batch["scale"], low=0, high=1).log_prob(batch[key])
        torch.testing.assert_close(batch["score"], scores, atol=0.05, rtol=0.01)
        assert (batch[key][:, -1] != batch[key][:, -2]).all()


def _takes_a_gradient(data):
    with torch.enable_grad():
        state = data["state"].requires_grad_()
        state.square().sum().backward()
    return data.update({"slope": state.grad, "state": state.detach()})


def _rebinds(data):
    data["state"].data = 2 * data["state"]
    return data


def _reshapes(data):
    return data.set("column", data.pop("state").unsqueeze_(-1)).set("state", data["column"][..., 0])


CHANGES_OF_TENSORS = {x.__name__[1:]: x for x in (_takes_a_gradient, _rebinds, _reshapes)}


def a_policy_may_change_its_inputs_tensors(name, device):
    def case():
        env, policy = plain(Walk(3, seed=1, max_steps=5, device=device))
        return env, lambda data: policy(CHANGES_OF_TENSORS[name](data))

    both = list(collectors(case))
    for _ in range(4):
        assert_next_alike(*both)


def a_sampling_policy_draws_anew(device):
    env = Walk(64, seed=1, device=device)
    collector = Collector(env, sampling(env, "walkers"), frames_per_batch=64 * STEPS, capture=True)
    collector.rollout()
    group = collector.rollout()["walkers"]
    shares = torch.nn.functional.one_hot(group["action"], 3).float().mean((0, 1, 2))
    torch.testing.assert_close(
        shares, group["logits"].softmax(-1).mean((0, 1, 2)), atol=0.05, rtol=0
    )
    assert (group["action"][:, -1] != group["action"][:, -2]).any()


def a_bad_action_stops_all_rows_at_its_step(name, at, device):
    def case():
        env, policy = CAPTURED[name](device)
        calls, key = torch.zeros((), dtype=torch.int64, device=device), env.action_key

        def act(data):
            data = policy(data)
            return data.set(key, data[key] + 99 * (calls.add_(1) == at))

        return env, act

    both = list(collectors(case))
    for collector in both:
        with pytest.raises(InputError, match="must be a whole number from 0"):
            for _ in range(3):
                collector.rollout()
    assert_same_batch(*(collector.env.current_input() for collector in both))
    assert_next_alike(*both)


class Counts(Walk):
    calls = 0

    def on_step(self, actions):
        self.calls += 1
        self.position = self.position + 0.1 * (self.calls % 20 == 0)
        return super().on_step(actions)


class Looks(Walk):
    def on_reset(self, mask):
        if mask.any():
            super().on_reset(mask)


class Views(Walk):
    def on_reset(self, mask):
        super().on_reset(mask)
        self.first = self.position[..., :1]

    def on_step(self, actions):
        self.first += 0.1
        return super().on_step(actions)


class Logs(Walk):
    def __init__(self, *args, **settings):
        super().__init__(*args, **settings)
        self.log = []
        self.declare_state(ignored=["log"])

    def on_step(self, actions):
        self.log.append(self.position.mean())
        return super().on_step(actions)


class Locks(Walk):
    def on_step(self, actions):
        self.before = TensorDict(position=self.position + 0).lock_()
        return super().on_step(actions)


class Agent:
    def __init__(self, env):
        self.policy, self.calls = greedy(env, "walkers"), itertools.count()

    def act(self, data):
        return self.policy(data).set("late", data["state"] * (next(self.calls) > 17))


def sparse(env):
    policy = greedy(env, "walkers")
    policy.register_buffer("links", torch.eye(3, device=env.device).to_sparse())
    policy.register_forward_hook(lambda _, __, x: x.set("mixed", policy.links @ x["state"]))
    return env, policy


def drifting(env):
    policy, numbers = greedy(env, "walkers"), iter(range(999))
    return env, lambda data: policy(data).set("drift", data["state"] + next(numbers))


def uploading(env):
    policy = greedy(env, "walkers")
    return env, lambda data: policy(data).set("x", torch.tensor([1, 2, 3], device=env.device))


class Gambles(Walk):
    def __init__(self, *args, **settings):
        super().__init__(*args, **settings)
        self.luck = np.random.default_rng(0)

    def on_step(self, actions):
        self.position = self.position + 0.1 * (self.luck.random() < 0.1)
        return super().on_step(actions)


def exploring(env):
    policy = greedy(env, "walkers")
    return env, lambda data: policy(data) if random.random() < 2 else env.rand_action(data)


def remembering(env):
    policy, last = greedy(env, "walkers"), env.observation_spec["state"].zero()

    def act(data):
        nonlocal last
        change, last = data["state"] - last, data["state"]
        return policy(data).set("change", change)

    return env, act


def spying(env):
    """The policy reads the env's state through a name of its own."""
    policy, observe, seen = greedy(env, "walkers"), env.observe, env.position

    def remember():
        nonlocal seen
        seen = env.position
        return observe()

    env.observe = remember
    return env, lambda data: policy(data).set("seen", seen + 0)


def lagging(env):
    policy, last = greedy(env, "walkers"), env.position

    def act(data):
        nonlocal last
        change, last = env.position - last, env.position
        return policy(data).set("change", change)

    return env, act


def assigning(env):
    policy, count = greedy(env, "walkers"), torch.zeros(3, 100, device=env.device)

    def act(data):
        count.data = count + 1
        count.data = count.clamp(max=1_000)
        return policy(data).set("count", count + 0)

    return env, act


def talking(env):
    policy = greedy(env, "walkers")
    return env, lambda data: policy(data).set_non_tensor("says", "hello")


def plain(env):
    return env, greedy(env, "walkers")


EAGER = {
    "Counts.calls changes in a step": lambda **own: plain(Counts(3, **own)),
    "waits for values from the device": lambda **own: plain(Looks(3, **own)),
    "Logs.log changes": lambda **own: plain(Logs(3, **own)),
    "Agent.calls changes": lambda **own: (env := Walk(3, **own), Agent(env).act),
    "locked TensorDict": lambda **own: plain(Locks(3, **own)),
    "a sparse or nested tensor": lambda **own: sparse(Walk(3, **own)),
    "is a view": lambda **own: plain(Views(3, **own)),
    "differ from step to step": lambda **own: drifting(Walk(3, **own)),
    "Gambles.luck changes": lambda **own: plain(Gambles(3, **own)),
    "random changes in a step": lambda **own: exploring(Walk(3, **own)),
    "their numbers differ": lambda **own: remembering(Walk(3, **own)),
    "or their numbers": lambda **own: spying(Walk(3, **own)),
    "numbers differ from": lambda **own: lagging(Walk(3, **own)),
    "numbers differ from step": lambda **own: assigning(Walk(3, **own)),
    "the host's data": lambda **own: uploading(Walk(3, **own)),
    "own transforms": lambda **own: plain(TransformedEnv(Walk(3, **own), torchrl.envs.RewardSum())),
}


def what_cannot_be_captured_says_why_and_runs_eagerly(reason, device):
    def case():
        return EAGER[reason](seed=1, max_steps=5, device=device)

    with pytest.warns(UserWarning, match=reason) as caught:
        both = list(collectors(case, "auto"))
        for _ in range(3):
            assert_next_alike(*both)
    assert sum("CUDA graph" in str(x.message) for x in caught) == 1
    with pytest.raises(InputError, match=reason):
        next(collectors(case)).rollout()
