"""`python -m benchmarks.learning [curves] [timing] [report]`: does MAPPO learn, and how fast?

`curves` trains on each task with each seed, and `timing` times one seed, on our envs and on
TorchRL's `VmasEnv`. Each run's result is kept in a file, so parts can be run at different times.
`report` prints the tables of all the results kept, and draws the curves. The default is all three.
The exit status is 1 if a policy fails to beat the random one, or scores otherwise in `mpe2`.
"""

import argparse
import json
import sys
from pathlib import Path

import torch

from benchmarks.learning_report import draw, holds, returns_table, times_table
from benchmarks.learning_runs import Record, compare_times, learn
from tutorials.mappo import TASKS

ROOT = Path(__file__).parents[1]
PARTS = ["curves", "timing", "report"]


def save(record: Record, folder: Path, name: str) -> Record:
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{name.replace('/', '-')}.json"
    path.write_text(json.dumps(record), encoding="utf-8")
    print(f"wrote {path}", file=sys.stderr)
    return record


def load(folder: Path, part: str) -> list[Record]:
    paths = folder.glob(f"{part}-*.json")
    records = [json.loads(path.read_text(encoding="utf-8")) for path in paths]
    return sorted(records, key=lambda x: (list(TASKS).index(x["task"]), x.get("seed")))


def parse(words: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", default=PARTS)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--episodes", type=int, default=1000, help="for each reported return")
    parser.add_argument("--results", type=Path, default=ROOT / "build/learning")
    parser.add_argument("--picture", type=Path, default=ROOT / "docs/images/learning.png")
    arguments = parser.parse_args(words)
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"no part {min(unknown)!r}: choose from {', '.join(PARTS)}")
    if arguments.episodes < 2:
        parser.error("--episodes must be at least 2, to give an interval")
    return arguments


def main(words: list[str] | None = None) -> int:
    arguments = parse(words)
    folder, episodes, runs, times = arguments.results, arguments.episodes, [], []
    torch.set_num_threads(1)  # A seed's result depends on the number of threads.
    for task in arguments.tasks:
        if "curves" in arguments.parts:
            for seed in arguments.seeds:
                runs.append(save(learn(task, seed, episodes), folder, f"curves-{task}-{seed}"))
        if "timing" in arguments.parts:
            record = compare_times(task, arguments.seeds[0], episodes)
            times.append(save(record, folder, f"timing-{task}"))
    if "report" in arguments.parts:
        runs, times = load(folder, "curves"), load(folder, "timing")
        if not runs and not times:
            sys.exit(f"No results in {folder}. Run the part 'curves' or 'timing' first.")
        if runs:
            draw(runs, arguments.picture)
    if runs:
        print(returns_table(runs), end="\n\n")
    if times:
        print(times_table(times))
    return 0 if all(map(holds, runs)) else 1


if __name__ == "__main__":
    sys.exit(main())
