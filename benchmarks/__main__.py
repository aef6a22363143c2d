"""`python -m benchmarks [NAME ...]` runs the benchmarks whose names contain a NAME, or all."""

import argparse
import json
import subprocess
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

from benchmarks import (
    baseline_speed,
    collection,
    counting,
    episodes,
    exports,
    grid_worlds,
    jax_worlds,
    leagues,
    page,
    scaling,
    simulators,
    soak,
    vmas_resets,
    worlds,
)
from benchmarks.timing import HEADER

BENCHMARKS = {
    "baselines-speed": baseline_speed.speed,
    "collector-torchrl": collection.versus_torchrl,
    "collector-share": collection.share,
    "collector-memory": collection.memory,
    "worlds-workers": collection.workers,
    "counting-speed": counting.speed,
    "counting-respawns": counting.respawns,
    "counting-scaling": counting.scaling,
    "counting-memory": counting.memory,
    "gymnasium-speed": simulators.gymnasium_speed,
    "pettingzoo-speed": simulators.pettingzoo_speed,
    "envpool-speed": simulators.envpool_speed,
    "jaxmarl-speed": simulators.jaxmarl_speed,
    "episodes-speed": episodes.speed,
    "episodes-memory": episodes.memory,
    "exports-gymnasium": exports.gymnasium_speed,
    "exports-sb3": exports.sb3_speed,
    "faults-cost": soak.cost_of_restarts,
    "faults-soak": soak.long_run,
    "leagues-stats": leagues.stats_cost,
    "leagues-seats": leagues.seats_cost,
    "leagues-cross-play": leagues.cross_play_cost,
    "scaling-async": scaling.asynchronous,
    "scaling-ray": scaling.ray_steps,
    "vmas-speed": vmas_resets.speed,
    "vmas-half-reset": vmas_resets.half_reset,
    "worlds-vmas": worlds.versus_vmas,
    "worlds-jaxmarl": worlds.versus_jaxmarl,
    "worlds-grids": grid_worlds.speed,
    "worlds-games": jax_worlds.speed,
    "worlds-kernel": worlds.versus_bare_kernel,
    "worlds-transforms": worlds.under_transforms,
    "worlds-threads": worlds.two_threads,
    "worlds-skirmish": worlds.skirmish_speed,
    "worlds-scaling": worlds.scaling,
    "worlds-compile": worlds.cold_compile,
}


def report(name, path):
    results = []
    for result in BENCHMARKS[name]():
        print(result, flush=True)
        results.append(asdict(result))
    Path(path).write_text(json.dumps(results))


def measure(name):
    """In a process of its own, so that it inherits no other's heap or threads."""
    code = "import sys; from benchmarks.__main__ import report; report(*sys.argv[1:])"
    with tempfile.NamedTemporaryFile("r") as file:
        failed = subprocess.call([sys.executable, "-c", code, name, file.name])
        return None if failed else json.load(file)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[""], metavar="NAME")
    parser.add_argument("--publish", action="store_true", help="put the results into the docs")
    args = parser.parse_args()
    chosen = [name for name in BENCHMARKS if any(word in name for word in args.names)]
    if not chosen:
        parser.error(f"No such benchmark. Choose from: {', '.join(BENCHMARKS)}.")
    print(HEADER, flush=True)
    failed = []
    for name in chosen:
        if (results := measure(name)) is None:
            failed.append(name)
        elif args.publish:
            page.store(name, results, order=BENCHMARKS)
    if args.publish:
        page.write()
    sys.exit(f"These failed: {', '.join(failed)}." if failed else 0)


if __name__ == "__main__":
    main()
