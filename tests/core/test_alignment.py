"""Large tensors on the CPU go through NumPy. The results must be torch's."""

import itertools

import pytest
import torch
from support import run, same
from torchrl.data import Categorical, Unbounded

from marl_envs import Group, MultiAgentEnv, TransformedEnv, transforms
from marl_envs.core import alignment, rules
from marl_envs.core.alignment import Mapped, align, applied, pick

SHAPES = [(5, 3, 1), (4, 4, 4), (2, 3, 4, 2), (6, 1), (1, 3, 2), (3, 1, 2)]


@pytest.fixture(autouse=True)
def everything_is_large(monkeypatch):
    monkeypatch.setattr(alignment, "_MANY", 1)
    torch.manual_seed(0)


def masks_for(shape):
    for lead, share in itertools.product(range(len(shape) + 1), (0, 0.4, 1)):
        yield align(torch.rand(shape[:lead]) < share, torch.Size(shape))


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool, torch.int16])
def test_pick_is_where_in_memory_of_its_own(shape, dtype):
    def forms():
        whole = torch.randint(50, shape).to(dtype)
        return whole, whole.mT.contiguous().mT, whole[:1].expand(shape), whole[..., :1]

    for mask, chosen, other in itertools.product(masks_for(shape), forms(), forms()[:3]):
        expected, inputs = torch.where(mask, chosen, other), (chosen.clone(), other.clone())
        result = pick(mask, chosen, other)
        assert result.dtype == dtype and torch.equal(result, expected)
        result.fill_(99)
        assert all(map(torch.equal, inputs, (chosen, other)))


@pytest.mark.parametrize("shape", SHAPES)
def test_a_mapped_value_keeps_the_dimensions_that_are_no_rows(shape):
    source, other = torch.rand(shape), torch.rand(shape, dtype=torch.float64)
    for mask, rows in itertools.product(masks_for(shape), range(len(shape))):
        offset = torch.rand(shape[rows:], dtype=torch.float64)
        result = pick(mask, Mapped(offset.add, source, rows), other)
        assert torch.equal(result, torch.where(mask, source + offset, other))


@pytest.mark.parametrize("shape", SHAPES)
def test_an_applied_rule_broadcasts_from_the_left(shape):
    flag, alive = torch.rand(2, *shape) < 0.5
    for cause in masks_for(shape):
        assert torch.equal(applied(rules.end_flag, flag, alive, cause), flag | (alive & cause))


class Mortal(MultiAgentEnv):
    def __init__(self, size):
        group = Group(3, Unbounded((2, 3)), Categorical(2), respawn=True)
        super().__init__({"a": group}, size, state=Unbounded(2), max_steps=7, seed=0)

    def on_reset(self, mask):
        pass

    def on_spawn(self, group, mask):
        pass

    def on_step(self, actions):
        luck = self.random.uniform(0, 1, 4)
        agents = {"reward": luck[..., :3], "terminated": luck[..., :3] < 0.2}
        return {"a": agents, "terminated": luck[..., 3] < 0.15}

    def observe(self):
        return {"a": self.random.uniform(0, 1, (3, 2, 3)), "state": self.random.uniform(0, 1, 2)}


@pytest.mark.parametrize("size", [(), (3,), (2, 3)])
def test_a_stack_of_transforms_gives_the_same_either_way(size, monkeypatch):
    def play():
        torch.manual_seed(0)
        own = [transforms.NormalizeObservation(), transforms.FrameStack(2, dim=-2)]
        own += [transforms.RewardSum(), transforms.StepCounter(5), transforms.InitTracker()]
        return [x for pair in run(TransformedEnv(Mortal(size), own), 30) for x in pair]

    through_numpy = play()
    monkeypatch.setattr(alignment, "_MANY", 2**40)
    assert all(map(same, through_numpy, play()))
