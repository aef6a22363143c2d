"""The command with users' own envs, options, short ids, and the folder of `--out`."""

import builtins
import errno
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image
from support import same
from support.named_env import Named
from support.raid_env import Raid
from support.unlike_env import Unlike
from tensordict import TensorDict

from marl_envs import ParallelEnv, SerialEnv, collect_episodes, register
from marl_envs.cli import saved
from marl_envs.cli.main import main
from marl_envs.testing import CountingEnv

SOURCE = """
import numpy as np
from marl_envs import TransformedEnv, transforms
from marl_envs.testing import CountingEnv

class Chase(CountingEnv):
    def __init__(self, batch_size, length=2, **kwargs):
        super().__init__(np.full(batch_size, length), **kwargs)

    def render(self, row=0):
        return np.full((16, 16, 3), 50 * int(self.count[row]), np.uint8)

def single(length):
    return CountingEnv(length)

def wrapped():
    return TransformedEnv(CountingEnv([2, 4]), [transforms.InitTracker(), transforms.RewardSum()])

def normalised():
    return TransformedEnv(CountingEnv([2, 4]), transforms.NormalizeReward())

def passing(**options):
    return CountingEnv([2, 4], **options)

def broken():
    return 1 / 0

made = CountingEnv()
"""
GIVEN = []
register(
    "own/any", lambda num_envs, **options: GIVEN.append(options) or CountingEnv([1] * num_envs)
)
register(
    "own/forked",
    lambda num_envs, **x: ParallelEnv(1, lambda: CountingEnv([1], **x), mp_start_method="fork"),
)
register("own/raid", lambda num_envs: Raid(num_envs))
register("own/pair", lambda num_envs: Unlike([2] * num_envs))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name in "own_chase.py", "home/my envs/json.py", "chase.v2.py":
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(SOURCE)
    Path("unfinished.py").write_text("class Chase(")
    yield tmp_path
    sys.modules.pop("own_chase", None)


def summary(capsys, line):
    assert main(["run", *shlex.split(line), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize(
    "target",
    [
        "own_chase:Chase",
        "own_chase:single",
        "./own_chase.py:Chase",
        "'~/my envs/json.py:Chase'",
        "chase.v2.py:Chase --workers 1",
    ],
)
def test_an_env_of_ones_own_runs_with_its_options(target, capsys):
    got = summary(capsys, f"{target} --envs 2 --frames 12 --option length=3")
    assert (got["episodes"], got["mean_return"]) == (4, {"agents": 3})


@pytest.mark.parametrize("amount", ["--frames 4", "--episodes 2"])
def test_json_is_alone_on_stdout_whatever_the_env_prints(amount, capfd):
    noise = "import os\nprint('from Python')\nos.write(1, b'from C')\n"
    name = f"loud_{amount[2]}.py"
    Path(name).write_text(noise + SOURCE)
    assert main(f"run {name}:Chase --envs 2 {amount} --json".split()) == 0
    os.write(1, b" ")  # The descriptor is stdout's again.
    out, err = capfd.readouterr()
    assert json.loads(out)["episodes"] == 2 and out.endswith("}\n ")
    assert "from Python" in err and "from C" in err


def test_saving_the_episodes_changes_no_figure(capsys):
    command = "own_chase:normalised --envs 1 --episodes 6 --seed 1"
    plain, kept = (summary(capsys, command + more) for more in ("", " --out kept"))
    assert plain["mean_return"] == kept["mean_return"]


def test_a_factory_may_bring_rows_and_transforms(capsys):
    got = summary(capsys, "own_chase:wrapped --envs 3 --frames 24")
    assert (got["envs"], got["frames"], got["episodes"]) == (6, 24, 9)


def test_an_env_of_ones_own_is_drawn_and_checked(capsys):
    assert main(shlex.split("render own_chase.py:Chase --out a --steps 3 --option length=3")) == 0
    with Image.open("a.gif") as gif:
        assert gif.n_frames == 4
    assert main(shlex.split("check own_chase:Chase --envs 2 --option length=3")) == 0
    assert main(shlex.split("check own_chase:wrapped")) == 0


def test_options_are_literals_and_text_stays_text(capsys):
    words = "N=5 ratio=1e-1 on=true off=False none=None size=[2,3] a-b=007 text=é=x quoted='5' e="
    assert main(["run", "own/any", "--frames", "1", *(f"--option={x}" for x in words.split())]) == 0
    expected = {"N": 5, "ratio": 0.1, "on": True, "off": False, "none": None, "size": [2, 3]}
    assert GIVEN[-1] == {**expected, "a_b": "007", "text": "é=x", "quoted": "5", "e": ""}


def test_a_family_may_be_left_out(capsys):
    for more in "--frames 6", "--episodes 2":
        got = summary(capsys, f"CartPole-v1 --envs 2 --max-steps 3 {more}")
        assert (got["id"], got["mean_return"]) == ("gymnasium/CartPole-v1", {"agent": 3})
    got = summary(capsys, "simple_spread_tensor --episodes 1 --max-steps 1 --option N=5")
    assert len(got["groups"]["agent"]["agents"]) == 5


@pytest.mark.parametrize("more", ["--frames 8", "--episodes 2"])
def test_team_rewards_and_objectives_are_apart(more, capsys):
    returns = summary(capsys, f"own/raid --envs 2 {more}")["mean_return"]
    assert returns == {"raiders": 1, "guards[0]": 2, "guards[1]": 20, "team": 1}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run own_chase.py", "as in own_chase.py:MyEnv"),
        ("run nowhere.py:Chase", "There is no file"),
        ("run nowhere:Chase", "Can't import 'nowhere'"),
        ("run own_chase:chase", "Did you mean 'Chase'"),
        ("run own_chase:made", "must be a function or a class"),
        ("run own_chase:single", "needs the option 'length'"),
        ("run own_chase:single --option lenght=2", "Did you mean 'length'"),
        ("run own_chase:Chase --option x=1", "with --option x=1. TypeError"),
        ("run own_chase:passing --option x=1", "keyword argument 'x'"),
        ("run own_chase:Chase --option length=long", "with --option length='long'."),
        ("run own/forked --option x=1", "keyword argument 'x'"),
        ("run own/forked --option n_agents=0", "must be a whole number"),
        ("check own_chase:Chase --option x=1", "keyword argument 'x'"),
        ("check own_chase:passing --option x=1", "keyword argument 'x'"),
        ("render own_chase:Chase --out a --option x=1", "keyword argument 'x'"),
        ("run CartPole-v1 --option name=1", "with --option name=1."),
        ("run unfinished.py:Chase", "unfinished.py, line 1"),
        ("run own/any --option N", "NAME=VALUE"),
        ("run own/any --option N=1 --option N=2", "given twice"),
        ("run own/any --option seed=1", "use --seed"),
        ("run simple_spread", "Choose from: mpe/simple_spread, vmas/simple_spread."),
        ("run CartPol-v1", "CartPole"),
        ("run own/any --envs 1e10", "The limit is 16,777,216 rows"),
        ("run own/any --workers 1e4", "The limit is 1,024 worker"),
        ("run own/any --episodes 1e10", "The limit is 10,000,000 episodes"),
        ("render own/any --out a --steps 1e9", "The limit is 100,000 steps"),
        ("run own/any --episodes 1 --out ''", "needs the name of a folder"),
        ("run own/any --episodes 1 --out own_chase.py/x", "Can't save to"),
    ],
)
def test_a_mistake_gets_one_line(line, message, capsys):
    assert main(shlex.split(line)) == 2
    out, err = capsys.readouterr()
    assert out == "" and message in err and err.count("\n") == 1


def test_with_no_options_a_factorys_own_error_keeps_its_traceback():
    with pytest.raises(ZeroDivisionError):
        main(["run", "own_chase:broken"])


def save(id, *more):
    return main(["run", id, "--envs=1", "--episodes=1", "--out=~/saved", *more])


def contents():
    files = (x for x in Path("home").rglob("*") if x.is_file() and x.suffix not in (".py", ".pyc"))
    return {str(x.relative_to("home/saved")): x.read_bytes() for x in files}


def test_force_replaces_only_what_a_save_wrote():
    assert save("own/any", "--seed=0") == 0
    expected = contents()
    assert save("own/pair", "--force") == 0 and not Path("~").exists()
    mine = dict.fromkeys(("notes.txt", "mine.memmap", "pair/0/a.png", "plots/meta.json"), b"mine")
    for name, text in mine.items():
        Path("home/saved", name).parent.mkdir(exist_ok=True)
        Path("home/saved", name).write_bytes(text)
    assert save("own/any", "--force", "--seed=0") == 0
    assert contents() == {**expected, **mine} and not Path("home/saved/pair/1").exists()
    assert TensorDict.load_memmap("home/saved")["mask"].shape == (1, 1)

    Path("home/saved/info").mkdir()
    Path("home/saved/info/won.memmap").write_text("mine")
    before = contents()
    assert save("own/raid", "--force") == 2 and contents() == before


@pytest.mark.parametrize("env", [lambda: Unlike([2, 3]), lambda: SerialEnv(2, lambda: Named(2))])
def test_what_is_written_loads_as_it_was(env, folder):
    episodes = collect_episodes(env(), episodes=3)
    saved.write(episodes, folder / "new", folder)
    episodes.memmap(folder / "stock")
    files = [
        {x.relative_to(top) for x in top.rglob("*") if x.is_file()}
        for top in (folder / "new", folder / "stock")
    ]
    assert files[0] == files[1] == set(saved._written(folder / "new"))
    for name in (x for x in files[0] if x.suffix == ".memmap"):
        assert (folder / "new" / name).read_bytes() == (folder / "stock" / name).read_bytes()
    loaded = TensorDict.load_memmap(folder / "new")
    assert same(loaded.select("mask"), episodes.select("mask"))
    if "text" in episodes:
        assert loaded.get("text").tolist() == episodes.get("text").tolist()


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_full_disk_is_one_line_and_keeps_the_last_save(monkeypatch, capsys):
    assert save("own/any") == 0
    before = contents()
    monkeypatch.setattr(saved, "open", lambda _, mode: builtins.open("/dev/full", mode), False)  # noqa: SIM115
    assert save("own/raid", "--force") == 2 and contents() == before
    err = capsys.readouterr().err
    assert os.strerror(errno.ENOSPC) in err and err.count("\n") == 1

    with open("/dev/full", "w") as full:
        command = [sys.executable, "-m", "marl_envs", "list"]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 2 and done.stderr.count("\n") == 1


@pytest.mark.parametrize("moves", [1, 25])
def test_an_interrupted_exchange_is_undone(moves, monkeypatch):
    assert save("own/any") == 0
    before, rename, calls = contents(), Path.rename, iter(range(1000))

    def interrupted(self, target):
        result = rename(self, target)
        if next(calls) == len(before) // 2 + moves:
            raise KeyboardInterrupt
        return result

    monkeypatch.setattr(Path, "rename", interrupted)
    assert save("own/raid", "--force") == 130 and contents() == before
