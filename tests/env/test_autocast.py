"""A policy's precision is its own."""

import pytest
import torch
from torchrl.data import Categorical, Unbounded

from marl_envs import Collector, Group, MultiAgentEnv, Seats, SerialEnv, TransformedEnv
from marl_envs.testing import CountingEnv
from marl_envs.transforms import InitTracker


class Drift(MultiAgentEnv):
    """In bfloat16, its steps would be too small to move it."""

    def __init__(self):
        super().__init__({"agent": Group(1, Unbounded(2), Categorical(2))}, 3)
        self.x = torch.zeros(3, 1, 2)

    def on_reset(self, mask):
        self.x = torch.where(mask[:, None, None], torch.full((1, 2), 300.5) @ torch.eye(2), self.x)

    def on_step(self, actions):
        self.x = self.x @ torch.eye(2) + 0.25
        return {"agent": {"reward": 0}}

    def observe(self):
        return {"agent": self.x}


@pytest.mark.parametrize("make", [Drift, lambda: SerialEnv(1, Drift)])
@pytest.mark.parametrize("collects", [False, True])
def test_autocast_reaches_the_policy_and_not_the_env(make, collects):
    env = make()

    def policy(data):
        data["agent", "scores"] = data["agent", "observation"] @ torch.eye(2)
        return env.rand_action(data)

    with torch.autocast("cpu"):
        data = (
            Collector(env, policy, frames_per_batch=12).next()
            if collects
            else env.rollout(4, policy)
        )
    seen = data["next", "agent", "observation"].reshape(3, 4, 2)
    assert seen[0, :, 0].tolist() == [300.75, 301, 301.25, 301.5]
    assert data["agent", "scores"].dtype == torch.bfloat16


def test_seats_warn_where_only_the_dtype_keeps_outputs_apart():
    env = TransformedEnv(CountingEnv([3], 2), InitTracker())

    def scoring(dtype):
        def policy(data):
            data["agents", "action"] = torch.zeros(1, 2, dtype=torch.long)
            return data.set(("agents", "score"), torch.ones(1, 2, dtype=dtype))

        return policy

    policies = {"old": scoring(torch.bfloat16), "new": scoring(torch.float32)}
    with pytest.warns(UserWarning, match="its values are in 'score_new'"):
        data = Seats(env, policies, {"agents_0": "old", "agents_1": "new"})(env.reset())
    assert data["agents", "score_new"].tolist() == [[0, 1]]
