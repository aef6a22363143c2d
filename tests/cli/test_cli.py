"""The `marl-envs` command."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure
from PIL import Image
from PIL.ImageSequence import Iterator

from marl_envs import register
from marl_envs.cli.main import main
from marl_envs.testing import CountingEnv

register("test/count", lambda num_envs: CountingEnv([2, 3, 5][:num_envs], 2, lifetimes=[1, 9]))


def summary(capsys, line):
    assert main(["run", *line.split(), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_the_figures_are_those_of_the_episodes_that_ended(capsys):
    got = summary(capsys, "test/count --envs 3 --frames 17")
    assert (got["frames"], got["episodes"]) == (18, 6)
    assert got["mean_length"] == pytest.approx(17 / 6)
    assert got["mean_return"] == {"agents": pytest.approx((6 + 17) / 12)}
    assert got["frames_per_second"] == pytest.approx(18 / got["seconds"])


def test_a_seed_repeats_a_run_on_workers(capsys):
    line = "vmas/simple_adversary --envs 4 --workers 2 --frames 40 --max-steps 5 --seed"
    runs = [summary(capsys, f"{line} {seed}") for seed in (1, 1, 2)]
    assert runs[0]["episodes"] == 8 and runs[0]["mean_return"].keys() == {"adversary", "agent"}
    assert runs[0]["mean_return"] == runs[1]["mean_return"] != runs[2]["mean_return"]


def test_the_device_reaches_the_env(capsys):
    given = []

    def factory(num_envs, device=None):
        given.append(device)
        return CountingEnv([2] * num_envs, device=device)

    register("test/device", factory)
    assert summary(capsys, "test/device --frames 1 --device cpu")["device"] == "cpu"
    assert summary(capsys, "test/device --frames 1")["device"] == "cpu"
    assert list(map(str, given)) == ["cpu", "None"]


def test_no_episode_is_no_mean(capsys):
    assert summary(capsys, "vmas/simple --frames 1e1")["mean_return"] == {"agents": None}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run vmas/navigaton", "Did you mean 'vmas/navigation'?"),
        ("run vmas/simple --worker 2", "Did you mean '--workers'?"),
        ("run vmas/simple --max_steps=2", "Did you mean '--max-steps'?"),
        ("rnu", "Did you mean 'run'?"),
        ("run", "required: ID"),
        ("run vmas/simple --envs 0", "1 or more; got '0'"),
        ("run vmas/simple --frames -5", "1 or more; got '-5'"),
        ("run vmas/simple --frames many", "got 'many'"),
        ("run vmas/simple --envs 5 --workers 2", "can't be shared equally"),
        ("run vmas/simple --device cpuu", "Did you mean 'cpu'?"),
        ("run vmas/simple --device cuda:99", "no device 'cuda:99' here"),
        ("run vmas/simple --device meta", "no device 'meta' here"),
    ],
)
def test_a_mistake_gets_one_line(line, message, capsys):
    assert main(line.split()) == 2
    out, err = capsys.readouterr()
    assert out == "" and message in err and err.count("\n") == 1


def test_help_and_list_import_nothing_heavy():
    code = (
        "import sys; from marl_envs.cli.main import main; main(['list']); main(['run', 'x'])\n"
        "try: main(['--help'])\n"
        "finally: print({'torch', 'numpy', 'vmas'} & set(sys.modules))"
    )
    out = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert "vmas/navigation\n" in out and "usage: marl-envs" in out and out.endswith("set()\n")


def test_the_installed_command_shows_progress_a_summary_and_no_banner():
    command = Path(sys.executable).with_name("marl-envs")
    line = "run vmas/navigation --envs 4 --workers 2 --frames 40 --max-steps 5"
    done = subprocess.run([command, *line.split()], capture_output=True, text=True, timeout=180)
    assert done.returncode == 0 and "mean return, agents" in done.stdout
    assert "40/40" in done.stderr
    assert all("frames/s" in line for line in done.stderr.splitlines() if line)


class Shown(CountingEnv):
    def render(self, row=0):
        return np.full((20, 40, 3), 50 * int(self.count[row]), np.uint8)


register("test/shown", lambda num_envs: Shown([2] * num_envs))
register("test/never_made", lambda num_envs: pytest.fail("The slow work began."))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", {**os.environ, "HOME": str(tmp_path)})
    return tmp_path


def frames_of(path):
    with Image.open(path) as gif:
        return [(np.array(x.convert("RGB")), x.info["duration"]) for x in Iterator(gif)]


def test_a_gif_has_every_state_of_every_episode(folder, capsys):
    assert main(shlex.split("render test/shown --out a.gif --steps 5 --fps 12.5 --size 80")) == 0
    frames = frames_of("a.gif")
    assert [x[0, 0, 0] // 50 for x, _ in frames] == [0, 1, 2, 0, 1, 2, 0, 1]
    assert {(x.shape, duration) for x, duration in frames} == {((40, 80, 3), 80)}
    assert capsys.readouterr().out.startswith("a.gif: 8 frames")


@pytest.mark.parametrize("id", ["vmas/navigation", "pettingzoo/classic.connect_four_v3"])
def test_a_seed_repeats_a_gif(id, folder):
    for name, seed in ("a", 1), ("b", 1), ("c", 2):
        assert main(f"render {id} --out {name} --steps 2 --size 64 --seed {seed}".split()) == 0
    a, b, c = (Path(f"{name}.gif").read_bytes() for name in "abc")
    assert a == b != c and len(frames_of("a.gif")) == 3


@pytest.mark.parametrize(
    ("given", "written"),
    [
        ("a", "a.gif"),
        ("A b.GIF", "A b.GIF"),
        ("~/new/er/a.gif", "new/er/a.gif"),
        ("l.gif", "t.gif"),
    ],
)
def test_ordinary_forms_of_a_path(given, written, folder):
    Path("l.gif").symlink_to("t.gif")
    assert main(["render", "test/shown", "--steps", "1", "--out", given]) == 0
    assert len(frames_of(written)) == 2 and Path("l.gif").is_symlink()
    assert not list(folder.rglob(".*"))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("render ID", "required: --out"),
        ("render ID --out old.gif", "Add --force"),
        ("render ID --out old", "old.gif exists"),
        ("render ID --out a.mp4", "must end in .gif"),
        ("render ID --out ''", "names no file"),
        ("render ID --out new/", "such as new/picture.gif"),
        ("render ID --out folder.gif --force", "names no file"),
        ("render ID --out pipe.gif --force", "no ordinary file"),
        ("render ID --out old.gif/a.gif", "Can't write old.gif/a.gif: Not a directory"),
        ("render ID --out a.gif --fps 100", "from 0.1 to 50"),
        ("render ID --out a.gif --fps nan", "got 'nan'"),
        ("render ID --out a.gif --size 1e5", "4096 or less"),
        ("render ID --out a.gif --steps 0", "1 or more"),
        ("run ID --timeline old.png", "Add --force"),
        ("run ID --timeline a.gif", "must end in .png"),
        ("run ID --episodes 2 --out saved --timeline saved/a.png", "outside it"),
    ],
)
def test_a_bad_picture_option_is_refused_before_the_work(line, message, folder, capsys):
    Path("folder.gif").mkdir()
    os.mkfifo("pipe.gif")
    for name in "old.gif", "old.png":
        Path(name).write_text("old")
    before = set(folder.iterdir())
    assert main(shlex.split(line.replace("ID", "test/never_made"))) == 2
    err = capsys.readouterr().err
    assert message in err and err.count("\n") == 1
    assert set(folder.iterdir()) == before and Path("old.gif").read_text() == "old"


@pytest.mark.parametrize(("error", "status"), [(OSError(28, "Full"), 2), (KeyboardInterrupt, 130)])
def test_only_a_whole_gif_replaces_a_file(error, status, folder, monkeypatch):
    def half_write(self, path, **options):
        path.write_text("GIF89a")
        raise error

    line = shlex.split("render test/shown --out old.gif --steps 1 --force")
    Path("old.gif").write_text("old")
    with monkeypatch.context() as patch:
        patch.setattr(Image.Image, "save", half_write)
        assert main(line) == status
    assert [x.read_text() for x in folder.iterdir()] == ["old"]
    assert main(line) == 0 and len(frames_of("old.gif")) == 2


@pytest.mark.parametrize("limit", [[], ["--max-steps", "3"]])
def test_an_env_that_cannot_draw_gets_one_line_and_no_file(limit, folder, capsys):
    assert main(["render", "test/count", "--out", "new/a.gif", *limit]) == 2
    err = capsys.readouterr().err
    assert "render(" in err and err.count("\n") == 1 and not list(folder.iterdir())


def test_a_file_that_appears_during_the_work_is_kept(folder, monkeypatch):
    def on_reset(self, mask):
        Path("a.gif").write_text("theirs")

    monkeypatch.setattr(Shown, "on_reset", on_reset)
    assert main(shlex.split("render test/shown --out a.gif --steps 1")) == 2
    assert Path("a.gif").read_text() == "theirs"


@pytest.mark.parametrize(
    ("options", "rows", "ends"),
    [
        ("--frames 180", 3, sorted(t for n in (2, 3, 5) for t in range(n, 61, n))),  # three batches
        ("--frames 1560", 3, sorted(t for n in (2, 3, 5) for t in range(n, 501, n))),
        ("--episodes 4", 4, [2, 2, 3, 5]),
        ("--episodes 4 --out saved", 4, [2, 2, 3, 5]),
    ],
)
def test_a_timeline_shows_the_run_and_leaves_its_summary(
    options, rows, ends, folder, capsys, monkeypatch
):
    figures, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda *args: figures.append(args[0]) or save(*args))
    got = summary(capsys, f"test/count --envs 3 {options} --timeline a.png")
    plain = summary(capsys, f"test/count --envs 3 {options} --force")
    assert all(got[name] == plain[name] for name in ("frames", "episodes", "mean_return"))
    (axes,) = figures[0].axes
    marks = {x.get_label(): sorted(x.get_xdata()) for x in axes.lines}
    assert marks["terminated"] == ends and marks.keys() == {"terminated", "death"}
    assert len(axes.get_yticks()) == rows and Image.open("a.png").format == "PNG"
