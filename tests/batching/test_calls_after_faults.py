"""With restarts, every call that reaches the workers stays right when one of them has died."""

import os
import signal
from functools import partial

import pytest
import torch
from support import Walk, flat, run, step
from support.faulty_envs import SEEN, Armed, Count
from torchrl.data import Categorical, Unbounded
from torchrl.envs import PendulumEnv

import marl_envs
from marl_envs import (
    CallOrderError,
    InputError,
    ParallelEnv,
    ResetOptions,
    TransformedEnv,
    WorkerError,
)
from marl_envs.batching import processes
from marl_envs.env.statistics import frozen_statistics
from marl_envs.transforms import LifeId, NormalizeObservation


class Walker(Armed, Walk):
    def render(self, row=0):
        return row

    def fail(self):
        raise KeyError("mine")

    def die(self):
        os._exit(3)


@pytest.fixture
def batch(closing):
    return lambda make: closing(ParallelEnv(2, make, on_failure="restart", mp_start_method="fork"))


def kill(env, worker=1):
    os.kill(env.pid()[worker], signal.SIGKILL)


def test_attributes_methods_and_pictures_come_from_the_new_worker(batch):
    env = batch(partial(Walker, 2))
    calls = [
        lambda: [x.shape for x in env.position] == [(2, 3)] * 2,
        lambda: len(set(env.pid())) == 2,
        lambda: env.render(3) == 1,
    ]
    data = env.reset()
    for count, call in enumerate(calls, 1):
        kill(env)
        assert call() and env.restarts == [0, count]
        transition, data = step(env, data)
        assert flat(transition, "next", "faulted") == [False, False, True, True]
        transition, data = step(env, data)
        assert not transition["next", "faulted"].any()


def test_a_methods_own_error_restarts_nothing_and_a_deadly_one_is_tried_twice(batch):
    env = batch(Walker)
    with pytest.raises(WorkerError, match="mine"):
        env.fail()
    assert not hasattr(env, "missing") and env.restarts == [0, 0]
    with pytest.raises(WorkerError, match="3"):
        env.die()
    assert env.restarts == [1, 1]
    assert not run(env, 1)[0][0]["next", "faulted"].any()


def test_a_seed_reaches_a_worker_that_had_died(batch):
    env, key = batch(partial(Walker, 2, max_steps=4)), ("walkers", "observation")
    env.set_seed(3)
    start, scores = env.reset()[key], marl_envs.evaluate(env, episodes=8, seed=5).returns
    kill(env)
    env.set_seed(3)
    assert torch.equal(env.reset()[key], start)
    kill(env, 0)
    again = marl_envs.evaluate(env, episodes=8, seed=5).returns
    assert torch.equal(again["walkers"], scores["walkers"]) and env.restarts == [1, 1]


def test_a_snapshot_waits_until_the_fault_has_been_reported(batch):
    env = batch(Count)
    data, saved = run(env, 2)[-1][1], env.state_dict()
    kill(env)
    for call in env.state_dict, partial(env.load_state_dict, saved):
        with pytest.raises(InputError, match="just been restarted"):
            call()
    assert step(env, data)[0]["next", "faulted"].any()
    env.load_state_dict(saved)
    assert flat(env.current_input(), *SEEN) == [2, 2]


def test_life_ids_inside_a_worker_never_repeat(batch):
    env = batch(lambda: TransformedEnv(Count([2, 3], 2, lifetimes=[1, 9], respawn=True), LifeId()))
    data = env.reset()
    ids = flat(data, "agents", "life_id")
    for number in range(16):
        if number in (4, 5, 11):
            kill(env)
        transition, data = step(env, data)
        ids += data["agents", "life_id"][transition["next", "agents", "done"]].tolist()
    assert env.restarts == [0, 3] and len(ids) == len(set(ids)) > 64


def test_a_held_normaliser_keeps_its_statistics_through_a_restart(batch):
    env = batch(lambda: TransformedEnv(Count([5]), NormalizeObservation()))
    run(env, 7)
    with frozen_statistics(env):
        expected = [flat(data, *SEEN) for _, data in run(env, 4)]
        kill(env)
        assert [flat(data, *SEEN) for _, data in run(env, 4)] == expected
    assert env.restarts == [0, 1] and list(env.transform.frozen) == [False, False]
    kill(env)
    assert list(env.transform.frozen) == [False, False]


class Shows(marl_envs.MultiAgentEnv):
    """Observes the option that its episode started with, and a random number."""

    def __init__(self, rows, length=3, goal=1):
        groups = {"agents": marl_envs.Group(1, Unbounded(2), Categorical(2))}
        super().__init__(groups, rows, max_steps=length, options={"goal": goal})
        self.start = torch.zeros(rows, 2)

    def on_reset(self, mask):
        goal = self.options["goal"].view(len(mask), -1)[:, 0]
        start = torch.stack([goal, self.random.uniform()], -1)
        self.start = torch.where(mask[:, None], start, self.start)

    def on_step(self, actions):
        return {"agents": {"reward": 1}}

    def observe(self):
        return {"agents": self.start[:, None]}


class Goal(Armed, Shows):
    pass


def goals(data):
    """The options that `data` shows, which must be those that its episodes started with."""
    assert flat(data, "options", "goal") == data[SEEN][..., 0].flatten().tolist()
    return flat(data, "options", "goal")


DRAWN = {"goal": lambda random: random.integers(10, 1000)}


def test_the_episode_after_a_fault_has_the_options_that_it_shows(batch):
    env = ResetOptions(inner := batch(partial(Goal, 1)))
    data = step(env, env.reset())[1]
    kill(inner)
    env.set_reset_options({"goal": 9})
    assert goals(step(env, data)[1]) == [1, 9]

    env = ResetOptions(inner := batch(partial(Goal, 2, 99)), DRAWN, seed=0)
    env.reset()
    inner.arm(inner.pid()[1], "raises", 1, "on_reset")
    transition, data = step(env, env.reset_rows([2]))
    assert flat(transition, "next", "faulted") == [False, False, True, True]
    assert len(set(goals(data))) == 4


@pytest.mark.parametrize("samplers", [{}, DRAWN])
def test_options_that_are_set_while_a_step_is_pending_hold_from_after_it(batch, samplers):
    env, twin = (ResetOptions(batch(partial(Goal, 1, 1)), samplers, seed=0) for _ in range(2))
    env.send(env.rand_action(env.reset()))
    env.set_reset_options({"goal": 9})
    parts = sorted((env.recv(1) for _ in range(2)), key=lambda x: x[2].item())
    data = torch.cat([part[1] for part in parts])
    assert goals(data) == goals(step(twin, twin.reset())[1])
    data = step(env, data)[1]
    assert goals(data) == [9, 9]
    env.send(env.rand_action(data))
    env.set_reset_options({"goal": 8})
    data = env.reset(options={"goal": 9})
    assert goals(data) == [9, 9]
    env.send(env.rand_action(data))
    env.set_seed(4), twin.set_seed(4)
    assert goals(env.reset()) == (goals(twin.reset()) if samplers else [9, 9])


def test_an_option_that_waits_for_a_step_outlasts_an_evaluation(batch):
    env = ResetOptions(batch(partial(Goal, 1)))
    env.send(env.rand_action(env.reset()))
    env.set_reset_options({"goal": 9})
    marl_envs.evaluate(env, episodes=2, seed=0)
    assert goals(env.reset()) == [9, 9]


def test_a_value_for_an_option_that_a_worker_samples_holds_for_one_episode(batch):
    env = batch(lambda: ResetOptions(Goal(1), DRAWN))
    kill(env.base_env)
    data = env.reset(options={"goal": 9})
    assert goals(data) == [9, 9]
    kill(env.base_env)
    first, second = goals(step(env, data)[1])
    assert first == 9 and second >= 10
    env.set_reset_options({"goal": 8})
    env.reset_rows([0])
    kill(env.base_env)
    assert goals(env.reset_rows([1])) == [8, 8]


@pytest.mark.parametrize("draws", [3, 4, 5])
def test_a_death_just_before_a_seeded_reset_changes_no_start(batch, draws):
    inner, calls = batch(partial(Goal, 1)), []

    def deadly(random):
        calls.append(random)
        if len(calls) == draws:
            os.kill(pid, signal.SIGKILL)
        return DRAWN["goal"](random)

    pid = inner.pid()[1]
    envs = ResetOptions(inner, {"goal": deadly}), ResetOptions(Shows(2), DRAWN)
    got, expected = (marl_envs.collect_episodes(x, episodes=6, seed=1)[SEEN] for x in envs)
    assert torch.equal(got, expected) and inner.restarts == [0, 1]


class Pendulum(Armed, PendulumEnv):
    pass


def test_a_restart_within_a_reset_keeps_its_arguments(batch):
    env = batch(Pendulum)
    kill(env)
    data = env.reset(PendulumEnv.gen_params(g=2.0, batch_size=[2]))
    assert flat(data, "params", "g") == [2, 2] and env.restarts == [0, 1]


@pytest.mark.parametrize("fused", [False, True])
def test_a_slice_gets_its_fault_though_another_slice_has_stepped_since(batch, fused):
    env = batch(partial(Count, [99]))
    run(env, 3)
    kill(env)
    env.pid()
    for own, faulted in (env[0], False), (env[1], True):
        data = own.rand_action(own.current_input())
        after = (own.step_and_maybe_reset(data)[0] if fused else own.step(data))["next"]
        assert flat(after, "faulted") == flat(after, "truncated") == [faulted]
        assert flat(after, *SEEN) == [4 - faulted]


def test_a_restart_is_reported_though_a_later_one_found_no_room(batch, monkeypatch):
    env, launch = batch(partial(Count, [99])), processes.launch

    def only_the_first(index, *others):
        if index:
            raise MemoryError
        return launch(index, *others)

    run(env, 3)
    for pid in env.pid():
        os.kill(pid, signal.SIGKILL)
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(processes, "launch", only_the_first)
        env.pid()
    transition, data = step(env, env.current_input())
    assert flat(transition, "next", "faulted") == [True, True] and flat(data, *SEEN) == [0, 0]


def test_a_fault_in_a_frozen_row_ends_its_episode_and_its_life(batch):
    env = batch(partial(Count, [6]))
    data, transitions = env.reset(), []
    for at in range(10):
        if at == 3:
            kill(env)
            env.pid()
        data["_step"] = torch.tensor([True, at != 3]).view(2, 1, 1)
        transition, data = step(env, data)
        transitions.append(transition.clone())
    data = torch.stack(transitions, -1).refine_names(..., "time")
    figures = marl_envs.EpisodeStats(env)(data)
    assert (figures["episodes"], figures["length"]) == (2, 6)
    assert marl_envs.split_lives(data)["mask"].sum(1).flatten().tolist() == [6, 4, 3, 6]


class Spawns(Count):
    def on_spawn(self, group, mask):
        self.tick("on_spawn")
        return super().on_spawn(group, mask)


def test_a_death_in_a_late_spawn_shows_no_other_episode_before_the_fault(batch):
    env = batch(partial(Spawns, [99], 2, lifetimes=[3, 99], respawn=True))
    data, seen = env.reset(), []
    env.arm(env.pid()[1], "exits", 1, "on_spawn")
    for _ in range(5):
        data = env.step_mdp(env.step(env.rand_action(data)))
        seen.append((data[SEEN][1, 0, 1].item(), data["faulted"][1].item()))
    assert seen == [(1, False), (2, False), (3, False), (4, False), (4, True)]


def test_a_snapshot_from_before_a_restart_gives_the_same_life_ids(batch):
    env = batch(lambda: TransformedEnv(Count([2]), LifeId()))
    data, saved = env.reset(), env.state_dict()

    def ids(data):
        return [flat(data := step(env, data)[1], "agents", "life_id") for _ in range(6)]

    expected = ids(data)
    kill(env)
    step(env, env.current_input())
    env.load_state_dict(saved)
    assert ids(env.current_input()) == expected


def test_a_slices_reset_mends_its_own_worker_and_says_if_it_restarts_the_others(closing):
    env = closing(ParallelEnv(2, partial(Count, [99]), mp_start_method="fork"))

    def fail():
        env.arm(env.pid()[1], "raises", 4)
        with pytest.raises(WorkerError):
            run(env, 9)

    fail()
    env[1].reset()
    assert flat(env.current_input(), *SEEN) == [4, 0]
    env.arm(env.pid()[1], "raises", 1)
    env.send(env.rand_action(env.current_input()))
    with pytest.raises(WorkerError):
        env.recv(2)
    env.recv(), env[1].reset()
    assert flat(env.current_input(), *SEEN) == [5, 0]
    fail()
    with pytest.warns(UserWarning, match="starts all of its envs anew"):
        env[0].reset()
    assert flat(env.current_input(), *SEEN) == [0, 0]


def test_every_worker_that_raised_in_a_step_is_named(closing):
    env = closing(ParallelEnv(3, partial(Count, [99]), mp_start_method="fork"))
    for pid in env.pid()[:2]:
        env.arm(pid, "raises", 4)
    with pytest.raises(WorkerError) as caught:
        run(env, 9)
    with pytest.raises(CallOrderError, match=r"(?s)Workers \[0, 1\] all failed.*ZeroDivision"):
        env.reset_rows([caught.value.worker])
    assert flat(env.reset_rows([0, 1]), *SEEN) == [0, 0, 4]


def test_the_timeout_holds_for_a_long_message(closing):
    make = partial(Goal, 2, goal=torch.zeros(2**18))
    env = closing(ParallelEnv(2, make, timeout=1, mp_start_method="fork"))
    os.kill(env.pid()[1], signal.SIGSTOP)
    with pytest.raises(WorkerError, match="did not answer within timeout=1"):
        env.set_reset_options({"goal": torch.ones(2**18)})
