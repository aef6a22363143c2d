"""Under a view, every way to step gives the same episodes, also when a worker fails."""

from functools import partial

import pytest
import torch
import torchrl.envs
from support.faulty_envs import Count
from support.team_env import Team

from marl_envs import (
    AgentsAsBatch,
    CallOrderError,
    FlatBatch,
    PaddedAgents,
    ParallelEnv,
    SerialEnv,
    TransformedEnv,
)
from marl_envs import transforms as t
from marl_envs.testing import CountingEnv


def in_one_call(env, data):
    return env.step_and_maybe_reset(data)


def in_two_calls(env, data):
    transition = env.step(data)
    return transition, env.maybe_reset(env.step_mdp(transition))


def sent(env, data):
    env.send(data)
    return env.recv(len(env.pending_workers))[:2]


each_way = pytest.mark.parametrize("way", [in_one_call, in_two_calls, sent])


@each_way
@pytest.mark.parametrize("view", [AgentsAsBatch, PaddedAgents, FlatBatch])
def test_a_fault_ends_a_frozen_simulation(closing, view, way):
    batch = closing(ParallelEnv(2, partial(Count, [50] * 3, 2), on_failure="restart"))
    env = TransformedEnv(view(batch), [t.RewardSum(), t.InitTracker()])
    group = () if view is AgentsAsBatch else ("agents",)

    def of_sims(data, *key):
        return data[key].reshape(6, -1)[:, 0].int().tolist()

    batch.arm(batch.pid()[1], "exits", 4)
    data = env.reset()
    for _ in range(3):
        data = way(env, env.rand_action(data))[1]
    data["_step"] = torch.ones_like(data["done"])
    data["_step"].view(6, -1)[[0, 5]] = False
    transition, data = way(env, env.rand_action(data))
    assert of_sims(transition, "next", "faulted") == [0, 0, 0, 1, 1, 1]
    assert of_sims(transition, "next", "truncated") == [0, 0, 0, 1, 1, 1]
    assert of_sims(data, *group, "is_init") == [0, 0, 0, 1, 1, 1]
    transition, data = way(env, env.rand_action(data.exclude("_step")))
    assert of_sims(transition, "next", "faulted") == [0] * 6
    for name in "observation", "episode_reward":
        assert of_sims(transition, "next", *group, name) == [4, 5, 5, 1, 1, 1]


def agent_rows(inside, **settings):
    sims = partial(CountingEnv, [20] * 2, 2, **settings)
    if inside:
        return SerialEnv(2, lambda: AgentsAsBatch(sims()))
    return AgentsAsBatch(SerialEnv(2, sims))


@each_way
@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("counter", [t.StepCounter, torchrl.envs.StepCounter])
def test_a_limit_and_a_death_together_end_the_simulation(counter, inside, way):
    """In the first simulation of each env. In the second, the first agent is in mid-life."""
    lifetimes = [[2, 99], [3, 99]]
    env = TransformedEnv(agent_rows(inside, lifetimes=lifetimes, respawn=True), counter(4))
    batch = env.base_env if inside else env.base_env.base_env
    data, clocks = env.reset(), []
    for _ in range(9):
        data = way(env, env.rand_action(data))[1]
        clocks.append(batch.base_env.steps[1] if inside else batch.steps[1])
    first, second = torch.stack(clocks).reshape(9, 2).T.tolist()
    assert first == [1, 2, 3, 0, 1, 2, 3, 0, 1] and second == list(range(1, 10))


@each_way
@pytest.mark.parametrize("inside", [False, True])
def test_a_limit_on_the_last_agent_brings_the_dead_back(inside, way):
    env = TransformedEnv(agent_rows(inside, lifetimes=[1, 99]), t.StepCounter(3))
    data, seen = env.reset(), []
    for _ in range(6):
        data = way(env, env.rand_action(data))[1]
        seen.append((data["alive"] * (1 + data["observation"]))[1, 1].flatten().tolist())
    assert seen == [[0, 2], [0, 3], [1, 1]] * 2


@each_way
@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("wrap", [lambda env: env, lambda env: TransformedEnv(env, t.RewardSum())])
def test_a_simulation_whose_agents_all_wait_takes_no_step(wrap, inside, way):
    rows = agent_rows(inside, lifetimes=[[2, 2], [2, 99]], respawn=True)
    env, batch = wrap(rows), rows if inside else rows.base_env
    data = env.reset()
    for _ in range(2):
        data = env.step_mdp(env.step(env.rand_action(data)))
    data = way(env, env.rand_action(data))[1]
    clocks = batch.base_env.steps[1] if inside else batch.steps[1]
    assert clocks.flatten().tolist() == [2, 3]
    assert data["observation"][1].flatten().tolist() == [0, 0, 0, 3]


def test_a_slices_pending_step_is_dropped_once_the_batch_has_moved_its_rows():
    env = SerialEnv(3, partial(CountingEnv, [50]))
    env.reset()
    one, others = env[:1], env[1:]
    for part in one, others:
        part.send(part.rand_action(part.current_input()))
    assert one.recv()[1]["agents", "observation"].flatten().tolist() == [1]
    env.reset()
    with pytest.raises(CallOrderError, match="through another env"):
        others.recv()
    others.send(others.rand_action(others.current_input()))
    assert others.recv()[1]["agents", "observation"].flatten().tolist() == [1, 1]


@pytest.mark.parametrize("wrap", [lambda env: env, lambda env: TransformedEnv(env, t.RewardSum())])
@pytest.mark.parametrize("inside", [False, True])
def test_an_idle_worker_keeps_its_input_while_others_step(inside, wrap):
    sims = partial(Team, (6, 7))
    env = wrap(
        SerialEnv(2, lambda: AgentsAsBatch(sims())) if inside else AgentsAsBatch(SerialEnv(2, sims))
    )
    data = env.reset().set("action", torch.ones(env.batch_size, dtype=torch.long))
    env.send(data[:1], workers=[0])
    paid = env.recv()[1]["team_reward"]
    env.send(data[1:], workers=[1])
    env.recv()
    last_rows = list(range(env.batch_size.numel() // 2, env.batch_size.numel()))
    for later in env.current_input(), env.reset_rows(last_rows):
        assert paid.all() and torch.equal(later["team_reward"][:1], paid)
