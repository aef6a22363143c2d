"""`to_tianshou`, under Tianshou's own collector."""

from collections import defaultdict

import numpy as np
import pytest
from support.exported import (
    LENGTHS,
    LIVES,
    SEED,
    Arena,
    Nested,
    assert_starts_of,
    choose,
    legal,
    native,
    played,
    transition,
)
from support.tree_env import TreeEnv
from tianshou.algorithm import DQN, algorithm_base
from tianshou.algorithm.algorithm_base import Policy
from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.algorithm.random import MARLRandomDiscreteMaskedOffPolicyAlgorithm
from tianshou.data import Batch, Collector, VectorReplayBuffer
from tianshou.data.buffer import manager
from tianshou.env import BaseVectorEnv, DummyVectorEnv, PettingZooEnv
from tianshou.trainer import OffPolicyTrainerParams
from tianshou.utils.net.common import Net

from marl_envs import (
    CallOrderError,
    InputError,
    SerialEnv,
    from_tianshou,
    make,
    to_pettingzoo,
    to_tianshou,
)

pytestmark = pytest.mark.filterwarnings("ignore:Tianshou counts each step")


@pytest.fixture(autouse=True)
def _tianshou_uncompiled(monkeypatch):
    """Compiling its helpers would take longer than all of these tests."""
    for module in manager, algorithm_base:
        for name, value in list(vars(module).items()):
            if hasattr(value, "py_func"):
                monkeypatch.setattr(module, name, value.py_func)


class Chooser(Policy):
    def forward(self, batch, state=None, **kwargs):
        return Batch(act=choose(batch.obs))


def collector(env):
    policy = Chooser(action_space=env.action_space[0], action_bound_method=None)
    made = Collector(policy, env, VectorReplayBuffer(100 * len(env), len(env)))
    made.reset()
    return made


def stored(buffer):
    found = defaultdict(list)
    for index in buffer.sample_indices(0):
        x = buffer[index]
        if not x.info.absent:
            values = x.obs, x.act, x.rew, x.obs_next, x.terminated, x.truncated
            found[int(x.info.env_id)].append(transition(*values))
    return dict(found)


@pytest.mark.parametrize("kind", LIVES)
def test_collecting_by_steps_stores_our_transitions(kind):
    env = to_tianshou(Arena(**LIVES[kind], seed=0))
    assert isinstance(env, BaseVectorEnv)
    env.seed(SEED)
    steps = collector(env)
    steps.collect(n_step=12 * 7), steps.collect(n_step=12 * 9)
    assert stored(steps.buffer) == native(Arena(**LIVES[kind]), 16)


@pytest.mark.parametrize(("agents", "episodes"), [(1, 15), (3, 45)])
def test_collecting_by_episodes_stores_our_transitions(agents, episodes):
    shares = [{"lengths": x, "lifetimes": [9] * agents} for x in (LENGTHS[:2], LENGTHS[2:])]
    whole = collector(to_tianshou(SerialEnv(2, Arena, shares)))
    assert whole.collect(n_episode=episodes).n_collected_episodes == episodes
    found = stored(whole.buffer)
    assert_starts_of(found, native(Arena(lifetimes=[9] * agents), 30))
    assert len({len(own) for own in found.values()}) > 1  # so some rows waited


def test_rows_are_stepped_and_reset_by_id_in_the_order_given():
    env = to_tianshou(Arena(lifetimes=[9]))
    first = env.reset([2, 0])[0]
    assert first[:, 0].tolist() == [40, 30]
    seen, rewards, _, _, infos = env.step(np.array([4, 2]), [3, 1])
    assert seen[:, [0, 1, 3]].tolist() == [[60, 1, 4], [70, 1, 2]]
    assert rewards.tolist() == [60.5, 70.25] and [x["env_id"] for x in infos] == [3, 1]
    again = env.reset(1, seed=SEED)[0]
    seen = env.step(np.zeros(4, int))[0]
    assert seen[:, 1].tolist() == [1, 1, 1, 2] and seen[[2, 0], 2].tolist() == first[:, 2].tolist()
    assert again[0, 2] == Arena(lifetimes=[9]).reset()["red", "observation"][1, 0, 2]
    for ids in [0, 0], [4], [True, False], [-1]:
        with pytest.raises(InputError, match="distinct, from 0 to 3"):
            env.step(np.zeros(len(ids), int), ids)
    env.step([0], 0), env.step([0], 0)
    with pytest.raises(CallOrderError, match="Row 0 has ended"):
        env.step([0, 0], [1, 0])
    assert env.step([0], 1)[0][0, 1] == 2
    assert [picture.max() for picture in env.render()] == LENGTHS
    env.close()
    assert env.is_closed and env.base_env.is_closed


def test_steps_of_empty_places_are_announced_once():
    with pytest.warns(UserWarning, match="episode of return 0") as caught:
        collector(to_tianshou(Arena(**LIVES["deaths"]))).collect(n_step=60)
    assert len(caught) == 1


def test_rows_that_cannot_wait_are_refused():
    with pytest.raises(InputError, match="n_episode that is a multiple of 3"):
        collector(to_tianshou(Arena())).collect(n_episode=13)
    env = to_tianshou(TreeEnv({(): None}, (3,)))
    env.reset()
    with pytest.raises(InputError, match=r"isn't known to freeze rows\. Collect by n_step"):
        env.step([0, 0], [0, 1])
    assert env.step([0, 0, 0])[0][:, 0].tolist() == [1, 1, 1]


@pytest.mark.parametrize("kind", LIVES)
def test_importing_again_changes_no_transition(kind):
    env = from_tianshou(to_tianshou(Arena(**LIVES[kind])), info_keys=["absent"])
    assert played(env, 16) == native(Arena(**LIVES[kind]), 16)


def test_dqn_trains_and_keeps_to_the_masks():
    train, test = (to_tianshou(Arena(masks=True)) for _ in range(2))
    network = Net(state_shape=4, action_shape=5, hidden_sizes=[8])
    policy = DiscreteQLearningPolicy(
        model=network, action_space=train.action_space[0], eps_training=0.5
    )
    buffer = VectorReplayBuffer(1200, 12)
    DQN(policy=policy, optim=AdamOptimizerFactory()).run_training(
        OffPolicyTrainerParams(
            training_collector=Collector(policy, train, buffer, exploration_noise=True),
            test_collector=Collector(policy, test),
            max_epochs=1,
            epoch_num_steps=120,
            collection_step_num_env_steps=60,
            update_step_num_gradient_steps_per_sample=0.05,
            test_step_num_episodes=15,
            batch_size=8,
            show_progress=False,
            verbose=False,
        )
    )
    data = buffer.sample(0)[0]
    assert len(data) == 120 and np.array_equal(data.obs.mask, legal(data.obs.obs[:, 1]))
    assert data.obs.mask[np.arange(120), data.act].all()


def test_nested_observations_and_actions():
    env = to_tianshou(Nested([2]))
    env.reset()
    actions = [env.action_space[0].sample() for _ in range(2)]
    for form in actions, Batch(actions):
        seen = env.step(form, [3, 2])[0]
        assert [x["obs"]["own"]["said"].tolist() for x in seen] == [
            x["say"].tolist() for x in actions
        ]
    assert seen[0] in env.observation_space[0]
    with pytest.raises(InputError, match="must be a dict with"):
        env.step([0, 1], [3, 2])


def test_a_turn_based_game_goes_through_pettingzoo():
    def game():
        return PettingZooEnv(to_pettingzoo(make("games/connect_four", debug=True)))

    env = DummyVectorEnv([game])
    env.reset()
    steps = [env.step([column]) for column in (0, 1, 0, 1, 0, 1, 0)]
    assert [x[0][0]["agent_id"] for x in steps[:2]] == ["player_1", "player_0"]
    assert [x[2].item() for x in steps] == [False] * 6 + [True]
    assert steps[-1][1].tolist() == [[1, -1]]


def test_tianshous_random_policy_keeps_to_the_masks():
    env = to_tianshou(make("smax/3m", 2, seed=0))
    buffer = VectorReplayBuffer(600, len(env))
    player = MARLRandomDiscreteMaskedOffPolicyAlgorithm(env.action_space[0])
    Collector(player, env, buffer).collect(n_step=60, reset_before_collect=True)
    data = buffer[buffer.sample_indices(0)]
    assert data.obs.mask[np.arange(60), data.act].all() and not data.obs.mask.all()
