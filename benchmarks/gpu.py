"""`python -m benchmarks.gpu`: compiled worlds on a GPU, against JaxMARL on the same card.

`--smoke` tries this file out on the CPU, with few rows and no graph. Its figures mean nothing.
"""

import argparse
import sys
from dataclasses import asdict
from functools import partial
from itertools import chain

import torch

import marl_envs
from benchmarks import page
from benchmarks.jaxmarl_peer import SCAN_STEPS, jaxmarl
from benchmarks.timing import HEADER, Result, duration, medians, seconds_a_call, stepper
from benchmarks.worlds import SPREAD, staggered
from marl_envs.collection.capture import graph_of

TARGET, GAME_TARGET = 3, 2
GAMES = "overcooked/cramped_room", "smax/2s3z", "hanabi/full"


def captured(step, device):
    """A function that replays `step()`, and gives its results, which are always the same tensors.

    The CPU has no graphs, so there it is `step` itself.
    """
    if device.type == "cpu":
        return step
    results = []
    graph = graph_of(lambda: results.append(step()), device)

    def replay(step=step):  # The graph uses the memory of the tensors that `step` holds.
        graph()
        return results[0]

    return replay


def replayer(env, data):
    return captured(partial(env.step_and_maybe_reset, data), env.device)


def from_python(env):
    return stepper(env, data=env.current_input())


def in_a_graph(env):
    data = env.rand_action(env.current_input())
    env.step_and_maybe_reset(data)  # What is set up at the first step must not be captured.
    return replayer(env, data)


def playing_in_a_graph(env):
    """Each step draws legal actions first, as the peer's does."""
    data, (group,) = env.reset(), env.group_map
    spec, mask = env.full_action_spec[group, "action"], (group, "action_mask")
    legal = data.get(mask, torch.ones(*spec.shape, spec.n, dtype=torch.bool, device=env.device))

    def step():
        data[group, "action"] = (torch.rand(legal.shape, device=env.device) + 2 * legal).argmax(-1)
        legal.copy_(env.step_and_maybe_reset(data)[1].get(mask, legal))

    step()
    return captured(step, env.device)


def seconds_a_step(step, device, seconds):
    """As for JaxMARL, the host waits for the card once after many steps."""

    def run():
        for _ in range(SCAN_STEPS):
            step()
        torch.get_device_module(device).synchronize()

    return seconds_a_call(run, seconds) / SCAN_STEPS


def compare(device, sizes, rounds, seconds):
    ways = {
        "stepped from Python": (from_python, "queue", "jitted step", sizes[:2]),
        "replayed in a CUDA graph": (in_a_graph, "scan", "scan", sizes),
    }
    with jaxmarl(device) as peer:
        for work, (prepare, way, name, own_sizes) in ways.items():
            for rows in own_sizes:
                env = staggered(rows, device)
                ours, theirs = medians(
                    partial(seconds_a_step, prepare(env), device, seconds),
                    partial(peer, way, rows, seconds),
                    rounds=rounds,
                )
                # This raises a fault that a graph has kept, which would have stopped the rows.
                ended = env.step(env.rand_action(env.current_input()))["next", "done"]
                figures = (
                    f"ours {duration(ours)}, JaxMARL's {name} {duration(theirs)}; "
                    f"{ended.float().mean():.0%} of rows end each step"
                )
                yield Result(f"{SPREAD}, {rows:,} rows, {work}", figures, theirs / ours, TARGET)


def compare_games(device, rows, rounds, seconds):
    with jaxmarl(device) as peer:
        for id in GAMES:
            env = marl_envs.make(id, rows, seed=0, device=device)
            ours, theirs = medians(
                partial(seconds_a_step, playing_in_a_graph(env), device, seconds),
                partial(peer, f"scan:{id}", rows, seconds),
                rounds=rounds,
            )
            env.current_input()  # This raises a fault that the graph has kept.
            work = f"{id}, {rows:,} rows, replayed in a CUDA graph"
            figures = f"ours {duration(ours)}, JaxMARL's scan {duration(theirs)}"
            yield Result(work, figures, theirs / ours, GAME_TARGET)


def main(name, measure, smoke):
    """The command of a file of GPU benchmarks. Each of the two functions gives its results."""
    parser = argparse.ArgumentParser(description=sys.modules["__main__"].__doc__)
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--smoke", action="store_true")
    choice.add_argument("--publish", action="store_true", help="put the results into the docs")
    args, results = parser.parse_args(), []
    if not (args.smoke or torch.cuda.is_available()):
        sys.exit(f"These benchmarks need an NVIDIA GPU, and torch {torch.__version__} sees none.")
    place = "A smoke run on the CPU" if args.smoke else torch.cuda.get_device_name()
    print(f"{place}, torch {torch.__version__}\n\n{HEADER}", flush=True)
    for result in smoke() if args.smoke else measure():
        print(result, flush=True)
        results.append(asdict(result))
    if args.publish:
        page.store(name, results, order=("gpu-worlds", "gpu-collection"), card=place)
        page.PAGE.write_text(page.text())


if __name__ == "__main__":
    ROWS = 1_024, 16_384, 262_144
    main(
        "gpu-worlds",
        lambda: chain(compare("cuda", ROWS, 7, 0.3), compare_games("cuda", ROWS[1], 7, 0.3)),
        lambda: chain(compare("cpu", (50,), 1, 0.05), compare_games("cpu", 4, 1, 0.05)),
    )
