"""Kills workers at seeded steps of a long run, and checks every row of every step against a model.

`python -m benchmarks.soak [FRAMES [KILLS]]`; by default a million frames and 100 kills.
"""

import logging
import os
import random
import sys
from functools import partial

import psutil
import torch

from benchmarks.counting import AGENTS, lengths, ours
from benchmarks.timing import Result, duration, in_turns, stepper
from marl_envs import ParallelEnv
from marl_envs.testing import CountingEnv

WORKERS, ROWS = 2, 32


class Traceable(CountingEnv):
    def pid(self):
        return os.getpid()


def private_mib(pids):
    return sum(psutil.Process(pid).memory_full_info().uss for pid in pids) / 2**20


def soak(frames=1_000_000, kills=100, seed=0):
    """Returns the memory in use after the first tenth of the run, and at its end."""
    rng, steps = random.Random(seed), frames // (WORKERS * ROWS)
    victims = {step: rng.randrange(WORKERS) for step in rng.sample(range(steps - 1), kills)}
    factory = partial(Traceable, lengths(ROWS), AGENTS)
    batch = ParallelEnv(WORKERS, factory, on_failure="restart", max_restarts=kills)
    age, limit, sizes = torch.zeros(WORKERS, ROWS), lengths(ROWS), []

    def expect(data, step, **flags):
        ages = ("agents", "observation"), ("agents", "episode_reward"), ("step_count",)
        for key, value in {**dict.fromkeys(ages, age), **flags}.items():
            if not (data[key].reshape(WORKERS, ROWS, -1) == value[..., None]).all():
                raise AssertionError(f"{key} differs from the model at step {step}")

    with ours(batch) as env:
        data = env.reset()
        for step in range(steps):
            faulted = torch.zeros(WORKERS, ROWS, dtype=torch.bool)
            if step in victims:
                psutil.Process(batch.pid()[victims[step]]).kill()
                faulted[victims[step]] = True
            transition, data = env.step_and_maybe_reset(env.rand_action(data))
            age += ~faulted
            ended = age >= limit
            expect(transition["next"], step, faulted=faulted, truncated=faulted, terminated=ended)
            age[ended | faulted] = 0
            expect(data, step, is_init=ended | faulted)
            if step in (steps // 10, steps - 1):
                sizes.append(private_mib([os.getpid(), *batch.pid()]))
    if sum(batch.restarts) != kills:
        raise AssertionError(f"{kills} kills led to {batch.restarts} restarts")
    return sizes


def long_run(*settings):
    logging.getLogger("marl_envs").setLevel(logging.ERROR)
    early, late = soak(*settings)
    work = "soak, every row as the model has it: memory at the end over the first tenth"
    yield Result(work, f"{late:.1f} MiB, {early:.1f} MiB", late / early, 1.02, at_most=True)


def cost_of_restarts():
    factory = partial(CountingEnv, lengths(ROWS), AGENTS)
    with (
        ours(ParallelEnv(WORKERS, factory, on_failure="restart")) as guarded,
        ours(ParallelEnv(WORKERS, factory, timeout=None)) as bare,
    ):
        slow, fast = in_turns(stepper(guarded), stepper(bare), rounds=61, seconds=0.1)
    work = "counting on 2 workers, with restarts and a timeout over neither"
    yield Result(work, f"{duration(slow)}, {duration(fast)}", slow / fast, 1.05, at_most=True)


if __name__ == "__main__":
    print(*long_run(*map(int, sys.argv[1:])))
