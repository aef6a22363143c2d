"""Whole-episode collection, with ten times as many episodes as rows."""

import multiprocessing
import resource

import psutil
import torch
from tensordict.nn import TensorDictModule
from torchrl.collectors import Collector

from benchmarks.counting import AGENTS, ROWS, lengths, ours
from benchmarks.timing import Result, in_turns
from marl_envs import collect_episodes
from marl_envs.testing import CountingEnv


class Greedy(torch.nn.Sequential):
    def forward(self, observation):
        return super().forward(observation).argmax(-1)


def set_up(rows):
    network = Greedy(torch.nn.Linear(1, 32), torch.nn.Tanh(), torch.nn.Linear(32, 2))
    policy = TensorDictModule(network, [("agents", "observation")], [("agents", "action")])
    return ours(CountingEnv(lengths(rows), AGENTS)), policy


@torch.no_grad()
def speed():
    """Steps a second that end up in the result; for the collector, in its whole episodes."""
    (env, policy), episodes = set_up(ROWS), 10 * ROWS
    steps = int(collect_episodes(env, policy, episodes)["mask"].sum())
    length = steps // ROWS
    collector = Collector(
        *set_up(ROWS), frames_per_batch=ROWS * 28, trajs_per_batch=episodes, traj_format="padded"
    )
    batches, collected = iter(collector), []
    whole, rollout, trajectories = in_turns(
        lambda: collect_episodes(env, policy, episodes),
        lambda: env.rollout(length, policy, break_when_any_done=False),
        lambda: collected.append(int(next(batches)["collector", "mask"].sum())),
        rounds=7,
        seconds=0.6,
    )
    collector.shutdown()
    rate = steps / whole
    for name, other, target in (
        ("a plain rollout", length * ROWS / rollout, 0.8),
        ("TorchRL's trajs_per_batch", sum(collected) / len(collected) / trajectories, 2),
    ):
        figures = f"{rate:,.0f} steps/s, {other:,.0f}"
        yield Result(f"collect_episodes over {name}", figures, rate / other, target)


def _peak_and_result():
    env, policy = set_up(8_192)
    collect_episodes(env, policy, 1)
    before = psutil.Process().memory_info().rss
    data = collect_episodes(env, policy, 81_920)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before, data.bytes()


def memory():
    # The peak of a process can't be reset, so this takes a new one.
    with multiprocessing.get_context("forkserver").Pool(1) as pool:
        peak, result = pool.apply(_peak_and_result)
    figures = f"{peak / 2**20:,.0f} MiB, {result / 2**20:,.0f} MiB"
    yield Result(
        "collect_episodes, peak memory over the result", figures, peak / result, 2.5, at_most=True
    )
