"""Over a compiled env, machine code stores each step. Torch's own copies are the reference."""

import contextlib

import numpy as np
import pytest
import torch
from support import same

from marl_envs import Collector, FlatBatch, TransformedEnv, make
from marl_envs.authoring.kernel.compiler.scatter import CompiledScatter
from marl_envs.transforms import InitTracker, RewardSum, StepCounter

SPREAD, SEEN = "mpe/simple_spread", ("agent", "observation")


@pytest.mark.parametrize(("rows", "length"), [(1, 1), (3, 3), (37, 2)])
def test_rows_of_every_size_land_in_their_place_alone(rows, length):
    draw, sizes = np.random.default_rng(0), range(200)
    rooms = [torch.full((rows + 2, length, size), 7, dtype=torch.uint8) for size in sizes]
    expected, scatter = (
        [x.clone() for x in rooms],
        CompiledScatter.copier([x[1:-1] for x in rooms], rows, length),
    )
    for at in reversed(range(length)):
        values = [
            torch.from_numpy(draw.integers(256, size=(rows, n), dtype=np.uint8)) for n in sizes
        ]
        scatter(at, values)
        for room, value in zip(expected, values, strict=True):
            room[1:-1, at] = value
        assert all(map(torch.equal, rooms, expected))


def odd_values(data):
    """Each has the form of the first, and other bytes in memory than its values would suggest."""
    turned = data[SEEN].transpose(-1, -2).contiguous().transpose(-1, -2)
    complex_ = torch.complex(data[SEEN], data[SEEN] + 1)
    return [
        (data[SEEN] + 1, complex_),
        (turned, complex_),
        (data[SEEN][..., :1].expand_as(turned), complex_),
        (data[SEEN], complex_.conj()),
        (complex_.conj().imag, complex_),
    ]


STACKS = {
    "alone": lambda env: env,
    "wrapped": lambda env: TransformedEnv(env, [InitTracker(), StepCounter(3), RewardSum()]),
    "flat": FlatBatch,
}


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize("rows", [(), (3,), (2, 3)])
@pytest.mark.parametrize("stack", STACKS.values(), ids=STACKS)
def test_a_rollout_is_the_same_whatever_the_strides_of_what_the_policy_writes(stack, rows, mode):
    def rollout(debug):
        env, written = stack(type(make(SPREAD))(rows, seed=0, max_steps=4, debug=debug)), []

        def policy(data):
            data["odd"], data["complex"] = odd_values(data)[len(written) % 5]
            data["empty"] = data["done"][..., :0]
            written.append(data.select("odd", "complex").apply(lambda x: x.clone()))
            return data.update(env.full_action_spec.zero())

        with mode():
            batch = env.rollout(12, policy, break_when_any_done=False)
        for key in "odd", "complex":
            assert torch.equal(
                batch[key], torch.stack([x[key] for x in written], len(env.batch_size))
            )
        return batch.exclude("odd", "complex")

    ours, plain = rollout(False), rollout(True)
    assert set(ours.keys(True, True)) == set(plain.keys(True, True))
    for key, value in plain.items(True, True):
        torch.testing.assert_close(ours[key], value)


def spied(monkeypatch, name):
    """The times at which the functions that this method makes are called."""
    times, make = [], getattr(CompiledScatter, name)

    def spy(*arguments):
        call = make(*arguments)
        return lambda at, values: times.append(at) or call(at, values)

    monkeypatch.setattr(CompiledScatter, name, staticmethod(spy))
    return times


@pytest.mark.parametrize("rows", [(), (5,), (2, 3), (5, 5)])
@pytest.mark.parametrize("stack", STACKS.values(), ids=STACKS)
def test_rows_get_the_next_ids_in_the_order_in_which_they_end(stack, rows, monkeypatch):
    env = stack(type(make(SPREAD))(rows, seed=0, max_steps=4))
    count, times = env.batch_size.numel(), spied(monkeypatch, "renumberer")

    def policy(data):
        data["seen"] = data["collector", "traj_ids"].clone()
        return data.update(env.full_action_spec.zero())

    collector = Collector(env, policy, frames_per_batch=5 * count)
    for phase in range(2):
        env.rand_step()
        env.reset_rows(range(phase, count, 3))
    steps = torch.cat([collector.next().reshape(count, 5) for _ in range(3)], 1).unbind(1)
    ids = steps[0]["seen"].tolist()
    for step in steps:
        assert step["seen"].tolist() == step["collector", "traj_ids"].tolist() == ids
        for row in step["next", "done"].nonzero()[:, 0]:
            ids[row] = max(ids) + 1
    assert times == [1, 2, 3, 4] * 3 and min(ids) >= 3 * count


@pytest.mark.parametrize("stack", STACKS.values(), ids=STACKS)
def test_a_collector_stores_by_machine_code(stack, monkeypatch):
    times = spied(monkeypatch, "copier")
    envs = [stack(make(SPREAD, 3, seed=0, max_steps=4)) for _ in range(2)]
    act = lambda data: data.update(envs[0].full_action_spec.zero())  # noqa: E731
    batch = Collector(envs[0], act, frames_per_batch=18).next()
    assert set(times) == set(range(6))
    data = envs[1].reset()
    for at in range(6):
        step, data = envs[1].step_and_maybe_reset(act(data))
        assert same(batch[:, at].exclude("collector"), step)
