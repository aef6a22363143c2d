"""Loops in several threads. Events put their steps in a fixed order."""

import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torchrl.envs import ExplorationType, exploration_type, set_exploration_type

from marl_envs import Collector, collect_episodes, evaluate, make
from marl_envs.env.threads import HAS_TYPE_BY_THREAD
from marl_envs.testing import CountingEnv

GREEDY, RANDOM = ExplorationType.DETERMINISTIC, ExplorationType.RANDOM


def one_batch(env, policy, **options):
    collector = Collector(env, policy, frames_per_batch=3, **options)
    return next(iter(collector))


LOOPS = {
    "evaluate": (lambda env, policy: evaluate(env, policy, episodes=1), GREEDY),
    "collect_episodes": (lambda env, policy: collect_episodes(env, policy, episodes=1), RANDOM),
    "Collector": (one_batch, RANDOM),
    "TorchRL's loop": (lambda env, policy: one_batch(env, policy, return_same_td=True), RANDOM),
}


def types_in(loop, on_step):
    """The exploration type before and after `on_step`, on each of the loop's three steps."""
    env, seen = CountingEnv([3]), []

    def policy(data):
        if exploration_type() is not None:
            seen.append(exploration_type())
            on_step()
            seen.append(exploration_type())
        return env.rand_action(data)

    LOOPS[loop][0](env, policy)
    return seen[-6:]


@pytest.mark.skipif(not HAS_TYPE_BY_THREAD, reason="this tensordict has one type for all threads")
@pytest.mark.parametrize(
    ("main", "other"),
    [
        ("evaluate", "collect_episodes"),
        ("evaluate", "Collector"),
        ("evaluate", "TorchRL's loop"),
        ("Collector", "evaluate"),
        ("collect_episodes", "evaluate"),
    ],
)
def test_each_thread_keeps_its_exploration_type(main, other):
    """The other loop starts within the main one, and ends after it."""
    started, go_on, results = threading.Event(), threading.Event(), []

    def pause():
        started.set()
        assert go_on.wait(60)

    with ThreadPoolExecutor(1) as pool:

        def start():
            results[:] = results or [pool.submit(types_in, other, pause)]
            assert started.wait(60)

        try:
            assert types_in(main, start) == [LOOPS[main][1]] * 6
        finally:
            go_on.set()
        assert results[0].result() == [LOOPS[other][1]] * 6
    assert exploration_type() is None


@pytest.mark.skipif(not HAS_TYPE_BY_THREAD, reason="this tensordict has one type for all threads")
def test_a_thread_may_choose_the_type_that_the_main_loop_has():
    def greedy_episodes():
        with set_exploration_type(GREEDY, thread_local=True):
            return types_in("collect_episodes", lambda: None)

    seen = []
    with ThreadPoolExecutor(1) as pool:
        types_in("evaluate", lambda: seen.extend(pool.submit(greedy_episodes).result()))
    assert seen == [GREEDY] * 18


@pytest.mark.parametrize("loop", LOOPS)
def test_a_policys_own_threads_have_the_type(loop):
    seen = []
    with ThreadPoolExecutor(1) as pool:
        types_in(loop, lambda: seen.append(pool.submit(exploration_type).result()))
    assert seen[-3:] == [LOOPS[loop][1]] * 3


@pytest.mark.parametrize("play", [evaluate, collect_episodes])
def test_a_seed_beside_another_actor_warns(play):
    def run(seed):
        return play(CountingEnv([3]), episodes=1, seed=seed)

    with ThreadPoolExecutor(1) as pool:
        with warnings.catch_warnings(action="error"):
            pool.submit(int).result()
            run(0)  # The other thread has not acted.
            pool.submit(run, None).result()
        for seeded in lambda: run(0), lambda: pool.submit(run, 0).result():
            with pytest.warns(UserWarning, match="rewinds the global generators"):
                seeded()
    with warnings.catch_warnings(action="error"):
        run(0)


def test_vmas_leaves_torchs_generator_to_a_daemon_that_collects():
    env, draws = make("vmas/simple_spread", 2, seed=0), []
    ready, asked, drawn = (threading.Event() for _ in range(3))

    def actor():
        one_batch(CountingEnv([3]), None)
        ready.set()
        assert asked.wait(60)
        draws.append(torch.rand(()))
        drawn.set()

    def reward(agent):
        asked.set()
        assert drawn.wait(60)
        return torch.zeros(2)

    data = env.rand_action(env.reset())
    thread = threading.Thread(target=actor, daemon=True)
    thread.start()
    assert ready.wait(60)
    env.simulator.scenario.reward = reward
    torch.manual_seed(5)
    env.step(data)
    thread.join()
    assert draws == [torch.rand((), generator=torch.Generator().manual_seed(5))]
