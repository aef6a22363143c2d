"""What holds for all six exports, and the conversion of specs that they share."""

import importlib
import re
import sys

import numpy as np
import pytest
import torch
from gymnasium import spaces
from support.exported import Arena, Nested
from torchrl.data import (
    Binary,
    Bounded,
    Categorical,
    MultiCategorical,
    MultiOneHot,
    NonTensor,
    OneHot,
    Unbounded,
)
from torchrl.envs import Transform

import marl_envs
from marl_envs import InputError, TransformedEnv, to_gymnasium
from marl_envs.adapters.space_specs import space_of, spec_of

PACKAGES = {
    "gymnasium": "gymnasium",
    "pettingzoo": "pettingzoo",
    "rllib": "ray",
    "sb3": "stable_baselines3",
    "skrl": "skrl",
    "tianshou": "tianshou",
}
EXPORTS = {name: getattr(marl_envs, f"to_{name}") for name in PACKAGES}


@pytest.mark.parametrize("name", PACKAGES)
def test_a_library_is_needed_only_for_the_call(name, monkeypatch):
    env = Arena(3)
    for module in [*sys.modules, *PACKAGES.values()]:
        if module.split(".")[0] in PACKAGES.values():
            monkeypatch.setitem(sys.modules, module, None)
        elif module.startswith("marl_envs.exports."):
            monkeypatch.delitem(sys.modules, module)
            monkeypatch.delattr(marl_envs.exports, module.rsplit(".", 1)[1], raising=False)
    export = getattr(importlib.import_module(f"marl_envs.exports.{name}"), f"to_{name}")
    with pytest.raises(ImportError, match=re.escape(f"[{name}]")):
        export(env)


@pytest.mark.parametrize("name", PACKAGES)
def test_several_rewards_are_refused(name):
    class TwoRewards(Transform):
        def transform_reward_spec(self, spec):
            spec["red", "reward"] = Unbounded((*spec["red"].shape, 2))
            return spec

    with pytest.raises(InputError, match=r"one number as an agent's reward.*shape \(2,\)"):
        EXPORTS[name](TransformedEnv(Arena(3), TwoRewards()))


@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(np.float32([-1, 0]), np.float32([1, 5])),
        spaces.Box(-np.inf, np.inf, (2, 3), np.float64),
        spaces.Box(0, 255, (4, 5, 3), np.uint8),
        spaces.Box(-1, 1, ()),
        spaces.Discrete(4),
        spaces.MultiDiscrete([2, 5, 3]),
        spaces.MultiDiscrete([[2, 5, 3], [4, 4, 6]]),
        spaces.MultiBinary(3),
        spaces.MultiBinary((2, 3)),
    ],
    ids=str,
)
@pytest.mark.parametrize("action", [False, True])
def test_a_space_survives_the_way_to_a_spec_and_back(space, action):
    spec = spec_of(space, ("x",), action)
    assert space_of(spec.expand(7, 2, *spec.shape), ("x",), 2, action) == space


def test_specs_that_no_space_gives():
    def space(spec, action=False):
        return space_of(spec, ("x",), 1, action)

    by_row = Bounded(torch.tensor([[-1.0], [-3.0]]), torch.tensor([[4.0], [2.0]]), (2, 1))
    assert space(by_row) == spaces.Box(-3, 4, (1,))
    assert space(Categorical(3, (2, 1))) == spaces.Discrete(3)
    assert space(OneHot(3, (2, 3))) == spaces.MultiBinary(3)
    assert space(Unbounded((2, 1), dtype=torch.int8)) == spaces.Box(-128, 127, (1,), np.int8)
    assert space(Unbounded((2, 1), dtype=torch.bfloat16)).dtype == np.float32
    assert space(Binary(shape=(2,)), action=True) == spaces.Discrete(2)
    for spec, message in (
        (NonTensor(shape=(2,)), "no space of numbers"),
        (torch.stack([Categorical(2), Categorical(3)]), "unlike specs"),
        (OneHot(3, (2, 4, 3)), "several one-hot choices"),
    ):
        with pytest.raises(InputError, match=message):
            space(spec, action=True)


def test_one_hot_parts_are_given_as_numbers():
    class OneHotSay(Nested):
        def on_step(self, actions):
            self.heard = actions["red"]["say"]
            return {"red": {"reward": self.pushed.sum(-1)}}

    base = OneHotSay([1], {"say": MultiOneHot([2, 3]), "push": MultiCategorical([2, 2])})
    env = to_gymnasium(base)
    assert env.single_action_space["say"] == spaces.MultiDiscrete([2, 3])
    env.reset()
    env.step({"say": [[1, 0], [0, 2]], "push": [[0, 0], [0, 0]]})
    assert base.heard.tolist() == [[[0, 1, 1, 0, 0], [1, 0, 0, 0, 1]]]


def test_a_step_method_of_the_users_is_not_skipped():
    class Doubling(Arena):
        def step_and_maybe_reset(self, data):
            transition, following = super().step_and_maybe_reset(data)
            transition["next", "red", "reward"] *= 2
            return transition, following

    env = to_gymnasium(Doubling([2]), "SAME_STEP")
    env.reset()
    assert [env.step([0, 0, 0])[1].tolist() for _ in range(3)] == [[40, 42, 44]] * 3
