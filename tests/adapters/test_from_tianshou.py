from functools import partial

import gymnasium
import pytest
import torch
from pettingzoo.classic.tictactoe import tictactoe
from support.by_hand import assert_rows_match, counts, seeds
from tianshou.env import DummyVectorEnv, PettingZooEnv, SubprocVectorEnv
from torchrl.envs.utils import check_env_specs

from marl_envs import InputError, from_tianshou


@pytest.mark.filterwarnings("ignore:os.fork:RuntimeWarning")
@pytest.mark.parametrize(
    "kind",
    [
        DummyVectorEnv,
        *(partial(SubprocVectorEnv, context="fork", share_memory=x) for x in (False, True)),
    ],
)
def test_rows_step_freeze_and_reset_by_id(kind, closing):
    env = closing(from_tianshou(kind(counts(reuse=True)), seed=7))
    singles = [factory() for factory in counts()]
    assert_rows_match(env, singles, seeds(7, 4), 50, freeze=True, interrupt=True)


def test_dict_observations_and_continuous_actions():
    def pendulum(limit):
        single = gymnasium.make("Pendulum-v1", max_episode_steps=limit)
        space = gymnasium.spaces.Dict(angle=single.observation_space)
        single = gymnasium.wrappers.TransformObservation(single, lambda x: {"angle": x}, space)
        return single

    limits = [3, 4]
    env = from_tianshou(DummyVectorEnv([lambda n=n: pendulum(n) for n in limits]), seed=1)
    assert_rows_match(env, list(map(pendulum, limits)), seeds(1, 2), 13)
    check_env_specs(env)


def test_infos():
    env = from_tianshou(DummyVectorEnv(counts()), info_keys=["count"])
    after = env.rollout(7, break_when_any_done=False)["next"]
    assert torch.equal(after["info", "count"], after["observation"][..., :1].double())


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: DummyVectorEnv(counts(), wait_num=2), "asynchronous"),
        (lambda: DummyVectorEnv([lambda: PettingZooEnv(tictactoe.env())]), "from_pettingzoo"),
        (lambda: gymnasium.make("CartPole-v1"), "such as DummyVectorEnv"),
    ],
)
def test_refusals(build, message):
    with pytest.raises(InputError, match=message):
        from_tianshou(build())


def test_a_reward_space_gives_vector_rewards():
    class TwoAims(gymnasium.RewardWrapper):
        reward_space = gymnasium.spaces.Box(0, 9, (2,))

        def reward(self, reward):
            return [reward, 2 * reward]

    env = from_tianshou(DummyVectorEnv([lambda: TwoAims(gymnasium.make("CartPole-v1"))] * 3))
    assert env.rollout(1)["next", "reward"].tolist() == [[[1, 2]]] * 3
