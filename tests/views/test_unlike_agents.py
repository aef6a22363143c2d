"""Agents of different shapes in one group, and the views."""

import gc

import pytest
import torch
import torchrl.envs
from support import BATCHES, Walk, counting, flat, go_right, run, same
from support.authored_envs import Scripted
from support.lives_env import Lives
from support.unlike_env import Unlike
from tensordict.nn import TensorDictModule
from torchrl.collectors import Collector
from torchrl.data import Bounded, Categorical, Unbounded
from torchrl.envs import VmasEnv, check_env_specs

import marl_envs
from marl_envs import (
    AgentsAsBatch,
    FlatBatch,
    Group,
    InputError,
    PaddedAgents,
    ParallelEnv,
    SerialEnv,
    TransformedEnv,
    check_env,
    make,
)
from marl_envs.testing import CountingEnv
from marl_envs.transforms import FrameStack, InitTracker, RewardSum, StepCounter

ROLL = {"break_when_any_done": False}


def sums(data):
    """By row and agent."""
    agents = data["pair"].unbind(-1)
    return torch.stack([x["observation"].sum(-1) for x in agents], -1).reshape(-1, 2).tolist()


@pytest.mark.parametrize("batch", [None, *BATCHES])
@pytest.mark.parametrize("parts", [list, lambda: [RewardSum(), torchrl.envs.StepCounter()]])
def test_masks_of_fewer_dimensions_reach_a_lazy_stack(batch, parts, closing):
    env = closing(
        TransformedEnv(batch(1, lambda: Unlike([9, 9])) if batch else Unlike([9, 9]), parts())
    )
    check_env_specs(env, return_contiguous=False, break_when_any_done=False)
    assert sums(run(env, 1)[-1][1]) == [[3, 5], [3, 5]]
    assert sums(env.reset({"_reset": torch.tensor([True, False]).view(env.batch_size)})) == [
        [0, 0],
        [3, 5],
    ]
    mask = torch.tensor([[False, False], [False, True]]).view(*env.batch_size, 2)
    assert sums(env.reset({("pair", "_reset"): mask})) == [[0, 0], [3, 0]]


def test_unlike_agents_through_workers_transforms_and_the_collector():
    env = TransformedEnv(
        ParallelEnv(2, Unlike, [{"lengths": [2, 3]}, {"lengths": [4, 5]}]),
        [FrameStack(2), RewardSum()],
    )
    collector = Collector(env, env.rand_action, frames_per_batch=32, total_frames=64)
    data = [batch.clone() for batch in collector][1].reshape(4, 8)
    collector.shutdown()
    small, large = data["next", "pair"].unbind(-1)
    assert (small["observation"].shape[-1], large["observation"].shape[-1]) == (6, 10)
    assert large["observation"][..., -1].tolist() == [
        [t % n + 1 for t in range(8, 16)] for n in (2, 3, 4, 5)
    ]
    assert torch.equal(large["reward"][..., 0].long(), data["pair"][..., 1]["action"])
    assert data["collector", "traj_ids"][2].unique_consecutive(return_counts=True)[1].tolist() == [
        4,
        4,
    ]


def test_torchrls_own_lazy_stacks_come_through_our_workers(closing):
    def peer():
        return VmasEnv(
            "simple_crypto",
            num_envs=3,
            max_steps=2,
            group_map={"all": ["eve_0", "bob_0", "alice_0"]},
        )

    env = closing(TransformedEnv(ParallelEnv(2, peer), RewardSum()))
    data = env.rollout(4, **ROLL)
    assert [x["observation"].shape for x in data["all"].unbind(-1)] == [
        (2, 3, 4, n) for n in (4, 8, 8)
    ]


def test_each_agents_action_is_checked_against_its_own_spec():
    env = Unlike([9])
    assert flat(
        env.step(env.reset().set(("pair", "action"), torch.tensor([[1, 3]]))),
        "next",
        "pair",
        "reward",
    ) == [1, 3]
    with pytest.raises(
        InputError, match=r"\('pair', 'action'\) of agent 0 must be .* 0 to 1; got 3"
    ):
        env.step({"pair": {"action": torch.tensor([[3, 1]])}})


def test_workers_whose_choices_differ_are_refused_with_the_key():
    with pytest.raises(InputError, match=r"agree on \('agents', 'action'\)"):
        SerialEnv(2, CountingEnv, [{"num_actions": 2}, {"num_actions": 3}])


def test_padded_agents_masks_and_choices():
    env = PaddedAgents(Unlike([2, 3]))
    check_env_specs(env, **ROLL)
    data = run(env, 1)[-1][1]
    assert data["agents", "observation"][0].tolist() == [[1, 1, 1, 0, 0], [1] * 5]
    assert torch.equal(data["agents", "observation_mask"], data["agents", "observation"].bool())
    assert data["agents", "action_mask"][0].tolist() == [[1, 1, 0, 0], [1] * 4]
    with pytest.raises(InputError, match="0 to 1; got 3"):
        env.step(data.set(("agents", "action"), torch.full((2, 2), 3)))
    first = env.reset({("agents", "_reset"): torch.tensor([[False, True], [False, False]])})
    assert first["agents", "observation"].sum(-1).tolist() == [[3, 0], [3, 5]]


def test_padded_agents_drops_the_padding_of_an_action():
    env = PaddedAgents(Unlike([9], [Bounded(0, 2, (1,)), Bounded(0, 2, (3,))]))
    data = env.step(env.reset().set(("agents", "action"), torch.full((1, 2, 3), 2.0)))
    assert flat(data, "next", "agents", "reward") == [2, 6]
    with pytest.raises(InputError, match="groups of their own"):
        Unlike([9], [Categorical(2), Bounded(0, 2, (3,))])
    groups = {
        "a": Group(1, Unbounded(1), Categorical(2)),
        "b": Group(1, Unbounded(1), Unbounded(2)),
    }
    with pytest.raises(InputError, match="unlike kinds"):
        PaddedAgents(Scripted(groups))


def test_padded_groups_keep_their_lives():
    groups = {("red",): (2, "instant"), ("blue",): (3, "late"), ("green",): (1, "mortal")}
    parts = [InitTracker(), RewardSum()]
    env, plain = (
        TransformedEnv(PaddedAgents(Lives(groups, (2, 3))), parts),
        TransformedEnv(Lives(groups, (2, 3)), [x.clone() for x in parts]),
    )
    got, expected = env.rollout(25, **ROLL), plain.rollout(25, **ROLL)
    assert env.group_map == {"agents": ["red_0", "red_1", "blue_0", "blue_1", "blue_2", "green_0"]}
    for name in "observation", "alive", "done", "is_init", "episode_reward":
        for one, other in (got, expected), (got["next"], expected["next"]):
            assert torch.equal(
                one["agents", name], torch.cat([other[x, name] for x in plain.group_map], -2)
            )


@pytest.mark.parametrize("shape", [(), (6,), (2, 3), (2, 1, 3)])
def test_a_flat_batch_is_the_same_rows(shape):
    env = FlatBatch(Walk(shape, seed=0))
    rows = env.batch_size[0]
    assert same(env.rollout(12, go_right, **ROLL), Walk(rows, seed=0).rollout(12, go_right, **ROLL))


def test_agents_as_batch_shows_each_life_as_an_episode(closing):
    workers = ParallelEnv(2, lambda: CountingEnv([3, 4, 5], 2, lifetimes=[2, 9]))
    parts = [torchrl.envs.InitTracker(), torchrl.envs.RewardSum(), StepCounter()]
    env = TransformedEnv(AgentsAsBatch(workers), parts)
    assert env.batch_size == (2, 3, 2)
    policy = TensorDictModule(lambda x: x[..., 0].long() % 2, ["observation"], ["action"])
    collector = Collector(env, policy, frames_per_batch=12 * 12, total_frames=12 * 12)
    [data] = [batch.clone() for batch in collector]
    collector.shutdown()
    mortal, other = data[1, 1]
    assert (
        flat(mortal, "alive") == [1, 1, 0, 0] * 3
        and flat(mortal, "next", "done") == [0, 1, 1, 1] * 3
    )
    assert flat(mortal, "next", "episode_reward") == [1, 2, 0, 0] * 3
    assert (
        flat(other, "next", "episode_reward")
        == flat(other, "next", "step_count")
        == [1, 2, 3, 4] * 3
    )
    assert flat(other, "is_init") == [1, 0, 0, 0] * 3 and not data["done"].any()
    assert (
        other["collector", "traj_ids"].unique_consecutive(return_counts=True)[1].tolist() == [4] * 3
    )


@pytest.mark.parametrize("kind", ["mortal", "instant", "told", "late"])
@pytest.mark.parametrize("outer", [TransformedEnv, torchrl.envs.TransformedEnv])
def test_agents_as_batch_equals_the_group_under_either_wrapper(kind, outer):
    plain = Lives({("red",): (3, kind)}, (4,)).rollout(30, **ROLL)
    got = (
        outer(AgentsAsBatch(Lives({("red",): (3, kind)}, (4,)))).rollout(30, **ROLL).transpose(1, 2)
    )
    alive = plain["red", "alive"][..., 0]
    assert torch.equal(got["alive"][..., 0], alive) and got["next", "done"][~alive].all()
    assert torch.equal(got["observation"][alive], plain["red", "observation"][alive])
    for name in "observation", "reward", "terminated", "truncated":
        assert torch.equal(got["next", name][alive], plain["next", "red", name][alive])


def test_a_limit_on_agents_as_batch_ends_the_simulation():
    env = TransformedEnv(AgentsAsBatch(CountingEnv([9], 2, lifetimes=[1, 9])), StepCounter(3))
    data = env.rollout(6, **ROLL)[0]
    assert (
        flat(data[1], "next", "truncated") == [0, 0, 1] * 2
        and flat(data[0], "alive") == [1, 0, 0] * 2
    )


def test_agents_as_batch_over_plain_envs():
    env = AgentsAsBatch(SerialEnv(2, lambda: VmasEnv("simple_spread", num_envs=4, max_steps=2)))
    assert flat(env.rollout(4, **ROLL)[1, 3, 2], "next", "done") == [0, 1, 0, 1]
    state = AgentsAsBatch(Walk(2)).reset()["state"]
    assert state.shape == (2, 3, 3) and torch.equal(state[:, 0], state[:, 2])


def test_a_view_that_is_dropped_leaves_its_env_open():
    env = Walk(2)
    assert FlatBatch(env).batch_size == (2,)
    gc.collect()
    assert env.reset().shape == (2,)


def test_agents_as_batch_refuses_what_it_cannot_show():
    with pytest.raises(InputError, match=r"PaddedAgents\(env\)"):
        AgentsAsBatch(make("vmas/simple_tag"))
    env = AgentsAsBatch(PaddedAgents(make("vmas/simple_tag", 2)))
    env.reset()
    with pytest.raises(InputError, match="only some of a simulation's living agents"):
        env.reset({"_reset": torch.eye(4).bool()[:2]})


@pytest.mark.parametrize(
    "factory",
    [
        lambda: Unlike([2, 3, 5]),
        lambda: PaddedAgents(Unlike([2, 3, 5])),
        lambda: FlatBatch(SerialEnv(2, lambda: Unlike([2, 3, 5]))),
        lambda: FlatBatch(
            counting(SerialEnv, [[2, 3], [4, 5]], n_agents=2, lifetimes=[2, 9], respawn=True)
        ),
    ],
)
def test_they_pass_check_env(factory):
    assert "untouched rows" in check_env(factory).passed


def test_a_collector_of_unlike_agents_resumes_with_each_agents_memory(tmp_path):
    def policy(data):
        for width, agent in enumerate(data["pair"].unbind(-1), 1):
            agent["seen"] = agent.get("seen", torch.zeros(*agent.shape, width)) + 1
            agent["action"] = (agent["seen"][..., 0] + torch.rand(agent.shape) * 2).long() % 2
        return data

    def collector():
        return marl_envs.Collector(Unlike([2, 3, 5]), policy, frames_per_batch=12)

    old, new = collector(), collector()
    next(iter(old))
    torch.save(old.state_dict(), tmp_path / "state.pt")
    expected = next(iter(old))
    new.load_state_dict(torch.load(tmp_path / "state.pt"))
    found = next(iter(new))
    assert found["pair"][..., 1]["seen"][0].tolist() == [[x, x] for x in (5, 6, 7, 8)]
    for at in range(2):
        assert same(found["pair"][..., at].contiguous(), expected["pair"][..., at].contiguous())
    assert torch.equal(found["collector", "traj_ids"], expected["collector", "traj_ids"])
