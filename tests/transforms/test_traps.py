"""Masks with no legal action, values that aren't finite, and settings that change late."""

import pytest
import torch
import torchrl.envs
from support import step
from torchrl.data import Categorical, MultiCategorical, MultiOneHot, OneHot, Unbounded
from torchrl.modules import EGreedyModule, MaskedCategorical
from torchrl.objectives.value import GAE

import marl_envs
from marl_envs import CallOrderError, Group, InputError, MultiAgentEnv, TransformedEnv
from marl_envs.testing import CountingEnv
from marl_envs.transforms import FrameStack, NormalizeObservation, NormalizeReward, SafeActionMask

MASK = ("a", "action_mask")


class Masked(MultiAgentEnv):
    """Four agents, whose masks run through every pattern of four choices."""

    def __init__(self, action):
        super().__init__({"a": Group(4, Unbounded(1), action, action_mask=True)}, 4, max_steps=2)

    def on_reset(self, mask):
        pass

    def on_step(self, actions):
        return {"a": {"reward": 0.0}}

    def observe(self):
        patterns = (torch.arange(16).view(4, 4) + self.steps[:, None]) % 16
        return {
            "a": {"observation": 0.0, "action_mask": patterns[..., None] >> torch.arange(4) & 1}
        }


@pytest.mark.parametrize(
    ("action", "sizes"),
    [
        (Categorical(4), [4]),
        (OneHot(4), [4]),
        (MultiCategorical([1, 3]), [1, 3]),
        (MultiOneHot([2, 2]), [2, 2]),
    ],
)
def test_each_empty_part_gets_its_first_choice_and_nothing_else_changes(action, sizes):
    envs = Masked(action), TransformedEnv(Masked(action), SafeActionMask())
    raw, safe = (env.rollout(6, break_when_any_done=False) for env in envs)
    for key in MASK, ("next", *MASK):
        for given, got in zip(raw[key].reshape(-1, 4), safe[key].reshape(-1, 4), strict=True):
            for part, new in zip(given.split(sizes), got.split(sizes), strict=True):
                assert new.tolist() == (part if part.any() else torch.eye(len(part))[0]).tolist()
    assert not raw[MASK].any(-1).all()


@pytest.mark.skipif(
    not hasattr(GAE._AcceptedKeys, "valid"), reason="this TorchRL's GAE has no mask"
)
def test_torchrls_modules_and_the_tutorials_learner_play_connect_four():
    from tutorials import mappo

    env = TransformedEnv(marl_envs.make("games/connect_four", 4, debug=True), SafeActionMask())
    action, mask = ("player", "action"), ("player", "action_mask")
    explore = EGreedyModule(env.full_action_spec, 1.0, 1.0, action_key=action, action_mask_key=mask)
    data = env.rollout(3, lambda td: explore(env.rand_action(td)))
    assert data[mask].gather(-1, data[action][..., None]).all()
    choices = MaskedCategorical(torch.zeros(data[mask].shape), mask=data[mask])
    assert not choices.log_prob(data[action])[~data["player", "acting"][..., 0]].any()

    settings = mappo.Settings("player", 42, 1, rows=4, steps=24, epochs=1, minibatches=2)
    learner = mappo.Learner(env, settings)
    for batch in mappo.collect(env, learner.actor, settings):
        learner.update(batch)
    assert learner.total_loss(batch.reshape(-1)).isfinite()
    assert all(weights.isfinite().all() for weights in learner.actor.parameters())


def test_an_env_with_no_mask_is_refused():
    with pytest.raises(InputError, match="SafeActionMask found no 'action_mask'"):
        TransformedEnv(CountingEnv(), SafeActionMask()).reset()


class Replay(MultiAgentEnv):
    """Observes and pays `values[time, row]`."""

    def __init__(self, values):
        spec = Unbounded(2, dtype=values.dtype)
        super().__init__({"a": Group(1, spec, Categorical(2), reward=spec)}, 2)
        self.values = values[:, :, None]

    def on_reset(self, mask):
        pass

    def on_step(self, actions):
        return {"a": {"reward": self.observe()["a"]}}

    def observe(self):
        return {"a": self.values[self.steps[0]]}


@pytest.mark.parametrize("bad", [torch.inf, -torch.inf, torch.nan, 1e200])
@pytest.mark.parametrize("when", [0, 2])
def test_normalisers_pass_over_one_bad_value_and_learn_from_the_rest(bad, when):
    values = torch.randn(6, 2, 2, dtype=torch.float64)
    values[when, 1, 0] = bad
    observations, rewards = NormalizeObservation(), NormalizeReward(gamma=0.5 * (bad != 1e200))
    env = TransformedEnv(Replay(values), [observations, rewards])
    data = env.reset()
    for _ in range(5):
        transition, data = step(env, data)
    assert all(transition["next", "a", name].isfinite().all() for name in ("observation", "reward"))

    good = values.abs() < 100
    returns = values.where(good, 0)[1:].clone()
    for time in range(1, 5):
        returns[time] += rewards.gamma * returns[time - 1]
    for normalizer, samples, used in (observations, values, good), (rewards, returns, good[1:]):
        (got,) = normalizer.statistics.values()
        for feature in range(2):
            own = samples[..., feature][used[..., feature]]
            assert got["count"][feature] == len(own)
            torch.testing.assert_close(got["mean"][feature], own.mean())
            torch.testing.assert_close(got["variance"][feature], own.var(correction=0))


@pytest.mark.parametrize("wrapper", [TransformedEnv, torchrl.envs.TransformedEnv])
@pytest.mark.parametrize("n", [2, 5])
def test_a_frame_stack_whose_length_changes_asks_for_new_specs(n, wrapper):
    stack, seen = FrameStack(3), ("agents", "observation")
    env = wrapper(CountingEnv([9, 9]), stack)
    data, stack.n = env.reset(), n
    for call in lambda: env.rand_step(data), env.reset:
        with pytest.raises(InputError, match="empty_cache"):
            call()
    env.empty_cache()
    with pytest.raises(CallOrderError, match="reset"):
        env.rand_step(data)
    assert env.rollout(2)["next", *seen].shape[-1] == env.observation_spec[seen].shape[-1] == n
