"""VMAS at 4,096 rows, of which 1% end on each step."""

import torch
from torchrl.envs import VmasEnv

import marl_envs
from benchmarks.timing import Result, duration, in_turns, versus

ROWS, LIMIT = 4_096, 100


def stagger(env):
    """Spread the rows evenly over the episode, so that 1 in 100 meets the limit on each step."""
    simulator = env._env if isinstance(env, VmasEnv) else env.simulator
    simulator.steps[:] = torch.arange(ROWS) % LIMIT


def speed():
    for scenario, target, seconds in ("simple_spread", 6, 1.0), ("navigation", 1.7, 2.5):
        yield versus(
            f"VMAS {scenario}, 4,096 rows, 1% ending each step",
            marl_envs.make(f"vmas/{scenario}", ROWS, seed=0, max_steps=LIMIT),
            VmasEnv(scenario, num_envs=ROWS, seed=0, max_steps=LIMIT),
            target,
            stagger=stagger,
            rounds=5,
            seconds=seconds,
        )


def half_reset():
    env = marl_envs.make("vmas/simple_spread", ROWS, seed=0)
    env.reset()
    mask = {"_reset": torch.arange(ROWS) % 2 == 0}
    half, full = in_turns(lambda: env.reset(mask), env.reset)
    work = "VMAS simple_spread, a reset of 2,048 rows over one of all 4,096"
    yield Result(work, f"{duration(half)}, {duration(full)}", half / full, 2, at_most=True)
