"""Compiled envs."""

import traceback
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from stored.kernels import Cards, Hunt, Teams
from support.small_kernel import all_of_math, small
from torchrl.data import Categorical, Unbounded

from benchmarks.gpu import replayer
from gpu.twins import assert_same, play_both, step_both
from marl_envs import Group, InputError, KernelEnv, make
from marl_envs.worlds import catalogue

WORLDS = catalogue.examples()


def pair(build, device, *args, **options):
    return [build(*args, seed=5, max_steps=6, device=x, **options) for x in ("cpu", device)]


@pytest.mark.parametrize("id", WORLDS)
def test_every_world(id, device):
    # The tensor world computes in float32, whose rounding a contact magnifies.
    tolerance = 1e-2 if id.endswith("_tensor") else 1e-5
    play_both(*pair(make, device, id, 77), device, tolerance=tolerance)


@pytest.mark.parametrize(
    ("id", "options"),
    [
        ("arena/skirmish", {"n_agents": 512, "reinforce_at": 2}),  # too large for shared memory
        ("mpe/simple_reference", {"continuous_actions": True}),
    ],
)
def test_other_sizes_and_actions(id, options, device):
    play_both(*pair(make, device, id, 5, **options), device, tolerance=1e-5)


@pytest.mark.parametrize(
    ("id", "options"),
    [
        ("smax/2s3z", {}),
        ("smax/smacv2_5_units", {"scripted_enemy": False}),
        ("overcooked/cramped_room", {"random_reset": True, "agent_view_size": 2, "max_steps": 60}),
        ("hanabi/full", {"num_agents": 3}),
        ("rware/tiny-4ag", {"max_steps": 90}),
        ("lbf/10x10-3p-3f", {}),
    ],
    ids=str,
)
def test_long_games_are_the_cpus_bit_for_bit(id, options, device):
    cpu, twin = (make(id, 301, seed=5, device=x, **options) for x in ("cpu", device))
    _, endings = step_both(cpu, twin, device, (cpu.reset(), twin.reset()), 310, tolerance=0)
    assert endings >= 3 * 301


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-12), (np.float32, 1e-5)])
def test_math(dtype, tolerance, device):
    variables = {"x": np.zeros(2, dtype), "n": 2, "out": np.zeros(10, dtype)}
    envs = pair(small, device, all_of_math, size=500, variables=variables)
    numbers = torch.rand(500, 2) * torch.tensor([0.9, 3]) + torch.tensor([0.05, 1])
    for env in envs:
        data = env.rand_action(env.reset())
        env.variables["x"].copy_(numbers)
        env.step(data)
    expected, got = (env.variables["out"].cpu() for env in envs)
    torch.testing.assert_close(got, expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("rows", [(), 1, 31, 32, 33, (3, 11), 4_099, 12_001, 40_001], ids=str)
def test_any_number_of_rows(rows, device):
    play_both(*pair(Teams, device, rows), device, tolerance=1e-5)


@pytest.mark.parametrize("build", [Cards, Hunt])
def test_turns_masks_and_derived_endings(build, device):
    play_both(*pair(build, device, 45), device, tolerance=1e-5)


def test_options_and_resets_of_agents(device):
    cpu, twin = pair(Teams, device, 37)
    rows, agents = torch.rand(37) < 0.5, torch.rand(37, 3, 1) < 0.5
    inputs = []
    for env in cpu, twin:
        env.reset(options={"bonus": torch.arange(37.0)})
        env.set_reset_options({"offset": [3.0, 4.0]}, rows.to(env.device))
        inputs.append(env.reset({("red", "scouts", "_reset"): agents.to(env.device)}))
    step_both(cpu, twin, device, inputs, 14)


@pytest.mark.parametrize(("part", "value"), [("pick", 4), ("pick", -1), ("push", float("nan"))])
def test_a_bad_action_moves_no_row(part, value, device):
    cpu, twin = pair(Teams, device, 70)
    inputs = cpu.reset(), twin.reset()
    bad = twin.rand_action(inputs[1].clone())
    bad["red", "scouts", "action", part][69, 2] = value
    with pytest.raises(InputError, match=part):
        twin.step_and_maybe_reset(bad)
    step_both(cpu, twin, device, inputs, 8)


@pytest.mark.parametrize("rows", [1_000, 100_001])
def test_no_block_steps_before_the_last_row_is_checked(rows, device):
    env = make("mpe/simple_spread", rows, seed=0, device=device)
    data = env.rand_action(env.reset())
    before = env.current_input()
    data["agent", "action"][-1, -1] = 5
    for _ in range(50):
        with pytest.raises(InputError, match=rf"\({rows - 1}, 2\)"):
            env.step_and_maybe_reset(data)
    assert_same(env.current_input(), before.cpu(), device, 0)


class Reckless(KernelEnv):
    """Action 1 writes past an array's end, and action 2 raises."""

    def __init__(self, rows, **settings):
        group = Group(1, Unbounded(1), Categorical(3))
        super().__init__({"agents": group}, rows, variables={"cells": np.zeros(4)}, **settings)

    @staticmethod
    def on_reset(row):
        row.cells[0] = 0

    @staticmethod
    def on_step(row):
        if row.agents.action[0] == 2:
            raise ValueError("no such move")
        row.cells[3 + row.agents.action[0]] = 7

    @staticmethod
    def observe(row):
        row.agents.observation[0, 0] = row.cells[0]


@pytest.mark.parametrize(("action", "error"), [(1, IndexError), (2, ValueError)])
def test_a_fault_names_its_row_and_writes_nowhere_else(action, error, device):
    env = Reckless(70, device=device)
    data = env.reset().update(env.full_action_spec.zero())
    data["agents", "action"][41] = action
    with pytest.raises(error) as raised:
        env.step_and_maybe_reset(data)
    assert "row 41" in "".join(traceback.format_exception_only(raised.value))
    assert not env.variables["cells"][:, :3].any()
    env.step_and_maybe_reset(env.reset().update(env.full_action_spec.zero()))
    assert (env.variables["cells"][:, 3] == 7).all()


def test_a_step_runs_on_the_current_stream(device):
    """The stream is busy, so a kernel on any other would read the actions before they are there."""
    cpu, twin = pair(make, device, "mpe/simple_spread", 77)
    expected, got = cpu.reset(), twin.reset()
    module = torch.get_device_module(device)
    load = torch.ones((4_096, 4_096) if device.type == "cuda" else (2, 2), device=device)
    module.synchronize()
    with module.stream(module.Stream()):
        for _ in range(8):
            wanted = cpu.rand_action(expected)["agent", "action"].to(device)
            action = torch.zeros_like(wanted)
            for _ in range(10):
                torch.mm(load, load)
            transition, got = twin.step_and_maybe_reset(
                got.set(("agent", "action"), action.copy_(wanted))
            )
            theirs, expected = cpu.step_and_maybe_reset(expected)
            assert_same(transition["next"], theirs["next"], device)


def test_a_new_thread_steps_and_sees_its_error(device):
    cpu, twin = pair(Teams, device, 37)
    inputs, _ = step_both(cpu, twin, device, (cpu.reset(), twin.reset()), 2)
    bad = twin.rand_action(inputs[1].clone())
    bad["red", "scouts", "action", "pick"][36] = 9
    with ThreadPoolExecutor(1) as thread:
        with pytest.raises(InputError, match="pick"):
            thread.submit(twin.step_and_maybe_reset, bad).result()
        thread.submit(step_both, cpu, twin, device, inputs, 8).result()


def test_results_that_are_kept_stay_as_they_were(device):
    cpu, twin = pair(Teams, device, 37)
    runs = [cpu.reset()], [twin.reset()]
    for _ in range(12):
        actions = cpu.full_action_spec.rand()
        for env, run in zip((cpu, twin), runs, strict=True):
            run += env.step_and_maybe_reset(run[-1].copy().update(actions.to(env.device)))
    for expected, got in zip(*runs, strict=True):
        assert_same(got, expected, device, 1e-5)


@pytest.fixture
def captured(device):
    """The CPU's env and its input, and the twin, its fixed input and its replay."""
    cpu, twin = pair(Teams, device, 45)
    (expected, got), _ = step_both(cpu, twin, device, (cpu.reset(), twin.reset()), 1)
    return cpu, expected, twin, got, replayer(twin, got)


def test_a_replayed_graph_gives_the_steps(captured, device):
    cpu, expected, twin, fixed, replay = captured
    for _ in range(20):
        cpu.rand_action(expected)
        for key in cpu.action_keys:
            fixed[key].copy_(expected[key])
        theirs, expected = cpu.step_and_maybe_reset(expected)
        mine, first = replay()
        assert_same(mine["next"], theirs["next"], device)
        assert_same(first, expected, device)
    step_both(cpu, twin, device, (cpu.current_input(), twin.current_input()), 3)


def test_a_bad_action_in_a_graph_is_reported_at_the_next_call(captured):
    _, _, twin, fixed, replay = captured
    fixed["red", "scouts", "action", "pick"][44] = 9
    with pytest.raises(InputError):
        replay()
        twin.current_input()
