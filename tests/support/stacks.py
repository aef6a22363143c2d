"""Random stacks of wrappers, and the comparison of a batch with its rows' models."""

import math

import torch
import torchrl.envs
from tensordict import TensorDict

from marl_envs import ParallelEnv, SerialEnv, TransformedEnv, transforms


class Opaque(torchrl.envs.Transform):
    """Has a `_step` of its own, so it is not forwarded past."""

    def _step(self, tensordict, next_tensordict):
        return next_tensordict


def random_stack(rng, *always):
    """Layers from the inside out, and the time limit that they add."""
    layers = ["counters", *always]
    layers += rng.choices(
        ["serial", "serial", "parallel", "empty", "torchrl", "opaque", "limit"], k=rng.randint(0, 4)
    )
    rng.shuffle(layers)
    sizes = {"serial": (1, 3), "parallel": (1, 2), "limit": (2, 5)}
    layers = [(kind, rng.randint(*sizes.get(kind, (0, 0)))) for kind in layers]
    return layers, min((size for kind, size in layers if kind == "limit"), default=math.inf)


def build(make_leaf, leaf_rows, layers, first_row=0):
    if not layers:
        return make_leaf(first_row)
    *inner, (kind, size) = layers
    if kind in ("serial", "parallel"):
        rows = leaf_rows * math.prod(n for name, n in inner if name in ("serial", "parallel"))
        kwargs = [{"first_row": first_row + index * rows} for index in range(size)]

        def factory(first_row):
            return build(make_leaf, leaf_rows, inner, first_row)

        if kind == "serial":
            return SerialEnv(size, factory, kwargs)
        return ParallelEnv(size, factory, kwargs, mp_start_method="fork")
    parts = {
        "counters": [transforms.InitTracker(), transforms.StepCounter(), transforms.RewardSum()],
        "memory": [transforms.FrameStack(2), transforms.PreviousAction()],
        "empty": [],
        "torchrl": [torchrl.envs.FiniteTensorDictCheck()],
        "opaque": [Opaque()],
        "limit": [transforms.StepCounter(size or 1, step_count_key=f"limit_{len(inner)}")],
    }
    return TransformedEnv(build(make_leaf, leaf_rows, inner, first_row), parts[kind])


def assert_rows(data, expected, context):
    for key in expected[0]:
        got = data[key].reshape(len(expected), -1).tolist()
        assert got == [row[key] for row in expected], (key, context)


def masks_for(env, chosen, paths):
    """`chosen` has, for each row, a set of `(path, agent)`."""
    data = TensorDict(batch_size=env.batch_size)
    fake = env.fake_tensordict()
    for path in paths:
        shape = fake[(*path, "done")].shape
        agents = range(shape.numel() // len(chosen))
        mask = torch.tensor([[(path, i) in row for i in agents] for row in chosen])
        data[(*path, "_reset")] = mask.view(shape)
    return data
