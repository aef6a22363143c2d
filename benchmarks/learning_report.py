"""The tables and the picture of docs/learning.md, from the records of runs."""

from collections.abc import Iterable
from pathlib import Path

from benchmarks.learning_runs import Record


def beats_random(run: Record) -> bool:
    return run["trained"]["low"] > run["random"]["high"]


def agrees_with_mpe2(run: Record) -> bool:
    here, there = run["trained"], run["mpe2"]
    return here["low"] <= there["high"] and there["low"] <= here["high"]


def holds(run: Record) -> bool:
    return beats_random(run) and ("mpe2" not in run or agrees_with_mpe2(run))


def interval(score: Record) -> str:
    return f"{score['mean']:.2f} ± {score['high'] - score['mean']:.2f}"


def table(head: list[str], rows: Iterable[list[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (head, *rows)]
    return "\n".join([lines[0], "|---" * len(head) + "|", *lines[1:]])


def returns_table(runs: list[Record]) -> str:
    def row(run: Record) -> list[str]:
        scores = [interval(run[x]) if x in run else "" for x in ("random", "trained", "mpe2")]
        frames, verdict = run["curve"][-1]["frames"], "met" if holds(run) else "MISSED"
        return [f"`{run['task']}`", str(run["seed"]), f"{frames:,}", *scores, verdict]

    head = ["task", "seed", "frames", "random", "trained", "trained, in `mpe2`", ""]
    return table(head, map(row, runs))


def times_table(comparisons: list[Record]) -> str:
    def row(task: str, env: str, run: Record, slower: Record | None = None) -> list[str]:
        times = [
            f"{run[part]:.1f} s" + (f" ({slower[part] / run[part]:.1f}x)" if slower else "")
            for part in ("total", "collecting")
        ]
        return [f"`{task}`", env, *times, interval(run["trained"])]

    rows = []
    for record in comparisons:
        rows.append(row(record["task"], "ours", record["ours"], record.get("peer")))
        if "peer" in record:
            rows.append(row(record["task"], "`VmasEnv`", record["peer"]))
    return table(["task", "env", "total", "collecting", "return"], rows)


def draw(runs: list[Record], path: Path) -> None:
    """A panel for each task, with a line for each seed and one for the random policy."""
    from matplotlib.figure import Figure

    tasks = list(dict.fromkeys(run["task"] for run in runs))
    figure = Figure(figsize=(3.2 * len(tasks), 2.8), dpi=90, layout="constrained")
    panels = figure.subplots(1, len(tasks), squeeze=False)[0]
    for task, panel in zip(tasks, panels, strict=True):
        own = [run for run in runs if run["task"] == task]
        for run in own:
            frames, mean, low, high = (
                [point[name] for point in run["curve"]]
                for name in ("frames", "mean", "low", "high")
            )
            thousands = [count / 1000 for count in frames]
            colour = f"C{run['seed']}"
            panel.plot(thousands, mean, color=colour, label=f"seed {run['seed']}")
            panel.fill_between(thousands, low, high, color=colour, alpha=0.15, linewidth=0)
        random = own[0]["random"]
        panel.axhline(random["mean"], color="grey", linestyle="--", label="random")
        panel.axhspan(random["low"], random["high"], color="grey", alpha=0.2, linewidth=0)
        panel.set(title=task, xlabel="thousand frames")
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("an agent's return")
    panels[-1].legend(frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)
