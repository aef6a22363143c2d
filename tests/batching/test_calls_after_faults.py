"""With restarts, every call that reaches the workers stays right when one of them has died."""

import os
import signal
from functools import partial

import pytest
import torch
from support import Walk, flat, run, step
from support.faulty_envs import SEEN, Armed, Count

import marl_envs
from marl_envs import InputError, ParallelEnv, TransformedEnv, WorkerError
from marl_envs.env.statistics import frozen_statistics
from marl_envs.transforms import LifeId, NormalizeObservation


class Walker(Armed, Walk):
    def render(self, row=0):
        return row

    def fail(self):
        raise KeyError("mine")

    def die(self):
        os._exit(3)


@pytest.fixture
def batch(closing):
    return lambda make: closing(ParallelEnv(2, make, on_failure="restart", mp_start_method="fork"))


def kill(env, worker=1):
    os.kill(env.pid()[worker], signal.SIGKILL)


def test_attributes_methods_and_pictures_come_from_the_new_worker(batch):
    env = batch(partial(Walker, 2))
    calls = [
        lambda: [x.shape for x in env.position] == [(2, 3)] * 2,
        lambda: len(set(env.pid())) == 2,
        lambda: env.render(3) == 1,
    ]
    data = env.reset()
    for count, call in enumerate(calls, 1):
        kill(env)
        assert call() and env.restarts == [0, count]
        transition, data = step(env, data)
        assert flat(transition, "next", "faulted") == [False, False, True, True]
        transition, data = step(env, data)
        assert not transition["next", "faulted"].any()


def test_a_methods_own_error_restarts_nothing_and_a_deadly_one_is_tried_twice(batch):
    env = batch(Walker)
    with pytest.raises(WorkerError, match="mine"):
        env.fail()
    assert not hasattr(env, "missing") and env.restarts == [0, 0]
    with pytest.raises(WorkerError, match="3"):
        env.die()
    assert env.restarts == [1, 1]
    assert not run(env, 1)[0][0]["next", "faulted"].any()


def test_a_seed_reaches_a_worker_that_had_died(batch):
    env, key = batch(partial(Walker, 2, max_steps=4)), ("walkers", "observation")
    env.set_seed(3)
    start, scores = env.reset()[key], marl_envs.evaluate(env, episodes=8, seed=5).returns
    kill(env)
    env.set_seed(3)
    assert torch.equal(env.reset()[key], start)
    kill(env, 0)
    again = marl_envs.evaluate(env, episodes=8, seed=5).returns
    assert torch.equal(again["walkers"], scores["walkers"]) and env.restarts == [1, 1]


def test_a_snapshot_waits_until_the_fault_has_been_reported(batch):
    env = batch(Count)
    data, saved = run(env, 2)[-1][1], env.state_dict()
    kill(env)
    for call in env.state_dict, partial(env.load_state_dict, saved):
        with pytest.raises(InputError, match="just been restarted"):
            call()
    assert step(env, data)[0]["next", "faulted"].any()
    env.load_state_dict(saved)
    assert flat(env.current_input(), *SEEN) == [2, 2]


def test_life_ids_inside_a_worker_never_repeat(batch):
    env = batch(lambda: TransformedEnv(Count([2, 3], 2, lifetimes=[1, 9], respawn=True), LifeId()))
    data = env.reset()
    ids = flat(data, "agents", "life_id")
    for number in range(16):
        if number in (4, 5, 11):
            kill(env)
        transition, data = step(env, data)
        ids += data["agents", "life_id"][transition["next", "agents", "done"]].tolist()
    assert env.restarts == [0, 3] and len(ids) == len(set(ids)) > 64


def test_a_held_normaliser_keeps_its_statistics_through_a_restart(batch):
    env = batch(lambda: TransformedEnv(Count([5]), NormalizeObservation()))
    run(env, 7)
    with frozen_statistics(env):
        expected = [flat(data, *SEEN) for _, data in run(env, 4)]
        kill(env)
        assert [flat(data, *SEEN) for _, data in run(env, 4)] == expected
    assert env.restarts == [0, 1] and list(env.transform.frozen) == [False, False]
    kill(env)
    assert list(env.transform.frozen) == [False, False]
