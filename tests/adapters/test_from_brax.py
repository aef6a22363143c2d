import jax
import numpy as np
import pytest
import torch
from brax import envs
from brax.envs.wrappers import training
from support.brax_env import Drift
from support.by_hand import assert_rows_match, seeds
from torchrl.envs.utils import check_env_specs

from marl_envs import InputError, from_brax, make

jax.config.update("jax_disable_most_optimizations", True)  # Compiling takes most of the time.
pytestmark = pytest.mark.filterwarnings("ignore:Brax System")


class Alone:
    """One row with no wrapper, and a time limit that is counted here."""

    def __init__(self, reset, step, limit):
        self._reset, self._step, self.limit = reset, step, limit

    def reset(self, seed=None):
        self.key, key = jax.random.split(self.key if seed is None else jax.random.PRNGKey(seed))
        self.state, self.steps = self._reset(key), 0
        return self.state.obs, {}

    def step(self, action):
        self.state, self.steps = self._step(self.state, action), self.steps + 1
        done = bool(self.state.done)
        return self.state.obs, self.state.reward, done, self.steps == self.limit and not done, {}


def alone(env, limit, count):
    reset, step = jax.jit(env.reset), jax.jit(env.step)
    return [Alone(reset, step, limit) for _ in range(count)]


@pytest.mark.parametrize("apart", [False, True])
def test_rows_match_an_unwrapped_env(apart):
    env = from_brax(training.wrap(Drift(), episode_length=4), num_envs=5, seed=2)
    settings = {"freeze": True, "interrupt": True, "apart": apart, "atol": 1e-6}
    lengths = assert_rows_match(env, alone(Drift(), 4, 5), seeds(2, 5), 35, **settings)
    assert {2, 3, 4} <= {x for own in lengths for x in own}


@pytest.mark.slow
def test_physics():
    name, limit = "inverted_pendulum", 12
    env = from_brax(envs.create(name, episode_length=limit, batch_size=3, backend="spring"), seed=1)
    singles = alone(envs.get_environment(name, backend="spring"), limit, 3)
    lengths = assert_rows_match(env, singles, seeds(1, 3), 40, atol=2e-3)
    assert len({x for own in lengths for x in own}) > 1


def test_each_episode_has_a_start_of_its_own_and_results_are_the_callers():
    env = from_brax(training.wrap(Drift(), episode_length=1), num_envs=4)
    starts = env.rollout(5, break_when_any_done=False)["observation", "at"]
    assert len(starts.reshape(20, 2).unique(dim=0)) == 20
    first = env.reset()["observation", "at"]
    kept, _ = first.clone(), first.zero_()
    assert torch.equal(env.reset({"_reset": np.zeros(4, bool)})["observation", "at"], kept)


def test_an_id_with_an_action_repeat():
    env = make("brax/fast", 3, episode_length=6, action_repeat=2)
    check_env_specs(env)
    after = env.rollout(6, break_when_any_done=False)["next"]
    assert after["truncated"][0, :, 0].tolist() == [False, False, True] * 2
    assert not after["terminated"].any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: from_brax(envs.Wrapper(envs.create("fast"))), "AutoResetWrapper out"),
        (lambda: from_brax(envs.create("fast", batch_size=2), num_envs=3), "batch_size=2"),
        (lambda: from_brax("ant"), r"make\('brax/NAME'\)"),
        (lambda: make("brax/aunt"), "no env 'aunt'"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(InputError, match=message):
        call()
