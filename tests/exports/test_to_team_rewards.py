"""Every export hands on the whole pay of a team whose dead are paid."""

from collections import Counter

import numpy as np
import pytest
import torch
from support.team_env import Team, returns_by_name
from torchrl.data import Bounded, Unbounded
from torchrl.envs import LineariseRewards

import marl_envs
from marl_envs import Group, InputError, MultiAgentEnv, TransformedEnv
from marl_envs.exports.benchmarl_view import BenchmarlView

LENGTHS = (3, 6)


def expected(number):
    """Each row's step in its episode, reward and ending, on this step of the batch."""
    steps = np.repeat([number % length + 1 for length in LENGTHS], 3)
    return steps, 10 * steps + np.tile(range(3), 2), steps == np.repeat(LENGTHS, 3)


def test_gymnasium_and_sb3_rows_go_on_until_the_episode_ends():
    gym, sb3 = marl_envs.to_gymnasium(Team(LENGTHS), "SameStep"), marl_envs.to_sb3(Team(LENGTHS))
    gym.reset(), sb3.reset()
    for number in range(18):
        steps, rewards, ended = expected(number)
        _, got, terminated, _, infos = gym.step(np.ones(6, int))
        assert (got == rewards).all() and (terminated == ended).all() and not infos["absent"].any()
        assert (infos["team_reward"][:, 0] == 100 * steps * ~ended).all()
        if ended.any():
            assert (infos["final_info"]["team_reward"][:, 0] == 100 * steps).all()
            assert (infos["final_info"]["won"][:, 0] == ended).all()
        _, got, done, infos = sb3.step(np.ones(6, int))
        assert (got == rewards).all() and (done == ended).all()
        assert [x["team_reward"].item() for x in infos] == list(100 * steps)
        assert sb3.action_masks().any(1).all()
    assert [x["episode"]["r"] for x in infos] == [60, 63, 66, 210, 216, 222]
    assert [x["dead"].item() for x in infos] == [True, True, False] * 2


def test_skrl_shows_the_teams_last_reward_and_infos():
    env = marl_envs.to_skrl(marl_envs.AgentsAsBatch(Team(LENGTHS)))
    env.reset()
    for number in range(18):
        steps, _, ended = expected(number)
        infos = env.step(torch.ones(6, 1))[-1]
        assert infos["team_reward"][:, 0].tolist() == list(100 * steps)
        assert infos["final_info"]["won"][:, 0].tolist() == list(ended)


def test_gymnasiums_reset_step_pays_nothing():
    env = marl_envs.to_gymnasium(Team([3]))
    env.reset()
    steps = [env.step(np.ones(3, int)) for _ in range(8)]
    assert [x[1][0] for x in steps] == [10, 20, 30, 0] * 2
    assert [x[4]["team_reward"][0, 0] for x in steps] == [100, 200, 300, 0] * 2


def test_tianshou_and_skrl_pay_the_dead():
    tianshou, skrl = marl_envs.to_tianshou(Team(LENGTHS)), marl_envs.to_skrl(Team(LENGTHS))
    tianshou.reset(), skrl.reset()
    for number in range(18):
        _, rewards, ended = expected(number)
        _, got, terminated, _, _ = tianshou.step(np.ones(6, int))
        assert (got == rewards).all() and (terminated == ended).all()
        if ended.any():
            tianshou.reset(np.flatnonzero(ended))
        _, got, terminated, _, _ = skrl.step(dict.fromkeys(skrl.agents, torch.ones(2, 1)))
        for own, wanted in (got, rewards), (terminated, ended):
            assert torch.cat(list(own.values()), 1).flatten().tolist() == wanted.tolist()


class Steered(Team):
    def __init__(self):
        red = Group(3, Unbounded(1), Bounded(-1, 1, (1,)), rewards_after_death=True)
        MultiAgentEnv.__init__(self, {"red": red}, 2, reward=Unbounded(1), options={"length": 0})
        self.set_reset_options({"length": torch.tensor(LENGTHS)})
        self.kind = {"blue": False, "respawn": False, "objectives": 1}

    def observe(self):
        return {"red": self.alive["red"].float()}


def test_rsl_rl_pays_the_dead():
    env = marl_envs.to_rsl_rl(Steered())
    for number in range(18):
        _, rewards, ended = expected(number)
        _, got, done, extras = env.step(torch.zeros(6, 1))
        assert got.tolist() == rewards.tolist() and done.tolist() == ended.tolist()
        assert not (extras["absent"] | extras["time_outs"]).any()


def test_benchmarls_view_has_the_agents_rewards_and_the_teams():
    data = BenchmarlView(Team(LENGTHS), flatten=True).rollout(18, break_when_any_done=False)
    for number, after in enumerate(data["next"].unbind(1)):
        steps, rewards, ended = expected(number)
        assert after["red", "reward"].flatten().tolist() == rewards.tolist()
        assert after["reward"].flatten().tolist() == (100 * steps[::3]).tolist()
        assert after["info", "won"].flatten().tolist() == ended[::3].tolist()


@pytest.mark.filterwarnings("ignore:The old environment creation", "ignore:Ignoring the reset")
@pytest.mark.parametrize("respawn", [False, True])
def test_pettingzoo_agents_get_their_whole_returns(respawn):
    from pettingzoo.test import parallel_api_test

    env = marl_envs.to_pettingzoo(Team(6, respawn=respawn), lives=2)
    for _ in range(3):
        env.reset()
        returns, team = Counter(), 0
        while env.agents:
            _, rewards, _, _, infos = env.step(dict.fromkeys(env.agents, 1))
            returns.update(rewards)
            team += infos["red_2"]["team_reward"].item()
        assert returns == returns_by_name(6, respawn) and team == 2100 and infos["red_2"]["won"]
    if not respawn:
        parallel_api_test(env, 10)


def test_in_a_game_of_turns_the_dead_never_move_and_get_all():
    env = marl_envs.to_pettingzoo(Team(6, turns=True))
    env.reset()
    returns, movers, team = Counter(), [], []
    for name in env.agent_iter():
        _, reward, terminated, _, info = env.last()
        returns[name] += reward
        if not terminated:
            movers.append(name)
            team.append(info["team_reward"].item())
        env.step(None if terminated else 1)
    assert returns == returns_by_name(6, False)
    assert movers == ["red_0", "red_1", "red_2", "red_2"] and team == [0, 100, 300, 1200]


def test_a_vector_reward_is_refused_with_a_fix_that_works():
    with pytest.raises(InputError, match="LineariseRewards"):
        marl_envs.to_pettingzoo(Team(3, blue=True))
    weighed = LineariseRewards([("blue", "reward")], weights=[3.0, 1.0])
    env = marl_envs.to_pettingzoo(TransformedEnv(Team(3, blue=True, objectives=2), weighed))
    env.reset()
    _, rewards, _, _, infos = env.step(dict.fromkeys(env.agents, 1))
    assert (rewards["blue_0"], rewards["blue_1"]) == (2, 5)
    assert infos["red_0"]["team_reward"].tolist() == [100, 101]


def test_sb3s_info_has_the_turn_and_the_mask_of_the_observation_that_it_comes_with():
    sb3 = marl_envs.to_sb3(Team([2, 5], turns=True))
    sb3.reset()
    for number in range(1, 11):
        infos = sb3.step(np.ones(6, int))[3]
        clocks = number % 2, number % 5
        # The first two agents die on steps 1 and 2.
        turns = [
            now % 3 == i and now != 4 and (i == 2 or now <= i) for now in clocks for i in range(3)
        ]
        assert [x["acting"].item() for x in infos] == turns
        assert (np.stack([x["action_mask"] for x in infos]) == sb3.action_masks()).all()
