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
        CompiledScatter([x[1:-1] for x in rooms], rows, length),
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


@pytest.mark.parametrize("stack", STACKS.values(), ids=STACKS)
def test_a_collector_stores_by_machine_code(stack, monkeypatch):
    times, call = [], CompiledScatter.__call__
    monkeypatch.setattr(CompiledScatter, "__call__", lambda *x: times.append(x[1]) or call(*x))
    envs = [stack(make(SPREAD, 3, seed=0, max_steps=4)) for _ in range(2)]
    act = lambda data: data.update(envs[0].full_action_spec.zero())  # noqa: E731
    batch = Collector(envs[0], act, frames_per_batch=18).next()
    assert set(times) == set(range(6))
    data = envs[1].reset()
    for at in range(6):
        step, data = envs[1].step_and_maybe_reset(act(data))
        assert same(batch[:, at].exclude("collector"), step)
