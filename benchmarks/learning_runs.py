"""Runs of the MAPPO tutorial: evaluated as they go, or timed. Each gives a record for JSON."""

import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import torch
from torchrl.envs import EnvBase, VmasEnv

import marl_envs
from tutorials.mappo import TASKS, Learner, Settings, collect

Record = dict[str, Any]

CURVE_EPISODES, CURVE_POINTS = 256, 10
EVALUATION_SEED = 1000  # No training run has it, so the starts are new to the policy.

# The peer for each task: a VMAS scenario, with the options that bring it nearest to the task.
PEERS = {
    "mpe/simple_spread": {"scenario": "simple_spread", "continuous_actions": False},
    "vmas/navigation": {"scenario": "navigation"},
}


@dataclass(frozen=True)
class Setup:
    make_env: Callable[..., EnvBase]  # takes `num_envs`, `seed` and `max_steps`
    settings: Settings

    def env(self, rows: int, seed: int) -> EnvBase:
        return self.make_env(num_envs=rows, seed=seed, max_steps=self.settings.max_steps)

    def score(self, learner: Learner | None, episodes: int, rows: int | None = None) -> Record:
        """The team's mean return, with its interval. With no learner, the team acts at random."""
        group = self.settings.group
        policy = None if learner is None else {group: learner.actor}
        env = self.env(rows or episodes, EVALUATION_SEED)
        try:
            result = marl_envs.evaluate(env, policy, episodes, EVALUATION_SEED, progress=False)
        finally:
            env.close()
        return asdict(result.groups[group].episode_return)


def ours(task: str) -> Setup:
    return Setup(partial(marl_envs.make, task), TASKS[task])


def peer(task: str) -> Setup:
    return Setup(partial(VmasEnv, **PEERS[task]), replace(TASKS[task], group="agents"))


def real_mpe2(num_envs: int, seed: int, max_steps: int) -> EnvBase:
    from mpe2 import simple_spread_v4

    factory = partial(simple_spread_v4.parallel_env, max_cycles=max_steps)
    return marl_envs.from_pettingzoo(factory, num_envs=num_envs, seed=seed, return_state=False)


def start(setup: Setup, seed: int) -> tuple[EnvBase, Learner]:
    env = setup.env(setup.settings.rows, seed)
    torch.manual_seed(seed)
    return env, Learner(env, setup.settings)


def learn(task: str, seed: int, episodes: int) -> Record:
    """One training run. The last policy is the one reported, whatever the curve showed."""
    setup = ours(task)
    settings = setup.settings
    env, learner = start(setup, seed)
    curve_episodes = min(episodes, CURVE_EPISODES)
    curve = [{"frames": 0, **setup.score(learner, curve_episodes)}]
    marks = {settings.iterations * point // CURVE_POINTS for point in range(1, CURVE_POINTS + 1)}
    for iteration, batch in enumerate(collect(env, learner.actor, settings), 1):
        learner.update(batch)
        if iteration in marks:
            frames = iteration * batch.numel()
            curve.append({"frames": frames, **setup.score(learner, curve_episodes)})
    record = {"task": task, "seed": seed, "curve": curve}
    record |= {"random": setup.score(None, episodes), "trained": setup.score(learner, episodes)}
    if task == "mpe/simple_spread":
        record["mpe2"] = Setup(real_mpe2, settings).score(learner, episodes, rows=50)
    return record


def timed(setup: Setup, seed: int, episodes: int) -> Record:
    """Seconds from making the env to the last update, and the part of them spent collecting."""
    # One iteration first, so that nobody's time has imports or Numba's compiler in it.
    for settings in replace(setup.settings, iterations=1), setup.settings:
        began = time.perf_counter()
        env, learner = start(setup, seed)
        collecting, asked = 0.0, time.perf_counter()
        for batch in collect(env, learner.actor, settings):
            collecting += time.perf_counter() - asked
            learner.update(batch)
            asked = time.perf_counter()
        total = time.perf_counter() - began
    return {"total": total, "collecting": collecting, "trained": setup.score(learner, episodes)}


def compare_times(task: str, seed: int, episodes: int) -> Record:
    record = {"task": task, "ours": timed(ours(task), seed, episodes)}
    if task in PEERS:
        record["peer"] = timed(peer(task), seed, episodes)
    return record
