"""Writes docs/benchmarks.md and the README's chart from the stored results and `page.md`."""

import json
import os
import platform
import re
from importlib.metadata import version
from pathlib import Path

HERE = Path(__file__).parent
RESULTS, GPU_RESULTS, TEMPLATE = HERE / "results.json", HERE / "gpu_results.json", HERE / "page.md"
PAGE, CHART = HERE.parent / "docs/benchmarks.md", HERE.parent / "docs/images/speed.png"

# The label of each bar, and the benchmark and the row that it shows.
BARS = {
    "simple_spread, 64 rows, over JaxMARL": ("worlds-jaxmarl", 0),
    "simple_spread, 4,096 rows, over JaxMARL": ("worlds-jaxmarl", 1),
    "Overcooked, 1,024 rows, over JaxMARL": ("worlds-games", 0),
    "SMAX 2s3z, 1,024 rows, over JaxMARL": ("worlds-games", 3),
    "Hanabi, 1,024 rows, over JaxMARL": ("worlds-games", 1),
    "VMAS simple_spread with resets, over TorchRL": ("vmas-speed", 0),
    "a small env with transforms, over TorchRL": ("counting-speed", 0),
    "the same on 2 workers, over TorchRL": ("counting-speed", 1),
    "collecting with a small policy, over TorchRL": ("collector-torchrl", 0),
}


def machine():
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    libraries = ", ".join(f"{x} {version(x).partition('+')[0]}" for x in ("torch", "torchrl"))
    cores = f"{os.cpu_count()} cores of {model[1] if model else platform.machine()}"
    return f"{cores}; Python {platform.python_version()}, {libraries}"


def _stored(path):
    return json.loads(path.read_text()) if path.exists() else {"machine": "None", "results": {}}


def store(name, results, order, card=None):
    """Results from another machine are dropped, so that a file's are of one."""
    path, place = (GPU_RESULTS, f"{card}, and {machine()}") if card else (RESULTS, machine())
    stored = _stored(path)
    known = {**(stored["results"] if stored["machine"] == place else {}), name: results}
    ordered = {name: known[name] for name in order if name in known}
    path.write_text(json.dumps({"machine": place, "results": ordered}, indent=1) + "\n")


def text():
    """The template, with a table for each `{table: PREFIX ...}` line."""
    stored, on_gpu = _stored(RESULTS), _stored(GPU_RESULTS)
    every = {**stored["results"], **on_gpu["results"]}

    def table(found):
        own = [x for name, x in every.items() if name.startswith(tuple(found[1].split()))]
        lines = [
            f"| {x['work']} | {x['figures']} | {'' if x['at_most'] else _rounded(x['ratio'])} |"
            for results in own
            for x in results
        ]
        header = ["| work | measured | ratio |", "|---|---|---|"]
        return "\n".join(header + lines) if lines else "No run of these is published."

    page = re.sub(r"{table: (.*)}", table, TEMPLATE.read_text())
    return page.replace("{machine}", stored["machine"]).replace("{gpu machine}", on_gpu["machine"])


def draw():
    from matplotlib.figure import Figure

    results = json.loads(RESULTS.read_text())["results"]
    bars = {label: results[x][row]["ratio"] for label, (x, row) in BARS.items() if x in results}
    figure = Figure(figsize=(8, 0.9 + 0.32 * len(bars)), layout="constrained")
    axes = figure.subplots()
    drawn = axes.barh(list(bars), list(bars.values()), color="#2a6fb0", height=0.65)
    axes.bar_label(drawn, [f"{_rounded(x)}x" for x in bars.values()], padding=3)
    axes.axvline(1, color="0.3", linewidth=1, linestyle=":")
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.set_xlabel("times as fast as the peer, on the CPU; the dotted line is the peer")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(CHART, dpi=110)


def write():
    PAGE.write_text(text())
    draw()


def _rounded(ratio):
    return f"{ratio:,.0f}" if ratio >= 20 else f"{ratio:.2g}" if ratio < 1 else f"{ratio:.1f}"


if __name__ == "__main__":
    write()
