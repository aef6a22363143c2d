"""`to_gymnasium`, and what the exports to single-agent trainers share."""

import gc
import warnings
from collections import defaultdict

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from gymnasium.wrappers import vector as wrappers
from support.exported import (
    LENGTHS,
    LIVES,
    SEED,
    Arena,
    Nested,
    assert_starts_of,
    choose,
    legal,
    native,
    played,
    transition,
)
from support.tree_env import TreeEnv
from torchrl.data import Categorical, Composite
from torchrl.envs import GymEnv, PendulumEnv

from marl_envs import (
    AgentsAsBatch,
    CallOrderError,
    FlatBatch,
    InputError,
    PaddedAgents,
    ParallelEnv,
    SerialEnv,
    TransformedEnv,
    from_gymnasium,
    from_pettingzoo,
    make,
    to_gymnasium,
    to_pettingzoo,
)
from marl_envs.testing import CountingEnv
from marl_envs.transforms import NormalizeReward, RewardSum, StepCounter

MODES = pytest.mark.parametrize("mode", [mode.name for mode in AutoresetMode])
pytestmark = pytest.mark.filterwarnings("ignore:In NEXT_STEP mode")


def collect(env, steps, seed=None, policy=choose):
    """The transitions by row, as a trainer that keeps to the env's mode would store them."""
    mode, found = env.metadata["autoreset_mode"].name, defaultdict(list)
    seen, infos = env.reset(seed=seed)
    ended = infos.get("absent", np.zeros(env.num_envs, bool))
    for _ in range(steps):
        actions = policy(seen)
        following, rewards, terminated, truncated, infos = env.step(actions)
        assert following in env.observation_space
        # In NEXT_STEP mode, the convention alone drops every step of an empty place.
        skipped = ended if mode == "NEXT_STEP" else infos.get("absent", ended & False)
        assert np.array_equal(skipped, infos.get("absent", skipped)) and not rewards[skipped].any()
        ended = terminated | truncated
        for row in np.flatnonzero(~skipped).tolist():
            last = infos["final_obs"][row] if mode == "SAME_STEP" and ended[row] else following[row]
            flags = terminated[row], truncated[row]
            found[row].append(transition(seen[row], actions[row], rewards[row], last, *flags))
        by_hand = mode == "DISABLED" and ended.any()
        seen = env.reset(options={"reset_mask": ended.copy()})[0] if by_hand else following
    return dict(found)


def test_a_limit_of_four_in_both_automatic_modes():
    same = to_gymnasium(CountingEnv([9], max_steps=4), AutoresetMode.SAME_STEP)
    following = to_gymnasium(CountingEnv([9], max_steps=4))
    assert isinstance(same, gymnasium.vector.VectorEnv)
    assert following.metadata["autoreset_mode"] is AutoresetMode.NEXT_STEP
    same.reset(), following.reset()
    steps = [same.step([0]) for _ in range(5)]
    assert [x[0].item() for x in steps] == [1, 2, 3, 0, 1]
    assert ["final_obs" in x[4] for x in steps] == [False, False, False, True, False]
    assert steps[3][4]["final_obs"][0] == 4 and steps[3][4]["_final_obs"].tolist() == [True]
    steps = [following.step([0]) for _ in range(5)]
    assert [x[0].item() for x in steps] == [1, 2, 3, 4, 0]
    assert [(x[1].item(), x[2].item(), x[3].item()) for x in steps[3:]] == [
        (1, False, True),
        (0, False, False),
    ]


@MODES
@pytest.mark.parametrize("kind", LIVES)
def test_transitions_equal_ours(mode, kind):
    found = collect(to_gymnasium(Arena(**LIVES[kind], seed=0), mode), 20, SEED)
    late = mode == "NEXT_STEP" and kind == "respawns"
    assert_starts_of(found, native(Arena(**LIVES[kind]), 20, late=late))


def test_a_delayed_respawn_is_announced_and_a_late_joiner_is_not_delayed():
    with pytest.warns(UserWarning, match="sits out one step") as caught:
        collect(to_gymnasium(Arena(**LIVES["respawns"])), 6)
    assert len(caught) == 1
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        collect(to_gymnasium(Arena(**LIVES["late"])), 6)


@MODES
def test_a_simulation_goes_on_while_nobody_is_alive(mode):
    settings = {"lengths": [4, 5], "lifetimes": [1, 1], "joins_at": 3}
    found = collect(to_gymnasium(Arena(**settings), mode), 20)
    assert_starts_of(found, native(Arena(**settings), 20))


@MODES
def test_agents_that_join_within_a_step_are_not_reset_again(mode):
    env = from_pettingzoo(to_pettingzoo(Arena(5, **LIVES["late"])))
    found = collect(to_gymnasium(env, mode), 20, SEED)
    assert_starts_of(found, native(Arena(5, **LIVES["late"]), 20))


def test_workers_transforms_and_views(closing):
    def arena(lengths=LENGTHS):
        return TransformedEnv(Arena(lengths, **LIVES["deaths"]), [StepCounter(4), RewardSum()])

    shares = [{"lengths": LENGTHS[:2]}, {"lengths": LENGTHS[2:]}]
    workers, expected = closing(ParallelEnv(2, arena, shares)), native(arena(), 20)
    for mode in AutoresetMode:
        assert_starts_of(collect(to_gymnasium(workers, mode), 20, SEED), expected)
    env = to_gymnasium(FlatBatch(AgentsAsBatch(workers)))
    assert_starts_of(collect(env, 20, SEED), expected)
    assert env.render_mode == "rgb_array"
    assert [picture[0, 0, 0] for picture in env.render()] == np.repeat(LENGTHS, 3).tolist()
    env.close()
    assert env.closed and workers.is_closed


def test_transforms_over_agents_as_rows():
    def arena():
        return Arena(**LIVES["deaths"])

    env = to_gymnasium(TransformedEnv(AgentsAsBatch(arena()), RewardSum()), "SAME_STEP")
    assert collect(env, 16) == native(arena(), 16)
    assert [picture.max() for picture in env.render()] == np.repeat(LENGTHS, 3).tolist()


def test_filler_steps_reach_no_transform():
    def rewards(mode, steps):
        env = to_gymnasium(TransformedEnv(CountingEnv([4, 4]), NormalizeReward()), mode)
        return [x[2] for x in collect(env, steps, policy=lambda seen: [0, 0])[0]]

    assert rewards("NEXT_STEP", 14) == rewards("SAME_STEP", 12)


@MODES
def test_episode_statistics_count_right(mode):
    env = wrappers.RecordEpisodeStatistics(to_gymnasium(CountingEnv([3, 5], 2), mode))
    env.reset()
    episodes = defaultdict(list)
    for _ in range(18):
        _, _, terminated, _, infos = env.step(np.zeros(4, int))
        for row in np.flatnonzero(terminated).tolist():
            episodes[row].append((infos["episode"]["l"][row], infos["episode"]["r"][row]))
        if mode == "DISABLED" and terminated.any():
            env.reset(options={"reset_mask": terminated})
    assert [episodes[row][:3] for row in range(4)] == [[(n, n)] * 3 for n in (3, 3, 5, 5)]


def test_other_vector_wrappers_take_it():
    env = wrappers.NormalizeObservation(wrappers.FlattenObservation(to_gymnasium(Arena())))
    env = wrappers.DictInfoToList(wrappers.NormalizeReward(env))
    env.reset()
    infos = [env.step(env.action_space.sample())[4] for _ in range(4)][-1]
    assert [info["absent"] for info in infos] == [True] * 3 + [False] * 9


@MODES
@pytest.mark.parametrize("kind", LIVES)
def test_importing_again_changes_no_transition(mode, kind):
    exported = to_gymnasium(Arena(**LIVES[kind]), mode)
    env = from_gymnasium(exported, seed=SEED, info_keys=["absent"])
    assert played(env, 16) == native(Arena(**LIVES[kind]), 16)


@MODES
def test_importing_agents_that_are_only_reset_together(mode):
    def spread():
        return make("mpe/simple_spread_tensor", 2, max_cycles=3, seed=SEED)

    twin = FlatBatch(AgentsAsBatch(spread()))
    env = from_gymnasium(to_gymnasium(spread(), mode))
    expected = twin.rollout(10, break_when_any_done=False)
    actions = iter(expected["action"].unbind(1))
    found = env.rollout(10, lambda td: td.set("action", next(actions)), break_when_any_done=False)
    for key in "observation", *(("next", x) for x in ("observation", "reward", "truncated")):
        assert torch.equal(found[key], expected[key])


@MODES
def test_a_single_agent_env_equals_gymnasiums_own_vector_env(mode):
    def cart():
        return gymnasium.make("CartPole-v1", max_episode_steps=9)

    def policy(seen):
        return (seen[:, 0] > 0).astype(int)

    ours = to_gymnasium(from_gymnasium(cart, num_envs=3), mode)
    theirs = gymnasium.vector.SyncVectorEnv([cart] * 3, autoreset_mode=AutoresetMode[mode])
    assert ours.single_observation_space == theirs.single_observation_space
    assert ours.action_space == theirs.action_space
    assert collect(ours, 40, [5, 6, 7], policy) == collect(theirs, 40, [5, 6, 7], policy)


def test_a_masked_reset_leaves_other_rows_and_the_options_alone():
    env = to_gymnasium(Arena(), "SAME_STEP")
    start = env.reset(seed=3)[0]
    moved = env.step(np.ones(12, int))[0]
    options = {"reset_mask": np.arange(12) // 3 == 1, "bonus": 100.0}
    seen = env.reset(seed=3, options=options)[0]
    assert np.array_equal(seen, np.where(options["reset_mask"][:, None], start, moved))
    assert (env.step(np.ones(12, int))[1] > 100).tolist() == options["reset_mask"].tolist()
    assert env.reset(options={"reset_mask": np.arange(12) == 7})[0][6:9, 1].tolist() == [2, 0, 2]


def test_state_masks_and_final_infos():
    env = to_gymnasium(TransformedEnv(Arena([2, 4], masks=True), RewardSum()), "SAME_STEP")
    env.reset()
    seen, _, _, _, infos = [env.step(np.zeros(6, int)) for _ in range(2)][-1]
    assert infos["action_mask"].dtype == np.int8 and infos["_action_mask"].all()
    assert np.array_equal(infos["action_mask"], legal(seen[:, 1]))
    assert env.state().tolist() == [[2, 0]] * 3 + [[4, 2]] * 3 and env.state()[0] in env.state_space
    final = infos["final_info"]
    assert final["state"][0].tolist() == [2, 2] and final["_state"].tolist() == [1, 1, 1, 0, 0, 0]
    assert final["episode_reward"][:3, 0].tolist() == [40, 42, 44]
    assert infos["episode_reward"][:, 0].tolist() == [0, 0, 0, 80, 82, 84]
    assert list(infos["final_obs"][3:]) == [None] * 3


def test_nested_observations_and_actions():
    env = to_gymnasium(Nested([3]), "SAME_STEP")
    assert env.single_action_space == spaces.Dict(
        say=spaces.MultiDiscrete([2, 3]), push=spaces.Box(-1, 1, (2,))
    )
    assert env.reset()[0] in env.observation_space
    for _ in range(3):
        actions = env.action_space.sample()
        seen, rewards, _, _, infos = env.step(actions)
    assert np.allclose(rewards, actions["push"].sum(1)) and not seen["step"].any()
    assert infos["final_obs"][4] in env.single_observation_space
    assert infos["final_obs"][4]["own"]["said"].tolist() == actions["say"][4].tolist()
    assert infos["final_info"]["level"].tolist() == [[3.5]] * 6
    with pytest.raises(InputError, match="expected a dict with 'push'"):
        env.step({"say": actions["say"]})


def test_torchrl_envs_with_one_hot_actions_or_other_keys():
    env, twin = to_gymnasium(GymEnv("CartPole-v1")), gymnasium.make("CartPole-v1")
    assert env.single_action_space == spaces.Discrete(2) and env.render_mode is None
    twin.reset(seed=4)  # as TorchRL's set_seed does
    assert np.array_equal(env.reset(seed=4)[0][0], twin.reset()[0])
    for action in 1, 0, 1, 1:
        assert np.array_equal(env.step([action])[0][0], twin.step(action)[0])
    with pytest.raises(InputError, match="one-hot"):
        env.step([2])
    env = to_gymnasium(SerialEnv(2, PendulumEnv))
    assert {"th", "thdot"} <= env.single_observation_space.keys()
    env.reset(seed=0)
    assert env.step(env.action_space.sample())[0]["th"].shape == (2,)


def test_an_outside_env_pays_no_dead_agent():
    class Team(TreeEnv):
        def __init__(self):
            super().__init__({(): None, ("red",): 2}, (2,), first_row=4)
            self.full_action_spec = Composite(
                {("red", "action"): Categorical(2, (2, 2))}, shape=(2,)
            )

    env = to_gymnasium(Team(), "SAME_STEP")
    env.reset()
    steps = [env.step(np.zeros(4, int)) for _ in range(8)]
    rewards, absent = np.array([x[1] for x in steps]), np.array([x[4]["absent"] for x in steps])
    assert absent.any() and np.array_equal(rewards, np.where(absent, 0, [1, 2, 1, 2]))


def test_an_env_that_cannot_freeze_rows_is_refused_in_next_step_mode_only():
    def unfreezable():
        return TreeEnv({(): None}, (3,))

    with pytest.raises(InputError, match=r"isn't known to freeze rows\. Choose SAME_STEP"):
        to_gymnasium(unfreezable())
    found = [
        collect(to_gymnasium(unfreezable(), mode), 20, policy=lambda seen: [0, 0, 0])
        for mode in ("SAME_STEP", "DISABLED")
    ]
    assert found[0] == found[1] and all(len(own) == 20 for own in found[0].values())
    env = to_gymnasium(unfreezable(), "SAME_STEP")
    with pytest.raises(InputError, match="one seed for all of its rows"):
        env.reset(seed=[1, 2, 3])


def test_several_groups_are_refused_until_they_are_padded():
    with pytest.raises(InputError, match="PaddedAgents"):
        to_gymnasium(make("vmas/simple_tag", 2))
    env = to_gymnasium(PaddedAgents(make("vmas/simple_tag", 2, max_steps=2)))
    assert env.num_envs == 8 and env.single_observation_space.shape == (16,)
    env.reset(seed=0)
    cut = [env.step(env.action_space.sample())[3].tolist() for _ in range(3)]
    assert cut == [[False] * 8, [True] * 8, [False] * 8]


@MODES
def test_bad_input_changes_nothing(mode):
    env = to_gymnasium(Arena(), mode)
    with pytest.raises(CallOrderError, match="not been reset"):
        env.step(np.zeros(12, int))
    env.reset()
    for actions in np.zeros(4, int), np.zeros((4, 3), int), np.full(12, 5), np.full(12, 0.5), None:
        with pytest.raises(InputError, match="'action' must"):
            env.step(actions)
    for settings, message in (
        ({"options": {"reset_mask": np.ones(12, int)}}, "bool mask"),
        ({"options": {"reset_mask": np.ones(4, bool)}}, r"shape \(12,\)"),
        ({"seed": 1, "options": {"bonsu": 1.0}}, "Did you mean 'bonus'"),
        ({"seed": -1}, "seed must be"),
        ({"seed": [1, 2]}, "a list of 12"),
    ):
        with pytest.raises(InputError, match=message):
            env.reset(**settings)
    twin = to_gymnasium(Arena(), mode)
    twin.reset()
    assert np.array_equal(env.step(np.ones(12, int))[0], twin.step(np.ones(12, int))[0])
    assert np.array_equal(env.reset()[0], twin.reset()[0])


def test_calls_out_of_order_are_refused():
    with pytest.raises(InputError, match="NEXT_STEP, SAME_STEP, DISABLED"):
        to_gymnasium(Arena(), "same")
    base = CountingEnv([2, 1])
    env = to_gymnasium(base, "DISABLED")
    env.reset()
    env.step([0, 0])
    with pytest.raises(CallOrderError, match="Row 1 has ended"):
        env.step([0, 0])
    env.reset()
    base.step(base.rand_action(base.reset()))
    with pytest.raises(CallOrderError, match="other than through this export"):
        env.step([0, 0])
    env.close()
    with pytest.raises(CallOrderError, match="closed"):
        env.reset()


@MODES
def test_arrays_are_the_callers(mode):
    def arrays(value):
        if isinstance(value, dict | tuple):
            parts = value.values() if isinstance(value, dict) else value
            return [array for part in parts for array in arrays(part)]
        return [x for x in value if x is not None] if value.dtype == object else [value]

    env, twin = (to_gymnasium(Arena(**LIVES["deaths"], masks=True), mode) for _ in range(2))
    kept = []
    for step in range(9):
        if step == 0 or (mode == "DISABLED" and step % 2 == 0):
            spoilt, results = env.reset(), twin.reset()
        else:
            spoilt, results = env.step(torch.ones(12).long()), twin.step([1] * 12)
        kept += [(array, array.copy()) for array in arrays(results)]
        for array, expected in zip(arrays(spoilt), arrays(results), strict=True):
            assert np.array_equal(array, expected)
            array[...] = 1
    assert all(np.array_equal(*pair) for pair in kept)


def test_dropping_the_export_leaves_the_env_open(monkeypatch):
    # As in Gymnasium 1.2.
    monkeypatch.setattr("gymnasium.vector.VectorEnv.__del__", lambda x: x.close(), raising=False)
    env = Arena([3, 4])
    to_gymnasium(env).reset()
    gc.collect()
    assert env.rollout(2).shape == (2, 2)


@pytest.mark.parametrize("id", ["envpool/CartPole-v1", "vmas/simple"])
@pytest.mark.parametrize("wrap", [lambda env: env, lambda env: env.append_transform(StepCounter())])
def test_a_seed_that_would_have_no_effect_is_refused(id, wrap):
    env = to_gymnasium(wrap(make(id, 3)), "SAME_STEP")
    start = env.reset(seed=1)[0]
    for seed, options in ([1, 2, 1], None), (5, {"reset_mask": np.array([True, False, False])}):
        with pytest.raises(InputError, match="one seed for all of its rows"):
            env.reset(seed=seed, options=options)
    assert np.array_equal(env.reset(seed=1)[0], start)


def test_options_in_a_reset_of_one_agent_are_for_its_simulations_next_episode():
    inner = CountingEnv([9, 9], 2, respawn=True, options={"goal": 0})
    env = to_gymnasium(inner, "DISABLED")
    env.reset()
    env.reset(options={"goal": 4, "reset_mask": np.array([False, False, True, False])})
    assert inner.options["goal"].tolist() == [0, 0]
    env.reset()
    assert inner.options["goal"].tolist() == [0, 4]


def test_a_single_delayed_respawn_is_announced():
    env = to_gymnasium(CountingEnv([3], 2, lifetimes=[2, 9], respawn=True))
    env.reset()
    with pytest.warns(UserWarning, match="sits out one step"):
        for _ in range(3):
            env.step(np.zeros(2, int))
