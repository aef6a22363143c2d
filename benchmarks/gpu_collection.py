"""`python -m benchmarks.gpu_collection`: a captured `Collector`, against JaxMARL and TorchRL.

`--smoke` tries this file out on the CPU, with few rows and no graph. Its figures mean nothing.
"""

import os
import subprocess
import sys
from functools import partial
from itertools import chain

import torch
import torchrl.collectors
from torchrl.envs import VmasEnv

import marl_envs
from benchmarks.collection import STEPS, batches, mlp
from benchmarks.gpu import main
from benchmarks.timing import Result, duration, in_turns, medians
from benchmarks.worlds import SPREAD, on_threads, spread

SIZES = 18, 64, 64, 5


def seconds_a_step(collect, device, **timing):
    def run():
        collect()
        torch.get_device_module(device).synchronize()

    for _ in range(2):  # The first batches make the graph.
        run()
    return in_turns(run, **timing)[0] / STEPS


def jaxmarl_seconds(rows, device, rounds):
    command = [sys.executable, "-m", "benchmarks.jaxmarl_rollout", *map(str, (rows, STEPS, rounds))]
    settings = {"JAX_PLATFORMS": device, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    return float(subprocess.check_output(command, env={**os.environ, **settings}).split()[-1])


def compare(device, sizes, rounds):
    def ours(id, rows):
        env, policy = marl_envs.make(id, rows, seed=0, device=device), mlp(*SIZES, device=device)
        collect = batches(marl_envs.Collector, env, policy, capture=device == "cuda")
        return seconds_a_step(collect, device, rounds=rounds)

    for rows in sizes:
        mine, theirs = ours(SPREAD, rows), jaxmarl_seconds(rows, device, rounds)
        figures = f"ours {duration(mine)}, JaxMARL's scan {duration(theirs)}"
        yield Result(f"collecting {SPREAD}, {rows:,} rows", figures, theirs / mine, 1.3)
    rows = sizes[0]
    env = VmasEnv(
        "simple_spread", num_envs=rows, continuous_actions=False, device=device, max_steps=25
    )
    width = env.observation_spec["agents", "observation"].shape[-1]
    policy = mlp(width, *SIZES[1:], group="agents", device=device)
    peer = torchrl.collectors.Collector(
        env, policy, frames_per_batch=STEPS * rows, auto_register_policy_transforms=False
    )
    mine, theirs = ours(f"{SPREAD}_tensor", rows), seconds_a_step(peer.next, device, rounds=rounds)
    figures = f"ours {duration(mine)}, TorchRL on its VmasEnv {duration(theirs)}"
    yield Result(f"collecting {SPREAD}_tensor, {rows:,} rows", figures, theirs / mine, 15)


def all_cores(rows=65_536):
    """On the CPU: a GPU's machine is where many cores are at hand."""
    step, cores = spread(rows), os.cpu_count()
    one, every = medians(*(partial(on_threads, n, step, 0.3) for n in (1, cores)), rounds=5)
    work = f"{SPREAD}, {rows:,} rows on the CPU: {cores} threads over one"
    target = 7 if cores >= 16 else None
    yield Result(work, f"{duration(every)}, {duration(one)}", one / every, target)


if __name__ == "__main__":
    main(
        "gpu-collection",
        lambda: chain(all_cores(), compare("cuda", (1_024, 16_384), 5)),
        lambda: chain(all_cores(64), compare("cpu", (4,), 1)),
    )
