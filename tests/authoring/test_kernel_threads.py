"""How a kernel's rows are shared among threads."""

import signal
import subprocess
import sys
import threading
import time
from functools import partial
from itertools import chain, product

import numpy as np
import pytest
import torch
from support.small_kernel import small

from marl_envs import CallOrderError, InputError
from marl_envs.authoring.kernel import threads

SECONDS = 20  # for what takes no time at all, unless a thread is stuck


@pytest.fixture(autouse=True)
def with_threads(three_threads):
    pass


def test_shares_are_even_and_cover_each_row_once():
    for rows, count in product([*range(5, 40), 255, 256, 257, 641, 1000, 4099], (1, 2, 3, 5)):
        shares = threads.shares(rows, count, 16)
        own = [[row for span in share for row in range(*span)] for share in shares]
        assert [*chain(*own)] == [*range(rows)]
        assert all(first < stop for first, stop in chain(*shares))
        assert len(own) == count and max(map(len, own)) <= rows / count * 1.15 + 1
    assert {first % 16 for first, _ in chain(*threads.shares(4099, 3, 16))} == {0}


def test_a_free_thread_takes_the_last_spans_of_a_busy_one():
    shares, started, finished = threads.shares(999, 2, 16), threading.Event(), threading.Event()

    def work(thread, spans):
        if thread:
            first = next(spans)
            started.set()
            assert finished.wait(SECONDS)
            return [first, *spans]
        assert started.wait(SECONDS)
        taken = list(spans)
        finished.set()
        return taken

    taken = sorted(threads.in_threads(work, shares))
    assert taken == [[*shares[0], *shares[1][:0:-1]], [shares[1][0]]]


def counts(row):
    row.n += 1


def test_a_step_does_not_wait_for_threads_that_are_busy_elsewhere():
    env, free = small(counts, size=500), threading.Event()
    threads._pool().offer([partial(free.wait, SECONDS)] * max(len(threads._pool().threads), 2))
    env.rollout(4)
    assert threads._pool().jobs.qsize() >= 8
    free.set()
    assert env.variables["n"].tolist() == [4] * 500


@pytest.mark.parametrize("further", [0, 3])
def test_interrupts_wait_for_the_span_under_way_and_no_other_starts(further):
    shares, started, done = threads.shares(999, 2, 16), threading.Event(), []

    def work(thread, spans):
        if not thread:
            assert started.wait(SECONDS)
            raise KeyboardInterrupt
        for span in spans:
            started.set()
            time.sleep(0.3)
            for _ in range(further):
                signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
                time.sleep(0.1)
            done.append(span)

    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threads.in_threads(work, shares)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert done == [shares[1][0]]


def test_an_interrupted_step_needs_a_reset_even_if_no_handler_gets_to_run(monkeypatch):
    env = small(counts)
    data = env.rand_action(env.reset())
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(env._lives._backend, "run", lambda *_: signal.default_int_handler(2, None))
        env._lives.step_for_caller([data["a", "action"]], None, None)
    with pytest.raises(CallOrderError, match="reset"):
        env.step(data)


def on_both_threads(work):
    both = threading.Barrier(2, timeout=SECONDS)

    def together(thread, spans):
        both.wait()
        return work(thread)

    return threads.in_threads(together, threads.shares(2, 2, 16))


def test_what_another_thread_raises_reaches_the_caller_and_the_thread_lives_on():
    with pytest.raises(SystemExit):
        on_both_threads(lambda thread: thread and sys.exit())
    assert sorted(on_both_threads(int)) == [0, 1]


def test_every_thread_rounds_as_the_caller_does():
    try:
        for flush in False, True, False:
            flushed = torch.set_flush_denormal(flush) and flush
            tiny = on_both_threads(lambda thread: np.float32(1e-30) * np.float32(1e-10) == 0)
            assert tiny == [flushed] * 2
    finally:
        torch.set_flush_denormal(False)


LATE = """
import atexit, threading
from marl_envs.authoring.kernel import threads

def count(how):
    shares = threads.shares(99, how, 1)
    print(sum(threads.in_threads(lambda _, own: sum(b - a for a, b in own), shares)), flush=True)

atexit.register(count, 3)
threading.Thread(target=lambda: (threading.main_thread().join(), count(2))).start()
"""


def test_threads_serve_after_the_main_one_has_ended():
    assert subprocess.check_output([sys.executable, "-c", LATE], timeout=120).split() == [b"99"] * 2


@pytest.mark.parametrize("rows", [5, 67, 1001])
def test_a_bad_action_in_any_row_moves_none(rows):
    env = small(counts, size=rows)
    env.rollout(3)
    for row in {*range(0, rows, 1 + rows // 40), rows - 2, rows - 1}:
        data = env.rand_action(env.current_input())
        data["a", "action"][row, row % 2] = 3
        with pytest.raises(InputError, match="action"):
            env.step_and_maybe_reset(data)
        assert torch.equal(env.variables["n"], torch.full((rows,), 3))
