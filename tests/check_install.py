"""`make check-install`: installs the package as users do, and runs it outside the checkout.

    python tests/check_install.py [wheel] [git] [lowest] [newest] [EXTRA ...]

It needs the package index and some minutes, so it is no part of `make test`. Torch and the other
base dependencies are installed once. Each check gets a new environment that sees only those.

`lowest` has the lowest version that pyproject.toml allows of each package, and `newest` the newest
Python, so each needs a torch of its own. A Python given with `--lowest` or `--newest` keeps the
torch that it has.
"""

import argparse
import functools
import hashlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
NEWEST_PYTHON = "3.14"
MAIN_JOB = "run vmas/navigation --envs 16 --workers 2 --frames 800 --max-steps 10 --seed 0 --json"

# A small job for each extra, after `import marl_envs` and its `make`.
_PLAY = "assert {}.rollout(3, break_when_any_done=False).shape[-1] == 3"
_VMAS = "make('vmas/navigation', {}, max_steps=5)"
JOBS = {
    "atari": _PLAY.format("make('gymnasium/ALE/Pong-v5', 2)"),
    "benchmarl": "task = marl_envs.to_benchmarl('vmas/navigation')\n"
    + _PLAY.format("task.get_env_fun(2, True, 0, 'cpu')()"),
    "brax": _PLAY.format("make('brax/inverted_pendulum', 2)"),
    "cuda": "from marl_envs.testing import compile_for_cuda\nimport cuda.bindings.driver\n"
    "assert '.entry' in compile_for_cuda(make('mpe/simple_spread', 2))",
    "envpool": _PLAY.format("make('envpool/CartPole-v1', 2)"),
    "gymnasium": _PLAY.format("make('gymnasium/CartPole-v1', 2)"),
    "isaaclab": (ROOT / "tests/support/isaac_stand_in.py").read_text(encoding="utf-8")
    + _PLAY.format("marl_envs.from_isaaclab(Direct())"),
    "jaxmarl": _PLAY.format("make('jaxmarl/MPE_simple_v3', 2)"),
    "numba": _PLAY.format("make('games/connect_four', 2)"),
    "pettingzoo": _PLAY.format("make('pettingzoo/mpe2.simple_tag_v4', 2)"),
    "ray": "import ray; assert callable(marl_envs.RayEnv)",  # It starts no cluster.
    "rllib": f"assert marl_envs.to_rllib({_VMAS.format(1)}).reset()[0]",
    "rsl-rl": f"assert len(marl_envs.to_rsl_rl({_VMAS.format(2)}).get_observations()) == 8",
    "sb3": f"assert len(marl_envs.to_sb3({_VMAS.format(2)}).reset()) == 8",
    "skrl": f"assert marl_envs.to_skrl({_VMAS.format(2)}).reset()[0]",
    "tianshou": "import gymnasium, tianshou.env\n"
    "envs = tianshou.env.DummyVectorEnv([lambda: gymnasium.make('CartPole-v1')])\n"
    + _PLAY.format("marl_envs.from_tianshou(envs)"),
    "viz": "import os\nfrom marl_envs.cli.main import main\n"
    "assert main('render vmas/balance --out a.gif --steps 3'.split()) == 0\n"
    "assert main('run vmas/balance --frames 64 --timeline a.png'.split()) == 0\n"
    "assert os.path.getsize('a.gif') and os.path.getsize('a.png')",
}

# The extras that `lowest` and `newest` try, with what differs between their versions.
LOWEST = {
    "atari": "from ale_py.vector_env import AtariVectorEnv\n"
    "env = marl_envs.from_gymnasium(AtariVectorEnv('pong', 2)); env.reset(); env.reset_rows(0)",
    "gymnasium": "import gc; env = make('gymnasium/CartPole-v1', 2)\n"
    "marl_envs.to_gymnasium(env); gc.collect(); env.reset()",
    "numba": "",
    "pettingzoo": _PLAY.format("make('pettingzoo/classic.tictactoe_v3', 2, seed=0)"),
    "viz": "",
}
NEWEST = {
    **LOWEST,
    "envpool": "env = make('envpool/BipedalWalker-v3', 2)\n"
    "assert env.observation_spec.is_in(env.reset())\n"
    + _PLAY.format("make('envpool/Go9x9-v1', 2)"),
}

_VERSIONS = """
import importlib.metadata, platform
print("Python", platform.python_version(), *(f"{x} {importlib.metadata.version(x)}" for x in NAMES))
"""

# Root may write to any folder, but not to a read-only mount.
_MOUNTED = 'mount --bind "$0" "$0" && mount -o remount,bind,ro "$0" && exec "$@"'


class Failure(Exception):
    pass


def expect(condition, message):
    if not condition:
        raise Failure(message)


def copy_source(target):
    """The files that git knows or would add, without what earlier builds left behind."""
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).split("\0"):
        if (ROOT / name).is_file():
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, target / name)
    return target


def lowest_versions(extras):
    """The base's requirements and those of `extras`, each held to its lowest version."""
    own = PROJECT["optional-dependencies"]
    needs = [*PROJECT["dependencies"], *(need for name in extras for need in own[name])]
    floors = (re.match(r"([\w-]+)>=([\d.]+)", need) for need in needs)
    return [f"{floor[1]}=={floor[2]}" for floor in floors if floor]


def newest_python(scratch):
    """The one on the path, or else conda-forge's."""
    python = shutil.which(f"python{NEWEST_PYTHON}")
    if python and not subprocess.run([python, "-c", ""], capture_output=True).returncode:
        return python
    expect(shutil.which("micromamba"), f"Found no python{NEWEST_PYTHON}. Name one with --newest.")
    place = scratch / "python"
    create = "micromamba", "create", "--yes", "--prefix", place, "-c", "conda-forge"
    done = subprocess.run([*create, f"python={NEWEST_PYTHON}"], capture_output=True, text=True)
    expect(not done.returncode, f"micromamba failed:\n{done.stdout}{done.stderr}")
    return place / "bin" / "python"


def located(python):
    """The checks run in other folders. A link stays one, since it marks a virtual environment."""
    return os.path.abspath(shutil.which(python) or python)


def contents(folder):
    files = (x for x in folder.rglob("*") if x.is_file())
    return {x: (x.stat().st_mtime_ns, hashlib.sha256(x.read_bytes()).digest()) for x in files}


class Environment:
    """A new virtual environment, with a home and a working folder of its own."""

    def __init__(self, folder, base=None, python=None):
        self.folder, self.home = folder, folder / "home"
        options = ["--without-pip"] if base else []
        subprocess.run([python or sys.executable, "-m", "venv", *options, folder], check=True)
        self.home.mkdir()
        self.python, self.command = folder / "bin" / "python", folder / "bin" / "marl-envs"
        self.packages = next(folder.glob("lib/python*/site-packages"))
        if base:
            (self.packages / "base.pth").write_text(f"{base.packages}\n")
        elif python:  # --system-site-packages would skip the packages of a virtual environment.
            own = self.run(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))")
            (self.packages / "base.pth").write_text(own.stdout)

    def run(self, *command, status=0, **variables):
        dropped = ("PYTHON", "NUMBA_", "DISPLAY", "WAYLAND_", "XDG_CACHE_HOME", "VIRTUAL_ENV")
        kept = {k: x for k, x in os.environ.items() if not k.startswith(dropped)}
        done = subprocess.run(
            list(map(str, command)),
            cwd=self.home,
            env={**kept, **variables},
            capture_output=True,
            text=True,
            timeout=1800,
        )
        output = (done.stdout + done.stderr)[-3000:]
        expect(done.returncode == status, f"{shlex.join(done.args)[:300]} failed:\n{output}")
        return done

    def install(self, requirement, *options, versions=None):
        """By default with only torch pinned, so that the package's own ranges are tested."""
        pins, log = self.folder / "pins.txt", self.folder / "pip.log"
        torch = re.findall(r"(?m)^torch==.*", (ROOT / "constraints.txt").read_text())
        pins.write_text("\n".join(torch if versions is None else versions))
        pip = self.python, "-m", "pip", "install", "--quiet", "--constraint", pins, "--log", log
        self.run(*pip, *options, requirement)
        asked = set(re.findall(r"search for versions of ([\w-]+)", log.read_text()))
        expect("marl-envs" not in asked, f"pip asked an index for marl-envs for {requirement}.")
        return asked

    def job(self, code, prefix=(), **variables):
        (self.home / "job.py").write_text(f"import marl_envs\nfrom marl_envs import make\n{code}\n")
        return self.run(*prefix, self.python, "job.py", **variables)

    def read_only(self):
        """Words before a command that make the package's folder read-only for it."""
        folder, prefix = self.packages / "marl_envs", []
        if os.geteuid() == 0:
            prefix = ["unshare", "--mount", "sh", "-c", _MOUNTED, folder]
        else:
            self.run("chmod", "-R", "a-w", folder)
        self.run(*prefix, "true")
        self.run(*prefix, "touch", folder / "probe", status=1)
        return prefix


class Checks:
    def __init__(self, scratch, pythons):
        self.scratch, self.pythons, self.builder = scratch, pythons, Environment(scratch / "base")
        source, pip = copy_source(scratch / "source"), (self.builder.python, "-m", "pip")
        self.builder.run(*pip, "wheel", "--no-deps", "-w", scratch, source)
        shutil.rmtree(source)
        self.wheel = next(scratch.glob("marl_envs-*.whl"))

    @functools.cached_property
    def base(self):
        self.builder.install(self.wheel, "--no-compile")
        self.builder.run(self.builder.python, "-m", "pip", "uninstall", "--yes", "marl-envs")
        return self.builder

    def other_versions(self, name):
        python, extras = self.pythons[name], LOWEST if name == "lowest" else NEWEST
        if name == "newest":
            python = python or newest_python(self.scratch)
        env = Environment(self.scratch / name, python=python)
        versions = lowest_versions(extras) if name == "lowest" else []
        env.install(f"{self.wheel}[{','.join(extras)}]", "--no-compile", versions=versions)
        names = [x.partition("==")[0] for x in lowest_versions(extras)]
        print(env.job(f"NAMES = {names}\n{_VERSIONS}").stdout, end="")
        summary = json.loads(env.run(env.command, *MAIN_JOB.split()).stdout)
        expect((summary["frames"], summary["episodes"]) == (800, 80), f"The summary is {summary}.")
        env.job("\n".join(f"{JOBS[extra]}\n{more}" for extra, more in extras.items()))
        shutil.rmtree(env.folder)

    def check(self, name):
        if name in self.pythons:
            return self.other_versions(name)
        env = Environment(self.scratch / name, self.base)
        try:
            if name == "wheel":
                self.main_job(env, self.wheel, f"{self.wheel}[numba]")
            elif name == "git":
                # An extra that includes another must find the package at the same URL.
                atari = f"marl-envs[atari] @ git+{ROOT.as_uri().replace('///', '//localhost/')}"
                expect("gymnasium" in env.install(atari, "--dry-run"), "Gymnasium was left out.")
                self.main_job(env, f"git+{ROOT.as_uri()}", "marl-envs[numba] @ git+file://")
            elif name == "dev":  # `make test` is its job.
                env.install(f"{self.wheel}[dev]", "--dry-run")
            else:
                env.install(f"{self.wheel}[{name}]", "--no-compile")
                env.run(env.python, "-m", "pip", "check")
                env.job(JOBS[name])
        finally:
            env.run("chmod", "-R", "u+w", env.packages)
            shutil.rmtree(env.folder)

    def main_job(self, env, requirement, hint):
        # With no bytecode, so that Python too has something to write.
        env.install(requirement, "--no-compile")
        package = env.packages / "marl_envs"
        expect((package / "py.typed").exists(), "py.typed was not installed.")
        before, read_only = contents(package), env.read_only()

        done = env.job(
            "print(marl_envs.__file__); make('vmas/navigation', 2).rollout(2)", read_only
        )
        expect(done.stdout + done.stderr == f"{package}/__init__.py\n", f"It printed: {done}")
        locked = json.loads(env.run(*read_only, env.command, *MAIN_JOB.split()).stdout)
        expect((locked["frames"], locked["episodes"]) == (800, 80), f"The summary is {locked}.")
        self.compiled_world(env, read_only, hint)
        expect(contents(package) == before, "The package's folder has changed.")

        env.run("chmod", "-R", "u+w", package)
        free = json.loads(env.run(env.command, *MAIN_JOB.split()).stdout)
        expect(free["mean_return"] == locked["mean_return"], f"{free} differs from {locked}.")

    def compiled_world(self, env, read_only, hint):
        """Numba is missing, comes with the command that the error gives, and finds a cache."""
        job = *read_only, env.command, "run", "games/connect_four", "--frames", "64"
        message = env.run(*job, status=2).stderr
        given = shlex.split(re.search(r"pip install ('.*')", message)[1])[0]
        expect(given.startswith(hint), f"The install command should name {hint}: {message}")
        pip = env.python, "-m", "pip"
        report = env.run(*pip, "install", "--dry-run", "--quiet", "--report", "-", given).stdout
        adds = {x["metadata"]["name"]: x["metadata"] for x in json.loads(report)["install"]}
        expect("numba" in adds, f"{given} would install only {list(adds)}.")
        env.install(f"numba=={adds['numba']['version']}")

        def cache_after_a_run():
            env.run(*job, HOME=str(env.home))
            return {file: file.stat().st_mtime_ns for file in env.home.rglob("*.nbc")}

        first = cache_after_a_run()
        expect(first, "Nothing was cached at home.")
        expect(cache_after_a_run() == first, "The second run compiled again.")
        homeless = env.run(*job, HOME=os.devnull).stdout
        expect("episodes" in homeless, homeless)


def main():
    known = ["wheel", "git", "lowest", "newest", *PROJECT["optional-dependencies"]]
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("checks", nargs="*", help=f"some of {', '.join(known)}; by default all")
    for name in "lowest", "newest":
        parser.add_argument(
            f"--{name}", metavar="PYTHON", type=located, help=f"the Python for the check {name}"
        )
    given = parser.parse_args()
    names, pythons = given.checks or known, {"lowest": given.lowest, "newest": given.newest}
    if unknown := set(names) - set(known):
        parser.error(f"no such check: {', '.join(sorted(unknown))}")
    failed = []
    with tempfile.TemporaryDirectory(prefix="marl-envs-install.") as scratch:
        checks = Checks(Path(scratch).resolve(), pythons)
        for name in names:
            start = time.monotonic()
            try:
                checks.check(name)
            except Failure as failure:
                failed.append(name)
                print(failure)
            result = "FAILED" if name in failed else "ok"
            print(f"{name:<12}{result:<8}{time.monotonic() - start:.0f} s", flush=True)
    return f"Failed: {', '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main())
