"""Steps so large that workers write them to pages which the caller then holds."""

import gc
import os
import random
import sys
from unittest import mock

import pytest
import torch
import torchrl.envs
from support import run, same, step
from support.faulty_envs import Armed
from torchrl.data import Categorical, Unbounded

from marl_envs import (
    AgentsAsBatch,
    Collector,
    FlatBatch,
    Group,
    InputError,
    MultiAgentEnv,
    ParallelEnv,
    SerialEnv,
    TransformedEnv,
    WorkerError,
    make,
    transforms,
)
from marl_envs.batching.pool import Pool

SEEN = ("agent", "observation")
WIDE = 2**14


class Wide(Armed, MultiAgentEnv):
    """Episodes of random lengths. Its state is of a type that NumPy lacks."""

    def __init__(self):
        state = Unbounded(2 * WIDE, dtype=torch.bfloat16)
        super().__init__({"agent": Group(2, Unbounded(WIDE), Categorical(3))}, 2, state=state)
        self.x, self.start = torch.zeros(2, 2), torch.zeros(2, 1)

    def on_reset(self, mask):
        self.start = torch.where(mask[:, None], self.random.uniform(-1, 1, 1), self.start)
        self.x = torch.where(mask[:, None], self.start, self.x)

    def on_step(self, actions):
        self.tick("on_step")
        self.x = self.x + actions["agent"] - 1
        return {"agent": {"reward": self.x}, "terminated": self.x.abs().amax(-1) > 2}

    def observe(self):
        state = self.start.expand(2, 2 * WIDE).bfloat16()
        return {"agent": self.x[..., None] + torch.arange(WIDE), "state": state}


def spread():
    return make("mpe/simple_spread", 512, max_steps=4)


def limited(env):
    return TransformedEnv(env, [transforms.StepCounter(3), transforms.RewardSum()])


def counted_by_torchrl(env):
    return TransformedEnv(env, [torchrl.envs.StepCounter(3), torchrl.envs.InitTracker()])


def summed(env):
    return TransformedEnv(env, transforms.RewardSum())


def twins(closing, factory, wrap=lambda env: env):
    envs = (
        closing(wrap(ParallelEnv(3, factory))),
        closing(wrap(SerialEnv(3, factory))),
    )
    for env in envs:
        env.set_seed(0)
    return envs


def spoil(data):
    """A transition and the next input share the action, as in TorchRL."""
    for value in data.exclude(("agent", "action")).values(True, True):
        value.fill_(1)


def call(env, kind, data, rows, worker):
    """Everything that the call returns, with the next input last."""
    if kind == "both":
        return env.step_and_maybe_reset(data)
    if kind == "masked":
        mask = torch.zeros(env.batch_size.numel(), dtype=torch.bool)
        mask[rows] = True
        return env.step_and_maybe_reset(data.set("_step", mask.view(3, -1, 1)))
    if kind == "apart":
        transition = env.step(data)
        return transition, env.maybe_reset(env.step_mdp(transition.clone()))
    if kind == "reset":
        return (env.reset_rows(rows),)
    if kind == "send":
        each = env.batch_size[1]
        env.send(data[worker : worker + 1], torch.arange(worker * each, (worker + 1) * each)[None])
        return *env.recv()[:2], env.current_input()
    env.load_state_dict(env.state_dict())
    return (env.current_input(),)


@pytest.mark.parametrize("wrap", [lambda env: env, limited, summed, counted_by_torchrl])
@pytest.mark.parametrize("factory", [Wide, spread])
def test_any_run_of_calls_equals_one_process_whatever_the_caller_keeps_or_changes(
    closing, monkeypatch, factory, wrap
):
    if factory is Wide:  # Its flags too, which are often the same tensors as in the last step.
        monkeypatch.setattr("marl_envs.batching.buffers.LEAST_BYTES", 1)
    env, twin = twins(closing, factory, wrap)
    draw, kept = random.Random(0), []
    data, _ = env.reset(), twin.reset()
    kinds = ["both"] * 7 + ["masked", "apart", "reset", "send", "load"]
    for _ in range(90):
        data, kind = env.rand_action(data), draw.choice(kinds)
        rows = draw.sample(range(env.batch_size.numel()), draw.randint(1, 5))
        args = kind, data.clone(), rows, draw.randrange(3)
        expected = call(twin, *args)
        results = call(env, kind, data, *args[2:])
        assert all(map(same, results, expected))
        data = results[-1].clone()
        for result, right in zip(results, expected, strict=True):
            if draw.random() < 0.3:
                kept.append((result, right))
            else:
                spoil(result)
                assert all(same(*pair) for pair in kept[-1:])
        if draw.random() < 0.1:
            assert all(same(*pair) for pair in kept)
            kept.clear()
    env.close()
    assert all(same(*pair) for pair in kept)


class Mortal(Wide):
    """An agent dies early, and its place is then a row that ends on every step."""

    def on_step(self, actions):
        result = super().on_step(actions)
        result["agent"]["terminated"] = self.steps.view(2, 1) >= torch.tensor([1, 99])
        return result | {"terminated": self.steps >= 7}


@pytest.mark.parametrize("view", [FlatBatch, AgentsAsBatch])
def test_a_view_gives_each_tensor_once_even_with_every_page_in_use(closing, monkeypatch, view):
    monkeypatch.setattr("marl_envs.batching.buffers.LEAST_BYTES", 2**19)  # only the observations
    env, twin = twins(closing, Mortal, view)
    data, kept = env.reset(), []
    assert same(data, twin.reset())
    for at in range(20):
        actions = env.full_action_spec.rand()
        if at % 9 == 8:
            frozen = torch.arange(env.batch_size.numel()) < env.batch_size.numel() // 6
            actions["_step"] = ~frozen.view(*env.batch_size, 1)
        expected = twin.step_and_maybe_reset(actions.clone())
        transition, data = env.step_and_maybe_reset(actions)
        assert same(data, expected[1])
        data.exclude(env.action_key).apply_(torch.ones_like)
        kept.append((transition, expected[0], data))
    assert same(env.current_input(), twin.current_input())
    assert all(same(got, expected) for got, expected, _ in kept)


class OwnReset(Wide):
    def reset(self, tensordict=None, **kwargs):
        return super().reset(tensordict, **kwargs)


def spread_with_its_own_reset():
    env = spread()

    class Own(type(env)):
        def reset(self, tensordict=None, **kwargs):
            return super().reset(tensordict, **kwargs)

    env.__class__ = Own
    return env


def spread_with_a_method():
    env = spread()
    env.poke = lambda: env.reset().numel()
    return env


class NoTransforms(TransformedEnv):
    def own_input(self):
        return self.current_input()


def bare_spread():
    return NoTransforms(spread())


def after_a_slice_steps(env):
    env[1:2].rand_step()
    return env.current_input()[::2]


def after_a_method_moves_the_envs(env):
    env.poke()
    return env.current_input()


def after_a_refused_action(env):
    data = env.rand_action(env.full_done_spec.zero())
    with pytest.raises(InputError, match="whole number"):
        env.step_and_maybe_reset(data.set(("agent", "action"), data["agent", "action"] + 9))
    return env.current_input()


def after_one_row_steps(env):
    mask = torch.zeros(*env.batch_size, 1, dtype=torch.bool)
    mask[0, 0] = True
    return env.step_and_maybe_reset(env.full_action_spec.zero().set("_step", mask))[1][1:]


@pytest.mark.filterwarnings("ignore:.*overrides")
@pytest.mark.parametrize(
    ("factory", "look"),
    [
        (Wide, lambda env: env.current_input()),
        (spread, lambda env: env.current_input()),
        (spread, lambda env: env.reset_rows([1])),
        (OwnReset, lambda env: env.reset_rows([1])),
        (spread_with_its_own_reset, lambda env: env.reset_rows([1])),
        (bare_spread, lambda env: env.reset_rows([1])),
        (bare_spread, lambda env: torch.stack(env.own_input())),
        (spread, after_a_slice_steps),
        (spread, after_a_refused_action),
        (spread, after_one_row_steps),
        (spread_with_a_method, after_a_method_moves_the_envs),
    ],
)
def test_a_next_input_that_the_caller_has_spoilt_is_shown_again_as_it_was(closing, factory, look):
    env, twin = twins(closing, factory)
    data, _ = env.reset(), twin.reset()
    for steps in 1, 5, 2:
        for _ in range(steps):
            data = env.rand_action(data)
            twin.step_and_maybe_reset(data.clone())
            transition, data = env.step_and_maybe_reset(data)
            spoil(transition), spoil(data)
        torch.manual_seed(steps)
        shown = look(env)
        torch.manual_seed(steps)
        assert same(shown, look(twin))
        data, _ = env.reset_rows([0, 3]), twin.reset_rows([0, 3])


@pytest.mark.parametrize("wrap", [lambda env: env, summed])
def test_a_run_of_steps_asks_the_workers_for_nothing_else(closing, wrap):
    env = closing(wrap(batch := ParallelEnv(2, lambda: make("games/connect_four", 4096))))
    data, transport = env.reset(), batch._batch.transport
    with mock.patch.object(transport, "call", wraps=transport.call) as call:
        for _ in range(10):
            data = env.step_and_maybe_reset(env.rand_action(data))[1]
        assert call.call_count == 0
        assert same(env.current_input(), env.current_input()) and call.call_count == 1


@pytest.mark.parametrize("method", ["step", "step_and_maybe_reset"])
@pytest.mark.parametrize("wrap", [lambda env: env, summed, counted_by_torchrl])
def test_waiting_rows_are_as_they_were_when_a_worker_raises_in_a_masked_step(closing, wrap, method):
    env = closing(wrap(ParallelEnv(3, Wide)))
    env.arm(env.pid()[1], "raises", 3)
    data = run(env, 2)[-1][1]
    expected, mask = data.clone(), torch.tensor([True, True, False]).view(3, 1, 1)
    spoil(data)
    with pytest.raises(WorkerError, match="ZeroDivisionError"):
        getattr(env, method)(env.full_action_spec.zero().set("_step", mask.expand(3, 2, 1)))
    shown = env.reset_rows([2, 3])
    assert same(shown[2], expected.select(*shown.keys(True, True))[2])


def test_a_loop_that_keeps_only_rewards_gets_its_observations_with_no_copy(closing):
    env = closing(ParallelEnv(2, lambda: make("mpe/simple_spread", 2**14)))
    memory = torch.frombuffer(env._batch.transport._buffers.memory, dtype=torch.uint8)
    shared = range(memory.data_ptr(), memory.data_ptr() + len(memory))
    data, rewards = env.reset(), []
    for _ in range(12):
        transition, data = step(env, data)
        rewards.append(transition["next", "agent", "reward"])
        assert data[SEEN].data_ptr() in shared and transition["next", *SEEN].data_ptr() in shared
    assert len({x.data_ptr() for x in rewards}) == 12


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux gives shared pages back.")
def test_a_tensor_that_outlives_its_env_holds_only_its_own_memory():
    with ParallelEnv(2, Wide) as env:
        descriptor = os.dup(env._batch.transport._pool._memory)
        data = env.reset()
        for _ in range(8):
            data = step(env, data)[1]
        kept, values = data[SEEN], data[SEEN].clone()
        assert 512 * os.fstat(descriptor).st_blocks > 6 * kept.nbytes
    del env, data
    gc.collect()
    assert 512 * os.fstat(descriptor).st_blocks == kept.nbytes and torch.equal(kept, values)
    os.close(descriptor)


def test_a_collectors_batches_equal_those_of_one_process(closing):
    def collect(env):
        torch.manual_seed(0)
        return list(Collector(env, frames_per_batch=42, total_frames=126))

    assert all(map(same, *map(collect, twins(closing, Wide))))


@pytest.mark.parametrize("wrap", [lambda env: env, summed])
def test_the_other_workers_go_on_after_one_has_raised(closing, wrap):
    env, twin = twins(closing, Wide, wrap)
    env.arm(env.pid()[1], "raises", 3)
    data, _ = env.reset(), twin.reset()
    for at in range(8):
        data = env.rand_action(data)
        _, expected = twin.step_and_maybe_reset(data.clone())
        if at == 2:
            with pytest.raises(WorkerError, match="ZeroDivisionError"):
                env.step_and_maybe_reset(data)
            data = env.reset_rows([2, 3])
        else:
            _, data = env.step_and_maybe_reset(data)
        assert same(data[::2], expected.select(*data.keys(True, True))[::2])
        start = data[SEEN][..., :1]
        assert torch.equal(data[SEEN], start + torch.arange(WIDE))


def test_a_step_that_was_interrupted_writes_over_nothing_later(closing, monkeypatch):
    env, twin = twins(closing, Wide)
    env.arm(env.pid()[1], "dawdles", 3)
    before = run(env, 2)
    copies = [transition.clone() for transition, _ in before]
    with pytest.raises(KeyboardInterrupt), monkeypatch.context() as patch:
        patch.setattr(Pool, "wait", mock.Mock(side_effect=KeyboardInterrupt))
        step(env, before[-1][1])

    def again(env):
        env.set_seed(1)
        torch.manual_seed(1)
        return [x for pair in run(env, 6) for x in pair]

    assert all(map(same, again(env), again(twin)))
    assert all(map(same, copies, (transition for transition, _ in before)))


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_forked_process_has_its_own_copy_of_a_step(closing):
    env = closing(ParallelEnv(3, Wide))
    transition, data = step(env, env.reset())
    dropped, held = transition.pop(("next", *SEEN)).numpy(), data[SEEN].numpy()
    was_dropped, was_held = dropped.copy(), held.copy()
    wait, go = os.pipe()
    if not (child := os.fork()):
        os.read(wait, 1)
        held[:] = -1
        os._exit(int((dropped != was_dropped).any()))
    del dropped
    for _ in range(8):
        data = step(env, data)[1]
    os.write(go, b"!")
    assert os.waitpid(child, 0)[1] == 0 and (held == was_held).all()
    os.close(wait)
    os.close(go)
