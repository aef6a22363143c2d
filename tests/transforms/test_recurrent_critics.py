"""A value estimator replays a recurrent critic anew for each life, also under "next"."""

import warnings

import pytest
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.modules import GRUModule, LSTMModule, set_recurrent_mode
from torchrl.objectives.value import GAE

from marl_envs import Collector, InGroup, Seats, TransformedEnv
from marl_envs.testing import CountingEnv
from marl_envs.transforms import InitTracker, RecurrentState

GROUP = "agents"
ENVS = {
    "episodes": {},
    "deaths": {"lifetimes": [2, 9, 3]},
    "respawns": {"lifetimes": [2, 1, 3], "respawn": True},
    "lives that a limit cuts": {"lifetimes": [2, 4, 3], "respawn": True, "max_steps": 5},
}


def critic_of(memory):
    head = TensorDictModule(nn.Linear(4, 1), ["features"], ["value"])
    return InGroup(GROUP, TensorDictSequential(memory, head))


def gru(**keys):
    return GRUModule(1, 4, **(keys or {"in_key": "observation", "out_key": "features"}))


@pytest.mark.parametrize("settings", ENVS.values(), ids=ENVS)
@pytest.mark.parametrize("kind", [GRUModule, LSTMModule])
@pytest.mark.parametrize("wrap", [lambda x: x, TensorDictSequential])
def test_targets_are_those_of_one_step_at_a_time(settings, kind, wrap):
    torch.manual_seed(0)
    critic = wrap(critic_of(kind(1, 4, in_key="observation", out_key="features")))
    env = CountingEnv([4, 7, 6], 3, **settings)
    env = TransformedEnv(env, [InitTracker(), RecurrentState(critic)])
    batch = Collector(env, lambda data: critic(env.rand_action(data)), frames_per_batch=66).next()
    gae = GAE(gamma=0.5, lmbda=0.0, value_network=critic, deactivate_vmap=True)
    gae.set_keys(
        **{x: (GROUP, x) for x in ("reward", "done", "terminated", "value", "value_target")}
    )
    with torch.no_grad():
        after = critic(batch["next"].clone())[GROUP]  # each step from its stored state
        with set_recurrent_mode(True):
            got = gae(batch.exclude((GROUP, "value")).clone())[GROUP]
    expected = after["reward"] + 0.5 * after["value"] * ~after["terminated"]
    alive = batch[GROUP, "alive"]
    torch.testing.assert_close(got["value_target"][alive], expected[alive])
    torch.testing.assert_close(got["value"], batch[GROUP, "value"])


def test_a_replay_needs_no_flags():
    critic = critic_of(gru())
    env = TransformedEnv(CountingEnv([2, 3]), [InitTracker(), RecurrentState(critic)])
    batch = Collector(env, lambda data: critic(env.rand_action(data)), frames_per_batch=16).next()
    keys = [(GROUP, name) for name in ("observation", "is_init", "recurrent_state")]
    with torch.no_grad(), set_recurrent_mode(True):
        torch.testing.assert_close(
            critic(batch.select(*keys))[GROUP, "value"], batch[GROUP, "value"]
        )


def test_two_modules_of_a_sequence_with_one_state_get_a_warning():
    with pytest.warns(UserWarning, match=r"keep their state in \('agents', 'recurrent_state'\)"):
        RecurrentState(TensorDictSequential(critic_of(gru()), critic_of(gru())))
    shared = gru()
    own = gru(in_keys=["observation", "own"], out_keys=["features", ("next", "own")])
    env = TransformedEnv(CountingEnv([2]), InitTracker())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        RecurrentState(TensorDictSequential(critic_of(shared), critic_of(shared), critic_of(own)))
        RecurrentState(nn.ModuleList([critic_of(gru()), critic_of(gru())]))
        RecurrentState(TensorDictSequential(Seats(env, {x: critic_of(gru()) for x in "ab"})))
