"""Arguments of `self.random` in the forms that authors give them, and state in slots."""

import dataclasses

import numpy as np
import pytest
import torch
from support import step

from marl_envs import InputError
from marl_envs.testing import CountingEnv


def random(*rows):
    return CountingEnv(torch.full(rows, 3), seed=0).random


@pytest.mark.parametrize(
    ("low", "high"), [(0, 8.0), (0.0, 8), (-0.5, 7.5), (0, torch.tensor(8.0)), (0, torch.tensor(8))]
)
def test_a_float_bound_gives_the_whole_numbers_within_it(low, high):
    drawn = random(4).integers(low, high, 200)
    assert drawn.tolist() == random(4).integers(0, 8, 200).tolist()
    assert drawn.dtype == (torch.tensor(0) + low + high).dtype


def test_wide_ranges_neither_overflow_nor_round():
    low, high = torch.tensor([-100, 100], dtype=torch.int8)
    assert torch.equal(random(4).integers(low, high, 50), random(4).integers(-100, 100, 50))
    assert torch.equal(random(4).integers(0, 1e9, 50), random(4).integers(0, 10**9, 50))


def test_a_range_with_no_whole_number_is_refused():
    with pytest.raises(InputError, match="needs low < high"):
        random(4).integers(0.2, 0.8)


@pytest.mark.parametrize("rows", [(1,), (4,), (2, 1)])
def test_bounds_that_would_share_one_draw_are_refused(rows):
    with pytest.raises(InputError, match=r"pass shape=\(2,\)"):
        random(*rows).uniform(torch.zeros(2), torch.ones(2))
    drawn = random(*rows).uniform(torch.zeros(2), torch.ones(2), shape=(2,))
    assert len(drawn.unique()) == drawn.numel() and drawn.shape == (*rows, 2)


@pytest.mark.parametrize("rows", [(), (1,), (3,), (4,), (3, 3)])
@pytest.mark.parametrize("draw", ["normal", "uniform", "integers"])
def test_tensors_among_the_arguments_get_a_draw_for_each_element(rows, draw):
    expected = getattr(random(*rows), draw)(0, 100, 3)
    low, high = torch.zeros(*rows, 3, dtype=torch.long), torch.full((*rows, 1), 100)
    for arguments in (low, 100), (low, high), (low.numpy(), high.numpy()), (0, 100, np.int64(3)):
        torch.testing.assert_close(getattr(random(*rows), draw)(*arguments), expected)


@pytest.mark.parametrize("frozen", [False, True])
def test_a_frozen_row_keeps_its_state_in_slots(frozen):
    Counts = dataclasses.make_dataclass("Counts", ["steps"], slots=True, frozen=frozen)

    class Slotted(CountingEnv):
        def on_step(self, actions):
            self.counts = Counts(self.counts.steps + 1)
            self.kept.steps.add_(1)
            return super().on_step(actions)

    env = Slotted([9, 9])
    env.counts, env.kept = Counts(torch.zeros(2)), Counts(torch.zeros(2))
    data = env.reset()
    for rows in [True, False], [True, False], [True, True]:
        data = step(env, data.set("_step", torch.tensor(rows)))[1]
    assert env.counts.steps.tolist() == env.kept.steps.tolist() == [3, 1]
