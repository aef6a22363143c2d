"""A value estimator replays a recurrent critic anew for each life, also under "next"."""

import warnings
from functools import partial
from inspect import signature

import pytest
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.data import (
    Categorical,
    LazyTensorStorage,
    SliceSampler,
    TensorDictReplayBuffer,
    Unbounded,
)
from torchrl.modules import GRUModule, LSTMModule, QValueModule, set_recurrent_mode
from torchrl.objectives import DQNLoss, QMixerLoss
from torchrl.objectives.value import GAE, TD0Estimator

from marl_envs import Collector, Group, InGroup, MultiAgentEnv, Seats, TransformedEnv
from marl_envs.testing import CountingEnv
from marl_envs.transforms import InitTracker, RecurrentState

GROUP = "agents"


class Late(MultiAgentEnv):
    """One agent starts, one joins for the last three steps, and one for the last alone."""

    def __init__(self):
        super().__init__({GROUP: Group(3, Unbounded(1), Categorical(2), joins_late=True)}, 3)
        self.lengths = torch.tensor([[4], [7], [6]])

    def on_reset(self, mask):
        return {GROUP: {"alive": torch.tensor([True, False, False]).expand(3, 3)}}

    def on_spawn(self, group, mask):
        pass

    def on_step(self, actions):
        left = self.lengths - self.steps.view(3, 1)
        own = {"reward": 1.0, "spawn": left == torch.tensor([-1, 3, 1])}
        return {GROUP: own, "truncated": left == 0}

    def observe(self):
        return {GROUP: 1.0 + self.steps.view(3, 1, 1).expand(3, 3, 1)}


counting = partial(CountingEnv, [4, 7, 6], 3)
ENVS = {
    "episodes": counting,
    "deaths": partial(counting, lifetimes=[2, 9, 3]),
    "respawns": partial(counting, lifetimes=[2, 1, 3], respawn=True),
    "lives that a limit cuts": partial(counting, lifetimes=[2, 4, 3], respawn=True, max_steps=5),
    "late joiners": Late,
}


def critic_of(memory):
    head = TensorDictModule(nn.Linear(4, 1), ["features"], ["value"])
    return InGroup(GROUP, TensorDictSequential(memory, head))


def gru(**keys):
    return GRUModule(1, 4, **(keys or {"in_key": "observation", "out_key": "features"}))


@pytest.mark.parametrize("make", ENVS.values(), ids=ENVS)
@pytest.mark.parametrize("kind", [GRUModule, LSTMModule])
@pytest.mark.parametrize("wrap", [lambda x: x, TensorDictSequential])
def test_targets_are_those_of_one_step_at_a_time(make, kind, wrap):
    torch.manual_seed(0)
    critic = wrap(critic_of(kind(1, 4, in_key="observation", out_key="features")))
    env = TransformedEnv(make(), [InitTracker(), RecurrentState(critic)])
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


@pytest.mark.parametrize("replays", [False, True])
def test_slices_need_only_the_critics_keys_and_keep_their_flags(replays):
    critic = critic_of(gru())
    env = TransformedEnv(ENVS["respawns"](), [InitTracker(), RecurrentState(critic)])
    batch = Collector(env, lambda data: critic(env.rand_action(data)), frames_per_batch=66).next()
    slices = torch.cat([batch[0, 2:6], batch[1, 1:4], batch[2, 8:13]])
    slices["is_init"][[0, 4, 7]] = True
    given = slices.select(*critic.in_keys, "is_init", ("next", GROUP)).clone()
    estimator = TD0Estimator(gamma=0.5, value_network=critic, deactivate_vmap=True)
    estimator.set_keys(**{x: (GROUP, x) for x in ("reward", "done", "terminated", "value")})
    with torch.no_grad():
        expected = critic(slices["next"].clone())[GROUP, "value"]
        with set_recurrent_mode(replays):
            estimator(given)
    torch.testing.assert_close(given[GROUP, "value"], slices[GROUP, "value"])
    torch.testing.assert_close(given["next", GROUP, "value"], expected)
    for key in (GROUP, "is_init"), ("next", GROUP, "is_init"):
        assert torch.equal(given[key], slices[key])


def q_learner(make, kind, **options):
    """A network, and 22 steps a row that it has played."""
    torch.manual_seed(0)
    memory = kind(1, 4, in_key="observation", out_key="features")
    head = TensorDictModule(nn.Linear(4, 2), ["features"], ["action_value"])
    keys = [(GROUP, x) for x in ("action", "action_value", "chosen_action_value")]
    greedy = QValueModule("categorical", keys[1], out_keys=keys)
    network = TensorDictSequential(InGroup(GROUP, TensorDictSequential(memory, head)), greedy)
    env = TransformedEnv(make(), [InitTracker(), RecurrentState(network)])
    return network, Collector(env, network, frames_per_batch=66, **options).next()


def values_one_by_one(network, steps):
    """Of the actions taken, and of the best next ones, each from its stored state."""
    with torch.no_grad():
        after = network(steps["next"].clone())[GROUP, "chosen_action_value"]
    return steps[GROUP, "chosen_action_value"], after


def assert_right_errors(network, steps, double):
    loss = DQNLoss(network, action_space="categorical", delay_value=True, double_dqn=double)
    own = {x: (GROUP, x) for x in ("action", "action_value", "reward", "done", "terminated")}
    loss.set_keys(value=(GROUP, "chosen_action_value"), priority=(GROUP, "error"), **own)
    loss.make_value_estimator(gamma=0.5)
    (now, then), after = values_one_by_one(network, steps), steps["next", GROUP]
    expected = (after["reward"] + 0.5 * then * ~after["terminated"] - now) ** 2
    loss(got := steps.clone())
    alive = steps[GROUP, "alive"]
    torch.testing.assert_close(got[GROUP, "error"][alive], expected[alive])


@pytest.mark.parametrize("make", ENVS.values(), ids=ENVS)
@pytest.mark.parametrize("kind", [GRUModule, LSTMModule])
@pytest.mark.parametrize("double", [False, True])
@pytest.mark.filterwarnings("ignore:SliceSampler returned a short", "ignore:No target network")
def test_a_q_loss_has_the_errors_of_one_step_at_a_time(make, kind, double):
    network, batch = q_learner(make, kind)
    sampler = SliceSampler(slice_len=3, traj_key=("collector", "traj_ids"), strict_length=False)
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(66), sampler=sampler)
    buffer.extend(batch.reshape(-1))
    for steps in batch, batch[:, 2:], batch[1], batch[:, 5:6], buffer.sample(60):
        assert_right_errors(network, steps, double)


@pytest.mark.parametrize(
    ("options", "double"),
    [
        ({"max_frames_per_traj": 5}, False),  # Agents are then born within a step.
        ({"reset_at_each_iter": True}, False),
        ({"reset_at_each_iter": True, "set_truncated": True}, True),
    ],
)
@pytest.mark.filterwarnings("ignore:No target network", "ignore:.*set_truncated")
def test_also_where_a_collector_starts_the_sequences(options, double):
    make = partial(CountingEnv, [9, 7, 16], 3, lifetimes=[2, 5, 3], respawn=True)
    network, batch = q_learner(make, GRUModule, **options)
    assert_right_errors(
        network, batch.reshape(-1) if "reset_at_each_iter" in options else batch, double
    )


@pytest.mark.parametrize("make", ENVS.values(), ids=ENVS)
@pytest.mark.filterwarnings("ignore:No target network")
def test_a_mixers_loss_has_the_errors_of_one_step_at_a_time(make):
    def mix(values, alive, truncated):
        return (values * (alive.view_as(truncated) | truncated)).sum(-2)

    network, batch = q_learner(make, GRUModule)
    keys = [(GROUP, x) for x in ("chosen_action_value", "alive", "truncated")]
    mixer = TensorDictModule(mix, keys, ["chosen_action_value"])
    loss = QMixerLoss(network, mixer, action_space="categorical")
    loss.make_value_estimator(gamma=0.5)
    after = batch["next"].set("reward", batch["next", GROUP, "reward"].sum(-2))
    values = zip(values_one_by_one(network, batch), (batch, after), strict=True)
    now, then = (mix(value, *map(step.get, keys[1:])) for value, step in values)
    expected = (after["reward"] + 0.5 * then * ~after["terminated"] - now) ** 2
    loss(batch)
    torch.testing.assert_close(batch["td_error"], expected)


def test_a_replay_gives_the_last_state_and_keeps_the_others():
    network, batch = q_learner(partial(CountingEnv, [22, 30, 40], 3), GRUModule)
    key = "next", GROUP, "recurrent_state"
    with torch.no_grad(), set_recurrent_mode(True):
        got = network(batch.clone().set(key, torch.full_like(batch[key], 7)))[key]
    torch.testing.assert_close(got[:, -1], batch[key][:, -1])
    assert (got[:, :-1] == 7).all()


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


@pytest.mark.skipif("shifted_budget" not in signature(GAE).parameters, reason="too old a TorchRL")
def test_a_shifted_replay_goes_on_from_a_first_step_with_its_own_memory():
    critic = critic_of(memory := gru())
    env = TransformedEnv(CountingEnv([3], 2), [InitTracker(), RecurrentState(critic)])
    batch = env.rollout(4, break_when_any_done=False)  # No state is stored, and step 3 is a first.
    gae = GAE(gamma=0.5, lmbda=0.0, value_network=critic, shifted=True, shifted_budget=4)
    gae.set_keys(**{x: (GROUP, x) for x in ("reward", "done", "terminated", "value")})
    with torch.no_grad(), set_recurrent_mode(True):
        got = gae(batch)["next", GROUP, "value"][0, 3, 0]
        expected = critic.module[1].module(memory.gru(torch.tensor([[0.0], [1.0]]))[0][-1])
    torch.testing.assert_close(got, expected)
