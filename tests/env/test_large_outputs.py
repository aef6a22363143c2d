"""Large outputs reuse the memory of dropped ones, and never that of one still in use."""

import copy
from functools import partial

import pytest
import torch
from torchrl.data import Categorical, Unbounded

from marl_envs import Group, KernelEnv, MultiAgentEnv, ParallelEnv, TransformedEnv
from marl_envs.transforms import InitTracker

SEEN, LIMIT = ("a", "observation"), 5


def groups(width):
    return {"a": Group(2, Unbounded(width), Categorical(2))}


class Compiled(KernelEnv):
    def __init__(self, width, rows=4):
        super().__init__(groups(width), rows, max_steps=LIMIT)

    @staticmethod
    def on_reset(row):
        pass

    on_step = on_reset

    @staticmethod
    def observe(row):
        row.a.observation[:] = row.steps


class Tensors(MultiAgentEnv):
    def __init__(self, width, rows=4):
        super().__init__(groups(width), rows, max_steps=LIMIT)
        self.width = width

    def on_reset(self, mask):
        pass

    def on_step(self, actions):
        return {"a": {"reward": 0.0}}

    def observe(self):
        return {"a": self.steps.view(-1, 1, 1).float().expand(-1, 2, self.width)}


def workers(kind, width):
    return ParallelEnv(2, partial(kind, width, 2), mp_start_method="fork")


MEGABYTE = 2**15  # of floats in one observation
ENVS = {
    "compiled": partial(Compiled, MEGABYTE),
    "compiled, wrapped": lambda: TransformedEnv(Compiled(MEGABYTE), InitTracker()),
    "tensors": partial(Tensors, MEGABYTE),
    "tensors, copied in threads": partial(Tensors, 8 * MEGABYTE),
    "a copy of an env": lambda: copy.deepcopy(Tensors(MEGABYTE)),
    "workers": partial(workers, Tensors, MEGABYTE),
}


@pytest.mark.parametrize("make", ENVS.values(), ids=ENVS)
def test_a_view_keeps_its_values_and_dropped_memory_is_used_again(make, closing):
    env, kept, addresses = closing(make()), [], set()
    data = env.reset()
    for step in range(1, 41):
        transition, data = env.step_and_maybe_reset(env.rand_action(data))
        pairs = (transition["next"][SEEN], (step - 1) % LIMIT + 1), (data[SEEN], step % LIMIT)
        for value, expected in pairs:
            assert (value == expected).all()
            addresses.add(value.data_ptr())
            if step in (3, 4, 11):
                kept.append((value[..., -1] if step % 2 else value.numpy()[..., -1], expected))
    assert all((torch.as_tensor(view) == expected).all() for view, expected in kept)
    assert len(addresses) < 20
