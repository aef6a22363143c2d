"""`to_rsl_rl`, by hand and under rsl_rl's own runners."""

import pytest
import torch
from rsl_rl.env import VecEnv
from rsl_rl.runners import OnPolicyRunner
from support.isaac_stand_in import Direct
from torchrl.data import Bounded, Unbounded
from torchrl.envs import FrameSkipTransform

from marl_envs import (
    CallOrderError,
    Group,
    InputError,
    MultiAgentEnv,
    SerialEnv,
    TransformedEnv,
    from_isaaclab,
    make,
    to_rsl_rl,
)
from marl_envs.transforms import StepCounter


class Aim(MultiAgentEnv):
    """Agents see their age, their last action and a target, and are paid for acting near it."""

    def __init__(self, lengths, lifetimes=(99, 99), cut=False, **kwargs):
        lengths = torch.as_tensor(lengths)
        group = Group(2, Unbounded(3), Bounded(-1, 1, (1,)))
        super().__init__({"agents": group}, lengths.shape, state=Unbounded(2), **kwargs)
        self.lengths, self.lifetimes, self.cut = lengths, torch.tensor(lifetimes), cut
        self.age, self.last, self.target = (torch.zeros(*lengths.shape, 2) for _ in range(3))

    def on_reset(self, mask):
        self.age = torch.where(mask[..., None], 0, self.age)
        self.last = torch.where(mask[..., None], 0, self.last)
        self.target = torch.where(mask[..., None], self.random.uniform(-1, 1, 2), self.target)

    def on_step(self, actions):
        self.age, self.last = self.age + 1, actions["agents"][..., 0]
        ending = "truncated" if self.cut else "terminated"
        agents = {"reward": -(self.last - self.target).abs(), ending: self.age >= self.lifetimes}
        return {"agents": agents, "terminated": self.age[..., 0] >= self.lengths}

    def observe(self):
        return {"agents": torch.stack([self.age, self.last, self.target], -1), "state": self.target}


def steps(env, count, action=0.0):
    with torch.inference_mode():  # as under a runner
        actions = torch.full((env.num_envs, env.num_actions), action)
        observations, rewards, dones, extras = zip(
            *(env.step(actions) for _ in range(count)), strict=True
        )
    always = set.intersection(*map(set, extras))
    columns = {name: torch.stack([x[name] for x in extras], 1) for name in always}
    named = {"seen": observations, "rewards": rewards, "dones": dones}
    return columns | {name: torch.stack(x, 1) for name, x in named.items()}


@pytest.mark.parametrize("batched", [False, True])
def test_only_a_limit_that_is_no_termination_is_a_time_out(batched):
    lengths = [2, 3, 9]
    rows = [{"lengths": n, "max_steps": 3} for n in lengths]
    env = to_rsl_rl(SerialEnv(3, Aim, rows) if batched else Aim(lengths, max_steps=3))
    assert isinstance(env, VecEnv) and (env.num_envs, env.num_actions) == (6, 1)
    assert env.get_observations()["critic"].shape == (6, 2)
    got = steps(env, 7, action=5.0)
    by_sim = [[0, 1] * 3 + [0], [0, 0, 1] * 2 + [0], [0, 0, 1] * 2 + [0]]
    assert got["dones"].tolist() == [row for row in by_sim for _ in range(2)]
    assert got["time_outs"].tolist() == [[0] * 7] * 4 + [by_sim[2]] * 2
    assert got["seen"]["policy"][4, :, 0].tolist() == [1, 2, 0, 1, 2, 0, 1]
    age, action, target = got["final_obs"]["policy"].unbind(-1)
    assert age[4].tolist() == [1, 2, 3, 1, 2, 3, 1] and (action == 1).all()
    assert torch.equal(got["rewards"], -(1 - target).abs())
    assert env.episode_length_buf.tolist() == [1] * 6


@pytest.mark.parametrize("cut", [False, True])
def test_an_empty_place_earns_nothing_and_never_times_out(cut):
    got = steps(to_rsl_rl(Aim([9], lifetimes=(99, 2), cut=cut, max_steps=4)), 12)
    assert got["dones"].tolist() == [[0, 0, 0, 1] * 3, [0, 1, 1, 1] * 3]
    assert got["time_outs"].tolist() == [[0, 0, 0, 1] * 3, [0, cut, 0, 0] * 3]
    assert got["absent"].tolist() == [[0] * 12, [0, 0, 1, 1] * 3]
    assert torch.equal(got["rewards"] == 0, got["absent"])


@pytest.mark.parametrize(("inside", "outside", "limit"), [(99, 99, 4), (7, 99, 3), (99, 2, 2)])
def test_the_time_limit_is_in_the_trainers_steps(inside, outside, limit):
    parts = [StepCounter(inside, step_count_key="a"), FrameSkipTransform(3), StepCounter(outside)]
    env = to_rsl_rl(TransformedEnv(Aim([99], max_steps=10), parts))
    assert env.max_episode_length == limit == steps(env, 5)["dones"][0].argmax() + 1


def test_a_head_start_shortens_the_first_episodes_only():
    env = to_rsl_rl(Aim([9, 9, 1, 9], max_steps=4))
    assert env.max_episode_length == 4
    env.episode_length_buf = torch.tensor([3, 0, 1, 3, 2, 2, 0, 0])
    got = steps(env, 9)
    ends = [row.nonzero().flatten().add(1).tolist() for row in got["dones"]]
    assert ends[::2] == ends[1::2] == [[1, 5, 9], [3, 7], list(range(1, 10)), [4, 8]]
    assert torch.equal(got["time_outs"][[0, 2, 6]], got["dones"][[0, 2, 6]].bool())
    assert not got["time_outs"][4].any()
    assert got["seen"]["policy"][2, :, 0].tolist() == [1, 2, 0, 1, 2, 3, 0, 1, 2]
    assert got["final_obs"]["policy"][2, 2, 0] == 3


def runner(env, folder, critic="critic"):
    model = {"class_name": "MLPModel", "hidden_dims": [32]}
    noise = {"class_name": "GaussianDistribution", "init_std": 0.5}
    config = {
        "num_steps_per_env": 8,
        "save_interval": 100,
        "obs_groups": {"actor": ["policy"], "critic": ["policy", critic]},
        "algorithm": {"class_name": "PPO", "gamma": 0.5, "learning_rate": 0.01},
        "actor": {**model, "distribution_cfg": noise},
        "critic": model,
    }
    return OnPolicyRunner(env, config, folder and str(folder))


def test_the_runner_learns():
    env = to_rsl_rl(Aim([3, 9] * 16, max_steps=4, seed=0))
    trainer = runner(env, None)

    def score():
        seen = env.reset(seed=1)[0]
        with torch.no_grad():
            return env.step(trainer.get_inference_policy()(seen))[1].mean()

    before = score()
    trainer.learn(12, init_at_random_ep_len=True)
    assert before < -0.4 and score() > -0.2


def test_the_runner_trains_and_saves_on_a_simulator(tmp_path):
    env = to_rsl_rl(make("vmas/navigation", 2, max_steps=5))
    runner(env, tmp_path, "policy").learn(2, init_at_random_ep_len=True)
    assert (tmp_path / "model_1.pt").exists()


@pytest.mark.parametrize("final_obs", [False, True])
def test_isaac_labs_groups_and_time_outs_come_through(final_obs):
    env = to_rsl_rl(from_isaaclab(Direct([2, 9], 3, final_obs)), max_episode_length=3)
    got = steps(env, 6)
    assert got["dones"].tolist() == [[0, 1] * 3, [0, 0, 1] * 2]
    assert got["time_outs"].tolist() == [[0] * 6, [0, 0, 1] * 2]
    assert got["seen"]["policy"][1, :, 0].tolist() == [1, 2, 0] * 2
    assert ("final_obs" in got) == final_obs  # It is left out, and not made up.
    runner(env, None, "policy").learn(1, init_at_random_ep_len=True)


def test_bad_input_is_refused_and_changes_nothing():
    with pytest.raises(InputError, match="continuous_actions=True"):
        to_rsl_rl(make("vmas/navigation", 2, continuous_actions=False))
    env = to_rsl_rl(Aim([9, 9]))
    for action, message in (torch.zeros(4, 2), "shape"), (torch.full((4, 1), torch.inf), "finite"):
        with pytest.raises(InputError, match=message):
            env.step(action)
    with pytest.raises(InputError, match="max_episode_length="):
        env.episode_length_buf = torch.ones(4, dtype=torch.int64)
    assert not env.get_observations()["policy"][:, 0].any()
    env.base_env.rollout(2)
    with pytest.raises(CallOrderError, match="other than through this export"):
        env.step(torch.zeros(4, 1))


def test_a_failed_step_is_followed_by_no_hidden_restart(monkeypatch):
    env = to_rsl_rl(Aim([9, 9]))
    actions = torch.zeros(env.num_envs, env.num_actions)
    env.step(actions)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Aim, "on_step", lambda *_: 1 / 0)
        env.step(actions)
    with pytest.raises(CallOrderError):
        env.step(actions)
    env.get_observations()
    env.step(actions)
    assert (env.episode_length_buf == 1).all()
