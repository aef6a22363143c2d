"""The counter of trajectory ids: its range, and other processes that share it."""

import multiprocessing

import pytest
import torch
from torchrl.collectors.utils import _TrajectoryPool

from marl_envs import Collector, make
from marl_envs.testing import CountingEnv

IDS = "collector", "traj_ids"
ENVS = pytest.mark.parametrize(
    "build",
    [lambda: CountingEnv([1, 1]), lambda: make("mpe/simple_spread", 2, max_steps=1)],
    ids=["tensor", "kernel"],
)


@ENVS
@pytest.mark.parametrize("options", [{}, {"return_same_td": True}], ids=["ours", "torchrls"])
def test_ids_go_past_32_bits(build, options):
    collector, start = Collector(build(), frames_per_batch=8, **options), 2**31 - 3
    collector.load_state_dict({**collector.state_dict(), "next_id": start})
    assert collector.next()[IDS].T.flatten().tolist() == [0, 1, *range(start, start + 6)]


class Contested:
    """A lock. Whenever it is free, another process takes an id."""

    def __init__(self, counter):
        self.counter, self.left_at, self.taken = counter, 0, []

    def __enter__(self):
        assert self.counter == self.left_at, "It was advanced without the lock."
        self.taken.append(int(self.counter))
        self.counter += 1

    def __exit__(self, *error):
        self.left_at = int(self.counter)


@ENVS
def test_a_shared_counter_advances_only_behind_its_lock(build):
    pool, env = _TrajectoryPool(multiprocessing.get_context("spawn")), build()
    pool.lock = lock = Contested(pool._traj_id)
    collector = Collector(env, frames_per_batch=8, traj_pool=pool)
    first = collector.next()
    env.rand_step()
    ids = torch.cat([first[IDS], collector.next()[IDS]]).flatten().tolist()
    with lock:
        assert len({*ids, *lock.taken}) == len(ids) + len(lock.taken)
