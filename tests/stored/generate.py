"""Writes the samples in tests/data. Run it with commit cf02a8c, the first release, and no other:

    git worktree add ../released cf02a8c
    cd tests && PYTHONPATH=../../released python -m stored.generate trajectories snapshots episodes

`python -m stored.generate format-2` writes the samples of snapshot format 2 with the present code.
Samples that are there are kept, so a run only adds the cases that are new.
"""

import hashlib
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import torch

import marl_envs
from stored import snapshots, trajectories
from stored.tape import DATA, Recorder

RELEASED_SOURCES = "321095cf612bf922"


def require_released():
    package = Path(marl_envs.__file__).parent
    sources = b"".join(file.read_bytes() for file in sorted(package.rglob("*.py")))
    if hashlib.sha256(sources).hexdigest()[:16] != RELEASED_SOURCES:
        raise SystemExit(f"{package} is not commit cf02a8c. Put that commit on PYTHONPATH.")


def add_missing(archive, cases, record):
    with zipfile.ZipFile(DATA / archive, "a", zipfile.ZIP_DEFLATED, compresslevel=9) as file:
        present = {name.rpartition("/")[0] for name in file.namelist()}
        for name, case in cases.items():
            if name not in present:
                print(name, flush=True)
                torch.manual_seed(0)
                for member, content in record(case).items():
                    file.writestr(f"{name}/{member}", content)


def record_trajectory(case):
    """Plain Python rounds differently from compiled code, so each has a tape of its own."""
    tapes = {}
    for mode in case.modes:
        torch.manual_seed(0)
        tape = Recorder()
        trajectories.play(case, case.build(debug=mode == "debug"), tape)
        tapes[f"{mode}.pt"] = tape.to_bytes()
    return tapes


def record_snapshot(case):
    tape = Recorder()
    with tempfile.TemporaryDirectory() as folder, case.build(seed=3) as env:
        path = Path(folder, "snapshot.pt")
        snapshots.lead_up(case, env)
        env.save_snapshot(path)
        snapshots.go_on(case, env, tape)
        return {"snapshot.pt": path.read_bytes(), "tape.pt": tape.to_bytes()}


def save_episodes():
    if not snapshots.EPISODES.exists():
        command = [sys.executable, "-m", "marl_envs", *snapshots.EPISODES_COMMAND]
        subprocess.run([*command, "--out", snapshots.EPISODES], check=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    if sys.argv[1:] == ["format-2"]:
        cases = {name: snapshots.CASES[name] for name in snapshots.IN_FORMAT_2}
        add_missing(snapshots.ARCHIVE_2, cases, record_snapshot)
        sys.exit()
    require_released()
    if "trajectories" in sys.argv:
        add_missing(trajectories.ARCHIVE, trajectories.CASES, record_trajectory)
    if "snapshots" in sys.argv:
        add_missing(snapshots.ARCHIVE, snapshots.CASES, record_snapshot)
    if "episodes" in sys.argv:
        save_episodes()
