"""A policy may write `_step`, in every loop that runs one."""

import warnings
from itertools import count

import pytest
import torch
from support import same
from tensordict.nn import TensorDictModule
from torchrl.data import Composite, LazyTensorStorage, ReplayBuffer, Unbounded
from torchrl.envs import TensorDictPrimer

import marl_envs as m
from marl_envs.testing import CountingEnv

SEEN, LENGTHS = ("next", "agents", "observation"), [2, 5, 3]


class OwnStep(m.TransformedEnv):
    def step(self, tensordict):
        return super().step(tensordict)


def hesitant(env, always=True, names=("_step",)):
    """Row `r` sits out every step whose number divides by `r + 2`."""
    clock = count(1)

    def policy(data):
        moves = next(clock) % torch.arange(2, 5)[:, None] != 0
        for name in names if always or not moves.all() else ():
            data[name] = moves
        return data.update(env.full_action_spec.zero())

    return policy


@pytest.mark.parametrize("always", [True, False])
@pytest.mark.filterwarnings("ignore:OwnStep overrides step")
@pytest.mark.parametrize("wrap", [lambda env: env, OwnStep])
@pytest.mark.parametrize("until", [{"break_when_all_done": True}, {"break_when_any_done": False}])
def test_a_rollout_obeys_it_and_shows_it(wrap, always, until):
    env = wrap(CountingEnv(LENGTHS))
    data = env.rollout(7, hesitant(env, always), **until)
    assert data[SEEN][1].flatten().tolist() == [1, 2, 2, 3, 4, 4, 5]
    assert data["_step"][1].flatten().tolist() == [1, 1, 0, 1, 1, 0, 1]
    lives = m.split_lives(data[1:2], "agents")
    assert lives["next", "observation"].flatten().tolist() == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("always", [True, False])
def test_whole_episodes_leave_its_frozen_steps_out(always):
    env = CountingEnv(LENGTHS, 2, lifetimes=[2, 9], respawn=True)
    assert m.evaluate(env, hesitant(env, always), episodes=9).lengths.tolist() == LENGTHS * 3
    idle = lambda data: data.update(env.full_action_spec.zero())  # noqa: E731
    found = m.collect_episodes(env, hesitant(env, always), episodes=3)
    assert same(found, m.collect_episodes(env, idle, episodes=3))


def test_an_episode_that_it_never_lets_move_is_an_error():
    env = CountingEnv(LENGTHS)

    def stubborn(data):
        return env.rand_action(data).set("_step", torch.tensor([[True], [False], [True]]))

    with pytest.raises(m.ContractError, match="frozen every row that still plays for 20 steps"):
        m.evaluate(env, stubborn, episodes=3, max_steps=20)


def test_a_collectors_batch_shows_it_under_mask():
    env = CountingEnv(LENGTHS)
    policy = hesitant(env, names=("_step", "mask"))
    batch = next(iter(m.Collector(env, policy, frames_per_batch=21)))[1:2]
    assert m.split_lives(batch, "agents")["next", "observation"].flatten().tolist() == [
        1,
        2,
        3,
        4,
        5,
    ]
    assert m.EpisodeStats(env)(batch)["length"] == 5


@pytest.mark.parametrize("options", [{}, {"return_same_td": True}], ids=["ours", "torchrls"])
def test_a_collector_says_that_it_drops_it_and_a_mask_mends_the_figures(options):
    def batch(**names):
        env = CountingEnv([3, 3, 3])
        policy = hesitant(env, **names)
        return env, next(iter(m.Collector(env, policy, frames_per_batch=36, **options)))

    for always in True, False:
        with pytest.warns(UserWarning, match="write that mask to 'mask' too"):
            batch(always=always)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        env, data = batch(names=("_step", "mask"))
    assert m.EpisodeStats(env)(data)["length"] == 3
    assert m.split_lives(data[:1], "agents")["mask"].sum(1).tolist() == [3, 3]


LOOPS = pytest.mark.parametrize(
    "options",
    [{}, {"return_same_td": True}, {"max_frames_per_traj": 100}],
    ids=["ours", "torchrls", "torchrls env"],
)


@LOOPS
@pytest.mark.filterwarnings("ignore:max_frames_per_traj ends")
def test_random_frames_are_marked_as_real(options):
    env = CountingEnv([3, 3, 3])
    policy, stats = hesitant(env, names=("_step", "mask")), m.EpisodeStats(env)
    options = options | {"frames_per_batch": 12, "total_frames": 48, "init_random_frames": 12}
    for at, batch in enumerate(m.Collector(env, policy, **options)):
        assert bool(batch["mask"].all()) == (at == 0)
        figures = stats(batch)
        assert figures["episodes"] == batch["next", "done"].sum() > 0
        assert figures["length"] == 3


@LOOPS
@pytest.mark.filterwarnings("ignore:max_frames_per_traj ends")
def test_every_row_moves_in_several_batches_of_random_frames(options):
    env = CountingEnv([5, 7, 90])
    options = options | {"frames_per_batch": 12, "total_frames": 48, "init_random_frames": 48}
    for batch in m.Collector(env, hesitant(env, names=("_step", "mask")), **options):
        assert torch.equal(batch[SEEN], batch["agents", "observation"] + 1)


def test_a_trial_for_the_masks_shape_changes_no_random_frame():
    def actions(name):
        torch.manual_seed(0)
        env, buffer = CountingEnv(LENGTHS, seed=0), ReplayBuffer(storage=LazyTensorStorage(60))
        policy = TensorDictModule(
            lambda x: (torch.randint(2, (3, 1)), torch.ones(3, 1, dtype=torch.bool)),
            [("agents", "observation")],
            [("agents", "action"), name],
        )
        options = {"replay_buffer": buffer, "init_random_frames": 36, "total_frames": 60}
        list(m.Collector(env, policy, frames_per_batch=12, **options))
        return buffer[:]["agents", "action"]

    assert torch.equal(actions("mask"), actions("other"))


@LOOPS
@pytest.mark.filterwarnings("ignore:max_frames_per_traj ends")
def test_in_a_collector_it_holds_for_one_step(options):
    env = CountingEnv([50, 50])

    def policy(data):
        moves = torch.tensor([[data["agents", "observation"][1, 0, 0] != 2], [True]])
        if not moves.all():
            data["_step"] = moves
        return data.update(env.full_action_spec.zero()).set("mask", moves)

    batch = next(iter(m.Collector(env, policy, frames_per_batch=12, **options)))
    assert batch[SEEN][0, :, 0, 0].tolist() == [1, 2, 2, 3, 4, 5]
    assert batch["mask"][0].flatten().tolist() == [1, 1, 0, 1, 1, 1]


@LOOPS
@pytest.mark.parametrize("when", [0, 2, 3])
@pytest.mark.filterwarnings("ignore:max_frames_per_traj ends")
def test_a_mask_that_is_written_only_with_a_freeze_gets_the_warning(when, options):
    env, steps = CountingEnv([6, 6]), []

    def policy(data):
        if steps and steps.pop() == when:
            data["_step"] = data["mask"] = torch.tensor([[False], [True]])
        return data.update(env.full_action_spec.zero())

    collector = m.Collector(env, policy, frames_per_batch=8, total_frames=8, **options)
    steps += [3, 2, 1, 0]
    with pytest.warns(UserWarning, match="On every step"):
        list(collector)


def test_an_envs_own_mask_is_no_mark():
    primer = TensorDictPrimer(Composite(mask=Unbounded((3, 1), dtype=torch.bool), shape=(3,)))
    env = m.TransformedEnv(CountingEnv([3, 3, 3]), primer)
    with pytest.warns(UserWarning, match="rename the env's own 'mask'"):
        next(iter(m.Collector(env, hesitant(env), frames_per_batch=12)))


@pytest.mark.parametrize("extend", [True, False])
@pytest.mark.filterwarnings("ignore:Using `add")
def test_in_a_replay_buffer_only_the_frozen_steps_are_unmarked(extend):
    env, buffer = CountingEnv([90, 90, 90]), ReplayBuffer(storage=LazyTensorStorage(99))
    options = {"frames_per_batch": 12, "total_frames": 36, "init_random_frames": 3}
    policy = hesitant(env, names=("_step", "mask"))
    list(m.Collector(env, policy, replay_buffer=buffer, extend_buffer=extend, **options))
    data = buffer[:]
    moved = data[SEEN] != data[SEEN[1:]]
    assert data["mask"].flatten().equal(moved.flatten()) and not moved.all()


@LOOPS
@pytest.mark.filterwarnings("ignore:max_frames_per_traj ends")
def test_a_collectors_policy_may_write_it_on_its_first_call_and_seldom_after(options):
    env, clock = CountingEnv(LENGTHS), count()

    def policy(data):
        data["mask"] = moves = torch.tensor([[True], [next(clock) % 3 != 0], [True]])
        return env.rand_action(data if moves.all() else data.set("_step", moves))

    for batch in m.Collector(env, policy, frames_per_batch=15, total_frames=45, **options):
        moved = batch[SEEN] != batch["agents", "observation"]
        assert torch.equal(moved.squeeze(-1), batch["mask"])
        assert not batch["mask"].all()
