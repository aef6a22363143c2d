"""Layers outside a view still know the team's reward, and who is dead."""

from functools import partial

import pytest
import torch
import torchrl.envs
from support import same
from support.ages_env import Ages
from support.team_env import Team
from torchrl.envs import FrameSkipTransform

from marl_envs import (
    AgentsAsBatch,
    FlatBatch,
    InputError,
    PaddedAgents,
    ParallelEnv,
    ResetOptions,
    SerialEnv,
    TransformedEnv,
)
from marl_envs import transforms as t

LENGTHS = (3, 6, 7)


def view(lengths=LENGTHS):
    return AgentsAsBatch(Team(lengths))


VIEWS = {
    "alone": view,
    "batched": lambda: SerialEnv(3, [partial(view, length) for length in LENGTHS]),
    "flat": lambda: FlatBatch(view()),
    "under TorchRL's transform": lambda: TransformedEnv(view(), torchrl.envs.StepCounter()),
}
each_view = pytest.mark.parametrize("make", VIEWS.values(), ids=VIEWS)


def played(env, steps=12):
    def policy(data):
        number[0] += 1
        spec = env.full_action_spec
        return data.set(env.action_key, spec[env.action_key].zero() + 1 + number[0] % 2)

    number = [0]
    return env.rollout(steps, policy, break_when_any_done=False)


@each_view
def test_a_frame_skip_adds_up_the_teams_reward(make):
    data = played(TransformedEnv(make(), FrameSkipTransform(2))).reshape(3, 3, 12)
    for row, length in enumerate(LENGTHS):
        sums = [100 * sum(range(at, min(at + 2, length + 1))) for at in range(1, length + 1, 2)]
        assert data["next", "team_reward"][row, 0].flatten().tolist() == (sums * 12)[:12]
        assert data["team_reward"][row, 0].flatten().tolist() == ([0, *sums[:-1]] * 12)[:12]


@each_view
def test_a_frozen_simulation_gets_no_team_reward(make):
    env = make()
    data = env.step_and_maybe_reset(env.rand_action(env.reset()))[1]
    data["_step"] = torch.arange(9).view(env.batch_size) >= 3
    after = env.step(env.rand_action(data))["next"]
    assert after["team_reward"].flatten().tolist() == [0] * 3 + [200] * 6


@each_view
def test_the_dead_teach_a_normaliser_nothing_and_have_no_actions(make):
    inner, outer = t.NormalizeObservation(), t.NormalizeObservation()
    inside = played(TransformedEnv(Team(LENGTHS), [inner, t.PreviousAction()]))
    outside = played(TransformedEnv(make(), [outer, t.PreviousAction()]))
    for name, value in inner.statistics["red/observation"].items():
        assert torch.allclose(value, outer.statistics["observation"][name]), name
    expected = inside["next", "red", "previous_action"].transpose(1, 2)
    assert torch.equal(outside["next", "previous_action"].view(3, 3, 12), expected)


@each_view
def test_the_teams_reward_is_normalised_too(make):
    inside = played(TransformedEnv(Team(LENGTHS), t.NormalizeReward(clip=None)))["next", "reward"]
    outside = played(TransformedEnv(make(), t.NormalizeReward(clip=None)))["next", "team_reward"]
    assert torch.allclose(outside.view(3, 3, 12, 1)[:, 0], inside)


@each_view
def test_ids_that_tell_nobody_apart_get_a_warning(make):
    with pytest.warns(UserWarning, match="inside the view"):
        TransformedEnv(make(), t.AgentId()).reset()


@pytest.mark.parametrize("between", [[], [torchrl.envs.StepCounter]])
def test_padding_pays_the_dead_only_of_the_groups_that_ask_for_it(between):
    def padded():
        return TransformedEnv(PaddedAgents(Team([4], blue=True)), [x() for x in between])

    after = played(AgentsAsBatch(padded()), 4)["next"][0]
    assert after["terminated"][..., 0].int().argmax(1).tolist() == [3, 3, 3, 0, 1]
    assert after["dead"].any(1).flatten().tolist() == [True, True, False, False, False]
    shared = played(TransformedEnv(padded(), t.TeamReward()), 4)["next", "agents", "reward"]
    assert shared[0, 2, :, 0].tolist() == [31, 31, 31, 0, 0]


def test_all_rows_of_a_simulation_see_a_spawn_through_torchrls_transforms():
    def scaled(env):
        return TransformedEnv(env, [torchrl.envs.ObservationNorm(0.0, 2.0, ["state"])])

    inside, outside = played(AgentsAsBatch(scaled(Ages()))), played(scaled(AgentsAsBatch(Ages())))
    assert same(inside, outside)
    assert outside["state"][0, :, 2].tolist() == [[0, 4]] * 2


class Failing(Team):
    def on_step(self, actions):
        assert (self.steps < 2).all()
        return super().on_step(actions)


def test_a_fault_ends_every_life_and_pays_nothing():
    options = {"on_failure": "restart", "mp_start_method": "fork"}
    with ParallelEnv(2, [view, lambda: AgentsAsBatch(Failing())], **options) as batch:
        env = TransformedEnv(batch, torchrl.envs.RewardScaling(1.0, 1.0))
        data = env.step_and_maybe_reset(env.rand_action(env.reset()))[1]
        after = env.step_and_maybe_reset(env.rand_action(data))[0]["next"]
    assert after["faulted"][1].all() and after["alive"][0].all() and after["reward"][0].all()
    assert not any(after[key][1].any() for key in ("alive", "reward", "team_reward"))


def test_reset_options_outside_the_view_are_refused_with_the_way_out():
    with pytest.raises(InputError, match="inside AgentsAsBatch"):
        ResetOptions(view(), {"length": 3})


class Delayed(torchrl.envs.Transform):
    """Shows each observation a step late. Outside the mask, its reset gives the wrong one."""

    def _step(self, tensordict, next_tensordict):
        shown, self.last = self.last, next_tensordict["observation"]
        return next_tensordict.set("observation", shown)

    def _reset(self, tensordict, tensordict_reset):
        self.last = tensordict_reset["observation"]
        return tensordict_reset


def test_a_spawn_renews_nothing_that_is_another_agents_own():
    data = played(TransformedEnv(AgentsAsBatch(Ages()), Delayed()), 7)
    assert data["observation"][0, 1].flatten().tolist() == [0, 0, 1, 2, 3, 4, 5]
