"""The MAPPO baseline against the tutorial's MAPPO, with the same networks and settings."""

import torch

import marl_envs
from baselines import mappo, runs
from benchmarks.timing import Result, in_turns
from tutorials import mappo as tutorial

TASK = "mpe/simple_spread"


def weights(module):
    return sum(x.numel() for x in module.parameters())


def speed(rounds=7, seconds=1.5):
    theirs = tutorial.TASKS[TASK]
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
        times = in_turns(
            lambda: next(lines), lambda: other.update(next(batches)), rounds=rounds, seconds=seconds
        )
        batches.close()
    ours, peer = (theirs.rows * theirs.steps / time for time in times)
    figures = f"the baseline {ours:,.0f} frames a second, the tutorial {peer:,.0f}"
    yield Result(f"MAPPO on {TASK}, one thread", figures, ours / peer, 2)
