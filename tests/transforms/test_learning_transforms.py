"""Transforms of users' that count, in rows and agents that don't all step."""

import torch

from marl_envs import SerialEnv, TransformedEnv
from marl_envs import transforms as t
from marl_envs.testing import CountingEnv


class Visits(t.AgentTransform):
    def __init__(self, rows):
        super().__init__()
        self.by_age, self.calls = torch.zeros(4), torch.zeros(rows)
        self.declare_state(per_row=["calls"])

    def on_step(self, agents, last):
        self.by_age += agents["observation"][agents["_step"]].long().bincount(minlength=4)
        self.calls += 1
        return {}


def test_a_transform_can_tell_who_stepped_and_keeps_its_frozen_rows():
    visits = Visits(4)
    env = TransformedEnv(CountingEnv([9] * 4, 2, lifetimes=[1, 9]), visits)
    data = env.reset()
    for rows in [0, 1, 2, 3], [0, 2], [0]:
        data = env.step_mdp(env.step_rows(env.rand_action(data), rows))
    assert visits.by_age.tolist() == [0, 8, 2, 1] and visits.calls.tolist() == [3, 1, 2, 1]


def test_a_transform_can_tell_which_workers_were_received():
    visits = Visits((2, 1))
    env = TransformedEnv(SerialEnv(2, lambda: CountingEnv([9])), visits)
    data = env.reset()[:1]
    for _ in range(3):
        env.send(env.rand_action(data), workers=[0])
        data = env.recv()[1]
    assert visits.by_age.tolist() == [0, 1, 1, 1] and visits.calls.flatten().tolist() == [3, 0]
