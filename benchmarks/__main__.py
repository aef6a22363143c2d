"""`python -m benchmarks [NAME ...]` runs the benchmarks whose names contain a NAME, or all."""

import subprocess
import sys

from benchmarks import (
    baseline_speed,
    collection,
    counting,
    episodes,
    exports,
    grid_worlds,
    jax_worlds,
    leagues,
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
    "worlds-threads": worlds.two_threads,
    "worlds-skirmish": worlds.skirmish_speed,
    "worlds-scaling": worlds.scaling,
    "worlds-compile": worlds.cold_compile,
}


def report(name: str) -> None:
    for result in BENCHMARKS[name]():
        print(result, flush=True)


if __name__ == "__main__":
    chosen = [name for name in BENCHMARKS if any(word in name for word in sys.argv[1:] or [""])]
    if not chosen:
        sys.exit(f"No such benchmark. Choose from: {', '.join(BENCHMARKS)}.")
    print(HEADER, flush=True)
    # A process for each, so that none inherits another's heap or threads.
    code = "import sys; from benchmarks.__main__ import report; report(sys.argv[1])"
    statuses = [subprocess.call([sys.executable, "-c", code, name]) for name in chosen]
    sys.exit(any(statuses))
