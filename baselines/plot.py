"""Draws runs' learning curves: a panel for each env and its options, and a line for each run.

python -m baselines.plot PICTURE.png FOLDER [FOLDER ...]
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure

from baselines.runs import CHECKPOINT

POINTS, COLUMNS = 20, 3


def curve(folder: Path, rows: int) -> tuple[str, np.ndarray]:
    """The score's name, and up to `POINTS` pairs of frames and the mean since the last pair.

    Each mean has an episode for every row. Fewer are often only the quick successes.
    """
    if not (text := (folder / "log.csv").read_text()):  # It was stopped in its first update.
        return "team_return", np.zeros((0, 2))
    log = np.atleast_1d(np.genfromtxt(text.splitlines(), delimiter=",", names=True))
    name, points, lines = "won" if "won" in log.dtype.names else "team_return", [], log[:0]
    for part in np.array_split(log, POINTS):
        lines = np.concatenate([lines, part[part["episodes"] > 0]])
        if lines["episodes"].sum() >= rows:
            points.append((lines["frames"][-1], np.average(lines[name], weights=lines["episodes"])))
            lines = log[:0]
    return name, np.reshape(points, (-1, 2))


def _title(settings: dict) -> str:
    options = sorted(f"{name}={value!r}" for name, value in settings["options"].items())
    return "\n".join([settings["env"], *options])


def draw(picture: Path, folders: list[Path]) -> None:
    runs = {folder: torch.load(folder / CHECKPOINT, map_location="cpu") for folder in folders}
    ids = list(dict.fromkeys(_title(run["settings"]) for run in runs.values()))
    rows, columns = -(-len(ids) // COLUMNS), min(len(ids), COLUMNS)
    figure = Figure(figsize=(3.3 * columns, 2.7 * rows), dpi=90, layout="constrained")
    panels = {id: figure.add_subplot(rows, columns, at) for at, id in enumerate(ids, 1)}
    for folder, run in runs.items():
        id, seed = _title(run["settings"]), run["settings"]["seed"]
        name, points = curve(folder, run["settings"]["rows"])
        panels[id].plot(points[:, 0] / 1000, points[:, 1], label=f"{run['kind']}, seed {seed}")
        panels[id].set(title=id, xlabel="thousand frames", ylabel=name)
        panels[id].spines[["top", "right"]].set_visible(False)
        panels[id].legend(frameon=False, fontsize="small")
    figure.savefig(picture)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("picture", type=Path, help="the file to write")
    parser.add_argument("folders", type=Path, nargs="+", help="of runs")
    try:
        draw(**vars(parser.parse_args()))
    except OSError as error:
        parser.error(str(error))
