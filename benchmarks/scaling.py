"""Asynchronous steps against synchronous ones, and Ray's actors against local workers."""

import random
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

from benchmarks.counting import AGENTS, lengths, ours
from benchmarks.local_ray import local_ray
from benchmarks.timing import Result, duration, in_turns, stepper
from marl_envs import ParallelEnv, RayEnv, make
from marl_envs.testing import CountingEnv

SIZES = 64, 1024, 16_384


class Uneven(CountingEnv):
    def on_step(self, actions: Any) -> Any:
        time.sleep(0.02 if random.random() < 0.1 else 0.001)
        return super().on_step(actions)


class Laborious(CountingEnv):
    """A step keeps its core busy for 5 ms, the counting included."""

    def on_step(self, actions: Any) -> Any:
        end = time.perf_counter() + 0.005
        result = super().on_step(actions)
        while time.perf_counter() < end:
            pass
        return result


def asynchronous(workers: int = 8, rows: int = 32) -> Iterator[Result]:
    batch = partial(ParallelEnv, workers, partial(Uneven, lengths(rows), AGENTS))
    work = f"{workers} uneven workers of {rows} rows, send and recv over synchronous steps"
    yield _over_synchronous(work, batch(), batch())
    yield _over_synchronous("the same under three transforms", ours(batch()), ours(batch()))


def _over_synchronous(work: str, env: Any, waiting: Any) -> Result:
    key, actions = ("agents", "action"), env.rand_action()["agents", "action"]
    workers, surplus = len(actions), 0

    def as_many_steps() -> None:
        """As many steps of single workers as one synchronous step has."""
        nonlocal surplus
        while surplus < workers:
            _, data, rows = env.recv()
            env.send(data.set(key, actions[: len(data)]), rows)
            surplus += len(data)
        surplus -= workers

    with env, waiting:
        env.send(env.reset().set(key, actions))
        fast, slow = in_turns(as_many_steps, stepper(waiting), rounds=7, seconds=1.5)
    figures = f"{workers / fast:,.0f} and {workers / slow:,.0f} worker steps/s"
    return Result(work, figures, slow / fast, 2.5)


def ray_steps() -> Iterator[Result]:
    with local_ray(cpus=2):
        for rows in SIZES:
            spread = partial(make, "mpe/simple_spread", 2 * rows, 2)
            work = f"mpe/simple_spread, 2 shards of {rows:,} rows"
            yield _ray_over_local(work, spread(backend="ray"), spread(), None)
        for rows in SIZES:
            factory = partial(Laborious, lengths(rows), AGENTS)
            work = f"5 ms of simulation, 2 shards of {rows:,} rows"
            yield _ray_over_local(work, RayEnv(2, factory), ParallelEnv(2, factory), 0.7)


def _ray_over_local(work: str, remote: Any, local: Any, target: float | None) -> Result:
    with remote, local:
        slow, fast = in_turns(stepper(remote), stepper(local))
    figures = f"Ray {duration(slow)}, local {duration(fast)}"
    return Result(f"{work}: Ray's share of the local speed", figures, fast / slow, target)
