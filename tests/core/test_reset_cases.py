"""Partial resets, final observations and done aggregation, with values worked out by hand."""

import pytest
import torch
import torchrl.envs
from support import BATCHES, TwoAgentEnv, Walk, counting, flat, go_right, run, same
from support.two_teams import TwoTeams

from marl_envs import ContractError, SerialEnv, TransformedEnv, transforms
from marl_envs.testing import CountingEnv

every_batch = pytest.mark.parametrize("batch", [None, *BATCHES])
both_kinds = pytest.mark.parametrize("kind", [transforms, torchrl.envs], ids=["ours", "TorchRL's"])
SEEN = ("agents", "observation")


@every_batch
@both_kinds
def test_one_ending_leaves_the_other_rows_counters(batch, kind, closing):
    env = closing(
        TransformedEnv(counting(batch, [2, 3, 5]), [kind.StepCounter(), kind.RewardSum()])
    )
    transition, following = run(env, 6)[-1]
    for key in ("step_count",), ("agents", "episode_reward"):
        assert flat(transition["next"], *key) == [2, 3, 1]
        assert flat(following, *key) == [0, 0, 1]


@every_batch
@pytest.mark.parametrize("scale", [1, 10])
def test_the_last_observation_is_kept_and_transformed(batch, scale, closing):
    env = counting(batch, [2, 3])
    if scale != 1:
        env = TransformedEnv(env, torchrl.envs.ObservationNorm(0, scale, in_keys=[SEEN]))
    transition, following = run(closing(env), 2)[-1]
    assert flat(following, *SEEN) == [0, 2 * scale]
    assert flat(transition["next"], *SEEN) == [2 * scale, 2 * scale]
    assert flat(transition["next"], "done") == [True, False]


def test_three_episodes_take_nine_calls():
    env = TransformedEnv(CountingEnv(3), [transforms.StepCounter(), transforms.RewardSum()])
    ends = [x["next"] for x, _ in run(env, 9) if x["next", "done"]]
    assert [(x["step_count"].item(), x["agents", "episode_reward"].item()) for x in ends] == [
        (3, 3)
    ] * 3


@pytest.mark.parametrize(
    "limited",
    [
        lambda make: make(max_steps=3),
        lambda make: TransformedEnv(make(), transforms.StepCounter(3)),
        lambda make: TransformedEnv(make(), torchrl.envs.StepCounter(3)),
        lambda make: TransformedEnv(SerialEnv(2, make), transforms.StepCounter(3)),
    ],
)
def test_a_time_limit_truncates_every_live_agent(limited):
    env = limited(lambda **kwargs: TwoTeams({"red": [9, 9], "blue": [9, 1, 9]}, **kwargs))
    for episode_end in run(env, 6)[2::3]:
        after = episode_end[0]["next"].reshape(-1)[0]
        assert (after["truncated"], after["done"], after["terminated"]) == (True, True, False)
        assert flat(after, "red", "truncated") == flat(after, "red", "done") == [True, True]
        assert flat(after, "red", "terminated") == [False, False]
        assert flat(after, "blue", "truncated") == [True, False, True]
        assert flat(after, "blue", "terminated") == [False, True, False]


@pytest.mark.parametrize(
    ("settings", "length", "terminated", "root"),
    [
        ({}, 5, [True, True, True], "terminated"),
        ({"ends_when": "any"}, 2, [True, True, True], "terminated"),
        ({"max_steps": 4}, 4, [True, True, False], "truncated"),
    ],
)
def test_the_root_done_follows_from_the_agents(settings, length, terminated, root):
    episode = TwoTeams({"red": [2, 3, 5]}, **settings).rollout(20)
    assert len(episode) == length
    assert flat(episode[-1], "next", "red", "terminated") == terminated
    assert [x for x in ("terminated", "truncated") if episode[-1]["next", x]] == [root]


def test_dead_agents_earn_nothing_and_their_death_step_counts():
    episode = TwoTeams({"red": [2, 4, 4]}).rollout(20)
    assert episode["next", "red", "reward"].sum(0).flatten().tolist() == [2, 4, 4]
    assert episode["red", "alive"].sum() == 10


def test_a_cached_sensor_is_fresh_after_the_reset_and_final_before_it():
    env = SerialEnv(2, [lambda: TwoTeams({"red": [2]}), lambda: TwoTeams({"red": [5]})])
    transition, following = run(env, 2)[-1]
    assert flat(following, "state") == [0, 20]
    assert flat(transition, "next", "state") == [20, 20]


class SolvedStart(CountingEnv):
    def __init__(self, solved_draws):
        super().__init__([5, 5, 5])
        self.solved_draws, self.draws = torch.tensor(solved_draws), torch.zeros(3, dtype=torch.long)

    def on_reset(self, mask):
        super().on_reset(mask)
        self.draws += mask
        return {"terminated": self.draws <= self.solved_draws}


class PlainSolvedStart(TwoAgentEnv):
    def __init__(self, solved_draws):
        super().__init__()
        self.solved_draws = solved_draws

    def _reset(self, tensordict, **kwargs):
        data = super()._reset(tensordict)
        return data.set("done", torch.tensor([self.resets <= self.solved_draws]))


def test_a_start_that_is_solved_is_drawn_again_alone():
    ours = SolvedStart([0, 1, 0])
    assert flat(ours.reset(), "done") == [False] * 3
    assert ours.draws.tolist() == [1, 2, 1]
    plain = SerialEnv(3, PlainSolvedStart, [{"solved_draws": n} for n in (0, 1, 0)])
    assert flat(plain.reset(), "done") == [False] * 3
    assert plain.resets == [1, 2, 1]


def test_a_start_that_is_always_solved_is_a_named_error():
    with pytest.raises(ContractError, match="Row 1 was already done at the start of 100"):
        SolvedStart([0, 10**6, 0]).reset()
    with pytest.raises(ContractError, match="already done"):
        SerialEnv(1, lambda: PlainSolvedStart(10**6)).reset()


@every_batch
def test_rows_outside_the_mask_go_on_as_if_nothing_had_happened(batch, closing):
    def make():
        env = Walk((2, 3)) if batch is None else batch(2, lambda: Walk(3))
        env.set_seed(4)
        return closing(TransformedEnv(env, [transforms.InitTracker(), transforms.RewardSum()]))

    disturbed, calm = make(), make()
    data = [env.step_and_maybe_reset(go_right(env.reset()))[1] for env in (disturbed, calm)]
    mask = torch.tensor([[False, True, False], [False, False, False]])
    first = disturbed.reset({"_reset": mask})
    assert same(first[~mask], data[1].exclude(("walkers", "action"))[~mask])
    assert torch.equal(first["is_init"].squeeze(-1), mask | data[1]["is_init"].squeeze(-1))
    later = [
        env.rollout(12, go_right, auto_reset=False, tensordict=x, break_when_any_done=False)
        for env, x in ((disturbed, first), (calm, data[1]))
    ]
    assert same(later[0][~mask], later[1][~mask])
    assert not torch.equal(later[0][mask]["state"], later[1][mask]["state"])


def test_an_all_false_mask_calls_nothing():
    env = SerialEnv(2, TwoAgentEnv)
    data = run(env, 2)[-1][1]
    assert same(env.reset({"_reset": torch.zeros(2, dtype=torch.bool)}), data.exclude("action"))
    assert env.resets == [1, 1]


@every_batch
def test_returned_tensors_belong_to_the_caller(batch, closing):
    def make():
        parts = [transforms.InitTracker(), transforms.StepCounter(), transforms.RewardSum()]
        return closing(TransformedEnv(counting(batch, [2, 3], n_agents=2, lifetimes=[1, 9]), parts))

    env, data, kept = make(), None, []
    expected = run(make(), 7)
    data = env.reset()
    for want, want_following in expected:
        data = want.exclude("next").clone()
        transition, following = env.step_and_maybe_reset(data)
        assert same(transition, want) and same(following, want_following)
        tensors = [*transition["next"].values(True, True), *following.values(True, True)]
        assert len({x.data_ptr() for x in tensors}) == len(tensors)
        kept.append(following.exclude(("agents", "action")).apply(lambda x: x.fill_(1)))
        transition["next"].apply(lambda x: x.fill_(1))
    assert all((x == 1).all() for x in kept)
