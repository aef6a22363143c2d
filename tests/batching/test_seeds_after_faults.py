"""A restart keeps seeded starts, repeats no episode, and shows as one lost step everywhere."""

from functools import partial

import numpy as np
import pytest
import torch
from support import step
from support.faulty_envs import Armed, Count
from torchrl.data import Bounded, Unbounded
from torchrl.envs import FrameSkipTransform

from marl_envs import (
    Group,
    MultiAgentEnv,
    ParallelEnv,
    TransformedEnv,
    collect_episodes,
    evaluate,
    to_rsl_rl,
    to_sb3,
    to_skrl,
)

SEEN = ("agent", "observation")


class Lottery(MultiAgentEnv):
    """Each episode shows a random number of its own, and has a random length."""

    def __init__(self, rows):
        super().__init__({"agent": Group(1, Unbounded(1), Bounded(0, 1, (1,)))}, rows)
        self.number = torch.zeros(rows)

    def on_reset(self, mask):
        self.number = torch.where(mask, self.random.uniform(0, 1), self.number)

    def on_step(self, actions):
        return {"agent": {"reward": 1}, "terminated": self.steps > 1 + 3 * self.number}

    def observe(self):
        return {"agent": self.number[:, None, None]}


class Faulty(Armed, Lottery):
    pass


@pytest.fixture
def batch(closing):
    def make(rows=2, seed=0, factory=Faulty):
        env = ParallelEnv(2, partial(factory, rows), on_failure="restart", mp_start_method="fork")
        env.set_seed(seed)
        return closing(env)

    return make


def numbers(env, data, steps=12):
    """Those of the first worker's episodes."""
    found = set()
    for _ in range(steps):
        _, data = step(env, data)
        found.update(data[SEEN][0].flatten().tolist())
    return found


@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize("reset", [1, 2, 3])
def test_a_fault_in_a_reset_changes_no_seeded_start(batch, rows, reset):
    env = batch(rows)
    expected = collect_episodes(Lottery(3), episodes=12, seed=1)[SEEN][:, 0]
    env.arm(env.pid()[0], "raises", reset, "on_reset")
    assert torch.equal(collect_episodes(env, episodes=12, seed=1)[SEEN][:, 0], expected)
    assert env.restarts == [1, 0]


def test_a_restart_after_a_resume_plays_new_episodes(batch):
    env, resumed = batch(), batch()
    env.arm(env.pid()[0], "raises", 1)
    played = numbers(env, env.reset())
    resumed.load_state_dict(env.state_dict())
    resumed.arm(resumed.pid()[0], "raises", 1)
    assert played.isdisjoint(numbers(resumed, resumed.current_input()))


def test_after_a_restart_in_an_evaluation_training_follows_its_own_seed(batch):
    def trained(seed):
        torch.manual_seed(0)
        env = batch(seed=seed)
        env.arm(env.pid()[0], "raises", 2)
        evaluate(env, episodes=8, seed=7)
        return numbers(env, env.reset())

    assert trained(0).isdisjoint(trained(1))


@pytest.mark.parametrize("repeat", [1, 2, 3])
def test_a_fault_in_a_frame_skip_loses_the_whole_step_and_no_ending(batch, repeat):
    inner = batch([2, 9, 9], factory=Count)
    env = TransformedEnv(inner, FrameSkipTransform(3))
    data = env.reset()
    inner.arm(inner.pid()[0], "raises", repeat)
    transition, data = step(env, data)
    names = "faulted", "truncated", "terminated", ("agents", "reward"), ("agents", "observation")
    found = torch.stack([transition["next"][x].reshape(6).int() for x in names], 1).tolist()
    lost, ended, running = [1, 1, 0, 0, 0], [0, 0, 1, 2, 2], [0, 0, 0, 3, 3]
    assert found == [ended if repeat == 3 else lost, lost, lost, ended, running, running]
    after = step(env, data)[0]["next"]
    assert after["agents", "observation"].flatten().tolist() == [2, 3, 3, 2, 6, 6]
    assert not after["faulted"].any()


def test_trainers_are_shown_the_lost_step(batch):
    def armed():
        env = batch()
        env.arm(env.pid()[0], "raises", 1)
        return env

    lost = [True, True, False, False]
    skrl = to_skrl(armed())
    skrl.reset()
    infos = skrl.step({"agent_0": torch.zeros(4, 1)})[-1]
    assert infos["agent_0"]["faulted"].flatten().tolist() == lost
    assert to_rsl_rl(armed()).step(torch.zeros(4, 1))[-1]["faulted"].tolist() == lost
    sb3 = to_sb3(armed())
    sb3.reset()
    _, _, done, infos = sb3.step(np.zeros((4, 1), np.float32))
    assert done.tolist() == lost and not any("episode" in info for info in infos)
