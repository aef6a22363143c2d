"""What belongs to a whole row shows a new life at once, whatever transforms lie outside."""

from functools import partial

import pytest
import torch
import torchrl.envs as rl
from support.ages_env import LENGTHS, LIFETIMES, Ages
from torchrl.data import Unbounded

from marl_envs import SerialEnv, TransformedEnv

STEPS = 21
CLOCK = (torch.arange(STEPS) % LENGTHS[:, None])[..., None].float()
AGES = CLOCK % LIFETIMES[:, None]
AGES_BEFORE_SPAWNS = torch.where(CLOCK > 0, (CLOCK - 1) % LIFETIMES[:, None] + 1, 0)
STACKED = torch.cat(
    [torch.where(CLOCK > 0, AGES_BEFORE_SPAWNS.roll(1, 1), 0), AGES_BEFORE_SPAWNS], -1
)


class Doubled(rl.Transform):
    def _apply_transform(self, value):
        return 2 * value

    def _reset(self, tensordict, tensordict_reset):
        return self._call(tensordict_reset)

    def transform_observation_spec(self, spec):
        return spec.set(self.out_keys[0], spec[self.in_keys[0]].clone())


class Negated(rl.Transform):
    def _call(self, data):
        return data.set("state", -data["state"])

    def _reset(self, tensordict, tensordict_reset):
        return self._call(tensordict_reset)


class Clock(rl.Transform):
    """Its reset gives 0 in every row."""

    def _step(self, tensordict, next_tensordict):
        return next_tensordict.set("clock", tensordict["clock"] + 1)

    def _reset(self, tensordict, tensordict_reset):
        return tensordict_reset.set("clock", torch.zeros(*tensordict_reset.shape, 1))

    def transform_observation_spec(self, spec):
        return spec.set("clock", Unbounded((*spec.shape, 1)))


def stack():
    return rl.CatFrames(2, -1, ["state"], padding="constant")


def scaled(key):
    return rl.ObservationNorm(0.0, 2.0, [key], ["x"])


CASES = {
    "a counter": (lambda: [rl.StepCounter()], {"state": AGES, "step_count": CLOCK}),
    "a sum": (lambda: [rl.RewardSum(["reward"], ["x"])], {"state": AGES, "x": CLOCK}),
    "starts": (lambda: [rl.InitTracker()], {"state": AGES, "is_init": CLOCK == 0}),
    "a skip": (lambda: [rl.StepCounter(), rl.FrameSkipTransform(1)], {"state": AGES}),
    "a map": (lambda: [scaled("state")], {"x": 2 * AGES, ("info", "sum"): AGES.sum(-1, True)}),
    "a name": (lambda: [rl.RenameTransform([("a", "observation")], ["x"])], {"x": AGES[..., None]}),
    "a join": (
        lambda: [rl.StepCounter(), rl.CatTensors(["state", "step_count"], "x", del_keys=False)],
        {"x": torch.cat([AGES, CLOCK], -1)},
    ),
    "a stack": (lambda: [stack(), scaled("state")], {"state": STACKED, "x": 2 * STACKED}),
    "a user's map": (lambda: [Doubled(["state"], ["x"])], {"x": 2 * AGES}),
    "a user's edit": (lambda: [Negated()], {"state": -AGES}),
    "a user's memory": (lambda: [Clock(), scaled("clock")], {"x": 2 * CLOCK, "state": AGES}),
}
ENVS = {"alone": Ages, "batched": lambda: SerialEnv(3, [partial(Ages, at) for at in range(3)])}


@pytest.mark.parametrize("make", ENVS.values(), ids=ENVS)
@pytest.mark.parametrize(("transforms", "expected"), CASES.values(), ids=CASES)
def test_the_root_shows_a_new_life_and_keeps_its_memories(make, transforms, expected):
    data = TransformedEnv(make(), transforms()).rollout(STEPS, break_when_any_done=False)
    for key, values in expected.items():
        assert torch.equal(data[key], values.to(data[key].dtype)), key


def test_a_reset_of_one_agent_by_hand_changes_no_other_row():
    env = TransformedEnv(Ages(), [rl.InitTracker(), rl.StepCounter()])
    env.step_and_maybe_reset(env.rand_action(env.reset()))
    data = env.reset({("a", "_reset"): torch.tensor([[0, 0], [0, 1], [0, 0]]).bool()})
    assert data["state"].tolist() == [[1, 1], [1, 0], [1, 1]]
    assert (data["step_count"] == 1).all() and not data["is_init"].any()
