"""Turn-based envs whose agents come back on the extra turn that follows their death."""

from collections import defaultdict
from functools import partial

import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo import AECEnv
from pettingzoo.utils import BaseWrapper
from support import same

import marl_envs as m
from marl_envs.transforms import InitTracker


class Tag(AECEnv):
    """Each move pays everyone, and kills the next player once that has moved `lifetime` times."""

    metadata, render_mode = {"name": "tag"}, None
    possible_agents = ("a_0", "a_1", "a_2")

    def __init__(self, length, lifetime, victim, stays_listed):
        self.length, self.lifetime = length, lifetime
        self.victim, self.stays_listed = victim, stays_listed

    def observation_space(self, agent):
        return spaces.Box(0, 99, (1,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def observe(self, agent):
        return np.float32([self.ages[agent]])

    def reset(self, seed=None, options=None):
        self.time, self.agents, self.ages, self.infos = 0, [], {}, {}
        self.rewards, self._cumulative_rewards = {}, {}
        self.terminations, self.truncations = {}, {}
        for agent in self.possible_agents:
            self._add(agent)
        self.agent_selection = "a_0"

    def _add(self, agent):
        self.agents = sorted({*self.agents, agent})
        self.ages[agent] = self.rewards[agent] = self._cumulative_rewards[agent] = 0
        self.terminations[agent] = self.truncations[agent] = False
        self.infos[agent] = {}

    def step(self, action):
        agent = self.agent_selection
        if self.terminations[agent] or self.truncations[agent]:
            if self.time == self.length or not self.stays_listed:
                self._was_dead_step(action)
            if self.time < self.length:
                self._add(agent)
                self.agent_selection = self.possible_agents[self.time % 3]
            return
        victim = self.possible_agents[(self.time + self.victim) % 3]
        self.time += 1
        self.ages[agent] += 1
        self._cumulative_rewards[agent] = 0
        self.rewards = {x: self.time + 100 * (x == agent) for x in self.agents}
        self.terminations[victim] = self.ages[victim] >= self.lifetime
        self.truncations = dict.fromkeys(self.agents, self.time == self.length)
        self.agent_selection = self.possible_agents[self.time % 3]
        self._accumulate_rewards()
        self._deads_step_first()


def lives_by_hand(env):
    """Each agent's lives: what it saw on its moves and at its end, its pay, and if it died."""
    env.reset()
    lives, seen, paid = defaultdict(list), defaultdict(list), defaultdict(float)
    for agent in env.agent_iter():
        observation, reward, terminated, truncated, _ = env.last()
        seen[agent].append(observation.item())
        paid[agent] += reward
        if terminated or truncated:
            lives[agent].append((seen.pop(agent), paid.pop(agent), terminated))
        env.step(None if terminated or truncated else 0)
    return [lives[agent] for agent in env.possible_agents]


def lives_in(steps):
    lives, seen, paid = [], [], 0.0
    for step in steps:
        after = step["next"]
        assert bool(step["is_init"] & step["alive"]) <= (not seen and not paid)
        if step["alive"]:
            seen += [step["observation"].item()] if step["acting"] else []
            paid += after["reward"].item()
            if after["done"]:
                lives.append(
                    ([*seen, after["observation"].item()], paid, bool(after["terminated"]))
                )
                seen, paid = [], 0.0
    return lives


@pytest.mark.parametrize("stays_listed", [False, True])
@pytest.mark.parametrize("victim", [0, 1, 2], ids=["the mover", "the next", "the last"])
def test_every_life_has_its_moves_its_pay_and_its_end(victim, stays_listed):
    games = [partial(Tag, *own, victim, stays_listed) for own in [(13, 2), (8, 1), (17, 3)]]
    env = m.TransformedEnv(m.from_pettingzoo(games), InitTracker())
    data = env.rollout(80, break_when_any_done=False)
    steps = data["a"].set("next", data["next", "a"])
    for row, game in enumerate(games):
        for place, expected in enumerate(lives_by_hand(game())):
            assert len(expected) > 1
            assert lives_in(steps[row, :, place])[: 3 * len(expected)] == 3 * expected


def test_a_snapshot_between_a_death_and_the_comeback_resumes():
    env, other = (m.from_pettingzoo(Tag(9, 1, 1, False)) for _ in range(2))

    def policy(data):
        return data.update(env.full_action_spec.zero())

    assert not env.rollout(3, policy)[-1]["next", "a", "acting"].any()
    other.load_state_dict(env.state_dict())
    assert same(
        *(
            x.rollout(5, policy, auto_reset=False, tensordict=x.current_input())
            for x in (env, other)
        )
    )


class Ledgered(Tag):
    """Pays at random, and notes what each life has earned. `sums` says how it keeps its own."""

    def __init__(self, seed, sums, comeback, bonus):
        self.seed, self.sums, self.comeback, self.bonus = seed, sums, comeback, bonus

    def reset(self, seed=None, options=None):
        self.random, self.lives = np.random.default_rng(self.seed), defaultdict(list)
        self.length = 20 + self.seed
        super().reset()

    def _add(self, agent):
        old = self._cumulative_rewards.get(agent, 0) if "old sum" in self.comeback else 0
        super()._add(agent)
        self._cumulative_rewards[agent] = old
        self.lives[agent].append(0)

    def _pay(self, agent, reward):
        self.rewards[agent] = reward
        self.lives[agent][-1] += reward
        self._cumulative_rewards[agent] += 0 if self.sums == "never adds" else reward

    def step(self, action):
        agent, goes_on = self.agent_selection, self.time < self.length - 4
        if self.sums == "clears":
            self._cumulative_rewards[agent] = 0
        if self.terminations[agent] or self.truncations[agent]:
            if not (goes_on and self.comeback == "extra turn, old sum"):
                self._was_dead_step(action)
            if goes_on and self.comeback.startswith("extra turn"):
                self._add(agent)
                self._pay(agent, self.bonus)
                self.agent_selection = "a_0"
            return
        self.time += 1
        living = [x for x in self.agents if not self.terminations[x]]
        self.rewards = dict.fromkeys(self.agents, 0)
        for other in living:
            self._pay(other, int(self.random.integers(-2, 4)))
        for other in self.possible_agents if self.time < self.length else ():
            if other not in living:
                self._add(other)
                self._pay(other, self.bonus)
        if goes_on and self.random.random() < 0.5:
            self.terminations[self.random.choice([x for x in living if x != "a_0"] or [""])] = True
        self.truncations = dict.fromkeys(self.agents, self.time == self.length)
        self.agent_selection = self.random.choice([x for x in living if not self.terminations[x]])
        if not self.comeback.startswith("no extra turn"):
            self._deads_step_first()


@pytest.mark.parametrize(
    "comeback",
    ["later", "extra turn", "extra turn, old sum", "no extra turn", "no extra turn, old sum"],
)
@pytest.mark.parametrize(
    ("sums", "bonus"),
    [("clears", 0), ("clears", 0.5), ("never clears", 0), ("never clears", 0.5), ("never adds", 0)],
)
def test_each_life_is_paid_once_however_the_env_keeps_its_sums(sums, bonus, comeback):
    games = [partial(Ledgered, seed, sums, comeback, bonus) for seed in range(4)]
    env = m.TransformedEnv(m.from_pettingzoo(games), InitTracker())
    data = env.rollout(130, break_when_any_done=False)
    steps = data["a"].set("next", data["next", "a"])
    for row, make in enumerate(games):
        lives_by_hand(game := make())
        assert sum(map(len, game.lives.values())) > 6
        for place, agent in enumerate(game.possible_agents):
            found = [paid for _, paid, _ in lives_in(steps[row, :, place])]
            assert found[: 3 * len(game.lives[agent])] == 3 * game.lives[agent]


class Quartered(BaseWrapper):
    """It scales what it shows, and leaves the env's own sums as they are."""

    @property
    def rewards(self):
        return {agent: reward / 4 for agent, reward in self.env.rewards.items()}

    def last(self, observe=True):
        observation, reward, *rest = self.env.last(observe)
        return observation, reward / 4, *rest


@pytest.mark.parametrize("comeback", ["later", "extra turn", "no extra turn, old sum"])
def test_no_step_shows_a_sum_from_beneath_a_wrapper(comeback):
    def rewards(wrap):
        games = [lambda seed=seed: wrap(Ledgered(seed, "clears", comeback, 8)) for seed in range(4)]
        data = m.from_pettingzoo(games).rollout(70, break_when_any_done=False)
        return data["next", "a", "reward"]

    assert (rewards(Quartered) * 4).equal(rewards(lambda game: game))


class Funded(Ledgered):
    """Each life's sum starts at 2, which `rewards` never shows."""

    def _add(self, agent):
        super()._add(agent)
        self._cumulative_rewards[agent] = self.lives[agent][-1] = 2


@pytest.mark.parametrize("comeback", ["later", "extra turn"])
def test_a_sum_that_starts_above_zero_is_paid_in_every_life(comeback):
    for seed in range(6):
        env = m.from_pettingzoo(Funded(seed, "clears", comeback, 0))
        data = m.TransformedEnv(env, InitTracker()).rollout(99)
        steps = data["a"].set("next", data["next", "a"])
        for place, expected in enumerate(lives_by_hand(Funded(seed, "clears", comeback, 0))):
            assert [x[1] for x in lives_in(steps[:, place])] == [x[1] for x in expected]


def test_a_starting_sum_is_paid_though_the_first_reward_cancels_it():
    class Late(Tag):
        def reset(self, seed=None, options=None):
            super().reset()
            self.agents.remove("a_2")

        def step(self, action):
            self.time += 1
            self.rewards = dict.fromkeys(self.agents, 0)
            if self.time == 1:
                self._add("a_2")
                self._cumulative_rewards["a_2"] = 1
            self.rewards["a_2"] = -int(self.time == 2)
            self.agent_selection = self.possible_agents[self.time % 3]
            self._accumulate_rewards()

    data = m.from_pettingzoo(Late(9, 9, 0, False)).rollout(4)
    assert data["next", "a", "reward"][:, 2].sum() == 0


def test_a_gift_is_paid_though_it_makes_the_sum_the_episodes_total():
    class Gifted(Tag):
        def step(self, action):
            super().step(action)
            if self.time == 9 and action is not None:
                self._cumulative_rewards["a_0"] += 106 + 115  # what its earlier turns showed

    data = m.from_pettingzoo(Gifted(12, 99, 0, False)).rollout(99)
    expected = [lives[0][1] for lives in lives_by_hand(Gifted(12, 99, 0, False))]
    assert data["next", "a", "reward"].sum((0, 2)).tolist() == expected


def test_what_a_new_life_is_owed_goes_with_a_snapshot():
    def make():
        return m.from_pettingzoo(Ledgered(1, "never clears", "no extra turn, old sum", 0.5))

    expected, env = make().rollout(20)["next", "a", "reward"], make()
    env.reset()
    for reward in expected:
        state, env = env.state_dict(), make()
        env.load_state_dict(state)
        assert env.rand_step(env.current_input())["next", "a", "reward"].equal(reward)
