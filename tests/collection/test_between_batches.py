"""What happens to an env or a policy between two batches must not make a false transition."""

import inspect
import os

import pytest
import torch
import torchrl.collectors
import torchrl.envs
from support import same
from support.faulty_envs import Count
from tensordict import TensorDict, tensorclass
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl.data import LazyTensorStorage, ReplayBuffer

from marl_envs import (
    AgentsAsBatch,
    CallOrderError,
    Collector,
    EpisodeStats,
    InputError,
    Seats,
    SerialEnv,
    evaluate,
    make,
    transforms,
)
from marl_envs.testing import CountingEnv

AGE, IDS, WHO = ("agents", "observation"), ("collector", "traj_ids"), ("agents", "policy")
CALLS = ("agents", "calls")
both_loops = pytest.mark.parametrize(
    "options", [{}, {"return_same_td": True}], ids=["ours", "slow"]
)


def needs(option):
    known = inspect.signature(torchrl.collectors.Collector.__init__).parameters
    return pytest.mark.skipif(option not in known, reason=f"this TorchRL has no {option}")


def counting(lengths=(9, 8, 3)):
    return CountingEnv(list(lengths), 2).append_transform(transforms.InitTracker())


def remembering(data):
    data[CALLS] = data.get(CALLS, torch.zeros(*data["agents"].shape, 1)) + 1
    return data.set(("agents", "action"), torch.zeros(data["agents"].shape, dtype=torch.int64))


def seated(env, names="abcdef", **options):
    return Seats(env, dict.fromkeys(names, remembering), **options)


def evaluate_and_reset(env, start):
    evaluate(env, episodes=3)
    env.reset()


# Each with the ages that follow, where they were 5, 5 and 2.
CHANGES = {
    "reset": (lambda env, start: env.reset(), [0, 0, 0]),
    "reset a row": (lambda env, start: env.reset_rows([1]), [5, 0, 2]),
    "copy a row": (lambda env, start: env.copy_rows(2, [0]), [2, 5, 2]),
    "load": (lambda env, start: env.load_state_dict(start), [0, 0, 0]),
    "step": (lambda env, start: env.rand_step(), [6, 6, 0]),
    "rollout": (lambda env, start: env.rollout(9), [3, 3, 0]),
    "evaluate": (evaluate_and_reset, [0, 0, 0]),
}


@both_loops
@pytest.mark.parametrize("name", CHANGES)
def test_the_collector_goes_on_from_where_the_env_is(name, options):
    env, (change, ages) = counting(), CHANGES[name]
    collector = Collector(env, env.rand_action, frames_per_batch=15, **options)
    start, old = env.state_dict(), collector.next()[IDS].clone()
    change(env, start)
    batch = collector.next()
    assert batch[AGE][:, 0, 0, 0].tolist() == ages
    assert torch.equal(batch["next", *AGE], batch[AGE] + 1)
    new = batch[IDS][:, 0]
    assert (new > old.max()).tolist() == [x != y for x, y in zip(ages, [5, 5, 2], strict=True)]
    assert len(new.unique()) == 3


@pytest.mark.parametrize(
    "build",
    [
        lambda: make("mpe/simple_spread", 3, seed=0, max_steps=7),
        lambda: SerialEnv(2, lambda: CountingEnv([3, 4], 2)),
        lambda: AgentsAsBatch(CountingEnv([7, 4], 2, lifetimes=[2, 9])),
        lambda: CountingEnv(7),
    ],
)
def test_a_run_is_undisturbed_once_its_own_snapshot_is_loaded_back(build):
    def run(disturbed):
        env = build()
        collector = Collector(env, frames_per_batch=5 * env.batch_size.numel())
        for _ in range(3):
            torch.manual_seed(0)
            yield collector.next()
            if disturbed:
                state = env.state_dict()
                env.rollout(2)
                env.load_state_dict(state)

    assert all(same(x, y) for x, y in zip(run(False), run(True), strict=True))


def test_a_kernel_that_was_stepped_by_hand_and_two_collectors_of_one_env():
    env = make("mpe/simple_spread", 3, seed=0)
    one, other = (Collector(env, frames_per_batch=6) for _ in range(2))
    for collector in one, other, one, one, other:
        env.step_and_maybe_reset(env.rand_action(env.current_input()))
        expected = env.current_input()["state"]
        last = collector.next()["next", "state"][:, -1] if collector is one else expected
        assert torch.equal(other.next()["state"][:, 0], last)


def test_the_advice_after_an_evaluation_works():
    env = counting()
    collector = Collector(env, frames_per_batch=15)
    collector.next(), evaluate(env, episodes=3)
    with pytest.raises(CallOrderError, match=r"Call env\.reset\(\)"):
        collector.next()
    env.reset()
    batch = collector.next()
    assert batch["is_init"][:, 0].all() and torch.equal(batch["next", *AGE], batch[AGE] + 1)


@both_loops
@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_after_an_error_a_run_can_be_saved_and_goes_on_with_new_episodes(error, options):
    def collector(errors):
        def policy(data):
            if errors and data[AGE].max() == 7:
                raise errors.pop()
            return remembering(data)

        return Collector(counting([99, 99]), policy, frames_per_batch=10, **options)

    first, second = collector([error]), collector([])
    old = first.next()[IDS].clone()
    with pytest.raises(error):
        first.next()
    second.load_state_dict(first.state_dict())
    for batch in first.next(), second.next():
        assert batch[AGE][0, :, 0, 0].tolist() == [0, 1, 2, 3, 4]
        assert batch[IDS].min() > old.max()
    assert first.next()[AGE][0, 0, 0, 0] == 5


@pytest.mark.parametrize("options", [{}, {"return_same_td": True}, {"max_frames_per_traj": 50}])
@pytest.mark.parametrize("with_seats", [False, True])
@pytest.mark.parametrize("by_hand", [False, True])
def test_a_policy_remembers_no_step_that_the_env_refused(options, with_seats, by_hand):
    bad = []

    def policy(data):
        data = remembering(data)
        if bad and data[AGE].max() == 7:
            data["agents", "action"] += bad.pop()
        return data

    env = counting([99, 99])
    collector = Collector(
        env, Seats(env, {"a": policy}) if with_seats else policy, frames_per_batch=10, **options
    )
    collector.reset()
    collector.next(), bad.append(99)
    with pytest.raises(InputError, match="action"):
        collector.next()
    if by_hand:
        env.reset()
    for batch in collector.next().clone(), collector.next():
        assert torch.equal(batch[CALLS], batch[AGE] + 1)
        assert torch.equal(batch["next", *AGE], batch[AGE] + 1)


def test_a_checkpoint_gives_seats_their_memories_after_an_error_at_an_episodes_start():
    errors = []

    def policy(data):
        if errors and data["is_init"].any():
            raise errors.pop()
        return remembering(data)

    env = counting([6, 6])
    collector = Collector(env, Seats(env, {"a": policy}), frames_per_batch=8)
    collector.next()
    state = collector.state_dict()
    errors.append(ValueError())
    with pytest.raises(ValueError):
        collector.next()
    collector.load_state_dict(state)
    assert collector.next()[CALLS][0, :, 0, 0].tolist() == [5, 6, 1, 2]


def test_the_policy_can_be_saved_after_the_env_has_raised():
    first, second = (Collector(Count([9, 9]), frames_per_batch=4) for _ in range(2))
    first.env.arm(os.getpid(), "raises", 3)
    first.next()
    with pytest.raises(ZeroDivisionError):
        first.next()
    with pytest.warns(UserWarning, match="last call failed"):
        state = first.state_dict()
    for collector in first, second:
        with pytest.warns(UserWarning, match="no simulator state"):
            collector.load_state_dict(state)
        assert collector.next()[AGE][0, :, 0, 0].tolist() == [0, 1]


def test_no_piece_of_an_episode_counts_as_a_whole_one_after_a_lost_batch():
    env, errors = CountingEnv([5, 7, 9]), [None, ValueError()]

    def hook(batch):
        if errors and (error := errors.pop(0)):
            raise error
        return batch

    collector, stats = Collector(env, frames_per_batch=9, postproc=hook), EpisodeStats(env)
    stats(collector.next())
    with pytest.raises(ValueError):
        collector.next()
    assert [stats(collector.next()).get("length") for _ in range(3)] == [None, 5, 8]


@pytest.mark.parametrize("index", [None, [0]])
def test_a_reset_leaves_the_policys_own_tensors_alone(index):
    action = torch.ones(3, 2, dtype=torch.int64)
    collector = Collector(
        counting(), lambda data: data.set(("agents", "action"), action), frames_per_batch=6
    )
    collector.next(), collector.reset(index)
    assert action.all() and collector.next()["agents", "action"].all()


@needs("trajs_per_batch")
def test_a_collector_that_an_error_has_shut_down_says_so():
    errors = []

    def policy(data):
        if errors:
            raise errors.pop()
        return remembering(data)

    collector = Collector(counting(), policy, frames_per_batch=6, trajs_per_batch=2)
    errors.append(ValueError())
    with pytest.raises(ValueError):
        next(iter(collector))
    with pytest.raises(CallOrderError, match="shut down"):
        next(iter(collector))


def test_a_state_keeps_the_weights_that_it_was_taken_with():
    network = torch.nn.Linear(1, 2)
    policy = TensorDictSequential(
        TensorDictModule(network, [AGE], [("agents", "scores")]),
        TensorDictModule(lambda x: x.argmax(-1), [("agents", "scores")], [("agents", "action")]),
    )
    collector = Collector(counting(), policy, frames_per_batch=9)
    collector.next()
    state, expected = collector.state_dict(), collector.next()
    network.weight.data += 1
    collector.load_state_dict(state)
    assert same(collector.next(), expected)


def test_episode_stats_resume_with_the_collector(tmp_path):
    def run():
        env = CountingEnv([4, 5, 7])
        return Collector(env, frames_per_batch=9), EpisodeStats(env)

    collector, stats = run()
    stats(collector.next())
    torch.save([collector.state_dict(), stats.state_dict()], tmp_path / "run.pt")
    collector, stats = resumed = run()
    for part, state in zip(resumed, torch.load(tmp_path / "run.pt"), strict=True):
        part.load_state_dict(state)
    assert [stats(collector.next())["agents/return"] for _ in range(2)] == [4.5, 5.5]
    with pytest.raises(InputError, match="other agents"):
        EpisodeStats(CountingEnv([4], 2)).load_state_dict(stats.state_dict())


@both_loops
def test_random_frames_are_no_policys_and_leave_no_memory(options):
    env = counting([4, 5, 7])
    seats = seated(env, "ab")
    collector = Collector(env, seats, frames_per_batch=18, init_random_frames=18, **options)
    stats, batch = EpisodeStats(env, seats), collector.next()
    assert (batch[WHO] == -1).all() and not seats.steps_of("a", batch).any()
    figures = stats(batch)
    assert figures["episodes"] == 2 and not any(name.startswith("policy") for name in figures)
    resumed = Collector(env := counting([4, 5, 7]), seated(env, "ab"), frames_per_batch=18)
    resumed.load_state_dict(collector.state_dict())
    batch, twin = collector.next(), resumed.next()
    assert (batch[WHO] >= 0).all() and (batch[CALLS][:, 0] == 1).all()
    assert torch.equal(twin[WHO], batch[WHO]) and torch.equal(twin[CALLS], batch[CALLS])


@pytest.mark.parametrize("way", ["rollout", "collector"])
def test_seats_that_play_elsewhere_between_batches_go_on_where_they_were(way):
    def run(disturbed):
        env = counting()
        seats = seated(env)
        collector = Collector(env, seats, frames_per_batch=12)
        for _ in range(3):
            yield collector.next()
            if disturbed and way == "rollout":
                counting().rollout(2, seats)
            elif disturbed:
                Collector(counting(), seats, frames_per_batch=6).next()
        resumed = Collector(env := counting(), seated(env, seed=5), frames_per_batch=12)
        resumed.load_state_dict(collector.state_dict())
        yield resumed.next() if disturbed else collector.next()

    assert all(same(x, y) for x, y in zip(run(False), run(True), strict=True))


def test_seats_follow_a_copied_row_and_start_afresh_in_one_that_moved_without_them():
    env = counting()
    collector = Collector(env, seated(env), frames_per_batch=15)
    old = collector.next()[:, -1]
    env.copy_rows(2, [0])
    batch = collector.next()
    assert torch.equal(batch[WHO][:, 0], old[WHO][[2, 1, 2]])
    assert batch[CALLS][:, 0, 0, 0].tolist() == [3, 6, 3]
    env.step_rows(env.rand_action(env.current_input()), [1])
    assert collector.next()[CALLS][:, 0, 0, 0].tolist() == [2, 1, 2]


@needs("pre_collect_hook")
@both_loops
def test_a_hook_that_resets_the_env_is_seen_and_runs_once_a_batch(options):
    env, calls = counting(), []

    def hook():
        calls.append(env.reset_rows([0]))

    collector = Collector(env, frames_per_batch=6, pre_collect_hook=hook, **options)
    batches = [collector.next().clone() for _ in range(3)]
    assert len(calls) == 3 and len({int(x[IDS][0, 0]) for x in batches}) == 3
    assert all(x[AGE][0, :, 0, 0].tolist() == [0, 1] for x in batches)


@both_loops
def test_no_trajectory_spans_a_batch_that_postproc_loses(options):
    def postproc(batch):
        if batch[AGE].min() == 2:
            raise ValueError("lost")
        return batch

    collector = Collector(counting([99, 99]), frames_per_batch=4, postproc=postproc, **options)
    old = collector.next()[IDS].clone()
    with pytest.raises(ValueError, match="lost"):
        collector.next()
    assert collector.next()[IDS].min() > old.max()


def test_a_partial_reset_of_the_collector_hides_no_step_by_hand():
    env = counting([9, 9, 9])
    collector = Collector(env, frames_per_batch=6)
    old = collector.next()[IDS]
    env.step_rows(env.rand_action(env.current_input()), [0])
    collector.reset(index=[1])
    batch = collector.next()[:, 0]
    assert batch[AGE][:, 0, 0].tolist() == [3, 0, 2]
    assert batch[IDS][0] > old.max() and batch[IDS][2] == old[2, 0]


@needs("trajs_per_batch")
@pytest.mark.filterwarnings("ignore:.*(starts new episodes|no simulator state|traj_format)")
@pytest.mark.parametrize("way", ["step", "load"])
def test_whole_episodes_stay_whole(way):
    env = counting([4, 5, 7])
    collector = Collector(env, frames_per_batch=6, trajs_per_batch=1)
    collector.next()
    env.rand_step() if way == "step" else collector.load_state_dict(collector.state_dict())
    for _ in range(6):
        ages = collector.next()[AGE][..., 0, 0].flatten().tolist()
        assert ages in [list(range(n)) for n in (4, 5, 7)]


@needs("trajs_per_batch")
@pytest.mark.filterwarnings("ignore:.*traj_format")
def test_whole_episodes_go_on_from_one_loop_to_the_next():
    def ages(batch):
        return batch[AGE][..., 0, 0].flatten().tolist()

    def collector(**options):
        return Collector(counting([4, 5, 7]), frames_per_batch=6, trajs_per_batch=1, **options)

    expected, broken = [ages(x) for x in collector(total_frames=60)], collector()
    assert len(expected) > 9
    assert [ages(next(iter(broken)) if at % 3 else broken.next()) for at in range(9)] == expected[
        :9
    ]

    extended = collector(total_frames=18)
    assert len(list(extended)) == 2
    extended.total_frames = 60
    assert {tuple(ages(x)) for x in extended} == {tuple(range(n)) for n in (4, 5, 7)}


@needs("replay_write_mode")
def test_whole_episodes_reach_a_replay_buffer_from_several_loops():
    buffer = ReplayBuffer(storage=LazyTensorStorage(200))
    options = {"replay_buffer": buffer, "replay_write_mode": "trajectory"}
    collector = Collector(counting([4, 5, 7]), frames_per_batch=6, **options)
    for _ in range(7):
        next(iter(collector))
    lengths = 4, 5, 7, 4, 5, 4, 7
    assert buffer[:][AGE][:, 0, 0].tolist() == [age for n in lengths for age in range(n)]


def scoring(width=4, lengths=(9, 8, 3), weights=True):
    net = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.Linear(1, width))
    policy = TensorDictSequential(
        TensorDictModule(net, [AGE], [("agents", "scores")]),
        TensorDictModule(
            lambda x: x.argmax(-1) % 2, [("agents", "scores")], [("agents", "action")]
        ),
    )
    env = counting(lengths)
    return Collector(env, policy if weights else remembering, frames_per_batch=2 * len(lengths))


@pytest.mark.parametrize("other", [{"width": 5}, {"lengths": (9, 8)}, {"weights": False}], ids=str)
def test_a_state_that_is_refused_changes_nothing(other):
    source = scoring(**other)
    for _ in range(3):
        source.next()
    batches = []
    for disturbed in False, True:
        torch.manual_seed(1)
        collector = scoring()
        collector.next()
        if disturbed:
            with pytest.raises((RuntimeError, InputError), match=r"size mismatch|rows|weights"):
                collector.load_state_dict(source.state_dict())
        batches.append(collector.next())
    assert same(*batches)


@pytest.mark.filterwarnings("ignore:init_random_frames", "ignore:Using `add")
def test_random_frames_may_end_within_a_batch_that_is_stored_step_by_step():
    env, buffer = counting([90, 90, 90]), ReplayBuffer(storage=LazyTensorStorage(12))
    options = {"replay_buffer": buffer, "extend_buffer": False, "init_random_frames": 2}
    list(Collector(env, seated(env, "ab"), frames_per_batch=12, total_frames=36, **options))
    who = buffer[:][WHO]
    assert (who[:2] == -1).all() and (who[2] >= 0).all() and (who[2:] == who[2]).all()


def test_seats_go_back_to_a_state_from_the_random_frames():
    env = counting([2, 3, 2])
    collector = Collector(env, seated(env), frames_per_batch=12, init_random_frames=12)
    collector.next()
    state = collector.state_dict()
    first = [collector.next()[WHO] for _ in range(2)]
    collector.load_state_dict(state)
    assert all(torch.equal(x, collector.next()[WHO]) for x in first)


def test_an_output_that_outgrows_its_first_dtype_is_refused():
    rate = 1
    collector = Collector(
        counting(), lambda x: remembering(x).set("rate", torch.full((3,), rate)), frames_per_batch=6
    )
    rate = 2.0
    assert collector.next()["rate"].tolist() == [[2, 2]] * 3
    rate = 0.75
    with pytest.raises(InputError, match=r"'rate' must hold torch.int64.* 0.75"):
        collector.next()


@pytest.mark.parametrize(
    ("wrap", "options"),
    [
        (lambda new: new(), {}),
        (lambda new: new(), {"return_same_td": True}),
        (lambda new: torchrl.envs.TransformedEnv(new(), torchrl.envs.StepCounter()), {}),
        (lambda new: torchrl.envs.SerialEnv(2, new), {}),
    ],
)
def test_no_policy_makes_no_illegal_move(wrap, options):
    env = wrap(lambda: make("games/connect_four", 16, seed=0))
    players = Collector(env, frames_per_batch=16 * 100, **options).next()["player"]
    legal = players["action_mask"].gather(-1, players["action"].unsqueeze(-1))
    assert (
        legal[players["acting"]].all()
        and not players["action_mask"][players["acting"][..., 0]].all()
    )


@pytest.mark.parametrize("how", ["rollout", "slice"])
def test_a_single_step_between_batches_is_noticed(how):
    env = SerialEnv(2, lambda: CountingEnv(20))
    batches = iter(Collector(env, frames_per_batch=4))
    last = next(batches)[:, -1]
    if how == "rollout":
        env.rollout(1, auto_reset=False, tensordict=env.step_mdp(last))
    else:
        env[1:].step_and_maybe_reset(env[1:].rand_action(env[1:].current_input()))
    first = next(batches)[1, 0]
    assert (first["agents", "observation"], first["next", "agents", "observation"]) == (3, 4)
    assert first["collector", "traj_ids"] not in last["collector", "traj_ids"]


def test_a_policy_may_use_its_buffers_between_batches():
    env, buffer = CountingEnv([20]), torch.zeros(1, 1)

    def policy(data):
        torch.add(data.get("memory", torch.zeros(1, 1)), 1, out=buffer)
        return env.rand_action(data).set("memory", buffer)

    batches = iter(Collector(env, policy, frames_per_batch=3))
    last = next(batches)["memory"].max().item()
    buffer.fill_(99)
    assert next(batches)["memory"].flatten().tolist() == [last + 1, last + 2, last + 3]


@tensorclass
class Tally:
    count: torch.Tensor


@pytest.mark.parametrize("kind", [Tally, TensorDict])
def test_a_policys_nodes_keep_their_form_in_random_batches_and_over_a_resume(kind):
    def build():
        env = CountingEnv([9, 9], 3)

        def policy(data):
            own = data.get("own", kind(count=torch.zeros(2, 3, 1), batch_size=[2, 3]))
            return env.rand_action(data).set("own", own.apply(lambda x: x + 1))

        return Collector(env, policy, frames_per_batch=8, init_random_frames=8)

    old, new = build(), build()
    batches = iter(old)
    found = [next(batches), next(batches)]
    new.load_state_dict(old.state_dict())
    found += [next(batches), next(iter(new))]
    assert {(type(x["own"]), x["own"].batch_size) for x in found} == {(kind, (2, 4, 3))}
    assert torch.equal(found[2].get(("own", "count")), found[3].get(("own", "count")))
