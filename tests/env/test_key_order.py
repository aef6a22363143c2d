"""Users join the parts of an observation, so those have one order wherever they appear."""

import pytest
import torch
import torchrl.collectors
import torchrl.envs
from torchrl.data import Categorical, Composite, Unbounded

from marl_envs import (
    AgentsAsBatch,
    Collector,
    Group,
    MultiAgentEnv,
    PaddedAgents,
    SerialEnv,
    TransformedEnv,
    collect_episodes,
    iter_episodes,
    transforms,
)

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
    "under one that reads them": lambda: TransformedEnv(Parts(), torchrl.envs.DoubleToFloat()),
    "stacked": lambda: TransformedEnv(Parts(), transforms.FrameStack(1)),
    "padded": lambda: AgentsAsBatch(PaddedAgents(Parts())),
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
    assert all(map(is_in_order, shown))


def joined(parts):
    return torch.cat(list(parts.values()), -1)


def is_in_order(data):
    return (joined(data.get("a", data)["observation"]) == torch.arange(len(NAMES))).all()


@pytest.mark.parametrize("make", STACKS.values(), ids=STACKS)
def test_collected_entries_follow_the_specs(make):
    def first_batch(kind):
        return next(iter(kind(make(), frames_per_batch=24)))

    batches = [first_batch(Collector), first_batch(torchrl.collectors.Collector)]
    if "a" in make().group_map:  # Rows that are agents have no whole episodes.
        batches += [collect_episodes(make(), episodes=12), next(iter_episodes(make(), episodes=12))]
    for batch in batches:
        assert is_in_order(batch) and is_in_order(batch["next"])


class TwoLevels(Parts):
    def __init__(self):
        parts = Composite(own=Composite(position=Unbounded(1)), goal=Unbounded(1))
        MultiAgentEnv.__init__(self, {"a": Group(2, parts, Categorical(2))}, 3, max_steps=2)

    def observe(self):
        return {"a": {"observation": {"goal": 1, "own": {"position": 0}}}}


def test_a_dict_keeps_its_place_before_a_tensor():
    batches = [TwoLevels().rollout(3, break_when_any_done=x) for x in (False, True)]
    batches += [next(iter(Collector(TwoLevels(), frames_per_batch=9)))]
    for batch in batches:
        for data in batch, batch["next"]:
            assert list(data["a", "observation"].keys()) == ["own", "goal"]


class Joins(transforms.AgentTransform):
    def on_reset(self, agents):
        return {"joined": joined(agents["observation"])}

    def on_step(self, agents, last):
        return self.on_reset(agents)


class TorchRLJoins(torchrl.envs.Transform):
    def __init__(self):
        super().__init__()
        self.seen = []

    def _call(self, data):
        self.seen.append(tuple(data.get("a", data)["observation"].keys()))
        return data

    def _reset(self, given, first):
        return self._call(first)


@pytest.mark.parametrize("make", STACKS.values(), ids=STACKS)
def test_a_transform_is_shown_one_order_in_resets_and_steps(make):
    steps = TransformedEnv(make(), Joins()).rollout(5, break_when_any_done=False)
    for data in steps, steps["next"]:
        assert (data.get("a", data)["joined"] == torch.arange(len(NAMES))).all()
    TransformedEnv(make(), theirs := TorchRLJoins()).rollout(5, break_when_any_done=False)
    assert len(theirs.seen) > 5 and len(set(theirs.seen)) == 1
