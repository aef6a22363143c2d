"""How a kernel's rows are shared among threads."""

import threading
from itertools import chain, product

import pytest
import torch
from support.small_kernel import small

from marl_envs import InputError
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

    assert threads.in_threads(work, shares) == [[*shares[0], *shares[1][:0:-1]], [shares[1][0]]]


def counts(row):
    row.n += 1


def test_a_step_does_not_wait_for_threads_that_are_busy_elsewhere():
    env, free, pool = small(counts, size=500), threading.Event(), threads._pool()
    others = [pool.submit(free.wait, SECONDS) for _ in range(pool._max_workers)]
    env.rollout(4)
    free.set()
    assert all(other.result() for other in others)
    assert env.variables["n"].tolist() == [4] * 500


def test_an_interrupt_waits_for_the_span_under_way_and_starts_no_other():
    shares, started, done = threads.shares(999, 2, 16), threading.Event(), []

    def work(thread, spans):
        if not thread:
            assert started.wait(SECONDS)
            raise KeyboardInterrupt
        for span in spans:
            started.set()
            threading.Event().wait(0.3)
            done.append(span)

    with pytest.raises(KeyboardInterrupt):
        threads.in_threads(work, shares)
    assert done == [shares[1][0]]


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
