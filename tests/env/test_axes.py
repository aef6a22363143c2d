"""Rows, time, agents and the parts of an action are never taken for each other."""

import numpy as np
import pytest
import torch
from mpe2.simple_spread.simple_spread import parallel_env
from support import flat
from torchrl.data import MultiCategorical, Unbounded

import marl_envs
from marl_envs import EpisodeStats, InputError, SerialEnv, TransformedEnv
from marl_envs.testing import CountingEnv
from marl_envs.transforms import SafeActionMask


class Masked(marl_envs.MultiAgentEnv):
    def __init__(self, mask, sizes=((2, 3), (3, 2))):
        choices = MultiCategorical(torch.tensor(sizes))
        super().__init__({"a": marl_envs.Group(2, Unbounded(1), choices, action_mask=True)}, 2)
        self.mask = torch.tensor(mask).bool().expand(2, 2, 2, 5)

    def on_reset(self, mask):
        pass

    def on_step(self, actions):
        return {"a": {"reward": 0}}

    def observe(self):
        return {"a": {"observation": 0, "action_mask": self.mask}}


def test_each_row_of_an_actions_choices_has_its_own_sizes():
    env = Masked([[0, 1, 0, 0, 1], [0, 0, 1, 1, 0]])
    assert flat(env.rand_action(env.reset()), "a", "action") == [1, 2, 2, 0] * 4
    safe = TransformedEnv(Masked([[0, 0, 0, 0, 1], [0, 0, 1, 0, 0]]), SafeActionMask())
    assert flat(safe.reset(), "a", "action_mask") == [1, 0, 0, 0, 1, 0, 0, 1, 1, 0] * 4


def test_a_mask_may_be_padded_to_the_first_rows_sizes():
    env = Masked([[0, 0, 0, 1, 0], [0, 0, 0, 0, 0]], [[5], [3]])
    data = TransformedEnv(env, SafeActionMask()).reset()
    assert flat(data, "a", "action_mask") == [0, 0, 0, 1, 0, 1, 0, 0, 0, 0] * 4
    assert flat(env.rand_action(data), "a", "action") == [3, 0] * 4


def test_episode_stats_take_masked_steps_one_by_one_and_refuse_time_first():
    env = CountingEnv([2, 3, 5, 7])
    data, stats = env.rollout(20, break_when_all_done=True), EpisodeStats(env)
    assert [x["length"] for x in map(stats, data.unbind(1)) if x["episodes"]] == [2, 3, 5, 7]
    with pytest.raises(InputError, match="Time must be the last"):
        EpisodeStats(env)(data.transpose(0, 1))


def test_split_lives_notices_a_collectors_steps_stacked_in_front():
    batch = marl_envs.Collector(CountingEnv([4, 5, 7]), frames_per_batch=9).next()
    with pytest.warns(UserWarning, match="across the data's last dimension"):
        marl_envs.split_lives(torch.stack(list(batch.unbind(1))))


def test_coordinates_are_not_silently_read_as_rows():
    env = CountingEnv([3, 3, 1])
    done = env.rand_step(env.reset())["next", "done"]
    with pytest.warns(UserWarning, match="coordinates from nonzero"):
        env.reset_rows(done.nonzero())


def test_a_flat_array_of_options_is_by_row_in_a_batch_of_any_shape():
    env = SerialEnv(2, lambda: marl_envs.make("gymnasium/CartPole-v1", 2))
    starts = np.array([0.01, 0.02, 0.03, 0.04], dtype=object)
    first = env.reset(options={"low": starts, "high": starts})["observation"]
    assert first[..., 0].flatten().tolist() == pytest.approx(starts.tolist())


def test_a_batch_says_when_its_envs_list_their_agents_in_other_orders():
    def make(names):
        game = parallel_env(N=2)
        return marl_envs.from_pettingzoo(game, group_map={"agent": names})

    orders = [{"names": ["agent_0", "agent_1"]}, {"names": ["agent_1", "agent_0"]}]
    with pytest.warns(UserWarning, match="Give them one order"):
        SerialEnv(2, make, orders)
