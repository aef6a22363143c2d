"""No number is rounded or wraps around on its way into an env's data."""

import numpy as np
import pytest
import torch
from support import flat
from torchrl.data import Bounded, Categorical, Unbounded

from marl_envs import ContractError, Group, InputError, MultiAgentEnv, PaddedAgents, cross_play
from marl_envs.testing import CountingEnv

SEEN = ("a", "observation")


class Shows(MultiAgentEnv):
    def __init__(self, value=0, dtype=torch.float32, actions=None, rows=1, reward=0):
        actions = {"a": Categorical(2)} if actions is None else actions
        groups = {name: Group(1, Unbounded(1, dtype=dtype), x) for name, x in actions.items()}
        super().__init__(groups, rows, max_steps=2, seed=0)
        self.value, self.pay = value, reward

    def on_reset(self, mask):
        pass

    def on_step(self, actions):
        return {name: {"reward": self.pay} for name in actions}

    def observe(self):
        return dict.fromkeys(self.group_map, self.value)


@pytest.mark.parametrize(
    ("value", "dtype"),
    [(1.8e9 + 1.5, torch.float64), (1e60, torch.float64), (2.0**24 + 1, torch.int64)],
)
def test_a_plain_number_keeps_its_digits(value, dtype):
    assert flat(Shows(value, dtype).reset(), *SEEN) == [value]


@pytest.mark.parametrize(
    ("value", "given", "dtype"),
    [
        (200, torch.uint8, torch.int8),
        (-1, torch.int8, torch.uint8),
        (2**63, torch.uint64, torch.int64),
    ],
)
def test_a_change_of_sign_is_refused(value, given, dtype):
    with pytest.raises(ContractError, match=f"with the value {value}"):
        Shows(torch.tensor([[[value]]], dtype=given), dtype).reset()
    assert flat(Shows(torch.tensor([[[7]]], dtype=given), dtype).reset(), *SEEN) == [7]


@pytest.mark.parametrize("kind", [np.int8, lambda x: torch.tensor(x, dtype=torch.int8)])
def test_narrow_bounds_give_their_whole_range(kind):
    random = Shows(rows=2000).random
    for draw in random.uniform, random.integers:
        values = draw(kind(-100), kind(100))
        assert -100 <= values.min() < -95 and 95 < values.max() < 100


def test_integers_take_any_range_that_has_enough_bits():
    random = Shows(rows=2000).random
    values = random.integers(0, 2**63)
    assert values.min() >= 0 and values.max() > 0.99 * 2**63
    with pytest.raises(InputError, match=r"at most 2\*\*63 apart"):
        random.integers(-(2**63), 2**63 - 1)


def test_padding_of_unsigned_actions_takes_zeros():
    actions = {name: Bounded(0, 9, (n,), dtype=torch.uint8) for name, n in [("a", 1), ("b", 2)]}
    env = PaddedAgents(Shows(actions=actions))
    assert not env.full_action_spec["agents", "action"].low.any()
    assert env.rollout(2).shape == (1, 2)


def test_cross_play_says_that_nan_returns_have_no_winner():
    env = Shows(actions={"a": Categorical(2), "b": Categorical(2)}, reward=float("nan"))
    with pytest.warns(UserWarning, match="Some returns are NaN"):
        cross_play(env, {"x": None, "y": None}, episodes=2)


@pytest.mark.parametrize("form", [float, np.float32, np.float64, torch.tensor])
def test_uniform_never_gives_its_upper_bound(form):
    random = CountingEnv([1, 1], seed=0).random
    drawn = random.uniform(form(2.0**20), form(2.0**20 + 1), shape=4000) - 2**20
    counts = (drawn * 8).long().flatten().bincount()  # float32 has 8 values there
    assert len(counts) == 8 and counts.min() > 880
