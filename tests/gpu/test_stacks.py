"""Tensor envs, VMAS, transforms, views and workers."""

from functools import partial

import pytest
import torch
from stored.kernels import Teams
from stored.snapshots import OURS, THEIRS, recurrent
from stored.tensors import Herd, Unlike, Walk
from torchrl.modules import GRUModule

from gpu.twins import assert_same, play_both, step_both
from marl_envs import (
    AgentsAsBatch,
    FlatBatch,
    PaddedAgents,
    ParallelEnv,
    SerialEnv,
    TransformedEnv,
    make,
    transforms,
)
from marl_envs.testing import CountingEnv

# `Peak` is left out: its buffer is on the CPU.
TRANSFORMS = {name: build for name, build in OURS.items() if name != "Peak"}


def herd(device, rows=5):
    return Herd(rows, seed=1, max_steps=6, device=device)


def teams(device, rows=5):
    return Teams(rows, seed=1, max_steps=6, device=device)


def walk(device):
    return Walk(5, seed=1, max_steps=6, device=device)


def counting(device):
    return CountingEnv([2, 3, 5], 2, lifetimes=[2, 9], respawn=True, device=device)


def transformed(device, base=herd):
    return TransformedEnv(base(device), [build() for build in TRANSFORMS.values()])


STACKS = {
    "herd": herd,
    "herd, 2 by 3": partial(herd, rows=(2, 3)),
    "counting": counting,
    "unlike agents": lambda x: Unlike(4, seed=1, max_steps=6, device=x),
    "all transforms": transformed,
    "all transforms on a kernel": partial(transformed, base=teams),
    "FlatBatch": lambda x: FlatBatch(herd(x, (2, 3))),
    "PaddedAgents": lambda x: PaddedAgents(herd(x)),
    "SerialEnv": lambda x: SerialEnv(2, partial(herd, x)),
    "workers on the device": lambda x: ParallelEnv(2, partial(transformed, x)),
    "workers on the CPU": lambda x: ParallelEnv(2, partial(herd, "cpu"), device=x),
    "kernels on workers": lambda x: make("mpe/simple_spread", 6, 2, 1, 6, x),
}


@pytest.mark.parametrize("name", STACKS)
def test_a_stack(name, device, closing):
    play_both(closing(STACKS[name]("cpu")), closing(STACKS[name](device)), device)


def test_agents_as_batch(device):
    cpu, twin = (AgentsAsBatch(counting(x)) for x in ("cpu", device))
    assert step_both(cpu, twin, device, (cpu.reset(), twin.reset()), 16)[1] > 18


@pytest.mark.parametrize("name", TRANSFORMS)
def test_our_transform(name, device):
    play_both(*(TransformedEnv(herd(x), TRANSFORMS[name]()) for x in ("cpu", device)), device)


@pytest.mark.parametrize("name", THEIRS)
def test_torchrls_transform(name, device):
    cpu, twin = (TransformedEnv(walk(x), THEIRS[name]().to(x)) for x in ("cpu", device))
    play_both(cpu, twin, device, tolerance=1e-3, freeze=False)


class Farthest(transforms.AgentTransform):
    def on_reset(self, agents):
        return {"farthest": agents["observation"]}

    def on_step(self, agents, last):
        return {"farthest": torch.maximum(last["farthest"], agents["observation"])}


def test_a_users_transform(device):
    play_both(*(TransformedEnv(herd(x), Farthest()) for x in ("cpu", device)), device)


def test_recurrent_state(device):
    def play(place):
        policy = recurrent(GRUModule, "wolves").to(place)
        parts = [transforms.InitTracker(), transforms.RecurrentState(policy)]
        env = TransformedEnv(herd(place), parts)
        idle = env.full_action_spec.zero
        return env.rollout(20, lambda data: policy(data).update(idle()), break_when_any_done=False)

    runs = play("cpu"), play(device)
    assert runs[0]["wolves", "recurrent_state"].any()
    assert_same(runs[1], runs[0], device, 1e-2)  # cuDNN multiplies in TF32.


@pytest.mark.parametrize("scenario", ["navigation", "simple_tag", "transport", "give_way"])
def test_vmas(scenario, device):
    """VMAS draws with the device's own generator, so only its steps are those of the CPU."""
    cpu, twin, calm = (make(f"vmas/{scenario}", 5, 0, 1, 6, x) for x in ("cpu", device, device))
    start = calm.reset()
    assert_same(twin.reset(), start.cpu(), device, 0)
    assert_same(twin.reset_rows([1, 4])[[0, 2, 3]], start[[0, 2, 3]].cpu(), device, 0)
    data = calm.rollout(18, break_when_any_done=False)
    assert (data["next", "done"].sum(1) >= 3).all()

    cpu.reset(), twin.reset()
    for theirs, mine in zip(cpu.world.entities, twin.world.entities, strict=True):
        theirs.set_pos(mine.state.pos.to("cpu", copy=True), None)
        theirs.set_rot(mine.state.rot.to("cpu", copy=True), None)
    for _ in range(3):
        actions = cpu.full_action_spec.rand()
        expected, got = (x.step(actions.clone().to(x.device))["next"] for x in (cpu, twin))
        for group in cpu.group_map:
            key = group, "observation"
            assert_same(got.select(key), expected.select(key), device, 1e-3)
