"""Rewards after death, vector rewards, and the root's reward and info."""

from functools import partial

import pytest
import torch
import torchrl.envs
from support import step
from support.host_gpu import host_gpu
from support.small_kernel import small
from support.team_env import Team, TeamKernel, by_hand, lives_by_hand
from torchrl.data import Bounded, Categorical, Unbounded

from marl_envs import (
    AgentsAsBatch,
    ContractError,
    FlatBatch,
    Group,
    InputError,
    PaddedAgents,
    ParallelEnv,
    SerialEnv,
    TransformedEnv,
    check_env,
    split_lives,
)
from marl_envs.testing import compile_for_cuda
from marl_envs.transforms import AgentTransform, NormalizeReward, RewardSum, TeamReward

LENGTHS = (3, 6, 7)
Full = partial(Team, blue=True, respawn=True, objectives=2)
EACH = [partial(Full, length) for length in LENGTHS]


def on_host_gpu():
    with host_gpu():
        return TeamKernel()


def in_torchrl(*transforms):
    return torchrl.envs.TransformedEnv(Full(), torchrl.envs.Compose(*transforms))


def times_one():
    return torchrl.envs.RewardScaling(0.0, 1.0, [("red", "reward"), ("blue", "reward"), "reward"])


STACKS = {
    "tensors": Full,
    "compiled": TeamKernel,
    "debug": partial(TeamKernel, debug=True),
    "cuda": on_host_gpu,
    "serial": lambda: SerialEnv(3, EACH),
    "workers": lambda: TransformedEnv(ParallelEnv(3, EACH, mp_start_method="fork"), times_one()),
    "flat": lambda: FlatBatch(SerialEnv(1, partial(TeamKernel, debug=True))),
    "TorchRL's transform": lambda: TransformedEnv(Full(), times_one()),
    "over TorchRL's wrapper": lambda: TransformedEnv(in_torchrl(), times_one()),
}


def played(env, steps=21):
    return env.rollout(steps, break_when_any_done=False)


@pytest.mark.parametrize("make", STACKS.values(), ids=STACKS)
def test_every_step_pays_what_the_rules_say(make, closing):
    env = closing(make())
    data, clocks = env.reset(), [0, 0, 0]
    for number in range(24):
        frozen = number % 3 if number % 4 == 3 else None
        data["_step"] = torch.arange(3) != (-1 if frozen is None else frozen)
        transition, data = step(env, data)
        for row, length in enumerate(LENGTHS):
            after, clocks[row] = transition["next"][row], clocks[row] + (row != frozen)
            for key, value in by_hand(clocks[row], length, 2).items():
                if row == frozen and key[-1] == "reward":
                    assert not after[key].any()
                else:
                    assert after[key].tolist() == value, (number, row, key)
            clocks[row] %= length
            assert data["info", "score"][row] == clocks[row] and not data["info", "won"][row]
    assert "reward" not in data


def test_the_default_pays_the_dead_nothing_and_the_root_all():
    after = played(Team([3], pays_dead=False), 3)["next"]
    assert after["red", "reward"].sum(1).flatten().tolist() == [10, 11 + 21, 12 + 22 + 32]
    assert after["reward"].flatten().tolist() == [100, 200, 300]


def test_the_kernel_compiles_for_cuda_and_both_kinds_pass_the_checks():
    assert ".entry" in compile_for_cuda(TeamKernel(debug=True))
    for make in Full, TeamKernel:
        assert "dead agents" in check_env(make).passed


def test_sums_go_on_after_a_death_and_keep_objectives_apart():
    after = played(TransformedEnv(Full([6]), RewardSum(per="episode")), 12)["next"][0, -1]
    assert after["red", "episode_reward"].tolist() == [[210], [216], [222]]
    assert after["blue", "episode_reward"].tolist() == [[1, -1], [5, -3]]
    assert after["episode_reward"].tolist() == [2100, 2106]


@pytest.mark.parametrize("wrap", [TransformedEnv, torchrl.envs.TransformedEnv])
def test_team_reward_shares_with_the_dead_only_where_they_are_paid(wrap):
    after = wrap(Team([6], blue=True), TeamReward()).rollout(3)["next"][0]
    assert after["red", "reward"].squeeze(-1).tolist() == [[11] * 3, [21] * 3, [31] * 3]
    assert after["blue", "reward"].tolist() == [[[1.5, -1]] * 2, [[0, 0], [3, -2]], [[0, 0]] * 2]


def test_each_objective_and_the_root_are_normalised_by_their_own_returns():
    normalizer = NormalizeReward(gamma=0.0, clip=None)
    raw, scaled = (played(x)["next"] for x in (Full(), TransformedEnv(Full(), normalizer)))
    blue = raw["blue", "reward"].reshape(-1, 2)
    samples = {
        ("red", "reward"): raw["red", "reward"].reshape(-1, 1),
        ("blue", "reward"): blue[blue[:, 1] != 0],
        ("reward",): raw["reward"].reshape(-1, 2),
    }
    for key, own in samples.items():
        expected = raw[key][:, -1] / own.std(0, correction=0)
        torch.testing.assert_close(scaled[key][:, -1], expected)
    only_red = played(TransformedEnv(Full(), NormalizeReward(groups="red")))["next"]
    assert torch.equal(only_red["reward"], raw["reward"])


def test_a_users_transform_reshapes_the_rewards_of_the_dead():
    class Doubled(AgentTransform):
        def on_step(self, agents, last):
            return {"reward": 2 * agents["reward"] + 1}

    after = TransformedEnv(Team([6], blue=True), Doubled()).rollout(3)["next"][0, -1]
    assert after["red", "reward"].flatten().tolist() == [61, 63, 65]
    assert not after["blue", "reward"].any()


def test_a_frame_skip_and_a_renaming_lose_no_reward():
    skipping = TransformedEnv(Team([7]), torchrl.envs.FrameSkipTransform(3))
    after = skipping.rollout(9)["next"][0]
    assert after["red", "reward"][:, 0, 0].tolist() == [60, 150, 70]
    assert after["reward"].flatten().tolist() == [600, 1500, 700]
    keys = [("red", name) for name in ("reward", "alive", "done", "terminated", "truncated")]
    renaming = torchrl.envs.RenameTransform(keys, [("new", name) for _, name in keys])
    after = TransformedEnv(Team([3]), renaming).rollout(3)["next"][0]
    assert after["new", "reward"][:, 0, 0].tolist() == [10, 20, 30]


def test_padding_keeps_the_rewards_and_the_setting():
    scaling = torchrl.envs.RewardScaling(0.0, 2.0, [("agents", "reward")])
    after = TransformedEnv(PaddedAgents(Full([6])), scaling).rollout(3)["next"][0, -1]
    assert after["agents", "reward"].tolist() == [[60, 0], [62, 0], [64, 0], [0, 0], [0, 0]]
    assert after["reward"].tolist() == [300, 301] and after["info", "score"] == 3


@pytest.mark.parametrize("respawn", [False, True])
def test_agents_as_rows_stay_until_their_pay_ends(respawn):
    data = played(AgentsAsBatch(Team(respawn=respawn)))
    for row, length in enumerate(LENGTHS):
        for agent, lives in enumerate(lives_by_hand(length, respawn)):
            after, steps = data["next"][row, agent], [t % length + 1 for t in range(21)]
            assert after["reward"].flatten().tolist() == [10 * t + agent for t in steps]
            assert after["team_reward"].flatten().tolist() == [100 * t for t in steps]
            assert after["done"].flatten().tolist() == [t in [x[-1] for x in lives] for t in steps]
            dead = [agent < 2 and agent < t <= lives[0][-1] for t in steps]
            assert after["dead"].flatten().tolist() == dead
            assert after["info", "won"].flatten().tolist() == [t == length for t in steps]
            assert after["team_info", "score"].flatten().tolist() == steps
            assert torch.equal(after["info", "score"], -after["team_info", "score"])
    assert data["alive"].all() and data["action_mask"].any(-1).all()


def test_a_time_limit_truncates_the_dead_that_stay_and_waiting_rows_earn_nothing():
    env = AgentsAsBatch(Team([2, 9], max_steps=4))
    after = env.rollout(9, break_when_all_done=True, break_when_any_done=False)["next"]
    assert after["truncated"][1, :, -1].all() and not after["terminated"][1].any()
    assert after["team_reward"][0, 0].flatten().tolist() == [100, 200, 0, 0]


@pytest.mark.parametrize("respawn", [False, True])
def test_a_lifes_last_step_gets_what_was_paid_after_it(respawn):
    data = played(Team(respawn=respawn, objectives=2), 42)
    before = data.clone()
    lives = split_lives(data)
    expected = [
        [sum(10 * t + agent for t in steps), sum(100 * t + 1 for t in steps)]
        for length in LENGTHS
        for agent, own in enumerate(lives_by_hand(length, respawn))
        for steps in own * (42 // length)
    ]
    sums = lives["next", "reward"][..., 0].sum(1), lives["next", "team_reward"][..., 1].sum(1)
    assert torch.stack(sums, 1).tolist() == expected
    assert lives["mask"][0].sum() == 1 and lives["next", "reward"][0, 0] == 60
    assert torch.equal(lives["team_info", "score"], -lives["info", "score"])
    assert lives["next", "info", "won"].any() and (data == before).all()
    assert split_lives(data, rewards_after_death=False)["next", "reward"][0].sum() == 10


def test_pay_for_a_death_before_the_data_goes_to_no_other_life():
    lives = split_lives(played(Team([3]), 6)[:, 1:])
    assert lives["next", "reward"][lives["agent"][:, 0] == 0].sum((1, 2)).tolist() == [60]


def test_a_move_gets_the_pay_of_waiting_and_of_being_dead():
    moves = split_lives(played(Team([6], turns=True), 6))
    assert moves["next", "reward"].squeeze(-1).tolist() == [[210, 0], [205, 0], [126, 62]]
    assert moves["next", "team_reward"].squeeze(-1).tolist() == [[2100, 0], [2000, 0], [1200, 600]]


def test_a_batch_and_a_snapshot_must_agree_on_the_setting():
    with pytest.raises(InputError, match="rewards_after_death"):
        SerialEnv(2, [Team, partial(Team, pays_dead=False)])
    with pytest.raises(InputError, match="rewards_after_death"):
        Team(pays_dead=False).load_state_dict(Team().state_dict())
    assert "rewards after death" in repr(Team())


def test_declarations_are_checked():
    for spec in Unbounded((2, 2)), {"a": Unbounded(1)}, 1:
        with pytest.raises(InputError, match=r"'reward' needs one spec"):
            small(reward=spec, debug=True)
    for spec in Unbounded(()), Bounded(1, 2, (1,)), Categorical(2):
        assert small(reward=spec, debug=True).full_reward_spec["reward"] == Unbounded((3, 1))
    with pytest.raises(InputError, match="rename the group"):
        small(groups={"info": Group(1, Unbounded(1), Categorical(2))}, info=Unbounded(1))
    with pytest.raises(InputError, match=r"row\.reward would mean two things"):
        small(variables={"reward": 0.0}, reward=Unbounded(1), debug=True)
    assert "reward" in small(variables={"reward": 0.0, "info": 0}, debug=True).variables


def test_a_result_in_the_wrong_place_says_where_it_belongs():
    def changed(change):
        class Changed(Team):
            def on_step(self, actions):
                return change(super().on_step(actions))

        return Changed().rollout(1)

    with pytest.raises(ContractError, match=r"'info' is out of place\. Return it from observe"):
        changed(lambda result: {**result, "info": {"won": True}})
    with pytest.raises(ContractError, match="'reward' is missing"):
        changed(lambda result: {"red": result["red"]})

    def pays_the_root(row):
        row.reward[0] = 1

    with pytest.raises(AttributeError, match="given its spec as reward="):
        small(pays_the_root, debug=True).rollout(1)
