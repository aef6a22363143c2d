"""Plays an env on the CPU and its twin on the device, with the same actions."""

import torch
from stored.tape import leaves


def assert_same(got, expected, device, tolerance=1e-4):
    """Whole numbers and flags must be equal, and floats agree to rounding."""
    got, expected = dict(leaves(got)), dict(leaves(expected))
    assert got.keys() == expected.keys()
    for path, value in got.items():
        assert value.device == device, path
        slack = tolerance if value.is_floating_point() else 0
        torch.testing.assert_close(
            value.cpu(), expected[path], atol=slack, rtol=slack, msg=lambda x, at=path: f"{at}: {x}"
        )


def with_actions(env, data, source):
    for key in env.action_keys:
        data.set(key, source[key].to(env.device, copy=True))
    return data


def step_both(cpu, twin, device, inputs, steps, tolerance=1e-4, frozen=False):
    """`inputs` are those of the CPU's env and the twin. Returns the next, and the endings."""
    (expected, got), endings = inputs, 0
    for _ in range(steps):
        expected = cpu.rand_action(expected)
        got = with_actions(twin, got, expected)
        if frozen:
            expected["_step"] = torch.rand(expected["done"].shape) < 0.7
            got["_step"] = expected["_step"].to(device)
        theirs, expected = cpu.step_and_maybe_reset(expected)
        mine, got = twin.step_and_maybe_reset(got)
        assert_same(mine["next"], theirs["next"], device, tolerance)
        assert_same(got, expected, device, tolerance)
        endings += int(theirs["next", "done"].sum())
    return (expected.exclude("_step"), got.exclude("_step")), endings


def play_both(cpu, twin, device, steps=20, tolerance=1e-4, freeze=True):
    """Through a partial reset, frozen rows, a plain step, and about three episodes a row."""
    inputs = cpu.reset(), twin.reset()
    assert_same(inputs[1], inputs[0], device, tolerance)
    inputs, _ = step_both(cpu, twin, device, inputs, 2, tolerance)
    rows = slice(0, None, 3)
    inputs = cpu.reset_rows(rows), twin.reset_rows(rows)
    inputs, _ = step_both(cpu, twin, device, inputs, 4, tolerance, frozen=freeze)

    expected = cpu.step(cpu.rand_action(inputs[0]))
    got = twin.step(with_actions(twin, inputs[1], expected))
    assert_same(got["next"], expected["next"], device, tolerance)
    inputs = cpu.maybe_reset(cpu.step_mdp(expected)), twin.maybe_reset(twin.step_mdp(got))

    _, endings = step_both(cpu, twin, device, inputs, steps, tolerance)
    assert endings >= 2 * cpu.batch_size.numel()
