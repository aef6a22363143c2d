"""The `marl-envs` command."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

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
