"""Deaths, respawns, turns and action masks, with values worked out by hand."""

import warnings

import pytest
import torch
import torchrl.envs
from support import BATCHES, counting, flat, run
from support.game_env import Game
from support.lives_env import Lives
from support.trips import Trips
from support.two_teams import TwoTeams
from tensordict.nn import TensorDictModule
from torchrl.collectors import Collector
from torchrl.data import Categorical, MultiCategorical, MultiOneHot, OneHot, Unbounded
from torchrl.objectives.value import GAE

from marl_envs import Group, InputError, MultiAgentEnv, ParallelEnv, TransformedEnv, split_lives
from marl_envs.testing import CountingEnv
from marl_envs.transforms import InitTracker, LifeId, RewardSum, StepCounter

SEEN = ("agents", "observation")
RESPAWNING = {"n_agents": 2, "lifetimes": [2, 6], "respawn": True}


def returns(lives):
    return lives["next", "reward"].sum((1, 2)).tolist()


@pytest.mark.parametrize("batch", [None, *BATCHES])
def test_a_respawning_agent_has_three_lives_in_one_episode(batch, closing):
    env = closing(TransformedEnv(counting(batch, [6], **RESPAWNING), [LifeId(), RewardSum()]))
    data = env.rollout(6, break_when_any_done=False)
    assert flat(data, "next", "done") == [False] * 5 + [True]
    assert (
        flat(data, "next", *SEEN)[::2]
        == flat(data, "next", "agents", "episode_reward")[::2]
        == [1, 2] * 3
    )
    assert flat(data, *SEEN)[::2] == [0, 1] * 3
    lives = split_lives(data)
    assert returns(lives) == [2, 2, 2, 6] and lives["agent"][:, 0].tolist() == [0, 0, 0, 1]
    assert len(lives["life_id"][lives["mask"]].unique()) == 4 and lives["ended"][:, 0].all()


def test_a_respawn_takes_no_second_trip():
    batch = Trips(2, lambda: CountingEnv(6, **RESPAWNING))
    pairs = run(TransformedEnv(batch, [InitTracker(), RewardSum()]), 6)
    assert batch.trips == ["reset"] + ["both"] * 6
    assert flat(pairs[1][1], "agents", "is_init") == [True, False] * 2


def test_life_ids_are_unique_over_workers_rows_and_groups(closing):
    groups = {("red",): (2, "instant"), ("blue",): (3, "late")}
    env = closing(ParallelEnv(2, lambda: TransformedEnv(Lives(groups, (3,)), LifeId())))
    data = env.rollout(30, break_when_any_done=False)
    lives = [split_lives(data, group) for group in ("red", "blue")]
    ids = torch.cat([x["life_id"][:, 0] for x in lives])
    assert len(ids.unique()) == len(ids) > 150
    assert all((x["life_id"] == x["life_id"][:, :1])[x["mask"]].all() for x in lives)
    assert all((x["observation"][:, 0, 0] == 0).all() for x in lives)
    assert (
        sum(x["mask"].sum() for x in lives)
        == data["red", "alive"].sum() + data["blue", "alive"].sum()
    )


def test_a_mask_on_a_team_resets_its_groups():
    env = Lives(
        {("army", "a"): (2, "mortal"), ("army", "b"): (1, "mortal"), ("c",): (1, "mortal")}, (2,)
    )
    env.reset()
    first = env.reset({("army", "_reset"): torch.tensor([False, True])})
    lives = [
        first[(*path, "observation")][..., 1].tolist()
        for path in (("army", "a"), ("army", "b"), ("c",))
    ]
    assert lives == [[[1, 1], [2, 2]], [[1], [2]], [[1], [1]]]


def test_teams_with_different_numbers_of_deaths():
    data = TwoTeams({"red": [1, 4], "blue": [4, 4, 4]}).rollout(9)
    assert [returns(split_lives(data, group)) for group in ("red", "blue")] == [[1, 4], [4, 4, 4]]
    with pytest.raises(InputError, match="Choose from: red, blue"):
        split_lives(data)


@pytest.mark.parametrize(
    "outer",
    [
        lambda make: torchrl.envs.TransformedEnv(make()),
        lambda make: torchrl.envs.SerialEnv(1, make),
    ],
)
def test_under_torchrls_wrappers_a_respawn_comes_one_masked_step_later(outer):
    env = outer(lambda: TransformedEnv(CountingEnv(9, **RESPAWNING), RewardSum()))
    data = env.rollout(6, break_when_any_done=False)
    assert flat(data, "agents", "alive")[::2] == [1, 1, 0, 1, 1, 0]
    assert flat(data, "next", "agents", "reward")[::2] == [1, 1, 0, 1, 1, 0]
    assert flat(data, "next", "agents", "episode_reward")[::2] == [1, 2, 0, 1, 2, 0]
    assert returns(split_lives(data)) == [2, 2, 6]


def test_our_transforms_notice_a_life_that_starts_within_a_step():
    inner = torchrl.envs.TransformedEnv(CountingEnv([9], **RESPAWNING))
    data = TransformedEnv(inner, [InitTracker(), RewardSum(), StepCounter()]).rollout(6)
    assert flat(data, "agents", "is_init")[::2] == [1, 0, 0, 1, 0, 0]
    for name in "episode_reward", "step_count":
        assert flat(data, "next", "agents", name)[::2] == [1, 2, 0, 1, 2, 0]


def test_a_manual_loop_spawns_in_maybe_reset():
    env = CountingEnv(9, **RESPAWNING)
    data, seen = env.reset(), []
    for _ in range(5):
        data = env.maybe_reset(env.step_mdp(env.rand_step(data)))
        seen.append(flat(data, *SEEN))
    assert seen == [[1, 1], [0, 2], [1, 3], [0, 4], [1, 5]]


def test_gae_crosses_neither_lives_nor_episodes_and_bootstraps_at_a_truncation():
    env = CountingEnv([9, 3], 3, lifetimes=[2, 9, 1], respawn=True, max_steps=5)
    collector = Collector(env, env.rand_action, frames_per_batch=30, total_frames=30)
    [data] = list(collector)
    value = TensorDictModule(torch.nn.Identity(), [SEEN], [("agents", "value")])
    gae = GAE(gamma=0.5, lmbda=1.0, value_network=value, time_dim=1)
    gae.set_keys(**{key: ("agents", key) for key in ("reward", "done", "terminated", "value")})
    targets = gae(data)["value_target"].squeeze(-1).transpose(1, 2).tolist()
    # V(s) = s, so a life that is cut at age a ends on 1 + a / 2, and one that terminates on 1.
    assert targets[0] == [
        [1.5, 1, 1.5, 1, 1.5] * 3,
        [2.09375, 2.1875, 2.375, 2.75, 3.5] * 3,
        [1] * 15,
    ]
    assert targets[1] == [[1.5, 1, 1] * 5, [1.75, 1.5, 1] * 5, [1] * 15]


def test_lives_that_the_batch_cuts_are_marked():
    lives = split_lives(CountingEnv([9], **RESPAWNING).rollout(3))
    assert lives["mask"].sum(1).tolist() == [2, 1, 3] and lives["ended"][:, 0].tolist() == [1, 0, 0]
    assert lives["next", "truncated"].squeeze(-1).tolist() == [[0, 0, 0], [1, 0, 0], [0, 0, 1]]


def test_data_that_may_run_across_rows_is_refused():
    data = CountingEnv([9, 9]).rollout(2)
    for wrong in data.reshape(-1), data[:, 0]:
        with pytest.raises(InputError, match="not named 'time'"):
            split_lives(wrong)


def test_a_shifted_reward_does_not_pay_the_dead():
    parts = [torchrl.envs.RewardScaling(1, 2, [("agents", "reward")]), RewardSum()]
    after = TransformedEnv(CountingEnv(4, 2, lifetimes=[2, 9]), parts).rollout(4)["next", "agents"]
    assert flat(after, "reward")[::2] == [3, 3, 0, 0] and flat(after[-1], "episode_reward") == [
        6,
        12,
    ]


def test_frozen_steps_belong_to_no_life():
    data = CountingEnv([2, 5], 2).rollout(9, break_when_all_done=True)
    assert returns(split_lives(data)) == [2, 2, 5, 5]


def test_players_move_in_turns_and_waiting_actions_change_nothing():
    data = Game([3, 4]).rollout(
        5,
        lambda td: td.set(("players", "action"), td["players", "acting"][..., 0] * 100 - 99),
        break_when_any_done=False,
    )
    assert data["players", "acting"][:, :, 1, 0].tolist() == [[0, 1, 0, 0, 1], [0, 1, 0, 1, 0]]
    assert data["next", "players", "observation"][:, :, 0, 0].tolist() == [
        [1, 2, 3, 1, 2],
        [1, 2, 3, 4, 1],
    ]


def test_each_reward_goes_to_the_move_that_earned_it():
    moves = split_lives(Game([3]).rollout(7, break_when_any_done=False))
    assert moves["agent"][:, 0].tolist() == [0, 0, 1, 1]
    for move, mask, rewards in zip(moves, moves["mask"], ([0, 1], [0, 1], [-1], [-1]), strict=True):
        assert flat(move[mask], "next", "reward") == rewards
        assert flat(move[mask], "next", "terminated") == [False] * (len(rewards) - 1) + [True]
    assert moves[0, 0]["next", "observation"] == moves[0, 1]["observation"]


class Choices(MultiAgentEnv):
    def __init__(self, action, masks, rows=500):
        named = list(masks) if isinstance(masks, dict) else True
        super().__init__({"red": Group(2, Unbounded(1), action, action_mask=named)}, rows)
        self.masks = masks

    def on_reset(self, mask):
        pass

    def on_step(self, actions):
        return {"red": {"reward": 0}}

    def observe(self):
        def first_agent_only(mask):
            return torch.tensor([mask, [0] * len(mask)]).bool().expand(*self.batch_size, 2, -1)

        own = self.masks
        masks = (
            {k: first_agent_only(x) for k, x in own.items()}
            if isinstance(own, dict)
            else first_agent_only(own)
        )
        return {"red": {"observation": 0, "action_mask": masks}}


def test_a_mask_on_one_part_of_an_action_holds_through_workers_and_transforms(closing):
    action = {"move": Categorical(4), "say": Categorical(3), "push": Unbounded(2)}
    workers = ParallelEnv(2, lambda: Choices(action, {"move": [0, 1, 0, 1]}))
    env = closing(TransformedEnv(workers, [InitTracker(), torchrl.envs.RewardSum()]))
    with warnings.catch_warnings(action="error"):
        drawn = env.rand_step(env.reset())["red", "action"]
    assert drawn["move"][..., 0].unique().tolist() == [1, 3]
    assert drawn["say"][..., 0].unique().tolist() == [0, 1, 2]
    assert drawn["move"][..., 1].unique().tolist() == [0]


@pytest.mark.parametrize(
    ("spec", "mask", "legal"),
    [
        (Categorical(3, (1,)), [1, 0, 1], [[0], [2]]),
        (OneHot(3), [0, 1, 1], [[0, 0, 1], [0, 1, 0]]),
        (MultiCategorical([2, 3]), [0, 1, 1, 0, 1], [[1, 0], [1, 2]]),
        (MultiOneHot([2, 2]), [1, 0, 1, 1], [[1, 0, 0, 1], [1, 0, 1, 0]]),
    ],
)
def test_every_kind_of_discrete_action_can_be_masked(spec, mask, legal):
    env = Choices(spec, mask)
    assert env.rand_step(env.reset())["red", "action"][:, 0].long().unique(dim=0).tolist() == legal


def test_masks_stay_right_when_an_agent_dies():
    class Masked(Choices):
        def on_step(self, actions):
            return {"red": {"reward": 1, "terminated": self.steps[:, None] >= torch.tensor([5, 2])}}

    pairs = run(Masked(Categorical(3), [0, 0, 1], rows=1), 5)
    assert [flat(x, "red", "alive") for _, x in pairs] == [[1, 1], [1, 0], [1, 0], [1, 0], [1, 1]]
    assert [x["next", "done"].item() for x, _ in pairs] == [False] * 4 + [True]
