"""The CUDA back end with no GPU: PTX for every world, and the kernels' logic on this machine."""

import math
import subprocess
import weakref
from importlib import metadata
from unittest import mock

import numpy as np
import pytest
import torch
from support.host_gpu import HostDriver, captured, host_gpu
from support.marks import slow
from support.small_kernel import all_of_math, line_marked, small
from torch.utils._python_dispatch import TorchDispatchMode
from torchrl.data import Categorical, Unbounded

import marl_envs
from marl_envs import CallOrderError, ContractError, Group, InputError
from marl_envs.authoring.kernel.cuda import staging
from marl_envs.testing import CountingEnv, compile_for_cuda
from marl_envs.worlds import catalogue

PTXAS = metadata.distribution("nvidia-cuda-nvcc-cu12").locate_file("nvidia/cuda_nvcc/bin/ptxas")
WORLDS = [id for id in catalogue.examples() if id != "mpe/simple_spread_tensor"]


def assemble(text, folder, arch="sm_90"):
    (folder / "step.ptx").write_text(text)
    command = [PTXAS, "-O1", f"-arch={arch}", "step.ptx", "-o", "step.cubin"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0 and not done.stderr, done.stderr


@pytest.mark.parametrize(
    ("id", "options"),
    [
        *((id, {}) if id.endswith(("spread", "coop")) else slow(id, {}) for id in WORLDS),
        slow("arena/skirmish", {"n_agents": 512}),
    ],
    ids=str,
)
def test_every_world_assembles(id, options, tmp_path):
    text = compile_for_cuda(marl_envs.make(id, debug=True, **options))
    assert ".entry check" in text and "ld.shared" in text and "malloc" not in text
    assemble(text, tmp_path)


@pytest.mark.parametrize(("dtype", "arch"), [(np.float64, "sm_120"), (np.float32, "sm_75")])
def test_math_assembles(dtype, arch, tmp_path):
    variables = {"x": np.array([0.5, 2], dtype), "n": 2, "out": np.zeros(10, dtype)}
    env = small(all_of_math, variables=variables, debug=True)
    assemble(compile_for_cuda(env, arch), tmp_path, arch)


def takes_roots(row):
    row.x[0], row.x[1] = math.sqrt(row.x[0]), np.sqrt(row.x[1]) / row.x[0]


def test_roots_and_quotients_of_float32_are_exact():
    text = compile_for_cuda(small(takes_roots, variables={"x": np.ones(2, np.float32)}, debug=True))
    assert "sqrt.rn.f32" in text and "approx" not in text


def adds_arrays(row):
    row.x[:] = row.x + 1  # here


def makes_an_array(x):
    return np.zeros(2)  # here


def calls_a_maker(row):
    row.n = len(makes_an_array(row.x))


def prints(row):
    print(row.n)  # here


def makes_a_list(row):
    row.n = len([row.n] * row.n)  # here


@pytest.mark.parametrize(
    ("hook", "marked"),
    [(adds_arrays,) * 2, (calls_a_maker, makes_an_array), (prints,) * 2, (makes_a_list,) * 2],
)
def test_what_cannot_run_there_is_refused_with_its_line(hook, marked):
    with pytest.raises(ContractError, match=r"can't be compiled for CUDA(.|\n)*scratch=") as caught:
        compile_for_cuda(small(hook, debug=True))
    assert line_marked(marked) in str(caught.value)


def test_bad_arguments_are_refused():
    with pytest.raises(InputError, match="takes a KernelEnv"):
        compile_for_cuda(CountingEnv())
    for arch, message in ("hopper", "has the form"), ("sm_52", "sm_70 or later"):
        with pytest.raises(InputError, match=message):
            compile_for_cuda(small(debug=True), arch)
    with pytest.raises(InputError, match="for the CPU or for CUDA"):
        small(device="meta")
    if not torch.cuda.is_available():
        with pytest.raises(InputError, match="finds no GPU"):
            marl_envs.make("mpe/simple_spread", device="cuda")


@pytest.mark.parametrize(
    ("id", "rows", "options", "rows_a_block", "spills"),
    [
        ("mpe/simple_spread", 67, {}, 32, False),
        ("games/connect_four", 33, {}, 32, False),
        slow("arena/skirmish", 9, {}, 4, False),
        ("arena/skirmish", 5, {"n_agents": 512, "reinforce_at": 2, "respawn_delay": 1}, 4, True),
    ],
    ids=str,
)
def test_staged_rows_of_any_number_and_size_give_what_the_cpu_gives(
    id, rows, options, rows_a_block, spills
):
    cpu = marl_envs.make(id, rows, seed=0, max_steps=9, **options)
    with host_gpu():
        gpu = marl_envs.make(id, rows, seed=0, max_steps=9, **options)
    plan = staging.staging_of(gpu._lives.code.program)
    assert (plan.rows, bool(plan.spilled)) == (rows_a_block, spills)
    assert_play_alike(cpu, gpu, 45)


def assert_play_alike(cpu, gpu, steps):
    data = cpu.reset()
    assert (gpu.reset() == data).all()
    for _ in range(steps):
        data = cpu.rand_action(data).set("_step", torch.rand(cpu.batch_size) < 0.8)
        ours = gpu.step_and_maybe_reset(data.clone())
        step, data = cpu.step_and_maybe_reset(data)
        assert (ours[0] == step).all() and (ours[1] == data).all()


def test_a_block_has_more_threads_only_while_all_blocks_run_at_once():
    plan = staging.staging_of(small(debug=True)._lives.code.program)
    threads = [plan.threads(32 * blocks, multiprocessors=10) for blocks in (1, 20, 21, 40, 41)]
    assert plan.rows == 32 and threads == [128, 128, 64, 64, 32]


def echoes(row):
    row.x[:] = row.a.action
    row.n += row.c[0] + row.d[-1]


def shows(row):
    row.a.observation[:, 0] = row.x
    row.a.observation[:, -1] = row.n


@pytest.mark.parametrize("width", [2, 9, 700])
@pytest.mark.parametrize("rows", [1, 45])
def test_actions_at_any_address_and_constants_of_any_size_reach_the_rows(rows, width):
    settings = {
        "groups": {"a": Group(3, Unbounded(width), Categorical(5, dtype=torch.int8))},
        "variables": {"x": np.zeros(3, np.int8), "n": 0},
        "constants": {"c": np.ones(3, np.int8), "d": np.arange(5_000)},
    }
    with host_gpu():
        env = small(echoes, shows, rows, **settings)
    data, actions = env.reset(), torch.randint(5, (3 * rows + 3,), dtype=torch.int8)
    for start in 1, 2, 3:
        given = actions[start:][: 3 * rows].view(rows, 3)
        _, data = env.step_and_maybe_reset(data.set(("a", "action"), given))
        seen = data["a", "observation"]
        assert torch.equal(seen[..., 0], given.float()) and seen[..., -1].eq(5_000 * start).all()
        assert not seen[..., 1:-1].any()


def risky(row):
    row.n += 1
    row.a.reward[:] = 1
    if row.options.trap == 1:
        row.x[row.n] = 1  # here
    if row.options.trap == 2:
        raise KeyError("no such move", row.n)


def counts(row):
    row.a.observation[:] = row.n


def trapped(traps=()):
    with host_gpu():
        env = small(risky, counts, 70, options={"trap": 0})
    values = torch.zeros(70, dtype=torch.long)
    for row, trap in traps:
        values[row] = trap
    return env, env.rand_action(env.reset(options={"trap": values}))


def notes(caught):
    return "\n".join(caught.value.__notes__)


def test_an_index_out_of_range_names_the_first_row_and_writes_nowhere():
    env, data = trapped([(68, 1), (35, 1)])
    env.step(data)
    with pytest.raises(IndexError) as caught:
        env.step(data)
    assert "row 35 of Small" in notes(caught) and line_marked(risky) in notes(caught)
    assert env.variables["x"].nonzero().tolist() == [[35, 1], [68, 1]]
    with pytest.raises(CallOrderError):
        env.step(data)
    assert env.rollout(1)["next", "a", "observation"].eq(1).all()


def test_a_raise_comes_home():
    env, data = trapped([(69, 2)])
    with pytest.raises(KeyError, match="no such move") as caught:
        env.step_and_maybe_reset(data)
    assert "row 69" in notes(caught)


def test_a_bad_action_moves_no_row_and_the_env_goes_on():
    env, data = trapped()
    data["a", "action"][66, 1] = 3
    with pytest.raises(InputError, match=r"from 0 to 2; got 3 at index \(66, 1\)"):
        env.step_and_maybe_reset(data)
    data["a", "action"][66, 1] = 0
    assert env.step_and_maybe_reset(data)[1]["a", "observation"].eq(1).all()


def test_a_step_needs_no_memory_for_the_next(monkeypatch):
    env, data = trapped()
    monkeypatch.setattr(HostDriver, "new_tensors", mock.Mock(side_effect=torch.OutOfMemoryError))
    for count in 1, 2, 3:
        assert env.step_and_maybe_reset(data)[1]["a", "observation"].eq(count).all()


@pytest.mark.parametrize("rows", [1, 35])
def test_results_that_were_made_ahead_are_the_callers_own(rows):
    cpu = marl_envs.make("games/connect_four", rows, seed=0, max_steps=3)
    with host_gpu():
        gpu = marl_envs.make("games/connect_four", rows, seed=0, max_steps=3)
    expected, got = [cpu.reset()], [gpu.reset()]
    for _ in range(10):
        action = cpu.rand_action(expected[-1].copy()).select(*cpu.action_keys)
        for env, run in (cpu, expected), (gpu, got):
            step, following = env.step_and_maybe_reset(run[-1].copy().update(action))
            run += step["next"], following
    for mine, theirs in zip(got, expected, strict=True):
        for key, value in mine.items(True, True):
            assert (
                torch.equal(value, theirs[key]) and value.untyped_storage().nbytes() == value.nbytes
            )
            value.fill_(1)  # which no later value may show


def test_the_env_holds_few_results():
    (env, data), seen = trapped(), []
    for _ in range(9):
        seen.append(weakref.ref(env.step_and_maybe_reset(data)[1]["a", "observation"]))
    assert [x() for x in seen[:-2]] == [None] * 7
    env.close()
    assert [x() for x in seen] == [None] * 9


def marks(row):
    for i in range(3):
        seen = row.a.observation[i]
        seen[row.random.integers(len(seen))] = 1 + row.steps


@pytest.mark.parametrize("width", [11, 32, slow(22), slow(333)])
def test_optimised_code_clears_each_observation_and_no_more(width):
    def build():
        groups = {"a": Group(3, Unbounded(width), Categorical(3))}
        return small(observe=marks, size=5, groups=groups, seed=0, max_steps=4)

    with host_gpu(optimised=True):
        gpu = build()
    assert_play_alike(build(), gpu, 20)


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.add(func.overloadpacket)
        return func(*args, **(kwargs or {}))


def test_a_captured_step_replays_and_its_errors_wait(monkeypatch):
    env, data = trapped()
    with captured() as replay, Operations() as operations, monkeypatch.context() as patch:
        for read in "tolist", "numpy", "item":
            patch.setattr(torch.Tensor, read, None)
        step, following = env.step_and_maybe_reset(data)
    assert operations.seen == {torch.ops.aten.empty_like}
    for count in 1, 2, 3:
        replay()
        assert following["a", "observation"].eq(count).all()
        assert env.current_input()["a", "observation"].eq(count).all()
        env.set_seed(count)
    for action in 7, 0:  # Nothing moves after a bad action, even with good ones.
        data["a", "action"][40, 0] = action
        replay()
        assert following["a", "observation"].eq(3).all() and not step["next", "a", "reward"].any()
    with pytest.raises(InputError, match="Row 40 of Small was given an action outside"):
        env.current_input()
    env.reset_rows([0])
    replay()
    assert following["a", "observation"][:, 0, 0].tolist() == [1] + [4] * 69


def test_after_a_raise_in_a_replay_no_row_moves():
    env, data = trapped([(3, 1)])
    with captured() as replay:
        results = env.step_and_maybe_reset(data)
    for _ in range(4):
        replay()
    assert results[1]["a", "observation"].max() == 2
    with pytest.raises(IndexError):
        env.state_dict()
