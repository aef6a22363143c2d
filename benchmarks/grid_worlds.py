"""Level-based foraging and the robot warehouse, against `lbforaging` and `rware`."""

from itertools import cycle

import gymnasium
import torch

import marl_envs
from benchmarks.timing import Result, duration
from benchmarks.worlds import on_one_thread

# Each world's reference, and its time limit.
PEERS = {
    "lbf/8x8-2p-2f-coop": ("lbforaging:Foraging-8x8-2p-2f-coop-v3", 50),
    "rware/tiny-4ag": ("rware:rware-tiny-4ag-v2", 500),
}


def ours(id, rows, limit):
    """A step function with changing random actions, and episodes that are evenly out of phase."""
    env = marl_envs.make(id, rows, seed=0)
    draws = cycle([env.full_action_spec["agent", "action"].rand() for _ in range(61)])
    data = env.reset()

    def step():
        nonlocal data
        _, data = env.step_and_maybe_reset(data.set(("agent", "action"), next(draws)))

    for phase in range(limit):
        step()
        data = env.reset({"_reset": torch.arange(rows) % limit == phase})
    return step


def reference(id):
    """The same for one bare env, with none of Gymnasium's wrappers."""
    env = gymnasium.make(id, disable_env_checker=True).unwrapped
    env.action_space.seed(0)
    draws = cycle([env.action_space.sample() for _ in range(1_009)])
    env.reset(seed=0)

    def step():
        if env.step(next(draws))[2]:
            env.reset()

    return step


def speed(rows=1_024, **timing):
    for id, (peer, limit) in PEERS.items():
        mine, theirs = on_one_thread(ours(id, rows, limit), reference(peer), **timing)
        figures = (
            f"ours {duration(mine)}, or {rows / mine / 1e6:.1f} M env-steps a second; "
            f"`{peer.partition(':')[0]}` {1 / theirs:,.0f}"
        )
        yield Result(f"{id}, {rows:,} rows, one thread", figures, theirs * rows / mine, 1_500)
