"""The cost of the framework itself: an env that does almost nothing, with three transforms."""

from functools import partial

import psutil
import torch
import torchrl.envs

import marl_envs
from benchmarks.plain_env import PlainCountingEnv
from benchmarks.timing import Result, duration, in_turns, stepper, versus
from marl_envs.testing import CountingEnv

ROWS, AGENTS = 64, 3


def lengths(rows):
    return 20 + torch.arange(rows) % 17


def ours(env):
    own = marl_envs.transforms
    return marl_envs.TransformedEnv(env, [own.InitTracker(), own.StepCounter(), own.RewardSum()])


def theirs(env):
    own = torchrl.envs
    return own.TransformedEnv(
        env, own.Compose(own.InitTracker(), own.StepCounter(), own.RewardSum())
    )


def speed():
    yield versus(
        "counting, 64 rows x 3 agents, one process",
        ours(CountingEnv(lengths(ROWS), AGENTS)),
        theirs(PlainCountingEnv(lengths(ROWS), AGENTS)),
        target=6,
    )
    plain = partial(PlainCountingEnv, lengths(ROWS // 2), AGENTS)
    native = partial(CountingEnv, lengths(ROWS // 2), AGENTS)
    for work, factory, target in (
        ("the same on 2 workers", native, 10),
        ("a plain TorchRL env on 2 of our workers", plain, 3),
    ):
        env = ours(marl_envs.ParallelEnv(2, factory))
        yield versus(work, env, theirs(torchrl.envs.ParallelEnv(2, plain)), target)


def respawns():
    lifetimes = 5 + torch.arange(ROWS * AGENTS).view(ROWS, AGENTS) % 13
    envs = [
        ours(CountingEnv(lengths(ROWS), AGENTS, lifetimes=lifetimes, respawn=True)),
        ours(CountingEnv(lengths(ROWS), AGENTS, lifetimes=lifetimes)),
        ours(CountingEnv(lengths(ROWS), AGENTS)),
    ]
    respawning, mortal, immortal = in_turns(*map(stepper, envs))
    for other, seconds in ("deaths and no respawns", mortal), ("no deaths at all", immortal):
        work, figures = (
            f"counting with respawns, over {other}",
            f"{duration(respawning)}, {duration(seconds)}",
        )
        yield Result(work, figures, respawning / seconds, 1.3, at_most=True)


def scaling():
    sizes = 4_096, 40_960
    small, large = in_turns(*(stepper(ours(CountingEnv(lengths(n), AGENTS))) for n in sizes))
    figures = f"{duration(large)}, {duration(small)}"
    yield Result("time a step, 40,960 rows over 4,096", figures, large / small, 10, at_most=True)


def memory():
    factory = partial(CountingEnv, lengths(ROWS // 2), AGENTS)
    with ours(marl_envs.ParallelEnv(2, factory)) as env:
        step, sizes = stepper(env), []
        for steps in 5_000, 100_000:
            for _ in range(steps):
                step()
            processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
            sizes.append(sum(process.memory_full_info().uss for process in processes) / 2**20)
    figures = f"{sizes[1]:.1f} MiB, {sizes[0]:.1f} MiB"
    work = "private memory on 2 workers, after 100,000 steps over before"
    yield Result(work, figures, sizes[1] / sizes[0], 1.01, at_most=True)
