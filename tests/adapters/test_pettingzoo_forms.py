"""The forms in which envs with PettingZoo's API come, and give masks, rewards and states."""

import pickle
import sys
import types
from functools import partial

import numpy as np
import pettingzoo
import pytest
import torch
from gymnasium import spaces
from pettingzoo.utils import BaseParallelWrapper, BaseWrapper, parallel_to_aec
from support import run, same
from support.pettingzoo_envs import Lives
from torchrl.collectors import Collector

from marl_envs import ContractError, InputError, PaddedAgents, from_pettingzoo, make, to_gymnasium

Bits = spaces.MultiBinary


class Bare:
    """No base class, no possible_agents, no close(), no options, and spaces in dicts."""

    observation_spaces = action_spaces = dict.fromkeys("ab", spaces.Discrete(9))

    def __init__(self, length=2):
        self.length = length

    def __call__(self):
        raise AssertionError("An env is no factory.")

    def reset(self, seed=None):
        self.time, self.agents = 0, ("a", "b")
        return dict.fromkeys("ab", 0), {}

    def step(self, actions):
        self.time += 1
        self.agents = () if self.time == self.length else self.agents
        values = self.time, 1, self.time == self.length, False
        return *(dict.fromkeys("ab", x) for x in values), {}


def test_an_env_needs_only_the_api():
    with from_pettingzoo(Bare(), seed=0) as env:
        data = env.rollout(4, break_when_any_done=False)
    assert data["next", "b", "observation"].flatten().tolist() == [1, 2, 1, 2]


@pytest.mark.parametrize("name", ["robots.arm_v1", "robots:Arm", "robots.Arm", "robots/arm-v1"])
def test_an_id_finds_the_env_however_it_is_packaged(name, monkeypatch):
    package = types.ModuleType("robots")
    vars(package).update(__path__=[], arm_v1=types.SimpleNamespace(parallel_env=Lives), Arm=Lives)
    monkeypatch.setitem(sys.modules, "robots", package)
    spec = pettingzoo.EnvSpec("robots/arm-v1", entry_point=Lives)
    monkeypatch.setitem(pettingzoo.parallel_registry, spec.id, spec)
    assert make(f"pettingzoo/{name}", 2, ends=(3, 1)).rollout(9).shape == (2, 3)
    with pytest.raises(InputError, match="'my_envs:Arena'"):
        make("pettingzoo/robots.leg")


def test_a_module_is_taken_for_its_function():
    module = types.ModuleType("arena")
    module.env = lambda: parallel_to_aec(Lives())
    assert "acting" in from_pettingzoo(module, num_envs=2).reset()["unit"]


def masked(action, mask, space=None):
    """With a `space`, the mask is a part of the observation; else it is in the infos."""

    class Masked(Lives):
        def observation_space(self, agent):
            own = super().observation_space(agent)
            return own if space is None else spaces.Dict(observation=own, action_mask=space)

        def _observe(self, actions):
            seen = super()._observe({})[0]
            if space is not None:
                seen = {name: {"observation": x, "action_mask": mask} for name, x in seen.items()}
            return seen, {name: {"action_mask": mask} for name in seen}

    return from_pettingzoo(partial(Masked, (9, 9), action=action), num_envs=30)


PAIR, TWO = spaces.MultiDiscrete([2, 3]), [spaces.Discrete(2), spaces.Discrete(3)]
BOARD = np.int8([[0, 1, 0], [0, 0, 1]])


@pytest.mark.parametrize(
    ("action", "mask", "space", "legal"),
    [
        (PAIR, [np.int8([0, 1]), [1, 0, 1]], spaces.Tuple([Bits(2), Bits(3)]), {(1, 0), (1, 2)}),
        (PAIR, (None, np.int8([0, 1, 0])), None, {(0, 1), (1, 1)}),
        (PAIR, [1, 0, 0, 0, 1], None, {(0, 2)}),
        (spaces.MultiDiscrete([3, 3]), BOARD, None, {(1, 2)}),
        (spaces.Discrete(6), BOARD, Bits((2, 3)), {(1,), (5,)}),
        (spaces.Tuple(TWO), np.int8([0, 1, 1, 0, 0]), None, {(1, 0)}),
        (spaces.Tuple(TWO), ([0, 1], None), None, {(1, 0), (1, 1), (1, 2)}),
        (spaces.Tuple(TWO), {"0": [0, 1], "1": [1, 0, 0]}, None, {(1, 0)}),
        (
            spaces.Dict(d=TWO[0], e=TWO[0]),
            {"d": np.int8([0, 1])},
            spaces.Dict(d=Bits(2)),
            {(1, 0), (1, 1)},
        ),
    ],
)
def test_every_form_of_mask_guides_random_actions(action, mask, space, legal):
    chosen = masked(action, mask, space).rollout(2)["unit", "action"]
    parts = [chosen] if torch.is_tensor(chosen) else [chosen[x] for x in sorted(chosen.keys())]
    assert set(map(tuple, torch.cat([x.reshape(120, -1) for x in parts], 1).tolist())) == legal


@pytest.mark.parametrize(("mask", "space"), [(BOARD, Bits((2, 3))), (BOARD.ravel(), None)])
def test_a_mask_may_have_an_entry_for_each_combination(mask, space):
    data = masked(PAIR, mask, space).rollout(1)["unit"]
    assert data["action_mask"][0, 0, 1].tolist() == BOARD.astype(bool).tolist()
    assert data["action"].reshape(-1, 2).unique(dim=0).tolist() == [[0, 1], [1, 2]]


def test_a_mask_that_cannot_be_read_is_refused_with_the_form_to_use():
    square = spaces.MultiDiscrete([2, 2])
    with pytest.raises(InputError, match="Give a tuple of two arrays"):
        masked(square, np.eye(2))
    assert masked(square, tuple(np.eye(2))).rollout(1)["unit", "action"][0, 0, 0].tolist() == [0, 1]
    with pytest.raises(ContractError, match="a 0 or a 1 for each choice"):
        masked(spaces.Discrete(6), [1, 5]).reset()


@pytest.mark.parametrize(
    ("kind", "mask"),
    [
        (spaces.Dict, tuple(BOARD)),
        (spaces.Dict, BOARD),
        (spaces.Dict, BOARD.reshape(1, 6)),
        (spaces.Dict, {"move": BOARD[0], "talk_mask": BOARD[1]}),
        (lambda **parts: spaces.Tuple(parts.values()), [BOARD[0]]),
    ],
)
def test_a_mask_of_another_form_than_the_action_does_not_pass_for_none(kind, mask):
    with pytest.raises(ContractError, match="Nest it like the action"):
        masked(kind(move=TWO[1], talk=TWO[1]), mask).reset()


def test_random_actions_keep_to_the_bounds_that_there_are():
    most = np.finfo(np.float32).max
    low, high = np.float32([[0, -np.inf, -np.inf, 2, -most], [np.inf, -3, np.inf, 3, most]])
    env = from_pettingzoo(partial(Lives, (9,), action=spaces.Box(low, high)), num_envs=20)
    spec = pickle.loads(pickle.dumps(env.full_action_spec["unit", "action"])).to(torch.float64)
    assert np.array_equal(spec.low[0, 0], low) and np.array_equal(spec.high[0, 0], high)
    assert to_gymnasium(env).single_action_space == spaces.Box(low, high)
    data, collector = env.rollout(2), Collector(env, frames_per_batch=40, total_frames=40)
    collected = next(iter(collector))
    for actions in data["unit", "action"], collected["unit", "action"], spec.rand((2,)):
        values = actions.reshape(40, 5).numpy()
        assert ((low <= values) & (values <= high) & (abs(values) < 20)).all()
        assert (values.std(0) > 0.1).all()


def test_so_do_those_of_padded_agents():
    env = Lives((9, 9))
    env.action_space = lambda name: spaces.Box(0, np.inf, (1 + int(name[-1]),))
    actions = PaddedAgents(from_pettingzoo(env)).rollout(5)["agents", "action"]
    assert actions.isfinite().all() and (actions[:, :, 0] >= 0).all()


class Rounds(pettingzoo.AECEnv):
    """Two players and three rounds, each of which pays its number to both."""

    metadata = {"name": "rounds"}  # noqa: RUF012
    possible_agents = ("p_0", "p_1")

    def __init__(self, habit):
        self.habit = habit

    def observation_space(self, agent):
        return spaces.Discrete(9)

    action_space = observation_space

    def observe(self, agent):
        return self.time

    def reset(self, seed=None, options=None):
        self.time, self.agents, self.agent_selection = 0, list(self.possible_agents), "p_0"
        self.rewards, self._cumulative_rewards = self._each(0), self._each(0)
        self.terminations, self.truncations, self.infos = map(self._each, (False, False, {}))

    def step(self, action):
        if self.terminations[self.agent_selection]:
            return self._was_dead_step(action)
        if self.habit != "never clears last":
            self._cumulative_rewards[self.agent_selection] = 0
        self.time += 1
        if self.time % 2 == 0:
            self.rewards = self._each(self.time // 2)
            if self.habit != "never adds to last":
                self._accumulate_rewards()
        if self.habit == "only last" or (self.time % 2 and self.habit != "never clears rewards"):
            self._clear_rewards()
        self.terminations = self._each(self.time == 6)
        self.agent_selection = self.agents[self.time % 2]

    def _each(self, value):
        return dict.fromkeys(self.possible_agents, value)


class Doubled(BaseWrapper):
    def last(self, observe=True):
        seen, reward, *rest = super().last(observe)
        return seen, 2 * np.sum(reward), *rest


@pytest.mark.parametrize(
    "habit",
    ["tidy", "only last", "never clears rewards", "never clears last", "never adds to last"],
)
def test_a_turn_based_env_pays_each_reward_once(habit):
    data = from_pettingzoo(Rounds(habit)).rollout(18, break_when_any_done=False)
    rewards = data["next", "p", "reward"].view(3, 6, 2)
    assert rewards.sum(1).tolist() == [[6, 6]] * 3
    if habit == "only last":  # The second player learns of a reward one move later.
        assert rewards[1].T.tolist() == [[0, 1, 0, 2, 0, 3], [0, 0, 1, 0, 2, 3]]
    elif habit != "never clears rewards":
        assert rewards[1].T.tolist() == [[0, 1, 0, 2, 0, 3]] * 2


class PaysTheFirst(Rounds):
    def _accumulate_rewards(self):
        self.rewards["p_1"], self.rewards["p_0"] = 0, self.time // 2 % 2
        super()._accumulate_rewards()


def test_a_stale_reward_is_taken_back_when_last_shows_zero():
    data = from_pettingzoo(PaysTheFirst("never clears rewards")).rollout(9)
    assert data["next", "p", "reward"].sum(0).tolist() == [[2], [0]]


class Capped(BaseWrapper):
    def last(self, observe=True):
        seen, reward, *rest = super().last(observe)
        return seen, reward * (reward > 1), *rest


def test_a_wrapper_of_last_may_show_zero():
    data = from_pettingzoo(Capped(Rounds("tidy"))).rollout(18, break_when_any_done=False)
    assert data["next", "p", "reward"].view(3, 6, 2).sum(1).tolist() == [[2 + 3] * 2] * 3


class Blind(Rounds):
    def observe(self, agent):
        return self.time if agent == self.agent_selection else None


def test_a_waiting_agent_that_observes_none_keeps_its_observation():
    data = from_pettingzoo(Blind("tidy")).rollout(12, break_when_any_done=False)
    seen = data["next", "p", "observation"].view(2, 6, 2).transpose(1, 2)
    assert seen.tolist() == [[[0, 2, 2, 4, 4, 6], [1, 1, 3, 3, 5, 5]]] * 2


def test_a_wrapper_of_last_counts_and_a_snapshot_keeps_what_is_owed():
    env, other = (from_pettingzoo(Doubled(Rounds("tidy"))) for _ in range(2))
    first = run(env, 2)
    other.load_state_dict(env.state_dict())
    rest, again = (run(x, 4, x.current_input()) for x in (env, other))
    assert sum(x["next", "p", "reward"] for x, _ in first + rest).tolist() == [[12], [12]]
    assert all(same(x["next"], y["next"]) for (x, _), (y, _) in zip(rest, again, strict=True))


class Objectives(Lives):
    def reward_space(self, agent):
        return spaces.Box(-9, 9, (3,))

    def step(self, actions):
        seen, rewards, *rest = super().step(actions)
        return seen, {name: x * np.float32([1, 2, -1]) for name, x in rewards.items()}, *rest


class Summed(BaseParallelWrapper):
    def step(self, actions):
        seen, rewards, *rest = super().step(actions)
        return seen, {name: x.sum() for name, x in rewards.items()}, *rest


def in_turns():
    env = parallel_to_aec(Objectives())
    env.reward_space = Objectives().reward_space
    return env


@pytest.mark.parametrize(
    ("build", "each"),
    [
        (Objectives, [1, 2, -1]),
        (in_turns, [1, 2, -1]),
        (lambda: Summed(Objectives()), [2]),
        (lambda: Doubled(in_turns()), [4]),
    ],
)
def test_vector_rewards_and_wrappers_that_make_numbers_of_them(build, each):
    rewards = from_pettingzoo(build, num_envs=3).rollout(99)["next", "unit", "reward"]
    assert rewards.sum(1).tolist() == [np.outer([5, 2, 5], each).tolist()] * 3


class Walkers(Lives):
    def state(self):
        return np.full(2, self.time) + [1, 1, 1][: len(self.agents)][self.needed - 1]


@pytest.mark.parametrize("wrap", [lambda x: x, parallel_to_aec])
def test_a_state_that_fails_at_the_end_or_after_a_death(wrap):
    def build(needed, **settings):
        env = Walkers((3, 1, 3))
        env.needed = needed
        return from_pettingzoo(wrap(env), **settings)

    with pytest.warns(UserWarning, match="that of the step before") as caught:
        data = build(1).rollout(20, break_when_any_done=False)
    ends = data[data["next", "done"][:, 0]]
    assert len(caught) == 1 and len(ends) > 1 and ends["next", "state"].eq(3).all()
    with pytest.raises(ContractError, match="pass return_state=False"):
        build(3).rollout(9)
    assert build(3, return_state=False).rollout(9)["next", "done"][-1]
