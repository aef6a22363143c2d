"""PettingZoo's late joiners and passing infos, under our layers and in our statistics."""

import pytest
import torch
from support.pettingzoo_envs import LIVES, Lives
from torchrl.envs import FrameSkipTransform

from marl_envs import EpisodeStats, TransformedEnv, evaluate, from_pettingzoo


@pytest.mark.parametrize("skip", [2, 3, 4])
def test_a_frame_skip_stops_for_a_newcomer_and_loses_none_of_its_pay(skip):
    env = TransformedEnv(from_pettingzoo(LIVES), FrameSkipTransform(skip))
    steps_alive = [[5, 2, 5], [2, 4, 4], [3, 2, 4], [1, 2, 1]]
    assert evaluate(env, episodes=12).returns["unit"].tolist() == steps_alive * 3
    times = env.rollout(2, break_when_any_done=False)["next", "state"][..., 0, 0]
    assert times[:, 0].tolist() == [skip, skip, 2, 1]


class Scoring(Lives):
    """Only the first agent has a score, and only in every other episode."""

    def _observe(self, actions):
        seen, infos = super()._observe(actions)
        if self.resets % 2 and "unit_0" in infos:
            infos["unit_0"]["score"] = 10
        return seen, infos


def test_an_info_that_was_not_given_is_no_zero():
    env = from_pettingzoo(Scoring, info_keys=["score", "never"])
    result = evaluate(env, episodes=4)
    assert {name: x.mean for name, x in result.info.items()} == {"unit/score": 10}
    assert sorted(torch.nan_to_num(result.infos["unit/score"], -1).tolist()) == [-1, -1, 10, 10]
    figures = EpisodeStats(env)(env.rollout(20, break_when_any_done=False))
    assert figures["info/unit/score"] == 10 and "info/unit/never" not in figures
