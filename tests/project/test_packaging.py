"""The quick checks of the package. `make check-install` has those that need new environments."""

import json
import re
import shlex
import subprocess
import sys
import zipfile
from email import message_from_bytes

import pytest
from check_install import JOBS, PROJECT, ROOT, copy_source
from packaging.requirements import Requirement

EXTRAS = PROJECT["optional-dependencies"]
OPTIONAL = """
    ale_py brax cuda envpool gymnasium jax jaxmarl matplotlib mpe2 mujoco numba pettingzoo PIL
    pyglet ray skrl stable_baselines3 tianshou
""".split()  # noqa: SIM905


def python(code, *args, **settings):
    command = [sys.executable, "-c", code, *map(str, args)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=180, **settings)
    assert done.returncode == 0, done.stderr
    return done


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    source, out = copy_source(tmp_path_factory.mktemp("source")), tmp_path_factory.mktemp("wheel")
    python("import sys, setuptools.build_meta as b; b.build_wheel(sys.argv[1])", out, cwd=source)
    with zipfile.ZipFile(next(out.glob("*.whl"))) as file:
        yield file


def test_the_wheel_has_the_whole_package_and_nothing_else(wheel):
    files = (x for x in (ROOT / "marl_envs").rglob("*") if "__pycache__" not in x.parts)
    expected = {x.relative_to(ROOT).as_posix() for x in files if x.is_file()}
    assert {x for x in wheel.namelist() if ".dist-info/" not in x} == expected
    assert "marl_envs/py.typed" in expected
    (scripts,) = (x for x in wheel.namelist() if x.endswith("entry_points.txt"))
    assert b"marl-envs = marl_envs.cli.main:main" in wheel.read(scripts)


def test_the_base_needs_no_extra_and_no_extra_brings_a_trainer_that_is_not_its_own(wheel):
    (name,) = (x for x in wheel.namelist() if x.endswith("/METADATA"))
    needs = list(map(Requirement, message_from_bytes(wheel.read(name)).get_all("Requires-Dist")))

    def packages(extra):
        own = [x for x in needs if not x.marker or x.marker.evaluate({"extra": extra})]
        inner = [packages(name) for x in own if x.name == "marl-envs" for name in x.extras]
        assert all(x.extras <= EXTRAS.keys() for x in own if x.name == "marl-envs")
        return {"-".join([x.name, *x.extras]) for x in own if x.name != "marl-envs"}.union(*inner)

    base = {"cloudpickle", "numpy", "tensordict", "torch", "torchrl", "tqdm", "vmas"}
    assert packages("") == base
    assert [x for x in EXTRAS if "ray-rllib" in packages(x)] == ["rllib"]
    assert {x for x in EXTRAS if "tianshou" in packages(x)} == {"tianshou", "dev"}
    assert packages("cuda") - base == {"numba", "cuda-bindings", "nvidia-nvvm"}
    assert packages("cuda") < packages("dev")


def test_every_extra_has_a_job_and_every_hint_names_an_extra():
    source = "".join(x.read_text(encoding="utf-8") for x in (ROOT / "marl_envs").rglob("*.py"))
    named = set(re.findall(r"""(?:require\("[\w.]+", |install_command\()["']([\w-]+)""", source))
    assert {"numba", "viz"} <= named <= EXTRAS.keys() == {*JOBS, "dev"}


def test_no_page_installs_the_package_by_its_name():
    for page in ROOT / "README.md", *ROOT.glob("docs/*.md"):
        text = page.read_text(encoding="utf-8")
        assert not re.findall(r"""pip install ["']?marl.envs(?!\S* @ )""", text), page


def test_the_import_prints_nothing_and_loads_only_the_standard_library():
    code = (
        "import sys; known = {*sys.modules, *sys.stdlib_module_names}; import marl_envs\n"
        "assert {x.partition('.')[0] for x in sys.modules} - known == {'marl_envs'}"
    )
    done = python(code)
    assert done.stdout == done.stderr == ""


def test_with_no_extra_the_base_works_in_silence_and_the_rest_says_what_to_install(tmp_path):
    code = f"""
import sys
sys.modules.update(dict.fromkeys({OPTIONAL}))
import marl_envs
from marl_envs.cli.main import main
env = marl_envs.make("vmas/navigation", 2)
data, draw = env.rollout(2), marl_envs.draw_timeline
assert env.render().any()
try:
    draw(data, "a.png")
except ImportError as error:
    print(error, file=sys.stderr)
for line in sys.argv[1:]:
    assert main(line.split()) == 2
"""
    lines = {
        "render vmas/simple --out a.gif": "viz",
        "run vmas/simple --timeline a.png": "viz",
        "run mpe/simple_spread": "numba",
        "run gymnasium/CartPole-v1": "gymnasium",
        "run pettingzoo/mpe2.simple_v4": "pettingzoo",
        "run envpool/Pong-v5": "envpool",
        "run brax/ant": "brax",
        "run jaxmarl/hanabi": "jaxmarl",
    }
    done = python(f"import sys; sys.path.insert(0, {str(ROOT)!r})\n{code}", *lines, cwd=tmp_path)
    commands = [shlex.split(x.partition("it with: ")[2]) for x in done.stderr.splitlines()]
    assert commands == [["pip", "install", f"{ROOT}[{x}]"] for x in ("viz", *lines.values())]
    assert done.stdout == "" and not list(tmp_path.iterdir())


def test_without_vmas_the_rest_works_and_vmas_says_how_to_get_it():
    code = """
import sys
sys.modules["vmas"] = None
from marl_envs import *
assert make("gymnasium/CartPole-v1", 2).rollout(2).shape == (2, 2)
assert list_envs() and not any(x.startswith("vmas") for x in list_envs())
for call in make, from_vmas:
    try:
        call("vmas/balance")
    except ImportError as error:
        print(error)
"""
    lines = python(code, cwd=ROOT).stdout.splitlines()
    command = lines[0].rpartition(": ")[2]
    assert lines[0] == lines[1] and command in (ROOT / "docs" / "simulators.md").read_text("utf-8")


GIT = {"vcs_info": {"vcs": "git", "commit_id": "abc"}}


@pytest.mark.parametrize(
    ("origin", "requirement"),
    [
        ({"url": "file://HERE/a%20clone", "dir_info": {}}, "HERE/a clone[viz]"),
        ({"url": "file://HERE/gone.whl", "archive_info": {}}, "path/to/marl-envs[viz]"),
        ({"url": "file:///repo", **GIT}, "marl-envs[viz] @ git+file://localhost/repo@abc"),
        ({"url": "https://a.test/b", **GIT}, "marl-envs[viz] @ git+https://a.test/b@abc"),
        ({"url": "https://a.test/b.whl"}, "marl-envs[viz] @ https://a.test/b.whl"),
        ({}, "path/to/marl-envs[viz]"),
    ],
)
def test_an_installed_copy_names_where_it_came_from(origin, requirement, wheel, tmp_path):
    wheel.extractall(tmp_path)
    (tmp_path / "a clone").mkdir()
    (tmp_path / "pyproject.toml").write_text('[project]\nname = "theirs"\n')
    record = next(tmp_path.glob("*.dist-info")) / "direct_url.json"
    record.write_text(json.dumps(origin).replace("HERE", str(tmp_path)))
    code = "from marl_envs.extras import install_command; print(install_command('viz'))"
    command = shlex.split(python(code, cwd=tmp_path).stdout)
    assert command == ["pip", "install", requirement.replace("HERE", str(tmp_path))]
