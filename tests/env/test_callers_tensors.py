"""A caller's tensors may have any dtype, and a policy may write to what it is given."""

import pytest
import torch
from support import flat
from torchrl.data import Categorical, Unbounded

import marl_envs
from marl_envs import Collector, InputError

SPREAD, SEEN, ACTION = "mpe/simple_spread", ("agent", "observation"), ("agent", "action")


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32, torch.int64])
def test_maybe_reset_reads_a_flag_by_its_value(dtype):
    env = marl_envs.make(SPREAD, 16, seed=0)
    data = env.reset()
    data["done"] = (torch.arange(16) == 1).view(16, 1).to(dtype)
    moved = (env.maybe_reset(data)[SEEN] != data[SEEN]).flatten(1).any(1)
    assert moved.nonzero().flatten().tolist() == [1]
    with pytest.raises(InputError, match=r"'done' must have shape \(16, 1\)"):
        env.maybe_reset(data.set("done", torch.ones(16, 3, dtype=dtype)))


def test_a_locked_input_is_refused_before_the_step():
    env = marl_envs.make(SPREAD, 2)
    data = env.rand_action(env.reset()).lock_()
    for step in env.step, env.step_and_maybe_reset:
        with pytest.raises(InputError, match="locked"):
            step(data)
    env.step(data.copy())
    assert env.steps.flatten().tolist() == [1, 1]


def in_place(data):
    """Counts its calls in the data, acts by the count, and scales the observation."""
    if "count" not in data.keys():  # noqa: SIM118
        data["count"], data[ACTION] = torch.zeros(2, 1), torch.zeros(2, 3, dtype=torch.int64)
    data[ACTION].copy_(data["count"] % 5)
    data["count"] += 1
    data[SEEN] /= 2
    return data


@pytest.mark.parametrize("options", [{}, {"return_same_td": True}, {"max_frames_per_traj": 99}])
def test_a_collector_stores_what_a_policy_wrote_in_place(options):
    env, twin = (marl_envs.make(SPREAD, 2, seed=0) for _ in range(2))
    batch = Collector(env, in_place, frames_per_batch=10, **options).next()
    assert flat(batch[0], "count") == [1, 2, 3, 4, 5]
    assert batch[ACTION][0, :, 0].tolist() == [0, 1, 2, 3, 4]
    assert torch.equal(batch[SEEN][:, 0], twin.reset()[SEEN] / 2)
    assert torch.equal(batch[SEEN][:, 1:], batch["next"][SEEN][:, :-1] / 2)


def test_a_rollout_that_goes_on_leaves_the_last_one_alone():
    env = marl_envs.make(SPREAD, 2, seed=0)
    first = env.rollout(3, in_place)
    kept = first.clone()
    env.rollout(3, in_place, auto_reset=False, tensordict=env.step_mdp(first[..., -1]))
    assert (first == kept).all()


def test_a_large_batch_takes_a_write_that_needs_gradients():
    batch = Collector(marl_envs.make(SPREAD, 1024), frames_per_batch=2**14).next()
    weight = torch.ones(1, requires_grad=True)
    batch["next", "agent", "reward"].add_(weight).sum().backward()
    assert weight.grad.item() == 3 * 2**14


class Depth(marl_envs.MultiAgentEnv):
    """Row r lasts r % 3 + 1 steps, and shows 40,000 more than its step."""

    def __init__(self, rows):
        group = marl_envs.Group(1, Unbounded(256, dtype=torch.uint16), Categorical(2))
        super().__init__({"agent": group}, rows)
        self.lengths = torch.arange(rows) % 3 + 1
        self.picture = torch.zeros(rows, 1, 256, dtype=torch.uint16)

    def on_reset(self, mask):
        pass

    def on_step(self, actions):
        return {"agent": {"reward": 0}, "terminated": self.steps >= self.lengths}

    def observe(self):
        return {"agent": (self.steps.view(-1, 1, 1) + 40_000).expand(-1, 1, 256).to(torch.uint16)}


def test_wide_unsigned_observations_work_at_any_size():
    env = Depth(201)
    data = env.rollout(4, break_when_any_done=False)
    assert (data[SEEN][2, :, 0, 0].long() - 40_000).tolist() == [0, 1, 2, 0]
    env.copy_rows(2, [0])
    env.send(env.rand_action(env.current_input()))
    assert env.recv()[0][SEEN][0, 0, 0].item() == 40_001
    data = marl_envs.collect_episodes(Depth(3), episodes=3)
    assert data["next"][SEEN][2, :, 0, 0].tolist() == [40_001, 40_002, 40_003]


def test_a_rollout_shares_the_callers_own_tensors():
    env, rate = marl_envs.make(SPREAD, 2), torch.ones(1)
    first = env.reset().set("rate", rate.expand(2, 1))
    data = env.rollout(3, tensordict=first, callback=lambda *_: rate.div_(2))
    assert flat(data[0], "rate") == [1, 0.5, 0.25]
