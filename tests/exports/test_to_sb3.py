"""`to_sb3`, under Stable-Baselines3's own algorithms."""

from collections import defaultdict

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecCheckNan, VecEnv, VecFrameStack, VecNormalize
from support.exported import LIVES, SEED, Arena, Nested, legal, native, transition
from torchrl.data import Bounded, Categorical, Unbounded

from marl_envs import InputError, SerialEnv, TransformedEnv, to_sb3
from marl_envs.testing import CountingEnv
from marl_envs.transforms import StepCounter

SMALL = {"policy_kwargs": {"net_arch": [8]}, "device": "cpu", "seed": SEED}


@pytest.mark.parametrize("kind", LIVES)
def test_dqn_stores_our_transitions(kind):
    env, absent = to_sb3(Arena(**LIVES[kind], seed=0)), []
    assert isinstance(env, VecEnv)

    def note(local, _):
        absent.append([info.get("absent", False) for info in local["infos"]])
        return True

    model = DQN("MlpPolicy", env, buffer_size=240, learning_starts=100, batch_size=4, **SMALL)
    buffer, found = model.learn(240, note).replay_buffer, defaultdict(list)
    for step, row in np.argwhere(~np.array(absent)).tolist():
        done, cut = buffer.dones[step, row], buffer.timeouts[step, row]
        values = buffer.observations, buffer.actions, buffer.rewards, buffer.next_observations
        found[row].append(transition(*(x[step, row] for x in values), done and not cut, cut))
    expected = native(Arena(**LIVES[kind]), 20, buffer.actions)
    # SB3 has one flag for a step, and "terminated" comes first.
    assert found == {k: [(*x[:5], x[5] and not x[4]) for x in own] for k, own in expected.items()}
    assert buffer.dones[absent].all() and not buffer.rewards[absent].any()


def test_ppo_bootstraps_from_the_last_observation_of_a_time_limit_only():
    env = to_sb3(CountingEnv([2, 3, 9], max_steps=3))
    model = PPO("MlpPolicy", env, n_steps=9, batch_size=27, learning_rate=0, gamma=0.5, **SMALL)
    buffer = model.learn(27).rollout_buffer
    last = model.policy.predict_values(model.policy.obs_to_tensor(np.array([3.0]))[0]).item()
    assert buffer.observations.reshape(3, 9)[:, :6].tolist() == [[0, 1] * 3, *[[0, 1, 2] * 2] * 2]
    assert abs(last) > 1e-3 and (buffer.rewards[:, :2] == 1).all()
    assert buffer.rewards[:, 2] == pytest.approx([1, 1, 1 + last / 2] * 3)


def test_statistics_count_lives_and_no_empty_places():
    env = to_sb3(CountingEnv([6], 2, lifetimes=[2, 9]))
    model = PPO("MlpPolicy", env, n_steps=18, batch_size=36, n_epochs=1, **SMALL).learn(36)
    assert [(x["r"], x["l"]) for x in model.ep_info_buffer] == [(2, 2), (6, 6)] * 3
    assert evaluate_policy(model, env, 6) == (4, 2)


def test_nested_observations_and_sb3s_wrappers():
    env = to_sb3(Nested([2], Bounded(-1, 1, (2,))))
    assert list(env.observation_space) == ["own/pushed", "own/said", "step"]
    env = VecCheckNan(VecNormalize(env, norm_obs_keys=["own/said"]), raise_exception=True)
    PPO("MultiInputPolicy", env, n_steps=7, batch_size=28, n_epochs=1, **SMALL).learn(28)
    infos = [env.step(np.zeros((4, 2)))[3] for _ in range(2)][-1]
    assert infos[3]["terminal_observation"]["step"] == 3 and infos[3]["level"] == 3.5
    assert env.unwrapped.reset_infos[3] == {"level": 0.5}

    stacked = VecFrameStack(to_sb3(CountingEnv([2, 3])), 2)
    stacked.reset()
    seen, _, done, infos = [stacked.step(np.zeros(2, int)) for _ in range(2)][-1]
    assert seen.tolist() == [[0, 0], [1, 2]] and done.tolist() == [True, False]
    assert infos[0]["terminal_observation"].tolist() == [1, 2]
    assert infos[1] == {"TimeLimit.truncated": False}


def test_arrays_are_fresh():
    env = to_sb3(CountingEnv([2, 3], 2))
    kept = [env.reset()]
    for _ in range(3):
        seen, rewards, done, _ = env.step(np.zeros(4, int))
        assert rewards.tolist() == [1] * 4 and rewards.dtype == np.float32
        kept.append(seen.copy())
        seen += 9
        rewards += 9
        done[:] = True
    assert np.hstack(kept)[::2].tolist() == [[0, 1, 0, 1], [0, 1, 2, 0]]


def test_masks_are_where_maskable_ppo_asks_for_them():
    env = to_sb3(Arena([2, 3], masks=True))
    env.reset()
    seen = [env.step(np.zeros(6, int))[0] for _ in range(3)][-1]
    assert env.has_attr("action_masks") and not to_sb3(Arena()).has_attr("action_masks")
    assert np.array_equal(np.stack(env.env_method("action_masks")), legal(seen[:, 1]))


def test_seeds_options_attributes_and_pictures():
    env = to_sb3(Arena([2, 3]))
    env.seed(4)
    env.set_options([{"bonus": 100.0}] * 3 + [{"bonus": 200.0}] * 3)
    first = env.reset()
    assert env.step(np.zeros(6, int))[1].tolist() == [120, 121, 122, 230, 231, 232]
    assert not np.array_equal(env.reset(), first)
    env.seed(4)
    assert np.array_equal(env.reset(), first)
    assert env.render().shape == (6, 6, 3) and env.get_images()[3].max() == 3
    assert env.env_method("double", 4) == [8] * 6
    env.set_attr("lengths", env.get_attr("lengths", 0)[0] - 1)
    assert env.step(np.zeros(6, int))[2].tolist() == [True] * 3 + [False] * 3
    with pytest.raises(InputError, match="can't pick some"):
        env.env_method("double", 4, indices=[0])
    wrapped = to_sb3(TransformedEnv(SerialEnv(2, Arena), StepCounter()))
    wrapped.reset()
    assert wrapped.step(np.zeros(24, int))[3][23]["step_count"] == 1
    with pytest.raises(InputError, match="no attribute 'lengths' of its own"):
        wrapped.set_attr("lengths", 1)
    env.close()
    assert env.base_env.is_closed


def test_what_sb3_cannot_take_is_refused():
    assert to_sb3(Nested([2], Categorical(3, (2,)))).action_space == spaces.MultiDiscrete([3, 3])
    for action, message in (
        (None, "no dict of actions"),
        (Unbounded(2), "finite bounds on 'action'"),
        (Categorical(3, (2, 2)), "choices in one dimension"),
    ):
        with pytest.raises(InputError, match=message):
            to_sb3(Nested([2], action))
