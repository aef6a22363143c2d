"""Users join the parts of an observation, so those have one order wherever they appear."""

import pytest
import torch
import torchrl.envs
from torchrl.data import Categorical, Composite, Unbounded

from marl_envs import AgentsAsBatch, Group, MultiAgentEnv, SerialEnv, TransformedEnv, transforms

NAMES = ["position", "velocity", "goal", "fuel", "age", "heading"]


class Parts(MultiAgentEnv):
    """Gives its parts in another order than it declares them."""

    def __init__(self):
        parts = Composite({name: Unbounded(1) for name in NAMES})
        super().__init__({"a": Group(2, parts, Categorical(2))}, 3, max_steps=2)

    def on_reset(self, mask):
        pass

    def on_step(self, actions):
        return {"a": {"reward": 0}}

    def observe(self):
        return {"a": {"observation": {name: NAMES.index(name) for name in sorted(NAMES)}}}


STACKS = {
    "alone": Parts,
    "under ours": lambda: TransformedEnv(Parts(), transforms.RewardSum()),
    "under TorchRL's": lambda: TransformedEnv(Parts(), torchrl.envs.StepCounter()),
    "as rows": lambda: AgentsAsBatch(Parts()),
    "in a batch": lambda: SerialEnv(2, Parts),
}


@pytest.mark.parametrize("make", STACKS.values(), ids=STACKS)
def test_entries_follow_the_specs(make):
    env = make()
    shown = [data := env.reset()]
    for _ in range(3):
        transition, data = env.step_and_maybe_reset(env.rand_action(data))
        shown += [transition["next"], data]
    env.send(env.rand_action(data))
    transition, data, *_ = env.recv()
    shown += [transition["next"], data, env.rand_step(data)["next"]]
    shown += [(steps := env.rollout(3, break_when_any_done=False)), steps["next"]]
    for data in shown:
        joined = torch.cat(list(data.get("a", data)["observation"].values()), -1)
        assert (joined == torch.arange(len(NAMES))).all()
