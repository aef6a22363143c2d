"""Nothing assumes the CPU. The "meta" device shows that anywhere; tests/gpu uses CUDA."""

import pytest
import torch
from support import Walk
from support.syncs import CountSyncs

from marl_envs import InputError, ParallelEnv, TransformedEnv
from marl_envs.testing import CountingEnv
from marl_envs.transforms import InitTracker, RewardSum, StepCounter


def wrapped(env):
    return TransformedEnv(env, [InitTracker(), StepCounter(4), RewardSum()])


@pytest.mark.parametrize(
    "make",
    [
        lambda: Walk((2, 5), device="meta", max_steps=3),
        lambda: CountingEnv([3, 4], 2, lifetimes=[1, 2], respawn=True, device="meta"),
    ],
)
@pytest.mark.parametrize("frozen", [False, True])
def test_a_step_makes_one_sync(make, frozen):
    with CountSyncs() as counter:
        env = wrapped(make())
        data, actions = env.reset(), env.full_action_spec.zero()
        counter.syncs = 0
        for _ in range(3):
            if frozen:
                data["_step"] = torch.ones(env.batch_size, dtype=torch.bool, device="meta")
            transition, data = env.step_and_maybe_reset(data.update(actions))
    assert counter.syncs == 3
    assert all(value.is_meta for value in transition.values(True, True))


def test_a_batch_hands_its_data_to_another_device(closing):
    env = closing(ParallelEnv(2, CountingEnv, device="meta"))
    assert env.reset()["agents", "observation"].is_meta
    moved = closing(ParallelEnv(2, CountingEnv)).to("meta")
    assert moved.device.type == "meta" and moved.reset()["done"].is_meta


def test_an_env_says_that_it_cannot_move():
    with pytest.raises(InputError, match="Pass device= to its class or to make"):
        CountingEnv().to("meta")
