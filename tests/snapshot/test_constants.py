"""A load or a copy writes to a row's state alone, and not to what that merely points at."""

import warnings
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from support import run
from torchrl.data import Categorical, Unbounded
from torchrl.envs import VecNormV2

from marl_envs import Group, MultiAgentEnv, SerialEnv, TransformedEnv
from marl_envs.testing import CountingEnv


class Holds(MultiAgentEnv):
    def __init__(self, rows=1, roles=None, **attributes):
        super().__init__({"a": Group(1, Unbounded(1), Categorical(2))}, rows)
        for name, value in attributes.items():
            setattr(self, name, value)
        self.declare_state(**roles or {})

    def on_reset(self, mask):
        pass

    def on_step(self, actions):
        return {"a": {"reward": 0}}

    def observe(self):
        return {"a": 0.0}


@dataclass(frozen=True)
class Cell:
    x: int


@dataclass
class Stage:
    pay: list


def transfer(how, source, target):
    source.reset(), target.reset()
    if how == "load":
        target.load_state_dict(source.state_dict())
    else:
        target.copy_rows(0, 0, source=source)


hows = pytest.mark.parametrize("how", ["load", "copy"])


@hows
@pytest.mark.parametrize("kind", [dict, Stage])
@pytest.mark.parametrize("saved", [0, 2])
def test_state_that_points_at_a_setting_leaves_it_as_it_is(how, kind, saved):
    def course(at):
        stages = [kind(pay=[x]) for x in (1, 2, 3)]
        return Holds(roles={"settings": ["stages"]}, stages=stages, stage=stages[at])

    transfer(how, source := course(saved), target := course(0))
    assert target.stages == source.stages and target.stage == kind(pay=[saved + 1])
    assert (target.stage is target.stages[0]) == (saved == 0)


@hows
def test_a_frozen_dataclass_is_replaced_and_not_written_to(how):
    left, right = Cell(-1), Cell(1)
    transfer(how, Holds(heading=left, home=Cell(5)), target := Holds(heading=right, home=Cell(5)))
    assert (target.heading, right.x) == (left, 1)


@hows
@pytest.mark.parametrize("kind", [set, frozenset, dict.fromkeys])
@pytest.mark.parametrize("before", [(), (1, 2), (7, 5, 3, 1)])
def test_what_hashes_by_value_is_found_again(how, kind, before):
    source, target = (Holds(mines=kind(map(Cell, x)), one=Cell(0)) for x in ((5, 6, 9), before))
    transfer(how, source, target)
    assert [x for x in range(10) if Cell(x) in target.mines] == [5, 6, 9]


class Car:
    def __init__(self, speed):
        self.speed = speed


@pytest.mark.parametrize("rows", [1, 2])
def test_a_shared_name_hides_no_state_of_another_object(rows):
    def race(value):
        speeds = {"speed": torch.full((3,), value), "car": Car(torch.full((rows,), value))}
        return Holds(rows, {"shared": ["speed"]}, **speeds)

    transfer("copy", race(5.0), target := race(1.0))
    assert (target.car.speed[0], target.speed[0]) == (5, 1)


@pytest.mark.filterwarnings("ignore:Support of VecNormV2")
@pytest.mark.parametrize("rows", [1, 2])
def test_a_copy_leaves_torchrls_normaliser_its_statistics(rows):
    key = "agents", "observation"
    source, target = (
        TransformedEnv(CountingEnv([50] * rows), VecNormV2([key], reduce_batch_dims=True))
        for _ in range(2)
    )
    run(source, 30), run(target, 3)
    before = target.transform.loc[key].clone()
    target.copy_rows(0, 0, source=source)
    assert torch.equal(target.transform.loc[key], before)


@pytest.mark.parametrize(
    ("value", "role", "warns"),
    [
        (torch.arange, "per_row", True),
        (np.arange, "shared", True),
        (lambda n: [np.zeros(3) for _ in range(n)], None, True),
        (torch.arange, "ignored", False),
        (lambda n: torch.ones(n, dtype=torch.long), "per_row", False),
    ],
)
def test_a_load_on_other_workers_warns_of_what_follows_the_rows(value, role, warns):
    def build(rows):
        return Holds(rows, role and {role: ["index"]}, index=value(rows))

    source, target = build(4), SerialEnv(2, lambda: build(2))
    source.reset()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        target.load_state_dict(source.state_dict())
    assert any("Holds.index seems to depend" in str(x.message) for x in caught) == warns
