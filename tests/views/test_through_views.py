"""What must pass through a view: a policy's memory, revived rows, skipped steps and changes."""

import pytest
import torch
import torchrl.envs
from support import run, same
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl.modules import GRUModule

from marl_envs import (
    AgentsAsBatch,
    FlatBatch,
    InGroup,
    InputError,
    PaddedAgents,
    SerialEnv,
    TransformedEnv,
)
from marl_envs.testing import CountingEnv
from marl_envs.transforms import (
    AgentId,
    FrameStack,
    InitTracker,
    RecurrentState,
    RewardSum,
    StepCounter,
)


def mortal():
    return CountingEnv([4, 7], 3, lifetimes=[2, 3, 9], respawn=True)


def recurrent(reads="observation", size=1):
    torch.manual_seed(0)
    greedy = TensorDictModule(lambda scores: scores.argmax(-1), ["scores"], ["action"])
    return TensorDictSequential(GRUModule(size, 2, in_key=reads, out_key="scores"), greedy)


@pytest.mark.parametrize("outer", [[], [torchrl.envs.StepCounter]])
@torch.no_grad()
def test_a_memory_that_is_kept_inside_padded_agents_is_carried(outer):
    policy, found = InGroup("agents", recurrent()), []
    for view in PaddedAgents, lambda env: env:
        env = view(TransformedEnv(mortal(), [InitTracker(), RecurrentState(policy)]))
        env = TransformedEnv(env, [x() for x in outer])
        data = env.rollout(15, policy, break_when_any_done=False)
        found.append(data["agents"].select("recurrent_state", "scores"))
    assert same(*found) and found[0]["recurrent_state"].any()


@torch.no_grad()
def test_a_memory_for_each_agent_cannot_be_kept_at_the_root_inside_agents_as_batch():
    policy, ids = recurrent("agent_id", 3), AgentId(one_hot=True)
    env = AgentsAsBatch(TransformedEnv(mortal(), [ids, InitTracker(), RecurrentState(policy)]))
    with pytest.raises(InputError, match="outside the view"):
        env.rollout(3, policy)
    env = AgentsAsBatch(TransformedEnv(mortal(), AgentId(one_hot=True)))
    data = TransformedEnv(env, [InitTracker(), RecurrentState(policy)]).rollout(2, policy)
    assert data["recurrent_state"][:, :, 1].all()


@pytest.mark.parametrize(
    "between", [lambda make: make(), lambda make: FlatBatch(make()), lambda x: SerialEnv(2, x)]
)
@pytest.mark.parametrize("torchrls", [False, True])
def test_a_reset_of_the_living_starts_the_transforms_of_the_revived_too(between, torchrls):
    def build():
        inner = between(lambda: AgentsAsBatch(CountingEnv([9, 9], 3, lifetimes=[2, 9, 9])))
        doubled = torchrl.envs.ObservationNorm(0.0, 2.0, ["observation"])
        return TransformedEnv(inner, [FrameStack(2), *[doubled] * torchrls, StepCounter()])

    env, fresh = build(), build()
    living = run(env, 3)[-1][1]["alive"]
    assert not living.all()
    first = env.reset({"_reset": living})
    assert same(first, fresh.reset())
    assert same(run(env, 1, first)[0][0]["next"], run(fresh, 1)[0][0]["next"])


@pytest.mark.parametrize("view", [FlatBatch, PaddedAgents, AgentsAsBatch])
def test_a_skipped_step_is_not_counted_outside_a_view(view):
    skip = torchrl.envs.ConditionalSkip(lambda data: data["agents", "action"][..., 0] == 1)
    env = TransformedEnv(view(TransformedEnv(CountingEnv([[9, 9, 9]], 2), skip)), StepCounter())
    data = env.reset()
    for by_row in [0, 0, 1], [0, 1, 1], [0, 0, 1]:
        action = (
            torch.tensor(by_row)
            .repeat_interleave(2)
            .view(env.full_action_spec[env.action_key].shape)
        )
        _, data = env.step_and_maybe_reset(data.set(env.action_key, action))
    assert data["step_count"].view(3, -1).unique(dim=1).flatten().tolist() == [3, 2, 0]


@pytest.mark.parametrize("wrap", [FlatBatch, lambda env: TransformedEnv(env, StepCounter())])
def test_a_transform_that_is_added_inside_a_wrapper_is_not_half_applied(wrap):
    inner = TransformedEnv(CountingEnv([9], 2))
    env = wrap(inner)
    env.reset()
    inner.append_transform(torchrl.envs.RewardScaling(0, 3, [("agents", "reward")]))
    assert env.rollout(1)["next", "agents", "reward"].unique().tolist() == [3]
    inner.append_transform(RewardSum())
    with pytest.warns(UserWarning, match="episode_reward"):
        env.reset()
    inner.append_transform(FrameStack(2))
    with pytest.raises(InputError, match="wrap it anew"):
        env.reset()
    assert wrap(inner).rollout(2)["agents", "observation"].shape == (1, 2, 2, 2)
