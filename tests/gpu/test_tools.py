"""Episodes, snapshots, `check_env` and the command."""

import json
from functools import partial

import pytest
import torch
import torchrl.collectors
from stored.kernels import Teams
from stored.tensors import Herd, Walk
from tensordict import TensorDict
from tensordict.nn import TensorDictModule

from gpu.twins import assert_same, step_both
from marl_envs import (
    Collector,
    ContractError,
    Seats,
    SerialEnv,
    TransformedEnv,
    check_env,
    collect_episodes,
    evaluate,
    make,
    split_lives,
    transforms,
)
from marl_envs.cli.main import main
from marl_envs.testing import CountingEnv


def transformed(**settings):
    parts = [transforms.RewardSum(), transforms.NormalizeObservation(), transforms.FrameStack(2)]
    return TransformedEnv(Herd(5, **settings), parts)


ENVS = {
    "tensors": partial(Herd, 5),
    "kernel": partial(Teams, 35),
    "transformed": transformed,
    "serial": lambda **settings: SerialEnv(2, partial(Herd, 3, **settings)),
}


def idle(env):
    return lambda data: data.update(env.full_action_spec.zero())


@pytest.mark.parametrize("name", ["tensors", "kernel"])
def test_episodes(name, device):
    cpu, twin = (ENVS[name](max_steps=6, device=x) for x in ("cpu", device))
    expected, got = (collect_episodes(x, idle(x), episodes=50, seed=2) for x in (cpu, twin))
    assert_same(got, expected, device)
    group = next(iter(cpu.group_map))
    assert_same(split_lives(got, group), split_lives(expected, group), device)
    theirs, mine = (evaluate(x, idle(x), episodes=50, seed=2) for x in (cpu, twin))
    assert mine.lengths.tolist() == theirs.lengths.tolist() == expected["mask"].sum(1).tolist()
    for group, returns in theirs.returns.items():
        torch.testing.assert_close(mine.returns[group].cpu(), returns, atol=1e-3, rtol=1e-4)


def test_a_seed_repeats_random_episodes(device):
    env = Herd(5, device=device)
    first, second = (collect_episodes(env, episodes=9, seed=1) for _ in range(2))
    assert_same(second, first.cpu(), device, 0)


@pytest.mark.parametrize("saved_on_cpu", [True, False])
@pytest.mark.parametrize("name", ENVS)
def test_a_snapshot_moves_between_devices(name, saved_on_cpu, device, tmp_path):
    cpu, twin = (ENVS[name](max_steps=6, seed=n, device=x) for n, x in enumerate(("cpu", device)))
    saved, loading = (cpu, twin) if saved_on_cpu else (twin, cpu)
    data = saved.reset()
    for _ in range(8):
        _, data = saved.step_and_maybe_reset(saved.rand_action(data))
    saved.save_snapshot(tmp_path / "run.pt")
    loading.load_snapshot(tmp_path / "run.pt")
    assert step_both(cpu, twin, device, (cpu.current_input(), twin.current_input()), 14)[1]


def generator_states(device):
    on_device = [torch.cuda.get_rng_state(device)] if device.type == "cuda" else []
    return [state.tolist() for state in (torch.get_rng_state(), *on_device)]


@pytest.mark.parametrize(
    "build",
    [partial(Walk, 4), partial(make, "mpe/simple_spread", 4), partial(make, "vmas/navigation", 4)],
    ids=["tensors", "kernel", "vmas"],
)
def test_check_env_passes_a_sound_env_and_restores_the_generators(build, device):
    before = generator_states(device)
    report = check_env(partial(build, max_steps=5, seed=0, device=device))
    assert {"seeds", "untouched rows", "snapshots"} <= {*report.passed}
    assert generator_states(device) == before


class GlobalDraws(Walk):
    def set_seed(self, seed=None, static_seed=False):
        torch.manual_seed(seed)
        return super().set_seed(seed, static_seed)

    def on_reset(self, mask):
        self.place = torch.where(mask[..., None], torch.rand_like(self.place), self.place)


def test_check_env_finds_draws_from_the_devices_global_generator(device):
    before = generator_states(device)
    with pytest.raises(ContractError, match="once the global generators are used in between"):
        check_env(partial(GlobalDraws, 4, max_steps=5, device=device))
    assert generator_states(device) == before


def test_the_command(device, capsys, tmp_path):
    line = f"run mpe/simple_spread --envs 77 --seed 0 --json --device {device}".split()
    assert main([*line, "--frames", "3850", "--timeline", str(tmp_path / "run.png")]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert (summary["device"], summary["episodes"]) == (str(device), 154)
    assert main([*line, "--episodes", "3", "--out", str(tmp_path / "saved")]) == 0
    assert TensorDict.load_memmap(tmp_path / "saved")["mask"].sum() == 75


def test_lives_from_torchrls_collector(device):
    env = CountingEnv([2, 3], 2, device=device)
    lives = split_lives(torchrl.collectors.Collector(env, None, frames_per_batch=12).next())
    assert lives["mask"].sum(-1).tolist() == [2] * 6 + [3] * 4


def test_seats_on_another_device_than_their_env(device):
    def always(choice):
        def act(seen):
            assert seen.device == device
            return torch.full_like(seen[..., 0], choice, dtype=torch.long)

        return TensorDictModule(act, [("agents", "observation")], [("agents", "action")])

    env = TransformedEnv(CountingEnv([2, 3, 4], 2), transforms.InitTracker())
    seats = Seats(env, {"zero": always(0), "one": always(1), "random": None})
    agents = Collector(env, seats, frames_per_batch=36, policy_device=device).next()["agents"]
    who = agents["policy"][..., 0]
    assert who.unique().tolist() == [0, 1, 2] and torch.equal(
        agents["action"][who < 2], who[who < 2]
    )
