"""Overcooked, Hanabi and SMAX against JaxMARL's on the CPU, with legal actions and resets."""

from functools import partial

import torch

import marl_envs
from benchmarks.jaxmarl_peer import jaxmarl, seconds_a_turn
from benchmarks.timing import Result, duration, medians

# Each id with its options, its target, and the steps over which the rows' starts are spread.
CASES = [
    ("overcooked/cramped_room", {}, 8, 400),
    ("hanabi/full", {}, 20, 30),
    ("hanabi/full", {"weighted_knowledge": True}, 20, 30),
    ("smax/2s3z", {}, 8, 30),
]


def player(id, rows, spread, **options):
    """Two functions: one draws legal actions, and the other takes a step with them."""
    env = marl_envs.make(id, rows, seed=0, **options)
    data = env.reset()

    def draw():
        env.rand_action(data)

    def step():
        nonlocal data
        _, data = env.step_and_maybe_reset(data)

    for phase in range(spread):
        draw()
        step()
        data = env.reset({"_reset": torch.arange(rows) % spread == phase})
    return draw, step


def speed(rows=1_024, rounds=7, seconds=0.5, cases=CASES):
    torch.set_num_threads(1)
    with jaxmarl("cpu") as peer:
        for id, options, target, spread in cases:
            ours, theirs = medians(
                partial(seconds_a_turn, *player(id, rows, spread, **options), seconds),
                partial(peer, id, rows, seconds),
                rounds=rounds,
            )
            figures = (
                f"ours on one thread {duration(ours)}, or {rows / ours / 1e6:.2f} M env-steps a "
                f"second; JaxMARL {duration(theirs)}"
            )
            work = ", ".join([id, *options, f"{rows:,} rows"])
            yield Result(work, figures, theirs / ours, target)
