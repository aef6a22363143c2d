"""`marl_envs.Collector` with a small policy, against TorchRL's on the same env."""

import itertools
import statistics
import time
from functools import partial

import psutil
import torch
import torchrl.collectors
from tensordict.nn import TensorDictModule

import marl_envs
from benchmarks.timing import Result, duration, in_turns, medians, seconds_a_call, stepper
from benchmarks.worlds import SPREAD, bare_kernel, on_threads, out_of_phase, staggered

STEPS = 100


class Greedy(torch.nn.Sequential):
    def __init__(self, *sizes):
        layers = [
            x
            for a, b in itertools.pairwise(sizes)
            for x in (torch.nn.Linear(a, b), torch.nn.Tanh())
        ]
        super().__init__(*layers[:-1])

    def forward(self, observation):
        return super().forward(observation).argmax(-1)


def mlp(*sizes, group="agent", device=None):
    return TensorDictModule(
        Greedy(*sizes).to(device), [(group, "observation")], [(group, "action")]
    )


def batches(kind, env, policy, **options):
    """A function that collects one batch. The collector's reset would put the rows in phase."""
    options.update(frames_per_batch=STEPS * env.batch_size.numel())
    collector = kind(env, policy, auto_register_policy_transforms=False, **options)
    for phase in range(24):
        env.rand_step()
        rows = torch.arange(env.batch_size.numel(), device=env.device) % 25 == phase
        env.reset({"_reset": rows.view(env.batch_size)})
    collector.reset(index=[])
    return partial(next, iter(collector))


def versus_torchrl(rows=64):
    kinds, policy = (marl_envs.Collector, torchrl.collectors.Collector), mlp(18, 64, 5)
    calls = [batches(kind, marl_envs.make(SPREAD, rows, seed=0), policy) for kind in kinds]
    ours, theirs = (seconds / STEPS for seconds in in_turns(*calls))
    figures = f"ours {duration(ours)}, TorchRL's Collector {duration(theirs)}"
    yield Result(f"collecting {SPREAD}, {rows} rows, an 18-64-5 MLP", figures, theirs / ours, 2)


def share(rows=1_024, rounds=15):
    module, spent = mlp(18, 64, 64, 5), 0.0

    def policy(data):
        nonlocal spent
        start = time.perf_counter()
        module(data)
        spent += time.perf_counter() - start
        return data

    collect = batches(marl_envs.Collector, marl_envs.make(SPREAD, rows, seed=0), policy)
    kernel, shares, totals = bare_kernel(rows), [], []
    for _ in range(rounds):
        spent, start = STEPS * seconds_a_call(kernel, 0.05), time.perf_counter()
        collect()
        totals.append((time.perf_counter() - start) / STEPS)
        shares.append(spent / STEPS / totals[-1])
    work = f"collecting {rows:,} rows, an 18-64-64-5 MLP: share in the policy and the kernel"
    yield Result(work, duration(statistics.median(totals)), statistics.median(shares), 0.85)


def workers(rows=65_536):
    alone = stepper(env := staggered(rows), data=env.current_input())
    with marl_envs.make(SPREAD, rows, 2, seed=0) as env:
        together = stepper(env, data=out_of_phase(env))
        one, two = medians(
            partial(on_threads, 1, alone, 0.5), partial(seconds_a_call, together, 0.5), rounds=7
        )
    work = f"{SPREAD}, {rows:,} rows: 2 workers over one thread"
    yield Result(work, f"{duration(two)}, {duration(one)}", one / two, 1.4)


def memory(rows=1_024, steps=20):
    process, env = psutil.Process(), marl_envs.make(SPREAD, rows, seed=0)
    policy = mlp(18, 5)
    env.rollout(2, policy)
    before, sizes = process.memory_info().rss, []
    collector = marl_envs.Collector(env, policy, frames_per_batch=rows * steps)
    for batch in itertools.islice(collector, 1_000):  # noqa: B007
        sizes.append(process.memory_info().rss - before)
    early, late, own = max(sizes[:100]) / 2**20, max(sizes) / 2**20, batch.bytes() / 2**20
    figures = f"{late:.0f} MiB, {own:.0f} MiB"
    yield Result("collecting: memory over one batch", figures, late / own, 2.2, at_most=True)
    work = "collecting: memory over 1,000 batches, over the first 100"
    yield Result(work, f"{late:.0f} MiB, {early:.0f} MiB", late / early, 1.05, at_most=True)
