"""A save from a signal handler or another thread is whole, or says that it is not."""

import sys
import time
import warnings
from contextlib import contextmanager
from copy import deepcopy
from functools import partial

import pytest
import torch
import torchrl.envs
from support import Walk, same
from support.collected import greedy, require_option, spread
from torchrl.collectors import MultiSyncCollector
from torchrl.data import LazyTensorStorage, ReplayBuffer

from marl_envs import CallOrderError, Collector, InputError, TransformedEnv, transforms
from marl_envs.testing import CountingEnv


def normalised(seed=1):
    env = Walk(3, seed=seed, max_steps=5)
    env = TransformedEnv(env, [transforms.NormalizeObservation(), transforms.RewardSum()])
    return env, greedy(env, "walkers")


@contextmanager
def interrupting(handler, period):
    """Like a signal, at every so many calls of a function."""
    calls = 0

    def trace(*_):
        nonlocal calls
        if (calls := calls + 1) % period == 0:
            handler()

    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(None)


def with_warnings(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return call(), " ".join(str(x.message) for x in caught)


@pytest.mark.parametrize("case", [normalised, spread])
@pytest.mark.parametrize("options", [{}, {"return_same_td": True}], ids=["ours", "slow"])
def test_a_save_within_a_batch_leaves_the_env_out_and_the_run_as_it_was(case, options):
    def collector():
        env, policy = case()
        return Collector(env, policy, frames_per_batch=3 * env.batch_size.numel(), **options)

    twin, disturbed, saved = collector(), collector(), []
    expected = [twin.next().clone() for _ in range(4)]
    with interrupting(lambda: saved.append(with_warnings(disturbed.state_dict)), 97):
        batches = [disturbed.next().clone() for _ in range(3)]
    assert all(same(x, y) for x, y in zip(batches, expected, strict=False))
    assert sum("middle of a batch" in words for _, words in saved) > 5
    for state, words in saved:
        assert ("next_input" in state) == (not words)
        if not words:
            twin.load_state_dict(state)
            batch = twin.next()
            assert any((batch == x).all() for x in expected)


@pytest.mark.parametrize("case", [normalised, spread])
def test_an_env_gives_no_snapshot_of_half_a_step(case):
    (env, policy), sums = case(), []

    def save():
        try:
            sums.append(env.state_dict()["checksum"])
        except CallOrderError as error:
            sums.append("middle of a step" in str(error))

    data = env.step_and_maybe_reset(policy(env.reset()))[1]
    data, before = policy(data), env.state_dict()["checksum"]
    with interrupting(save, 1 if case is spread else 5):
        env.step_and_maybe_reset(data)
    assert set(sums) - {env.state_dict()["checksum"]} == {before, True}


@pytest.mark.filterwarnings("ignore:SavingFirst overrides")
def test_nor_does_the_env_inside_a_wrapper():
    class Saving(CountingEnv):
        def on_step(self, actions):
            self.state_dict()

    class SavingFirst(CountingEnv):
        def step(self, data):
            saved.append(self.state_dict())
            return super().step(data)

    with pytest.raises(CallOrderError, match="middle of a step"):
        TransformedEnv(Saving([3]), transforms.RewardSum()).rollout(2)
    saved = []
    TransformedEnv(SavingFirst([3]), transforms.RewardSum()).rollout(2)
    assert len(saved) == 2


def test_a_copy_from_within_a_step_takes_a_snapshot():
    class Copying(CountingEnv):
        def on_step(self, actions):
            copies.append(deepcopy(self))
            return super().on_step(actions)

    env, copies = Copying([5]), []
    env.rollout(2)
    copies[0].load_state_dict(env.state_dict())
    assert same(copies[0].current_input(), env.current_input())


def test_a_load_within_a_batch_is_refused_and_one_in_a_hook_is_not():
    env, policy = normalised()
    states = []

    def loading(data):
        for state in states:
            collector.load_state_dict(state)
        return policy(data)

    def keep(batch):
        states.append(collector.state_dict())
        return batch

    collector = Collector(env, loading, frames_per_batch=6, postproc=keep)
    collector.next()
    assert "next_input" in states[0]
    with pytest.raises(CallOrderError, match="middle of a batch"):
        collector.next()


def test_a_save_beside_start_waits_for_the_end_of_a_batch():
    def collector(**options):
        return Collector(*normalised(), frames_per_batch=12, **options)

    buffer = ReplayBuffer(storage=LazyTensorStorage(30_000))
    running, twin = collector(replay_buffer=buffer, extend_buffer=True), collector()
    running.start()
    states = []
    while len({state["frames"] for state in states}) < 5:
        states.append(running.state_dict())
    running.async_shutdown()
    expected = [twin.next() for _ in range(states[-1]["frames"] // 12 + 1)]
    assert same(buffer[: 3 * len(expected) - 3]["next"], torch.cat(expected[:-1])["next"])
    for state in {state["frames"]: state for state in states}.values():
        twin.load_state_dict(state)
        assert same(twin.next(), expected[state["frames"] // 12])


@pytest.mark.filterwarnings("ignore:.*(traj_format|starts new episodes)")
def test_a_load_beside_start_breaks_no_whole_episode():
    require_option("trajs_per_batch")
    buffer = ReplayBuffer(storage=LazyTensorStorage(100_000))
    env = CountingEnv([4, 5, 7], 2)
    collector = Collector(env, frames_per_batch=12, trajs_per_batch=2, replay_buffer=buffer)
    state = collector.state_dict()
    collector.start()
    for _ in range(12):
        enough = len(buffer) + 20
        while len(buffer) < enough and collector.is_running():
            time.sleep(1e-3)
        collector.load_state_dict(state)
    assert collector.is_running()
    collector.async_shutdown()
    ages, ends = buffer[:]["agents", "observation"][:, 0, 0], buffer[:]["next", "done"][:, 0]
    episodes = ages.tensor_split(ends.nonzero()[:-1, 0] + 1)
    assert {tuple(x.tolist()) for x in episodes} == {tuple(range(n)) for n in (4, 5, 7)}


@pytest.mark.filterwarnings("ignore:.*use_buffers")
def test_as_a_worker_of_torchrls_it_resumes_too():
    def collector():
        makers = [partial(Walk, 3, seed=seed, max_steps=5) for seed in (1, 2)]
        options = {"frames_per_batch": 24, "collector_class": Collector, "cat_results": 0}
        return MultiSyncCollector(makers, greedy(makers[0](), "walkers"), **options)

    first, second = collector(), collector()
    try:
        first.next()
        second.load_state_dict(first.state_dict())
        assert same(second.next()["next"], first.next()["next"])
    finally:
        first.shutdown(), second.shutdown()


@pytest.mark.filterwarnings("ignore:.*(traj_format|root's flags)")
@pytest.mark.parametrize("option", ["max_frames_per_traj", "trajs_per_batch", None])
def test_a_run_that_starts_new_episodes_keeps_its_normaliser_and_its_random_streams(option):
    require_option(option or "max_frames_per_traj")

    def collector(seed):
        env, policy = normalised(seed)
        outer = env if option else torchrl.envs.TransformedEnv(env, torchrl.envs.StepCounter(3))
        return Collector(outer, policy, frames_per_batch=12, **({option: 3} if option else {}))

    first, second = collector(1), collector(2)
    first.next(), first.next()
    state, words = with_warnings(first.state_dict)
    assert "starts new episodes" in words and "statistics" not in words
    assert with_warnings(lambda: second.load_state_dict(state))[1] == ""
    first.reset()
    assert same(second.next().exclude("collector"), first.next().exclude("collector"))


def test_such_a_state_of_another_env_is_refused():
    def collector(rows, **options):
        return Collector(Walk(rows, seed=0), frames_per_batch=12, **options)

    state = with_warnings(collector(3, max_frames_per_traj=2).state_dict)[0]
    with pytest.raises(InputError, match="number of rows"):
        collector(4, max_frames_per_traj=2).load_state_dict(state)
    with pytest.raises(InputError, match="max_frames_per_traj"):
        collector(3).load_state_dict(state)


@pytest.mark.filterwarnings("ignore:.*traj_format")
def test_a_state_from_within_episodes_gives_no_half_as_a_whole_one():
    require_option("trajs_per_batch")
    first = Collector(CountingEnv([4, 5, 7], 2), frames_per_batch=6)
    first.next()
    second = Collector(CountingEnv([4, 5, 7], 2), frames_per_batch=6, trajs_per_batch=1)
    second.load_state_dict(first.state_dict())
    for _ in range(4):
        ages = second.next()["agents", "observation"][..., 0, 0].flatten().tolist()
        assert ages in [list(range(n)) for n in (4, 5, 7)]
