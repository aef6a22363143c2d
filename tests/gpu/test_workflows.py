"""Compiled envs on a GPU, together with the rest of the library."""

import copy
import os
import pickle
from functools import partial

import numpy as np
import pytest
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl.data import Categorical, LazyTensorStorage, ReplayBuffer, Unbounded
from torchrl.modules import GRUModule

import marl_envs as me
from gpu.twins import assert_same, play_both, step_both
from marl_envs import transforms

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
CPU, ROWS = torch.device("cpu"), 12


class Orchard(me.KernelEnv):
    """Pickers take turns. One that finds an apple goes home, and a new one comes."""

    def __init__(self, **settings):
        super().__init__(
            {"agent": me.Group(3, Unbounded(9), Categorical(5), respawn=True, takes_turns=True)},
            ROWS,
            variables={"grid": np.zeros((4, 4), np.float32), "at": np.zeros(3, int), "turn": 0},
            constants={"moves": np.array([0, 1, 15, 4, 12]), "odds": np.array([1.0, 2.0, 5.0])},
            scratch={"cells": np.arange(16), "view": np.zeros((3, 3), np.float32)},
            options={"apples": 6},
            flags=[("agent", "terminated"), "terminated"],
            **settings,
        )

    @staticmethod
    def on_reset(row):
        row.random.shuffle(row.cells)
        row.at[:] = row.cells[13:]
        row.turn = row.random.choice(row.odds)
        for cell in row.cells[: row.options.apples]:
            row.grid[cell // 4, cell % 4] = row.random.uniform(1.0, 2.0)

    @staticmethod
    def on_step(row):
        i = row.turn
        row.at[i] = (row.at[i] + row.moves[row.agent.action[i]]) % 16
        y, x = divmod(row.at[i], 4)
        row.agent.reward[i] = row.grid[y, x] + row.random.normal(0.0, 0.1)
        row.agent.terminated[i] = row.grid[y, x] > 0
        row.grid[y, x] = 0
        row.terminated = row.grid.max() == 0
        row.turn = (i + 1) % 3

    @staticmethod
    def on_spawn(row):
        for i in range(3):
            if row.agent.spawn[i]:
                row.at[i] = row.random.integers(0, 16)

    @staticmethod
    def observe(row):
        for i in range(3):
            row.agent.acting[i] = i == row.turn
            me.KernelEnv.crop(row.grid, row.at[i] // 4, row.at[i] % 4, row.view)
            for cell in range(9):
                row.agent.observation[i, cell] = row.view[cell // 3, cell % 3]


orchard = partial(Orchard, max_steps=6, seed=3)
spread = partial(me.make, "mpe/simple_spread", ROWS, max_steps=6, seed=3)
smax = partial(me.make, "smax/2s3z", ROWS, max_steps=6, seed=3)
four = partial(me.make, "games/connect_four", ROWS, seed=3)


def started(build, device):
    """The first arguments of `step_both`, a few steps into an episode."""
    cpu, twin = build(device=CPU), build(device=device)
    return cpu, twin, device, step_both(cpu, twin, device, (cpu.reset(), twin.reset()), 3)[0]


def collecting(build, device, **settings):
    parts = [transforms.InitTracker(), transforms.StepCounter(), transforms.RewardSum()]
    env, places = me.TransformedEnv(build(device=device), parts), torch.arange(3, device=device)
    policy = TensorDictModule(lambda n: (n + places) % 5, ["step_count"], [("agent", "action")])
    settings |= {"capture": True} if device.type == "cuda" else {}
    return env, me.Collector(env, policy, frames_per_batch=ROWS * 8, **settings)


def column(choose):
    return TensorDictModule(choose, [("player", "action_mask")], [("player", "action")])


LEFT = column(lambda mask: (mask.cumsum(-1) == 0).sum(-1) % 7)
RIGHT = column(lambda mask: 6 - (mask.flip(-1).cumsum(-1) == 0).sum(-1) % 7)


def test_my_own_env_with_options(device):
    apples = {"apples": lambda random: random.integers(1, 12)}
    play_both(*(me.ResetOptions(orchard(device=x), apples, seed=1) for x in (CPU, device)), device)


def test_variables_are_read_and_written(device):
    cpu, twin, _, inputs = started(orchard, device)
    for env in (cpu, twin):
        env.variables["grid"][::2] = 7
    inputs, _ = step_both(cpu, twin, device, inputs, 1)
    assert (inputs[1]["agent", "observation"][::2] == 7).any()
    step_both(cpu, twin, device, inputs, 4)
    assert_same(dict(twin.variables), dict(cpu.variables), device)


@pytest.mark.parametrize("between", [False, True])
def test_copy_rows(between, device):
    cpu, twin, _, _ = started(orchard, device)
    for env, other in ((cpu, twin), (twin, cpu)):
        env.copy_rows([0, 1], [4, 5], source=other if between else None)
        env.copy_rows(2, torch.arange(7, 10, device=env.device), reseed=True)
    seen = twin.current_input()["agent", "observation"]
    assert torch.equal(seen[4:6], seen[:2]) or between
    step_both(cpu, twin, device, (cpu.current_input(), twin.current_input()), 8)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
def test_a_copy_plays_on_alone(clone, device):
    cpu, twin, _, inputs = started(orchard, device)
    for envs in ((clone(cpu), clone(twin)), (cpu, twin)):
        step_both(*envs, device, [data.clone() for data in inputs], 8)


@pytest.mark.parametrize("build", [spread, smax, four])
def test_render(build, device):
    cpu, twin, _, _ = started(build, device)
    assert (twin.render(row=5) != cpu.render(row=5)).mean() < 0.001


@pytest.mark.parametrize("resume_on_cpu", [False, True])
def test_a_collector_resumes(resume_on_cpu, device, tmp_path):
    cpu, twin = (collecting(orchard, x)[1] for x in (CPU, device))
    for _ in range(2):
        assert_same(twin.next().cpu(), cpu.next(), CPU)
    torch.save(twin.state_dict(), tmp_path / "run.pt")
    _, resumed = collecting(partial(orchard, seed=9), CPU if resume_on_cpu else device)
    resumed.load_state_dict(torch.load(tmp_path / "run.pt", weights_only=False))
    for _ in range(2):
        assert_same(resumed.next().cpu(), cpu.next(), CPU)


def test_postproc_statistics_and_a_replay_buffer(device):
    def run(device):
        double = TensorDictModule(lambda x: 2 * x, [("next", "agent", "reward")], ["doubled"])
        env, collector = collecting(spread, device, postproc=double)
        stats, figures = me.EpisodeStats(env), []
        buffer = ReplayBuffer(storage=LazyTensorStorage(ROWS * 24, device=device))
        for _ in range(3):
            figures.append(stats(batch := collector.next()))
            buffer.extend(batch.reshape(-1))
        return buffer[:], figures

    (expected, theirs), (got, mine) = run(CPU), run(device)
    assert_same(got, expected, device)
    assert mine == [pytest.approx(x, abs=1e-3) for x in theirs] and mine[0]["episodes"] == ROWS


@pytest.mark.parametrize("mode", ["inference", "autocast"])
def test_torchs_modes_change_nothing(mode, device):
    within = torch.inference_mode if mode == "inference" else partial(torch.autocast, device.type)
    cpu, twin, _, inputs = started(spread, device)
    reference, collector = (collecting(spread, x)[1] for x in (CPU, device))
    for _ in range(2):
        with within():
            inputs, _ = step_both(cpu, twin, device, inputs, 4)
            batch = collector.next()
        assert_same(batch.cpu(), reference.next(), CPU)
        inputs, _ = step_both(cpu, twin, device, inputs, 4)
        assert_same(collector.next().cpu(), reference.next(), CPU)


@pytest.mark.parametrize("env_on_cpu", [False, True])
def test_a_recurrent_policy_in_seats(env_on_cpu, device):
    def run(env_device, device):
        torch.manual_seed(0)
        flat = TensorDictModule(lambda x: x.flatten(-3).float(), ["observation"], ["board"])
        gru = TensorDictSequential(flat, GRUModule(84, 4, in_key="board", out_key="thought"))
        learner = TensorDictSequential(me.InGroup("player", gru), LEFT).to(device)
        env = me.TransformedEnv(four(device=env_device), transforms.InitTracker())
        lineup = {"player_0": ["gru", "right"], "player_1": ["gru", "right"]}
        seats = me.Seats(env, {"gru": learner, "right": RIGHT}, lineup)
        collector = me.Collector(env, seats, frames_per_batch=ROWS * 12, policy_device=device)
        return torch.cat([collector.next().cpu().clone() for _ in range(2)], 1)

    got = run(CPU if env_on_cpu else device, device)
    assert_same(got, run(CPU, CPU), CPU, 1e-2)  # cuDNN multiplies in TF32.
    assert got["player", "recurrent_state"].any() and got["next", "done"].any()


def test_cross_play(device):
    policies = {"left": LEFT, "right": RIGHT, "stuck": column(lambda mask: 0 * mask.sum(-1))}
    theirs, mine = (me.cross_play(four(device=x), policies, episodes=24) for x in (CPU, device))
    assert mine.ratings == pytest.approx(theirs.ratings, abs=0.01) and mine.ratings["stuck"] < 0


@pytest.mark.parametrize("mode", ["NEXT_STEP", "SAME_STEP"])
def test_to_gymnasium(mode, device):
    mode = pytest.importorskip("gymnasium").vector.AutoresetMode[mode]
    cpu, twin = (me.to_gymnasium(smax(device=x), autoreset_mode=mode) for x in (CPU, device))
    expected, got = cpu.reset(seed=1), twin.reset(seed=1)
    for _ in range(15):
        for mine, theirs in zip(got[:-1], expected[:-1], strict=True):
            np.testing.assert_allclose(mine, theirs, atol=1e-4)
        np.testing.assert_array_equal(got[-1]["action_mask"], expected[-1]["action_mask"])
        actions = expected[-1]["action_mask"].cumsum(-1).argmax(-1)
        expected, got = cpu.step(actions), twin.step(actions)


def test_torch_compile(device):
    build = partial(me.make, "mpe/simple_spread_tensor", ROWS, max_steps=6, seed=3)
    cpu, twin, _, (expected, got) = started(build, device)
    step = torch.compile(twin.step_and_maybe_reset, fullgraph=True, backend="eager")
    for _ in range(8):
        got["agent", "action"] = cpu.rand_action(expected)["agent", "action"].to(device)
        (theirs, expected), (mine, got) = cpu.step_and_maybe_reset(expected), step(got)
        assert_same(mine["next"], theirs["next"], device, 1e-2)


def test_jaxmarl_is_on_jaxs_device(device):
    pytest.importorskip("jaxmarl")
    device = device if pytest.importorskip("jax").default_backend() == "gpu" else CPU
    env = me.make("jaxmarl/MPE_simple_spread_v3", ROWS, max_steps=6, seed=3)
    env.reset()
    state, runs = copy.deepcopy(env.state_dict()), []
    for _ in range(2):
        env.load_state_dict(state)
        torch.manual_seed(0)
        runs.append(
            env.rollout(
                13,
                None,
                auto_reset=False,
                tensordict=env.current_input(),
                break_when_any_done=False,
            )
        )
    assert_same(runs[1], runs[0].cpu(), device)
    assert runs[0]["next", "truncated"][..., 0].nonzero()[:, 1].tolist() == [5, 11] * ROWS
    before, after = runs[0]["agent", "observation"], runs[0]["next", "agent", "observation"]
    torch.testing.assert_close(after[..., 2:4], before[..., 2:4] + 0.1 * before[..., :2])
