"""Real workers that raise, die and hang; interrupts; and what is left behind."""

import ctypes
import fcntl
import logging
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from unittest import mock

import psutil
import pytest
import torch
from support import Walk, flat, go_right, run, same
from support.faulty_envs import SEEN, Armed, Count

from benchmarks.soak import soak
from marl_envs import (
    CallOrderError,
    InputError,
    ParallelEnv,
    TransformedEnv,
    WorkerError,
    collect_episodes,
    evaluate,
    make,
    split_lives,
    transforms,
)
from marl_envs.batching import channel, worker
from marl_envs.batching.pool import Pool
from marl_envs.batching.processes import ProcessPool
from marl_envs.testing import CountingEnv


class Wander(Armed, Walk):
    pass


@pytest.fixture
def workers(closing):
    def start(factory, fault, countdown=3, hook="on_step", **options):
        env = closing(ParallelEnv(3, factory, **options))
        env.set_seed(0)
        env.arm(env.pid()[1], fault, countdown, hook)
        return env

    return start


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raises", r"Worker 1 raised ZeroDivisionError.* \[rows 2 to 3\]"),
        ("crashes", "Worker 1 died of signal SIGSEGV"),
        ("hangs", "Worker 1 did not answer within timeout=2 s"),
    ],
)
def test_a_fault_is_named_and_nothing_is_left(workers, fault, message):
    env = workers(lambda: Count([9, 9]), fault, timeout=2)
    pids, data = env.pid(), run(env, 2)[-1][1]
    with (
        mock.patch.object(Pool, "_hear", autospec=True, side_effect=Pool._hear) as looks,
        pytest.raises(WorkerError, match=message),
    ):
        env.rand_step(data)
    assert 0 < looks.call_count < 20  # It sleeps while it waits.
    env.close()
    assert not any(map(psutil.pid_exists, pids))


def test_a_slow_start_has_a_limit_of_its_own(closing):
    def slow():
        time.sleep(1)
        return Count(9)

    assert closing(ParallelEnv(1, slow, timeout=0.5)).reset().shape == (1,)
    with pytest.raises(WorkerError, match=r"startup_timeout=0\.3"):
        ParallelEnv(1, lambda: time.sleep(600), startup_timeout=0.3)


def test_after_an_exception_the_healthy_rows_go_on(workers):
    parts = [transforms.StepCounter(), transforms.RewardSum()]
    env = TransformedEnv(workers(lambda: Count([9, 3]), "raises"), parts)
    with pytest.raises(WorkerError):
        run(env, 3)
    with pytest.raises(CallOrderError, match="all the rows of the worker that failed"):
        env.reset_rows([2])
    with pytest.raises(CallOrderError):
        env.state_dict()
    assert flat(env.reset_rows([2, 3]), *SEEN) == [3, 0, 0, 0, 3, 0]
    data = run(env, 1, env.current_input())[-1][1]
    assert flat(data, *SEEN) == flat(data, "step_count") == [4, 1, 1, 1, 4, 1]
    assert flat(data, "agents", "episode_reward") == [4, 1, 1, 1, 4, 1]


@pytest.mark.parametrize("fault", ["raises", "exits", "crashes", "hangs"])
def test_only_the_failed_worker_is_restarted(workers, fault, caplog):
    batch = workers(lambda: Count(9), fault, on_failure="restart", timeout=2)
    norm = transforms.NormalizeReward()
    env = TransformedEnv(batch, [transforms.StepCounter(8), transforms.RewardSum(), norm])
    pids = batch.pid()
    with caplog.at_level(logging.WARNING, "marl_envs"):
        transition, data = run(env, 3)[-1]
    assert flat(data, *SEEN) == flat(data, "step_count") == [3, 0, 3]
    assert batch.restarts == [0, 1, 0] and "Worker 1" in caplog.text
    assert [old == new for old, new in zip(pids, batch.pid(), strict=True)] == [True, False, True]
    after = transition["next"]
    for key in ("faulted",), ("truncated",), ("done",), ("agents", "truncated"):
        assert flat(after, *key) == [False, True, False]
    assert flat(after, "agents", "episode_reward") == [3, 2, 3] and not data["faulted"].any()
    assert norm.statistics["agents/reward"]["count"] == 8
    assert flat(run(env, 1, data)[-1][1], *SEEN) == [4, 1, 4]


def test_other_rows_are_as_without_the_fault_and_new_episodes_are_new(workers):
    envs = [workers(lambda: Wander(2), "exits", n, on_failure="restart") for n in (5, 0)]
    got, expected = (env.rollout(30, go_right, break_when_any_done=False) for env in envs)
    assert same(got[::2], expected[::2]) and got["next", "faulted"].sum() == 2
    seen = [
        {tuple(x) for x in data["state"].reshape(-1, 3).tolist()}
        for data in (got[1, :, 5:], expected)
    ]
    assert not seen[0] & seen[1]
    assert (
        split_lives(got)["mask"].sum()
        == got["walkers", "alive"].sum() - got[1, :, 4]["walkers", "alive"].sum()
    )


def test_a_worker_killed_while_frozen_or_in_a_reset(workers):
    env = workers(lambda: Count([9, 9]), "exits", 2, "on_reset", on_failure="restart")
    data = run(env, 2)[-1][1]
    assert flat(env.reset_rows([2]), *SEEN) == [2, 2, 0, 2, 2, 2]
    transition, data = run(env, 1, env.current_input())[-1]
    assert flat(transition, "next", "faulted") == [0, 0, 1, 1, 0, 0]
    assert flat(data, *SEEN) == [3, 3, 0, 0, 3, 3]

    victim = psutil.Process(env.pid()[2])
    victim.kill()
    victim.wait(10)
    data["_step"] = torch.tensor([[True] * 2, [False] * 2, [False] * 2])
    transition, data = run(env, 1, data)[-1]
    assert flat(transition, "next", "faulted") == [0, 0, 0, 0, 1, 1]
    assert flat(data, *SEEN) == [4, 4, 0, 0, 0, 0] and env.restarts == [0, 1, 1]


def test_reset_options_outlive_a_restart(workers):
    class Goals(Count):
        def observe(self):
            return {"agents": self.options["goal"][..., None]}

    env = workers(lambda: Goals(9, options={"goal": 0}), "exits", on_failure="restart")
    data = run(env, 3, env.reset(options={"goal": [4, 5, 6]}))[-1][1]
    assert flat(data, *SEEN) == [4, 5, 6] and env.restarts == [0, 1, 0]


def test_a_broken_episode_is_played_again_and_not_counted(workers):
    def env():
        return workers(lambda: Wander(2), "exits", on_failure="restart")

    expected = collect_episodes(Walk(9), go_right, 9, seed=1)
    faulty = env()
    assert same(
        collect_episodes(faulty, go_right, 9, seed=1).exclude("faulted", ("next", "faulted")),
        expected,
    )
    assert faulty.restarts == [0, 1, 0]
    assert evaluate(env(), go_right, 9, seed=1) == evaluate(Walk(9), go_right, 9, seed=1)


def test_restarts_are_bounded(closing):
    class Doomed(CountingEnv):
        def on_step(self, actions):
            raise OSError("no licence")

    env = closing(ParallelEnv(1, Doomed, on_failure="restart", max_restarts=2))
    with pytest.raises(WorkerError, match=r"After 2 restarts.*no licence"):
        run(env, 3)
    assert env.restarts == [2]


@pytest.mark.parametrize("whole_group", [False, True])
def test_ctrl_c_never_leaves_a_result_behind(workers, whole_group):
    env = workers(lambda: Count(9), "dawdles")
    pids = [*(env.pid() if whole_group else []), os.getpid()]
    data = run(env, 2)[-1][1]
    timer = threading.Timer(0.3, lambda: [os.kill(pid, signal.SIGINT) for pid in pids])
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            env.rand_step(data)
    finally:
        signal.signal(signal.SIGINT, previous)
    with pytest.raises(CallOrderError, match="last call failed"):
        env.rand_step(data)
    assert [flat(x, *SEEN) for _, x in run(env, 2)] == [[1] * 3, [2] * 3]


@pytest.mark.parametrize("during", ["step", "reset"])
@pytest.mark.parametrize("happened", [False, True])
@pytest.mark.parametrize("place", ["_send", "_deliver", "read_message"])
def test_ctrl_c_in_the_midst_of_a_message_loses_no_worker(place, happened, during, closing):
    owner = channel if place == "read_message" else ProcessPool
    env, real, left = closing(ParallelEnv(2, lambda: Count(9))), getattr(owner, place), [1]

    def cut(*args):
        if not left:
            return real(*args)
        left.pop(), happened and real(*args)
        raise KeyboardInterrupt

    data, pids = env.reset(), env.pid()
    with mock.patch.object(owner, place, cut), pytest.raises(KeyboardInterrupt):
        if during == "step":
            env.rand_step(data)
        env.reset()
    assert [flat(x, *SEEN) for _, x in run(env, 2)] == [[1] * 2, [2] * 2] and env.pid() == pids


STUCK = """
import ctypes, os, marl_envs
from marl_envs.testing import CountingEnv
class Stuck(CountingEnv):
    def on_step(self, actions):
        print("stuck", flush=True)
        ctypes.PyDLL(None).sleep(600)  # in C, holding the GIL
env = marl_envs.ParallelEnv(2, [Stuck, CountingEnv])
env.rand_step(env.reset())
"""


def test_a_killed_parent_leaves_no_orphan_even_if_a_worker_is_stuck():
    with subprocess.Popen(
        [sys.executable, "-c", STUCK], stdout=subprocess.PIPE, text=True
    ) as parent:
        try:
            assert parent.stdout.readline() == "stuck\n"
            family = psutil.Process(parent.pid).children(recursive=True)
        finally:
            parent.kill()

    def living():
        return [x for x in family if x.is_running() and x.status() != psutil.STATUS_ZOMBIE]

    deadline = time.monotonic() + 30
    while living() and time.monotonic() < deadline:
        time.sleep(0.1)
    assert len(family) >= 3 and not living()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_stuck_orphan_ends_where_its_signal_cannot_be_chosen_as_on_macos():
    ours, theirs = socket.socketpair()
    if (pid := os.fork()) == 0:
        try:
            ours.close()
            vars(fcntl).pop("F_SETSIG", None)
            signal.signal(signal.SIGIO, signal.SIG_IGN)
            worker._die_with(theirs)
            theirs.send(b".")
            ctypes.PyDLL(None).sleep(30)  # in C, holding the GIL
        finally:
            os._exit(0)
    with ours, theirs:
        assert ours.recv(1) == b"."
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == signal.SIGIO


@pytest.mark.slow
def test_fifty_cycles_leak_nothing():
    def held():
        me = psutil.Process()
        shared = [x for x in me.memory_maps(grouped=False) if "memfd:marl_envs" in x.path]
        return me.num_fds(), len(me.children(recursive=True)), len(shared)

    counts = []
    for _ in range(51):
        with ParallelEnv(2, CountingEnv) as env:
            env.reset()
        counts.append(held())
    assert all(late <= early for late, early in zip(counts[-1], counts[0], strict=True))


def test_too_little_shared_memory_is_named(monkeypatch):
    def full(*args):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "posix_fallocate", full, raising=False)
    with pytest.raises(InputError, match="MiB of shared memory"):
        ParallelEnv(1, CountingEnv)


def test_the_options_reach_make(closing):
    env = closing(make("vmas/simple", 2, 2, worker_options={"on_failure": "restart"}))
    assert "faulted" in env.reset()
    for options in {"on_failure": "retry"}, {"timeout": 0}, {"max_restarts": -1}:
        with pytest.raises(InputError, match=next(iter(options))):
            ParallelEnv(1, CountingEnv, **options)


def test_the_short_form_of_the_soak():
    early, late = soak(frames=20_000, kills=10)
    assert late < early * 1.1
