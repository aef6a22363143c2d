"""The MAPPO baseline against the tutorial's MAPPO, with the same networks and settings.

The baseline fits its actor and its critic in a thread each. So the tutorial gets both cores too,
and its better result counts.
"""

import os
import threading
from dataclasses import replace
from functools import partial

import torch

import marl_envs
from baselines import mappo, runs
from benchmarks.timing import Result, medians
from benchmarks.worlds import on_threads
from tutorials import mappo as tutorial

TASK = "mpe/simple_spread"


def weights(module):
    return sum(x.numel() for x in module.parameters())


def on_one_core(measure):
    cores = os.sched_getaffinity(0)
    for thread in threading.enumerate():
        os.sched_setaffinity(thread.native_id, [min(cores)])
    try:
        return measure()
    finally:
        for thread in threading.enumerate():
            os.sched_setaffinity(thread.native_id, cores)


def speed(rounds=7, seconds=1.5):
    theirs = replace(tutorial.TASKS[TASK], iterations=10**6)  # It must outlast the timing.
    shared = "rows", "steps", "epochs", "minibatches", "learning_rate", "gamma"
    settings = mappo.Settings(
        env=TASK,
        frames=10**9,
        team_reward=False,
        agent_ids=False,
        **{name: getattr(theirs, name) for name in shared},
    )
    torch.set_num_threads(1)
    with settings.make_env(settings.rows, seed=0) as env:
        learner = runs.start(mappo.MAPPO, settings, env)
        other_env = marl_envs.make(TASK, theirs.rows, seed=0)
        other = tutorial.Learner(other_env, theirs)
        assert weights(learner) == weights(other.loss)
        lines = runs.iterations(learner, env)
        batches = tutorial.collect(other_env, other.actor, theirs)
        baseline, peer = partial(next, lines), lambda: other.update(next(batches))
        runs_on = (1, baseline), (1, peer), (2, peer)
        measures = [partial(on_threads, *x, seconds) for x in runs_on]
        times = medians(*measures, partial(on_one_core, measures[0]), rounds=rounds)
        batches.close()
    ours, one, two, cramped = (theirs.rows * theirs.steps / time for time in times)
    figures = (
        f"the baseline {ours:,.0f} frames a second; the tutorial {one:,.0f} with one of torch's "
        f"threads, and {two:,.0f} with two"
    )
    yield Result(f"MAPPO on {TASK}, two cores", figures, ours / max(one, two), 2)
    figures = f"the baseline {cramped:,.0f} frames a second, the tutorial {one:,.0f}"
    yield Result(f"MAPPO on {TASK}, one core", figures, cramped / one, None)
