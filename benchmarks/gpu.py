"""`python -m benchmarks.gpu`: `simple_spread` on a GPU, against JaxMARL on the same card.

`--smoke` tries this file out on the CPU, with few rows and no graph. Its figures mean nothing.
"""

import argparse
import sys
from functools import partial

import torch

from benchmarks.jaxmarl_peer import SCAN_STEPS, jaxmarl
from benchmarks.timing import HEADER, Result, duration, medians, seconds_a_call, stepper
from benchmarks.worlds import SPREAD, staggered

TARGET = 3


def replayer(env, data):
    """A function that replays one captured `step_and_maybe_reset(data)`, and gives its results.

    They are the same tensors each time. The CPU has no graphs, so there it takes the step itself.
    """
    if env.device.type == "cpu":
        return partial(env.step_and_maybe_reset, data)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = env.step_and_maybe_reset(data)

    def replay():
        graph.replay()
        return results

    return replay


def from_python(env):
    return stepper(env, data=env.current_input())


def in_a_graph(env):
    data = env.rand_action(env.current_input())
    env.step_and_maybe_reset(data)  # What is set up at the first step must not be captured.
    return replayer(env, data)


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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--smoke", action="store_true")
    if parser.parse_args().smoke:
        place, results = "A smoke run on the CPU", compare("cpu", (50,), 1, 0.05)
    elif torch.cuda.is_available():
        place = torch.cuda.get_device_name()
        results = compare("cuda", (1_024, 16_384, 262_144), 7, 0.3)
    else:
        sys.exit(f"These benchmarks need an NVIDIA GPU, and torch {torch.__version__} sees none.")
    print(f"{place}, torch {torch.__version__}\n\n{HEADER}", flush=True)
    for result in results:
        print(result, flush=True)


if __name__ == "__main__":
    main()
