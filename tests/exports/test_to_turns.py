"""The info "acting" says whether a row's next action counts."""

import numpy as np
import torch
from torchrl.data import Categorical, Unbounded

import marl_envs
from marl_envs.transforms import StepCounter


def test_nobody_is_shown_as_acting_whose_action_is_ignored():
    env = marl_envs.to_gymnasium(marl_envs.make("games/connect_four", 1))
    env.reset()
    for move in range(7):
        _, _, terminated, _, infos = env.step(np.array([0, 1]))
        assert infos["acting"].ravel().tolist() == [move in (1, 3, 5), move in (0, 2, 4)]
    assert terminated.all()


class Round(marl_envs.MultiAgentEnv):
    """Turns go round all three places, though the second agent dies on the first step."""

    def __init__(self):
        group = marl_envs.Group(3, Unbounded(1), Categorical(2), takes_turns=True)
        super().__init__({"a": group}, (1,))
        self.time = torch.zeros(1, 1)

    def on_reset(self, mask):
        self.time[mask] = 0

    def on_step(self, actions):
        self.time += 1
        return {"a": {"reward": 0, "terminated": torch.tensor([[False, True, False]])}}

    def observe(self):
        return {"a": {"observation": torch.zeros(1, 3), "acting": torch.arange(3) == self.time % 3}}


def test_a_turn_that_falls_on_the_dead_is_nobodys():
    gym, sb3 = marl_envs.to_gymnasium(Round(), "SameStep"), marl_envs.to_sb3(Round())
    skrl = marl_envs.to_skrl(marl_envs.AgentsAsBatch(Round()))
    for env in gym, sb3, skrl:
        env.reset()
    for turn in [0, 0, 0], [0, 0, 1], [1, 0, 0], [0, 0, 0]:
        assert gym.step(np.ones(3, int))[4]["acting"].ravel().tolist() == turn
        assert [x["acting"].item() for x in sb3.step(np.ones(3, int))[3]] == turn
        assert skrl.step(torch.ones(3, 1, dtype=torch.long))[4]["acting"].ravel().tolist() == turn


def test_nobody_acts_once_a_limit_has_ended_the_game():
    def game():
        return marl_envs.TransformedEnv(marl_envs.make("games/connect_four", 1), StepCounter(2))

    turns, skrl = (
        marl_envs.to_pettingzoo(game()),
        marl_envs.to_skrl(marl_envs.AgentsAsBatch(game())),
    )
    turns.reset(), skrl.reset()
    for expected in [False, True], [False, False]:
        turns.step(0)
        assert [info["acting"].item() for info in turns.infos.values()] == expected
        infos = skrl.step(torch.zeros(2, 1, dtype=torch.long))[4]
        assert infos["final_info"]["acting"].ravel().tolist() == expected
