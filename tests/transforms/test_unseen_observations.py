"""Observations go past those of TorchRL's transforms that don't read them, and no others."""

import pytest
import torch
import torchrl.envs as theirs
from support import run, same
from torchrl.data import Unbounded

from marl_envs import SerialEnv, TransformedEnv, make
from marl_envs.testing import CountingEnv

SEEN, REWARD = ("agent", "observation"), ("agent", "reward")
RUNS = {
    "counters": lambda: [theirs.StepCounter(3), theirs.InitTracker(), theirs.TrajCounter()],
    "rewards": lambda: [theirs.RewardClipping(-2, 0, [REWARD]), theirs.RewardSum([REWARD])],
    "a scaled observation": lambda: [theirs.RewardScaling(1, 2, [SEEN])],
    "a scaled state": lambda: [theirs.RewardScaling(1, 2, ["state"])],
    "a primer": lambda: [theirs.TensorDictPrimer(memory=Unbounded(2), expand_specs=True)],
    "one that reads everything": lambda: [
        theirs.InitTracker(),
        theirs.DTypeCastTransform(torch.float32, torch.float64),
    ],
}


@pytest.mark.parametrize("transforms", RUNS.values(), ids=RUNS)
def test_the_steps_are_those_of_torchrls_own_wrapper(transforms):
    def play(wrapper):
        torch.manual_seed(0)
        base = make("mpe/simple_spread", 5, max_steps=4, seed=0)
        env = wrapper(base, theirs.Compose(*transforms()))
        return [x for pair in run(env, 13) for x in pair]

    for own, right in zip(play(TransformedEnv), play(theirs.TransformedEnv), strict=True):
        keys = own.keys(True, True)
        assert SEEN in keys and same(own, right.select(*keys))


def test_a_subclass_is_shown_the_observations():
    class Looking(theirs.InitTracker):
        forwardable = True

        def _step(self, data, after):
            after[SEEN] = after[SEEN] * 0
            return super()._step(data, after)

    env = TransformedEnv(make("mpe/simple_spread", 2), Looking())
    assert not env.rand_step(env.reset())["next", *SEEN].any()


class NoisyStarts(CountingEnv):
    def reset(self, tensordict=None, **kwargs):
        data = super().reset(tensordict, **kwargs)
        data["agents", "observation"] += torch.rand_like(data["agents", "observation"])
        return data


@pytest.mark.filterwarnings("ignore:.*overrides")
@pytest.mark.parametrize("in_a_batch", [False, True])
def test_an_overridden_reset_changes_no_other_row(in_a_batch):
    makers = [lambda: CountingEnv([5, 5]), lambda: NoisyStarts([5, 5])]
    env = TransformedEnv(SerialEnv(2, makers) if in_a_batch else makers[1](), theirs.StepCounter())
    before, after = env.reset(), env.reset_rows([-2])
    assert same(after[..., 1], before[..., 1]) and not torch.equal(
        after["agents", "observation"], before["agents", "observation"]
    )


def test_the_step_compiles_with_its_check_of_whole_actions():
    torch.compiler.reset()
    env = TransformedEnv(CountingEnv([5, 5]), theirs.StepCounter())
    step = torch.compile(env.step, backend="eager")
    assert step(env.rand_action(env.reset()))["next", "step_count"].tolist() == [[1], [1]]
