import sys

import gymnasium
import numpy as np
import pytest
import torch
from support.by_hand import assert_rows_match, mask
from support.isaac_stand_in import ByMask, Direct, Joined, ManagerBased, MultiAgent, Warp, several
from torchrl.envs.utils import check_env_specs

from marl_envs import InputError, check_env, from_gymnasium, from_isaaclab

ONE_GROUP = {"all": ["cart", "arm_1", "arm_0"]}
kinds = pytest.mark.parametrize("kind", [Direct, ManagerBased])


class Alone:
    """The stand-in's task for one row, with no reset of its own."""

    def __init__(self, length):
        self.length, self.episode = length, 0

    def reset(self, seed=None):
        self.steps, self.episode, self.total = 0, self.episode + 1, np.float32(0)
        return self._observe(), {}

    def step(self, action):
        self.steps, self.total = self.steps + 1, self.total + np.clip(action[1], -0.5, 0.5)
        return self._observe(), self.total, self.steps >= self.length, self.steps >= 4, {}

    def _observe(self):
        return {"policy": [self.steps, self.episode, self.total], "critic": [self.steps]}


@kinds
@pytest.mark.parametrize(("option", "argument"), [(True, False), (False, True), (None, True)])
@pytest.mark.parametrize("apart", [False, True])
def test_last_observations_are_true_and_no_row_is_reset_twice(kind, option, argument, apart):
    env = from_isaaclab(kind(final_obs=option), compute_final_obs=argument)
    singles = [Alone(length) for length in (2, 3, 5, 9)]
    assert_rows_match(env, singles, [None] * 4, 30, interrupt=True, apart=apart)
    assert env.rollout(5, break_when_any_done=False)["next", "observation_valid"].all()
    assert "_reset_idx" not in vars(env.simulator)
    check_env_specs(env)


@kinds
@pytest.mark.parametrize("option", [False, None])
def test_a_lost_last_observation_is_flagged_and_never_made_up(kind, option):
    data = from_isaaclab(kind(final_obs=option)).rollout(9, break_when_any_done=False)
    after = data["next"]
    assert torch.equal(after["observation_valid"], ~after["done"]) and after["done"].any()
    assert torch.equal(after["observation", "policy"].isnan().all(-1), after["done"][..., 0])
    assert data["observation_valid"].all()
    assert data["observation", "policy"][0, :, 0].tolist() == [0, 1] * 4 + [0]


@kinds
def test_one_mask_for_an_ended_row_and_a_running_one_while_another_ended_row_waits(kind):
    env = from_isaaclab(kind(lengths=(2, 2, 5, 5)), seed=6)
    env.rollout(2)
    first = env.reset({"_reset": mask(1, 0, 1, 0)})
    assert first["observation", "policy"][:, :2].tolist() == [[0, 2], [2, 1], [0, 2], [2, 1]]
    with pytest.raises(InputError, match="row 1, which has ended"):
        env.rand_step()
    first = env.reset({"_reset": mask(0, 1, 0, 0)})
    with pytest.raises(InputError, match="can't freeze row 3"):
        env.step(env.rand_action().set("_step", mask(1, 1, 1, 0)))
    assert env.simulator.physics[:, :2].tolist() == [[0, 2], [0, 2], [0, 2], [2, 1]]
    assert torch.equal(first["observation", "policy"], env.simulator.physics)
    assert env.simulator.seeds[0] == 6


class Remembers(Alone):
    def _observe(self):
        seen = super()._observe()
        self.frames = [*(self.frames[1:] if self.steps else [seen["policy"]] * 2), seen["policy"]]
        return {**seen, "past": self.frames, "late": self.frames[0]}


@pytest.mark.parametrize(("option", "argument"), [(True, False), (False, True)])
def test_histories_and_delays_move_once_a_step_whatever_is_reset(option, argument):
    env = from_isaaclab(ManagerBased(memory=True, final_obs=option), compute_final_obs=argument)
    assert_rows_match(env, [Remembers(x) for x in (2, 3, 5, 9)], [None] * 4, 30, interrupt=True)


def test_a_task_that_resets_by_mask_gives_last_observations_when_asked():
    env = from_isaaclab(ByMask(final_obs=False), compute_final_obs=True)
    assert_rows_match(env, [Alone(x) for x in (2, 3, 5, 9)], [None] * 4, 30, interrupt=True)


@pytest.mark.parametrize("build", [lambda: ByMask(final_obs=False), Warp])
def test_a_reset_that_goes_round_reset_idx_is_not_missed(build, monkeypatch):
    monkeypatch.setitem(sys.modules, "warp", Warp.module)
    env = from_isaaclab(build())
    data = env.rollout(7, break_when_any_done=False)
    after = data["next"]
    assert torch.equal(after["observation_valid"], ~after["done"])
    assert torch.equal(after["observation", "policy"].isnan().all(-1), after["done"][..., 0])
    assert data["observation", "policy"][0, :, 1].tolist() == [1, 1, 2, 2, 3, 3, 4]
    first = env.reset({"_reset": mask(0, 0, 1, 0)})["observation", "policy"]
    assert first[:, :2].tolist() == [[1, 4], [1, 3], [0, 3], [3, 2]]


@kinds
def test_a_reset_from_the_viewer_does_not_get_the_last_observations_of_an_earlier_step(kind):
    env = from_isaaclab(kind(lengths=(2, 9), limit=9))
    data = env.reset()
    for step in range(3):
        env.simulator.viewer_asks_for_reset = step == 2
        transition, data = env.step_and_maybe_reset(env.rand_action(data))
    assert transition["next", "observation", "policy"][:, :2].tolist() == [[1, 2], [3, 1]]
    assert data["observation", "policy"][:, :2].tolist() == [[0, 3], [0, 2]]


@pytest.mark.parametrize("option", [True, None])
@pytest.mark.parametrize("as_state", [False, True])
def test_agents_joined_into_one(option, as_state):
    inner = MultiAgent([[2] * 3, [9] * 3], [[9] * 3, [3] * 3], final_obs=option, state_space=3)
    env = from_isaaclab(Joined(inner, as_state), compute_final_obs=True)
    data, time, lengths = env.rollout(7, break_when_any_done=False), torch.arange(7), [[2], [3]]
    steps, episodes = time % torch.tensor(lengths), time // torch.tensor(lengths) + 1
    for part, count in (data, steps), (data["next"], steps + 1):
        seen = part["observation", "policy"]
        assert torch.equal(seen[..., :2].long(), torch.stack([count, episodes], -1))
        assert seen.shape[-1] == (3 if as_state else 7) and part["observation_valid"].all()
    first = env.reset({"_reset": mask(0, 1)})["observation", "policy"]
    assert first[:, :2].tolist() == [[1, 4], [0, 4]]


@pytest.mark.parametrize("option", [True, None])
@pytest.mark.parametrize("state_space", [-1, 3])
def test_agents_in_groups_with_every_kind_of_ending(option, state_space):
    env = from_isaaclab(several(final_obs=option, state_space=state_space), compute_final_obs=True)
    assert env.group_map == {"arm": ["arm_0", "arm_1"], "cart": ["cart"]}
    data = env.rollout(16, break_when_any_done=False)
    after, time = data["next"], torch.arange(16)
    lengths = torch.tensor([[2], [3], [4], [5]])
    steps, episodes = time % lengths + 1, time // lengths + 1
    for part, count in (data, steps - 1), (after, steps):
        seen = part["arm", "observation"]
        assert torch.equal(seen[:, :, 0, :2].long(), torch.stack([count, episodes], -1))
        assert torch.equal(seen[:, :, 1], seen[:, :, 0] * 2)
        assert torch.equal(part["state"][..., :3], seen[:, :, 0])
    assert torch.equal(after["done"][..., 0], steps == lengths)
    assert after["truncated"].any(1).flatten().tolist() == [False, True, True, False]
    assert after["arm", "reward"][3, :5, :, 0].T.tolist() == [
        [1, 0, 0, 0, 0],
        [100, 200, 300, 0, 0],
    ]
    assert after["arm", "terminated"][3, 1:5, 0].all()
    check_env_specs(env)


def test_unlike_agents_in_one_group_and_zeros_for_those_that_have_ended():
    simulator = several(state_space=0)
    simulator.action_spaces["cart"] = gymnasium.spaces.Box(-1, 1, (1,))
    env = from_isaaclab(simulator, group_map=ONE_GROUP)
    data = env.rollout(2, break_when_any_done=False)[:, 1]
    sent = env.simulator.actions
    assert torch.equal(sent["arm_1"], data["all"][:, 1]["action"]) and "state" not in data
    assert sent["arm_0"].any(1).tolist() == [True, True, True, False]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: from_isaaclab(gymnasium.make("CartPole-v1")), "got CartPoleEnv"),
        (lambda: from_isaaclab(gymnasium.Wrapper(Direct())), "env.unwrapped"),
        (lambda: from_isaaclab(Direct(), group_map={}), "one agent"),
        (lambda: from_isaaclab(several(), group_map=ONE_GROUP), "Categorical .* for 'cart'"),
        (lambda: from_isaaclab(Warp(), compute_final_obs=True), "Leave compute_final_obs out"),
        (lambda: from_gymnasium(Direct()), "from_isaaclab"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_check_env_passes_over_a_last_observation_that_is_marked_as_lost():
    env = from_isaaclab(Direct(final_obs=False))
    assert env.rollout(3)["next", "observation", "policy"].isnan().any()
    check_env(lambda: from_isaaclab(Direct(final_obs=False)))
