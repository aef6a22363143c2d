"""`arena/skirmish` against its documented rules, played one row at a time with dicts."""

from collections import Counter

import numpy as np
import pytest
import torch

import marl_envs
from marl_envs import InputError

WAYS = (-1, 0), (0, 1), (1, 0), (0, -1)
HEALTH, REACH, SIGHT = {"red": 3, "blue": 2}, {"red": 1, "blue": 3}, {"red": 2, "blue": 3}
OPTIONS = {"n_agents": 6, "respawns": 1, "respawn_delay": 2, "reinforce_at": 7, "max_steps": 40}
SIDE = 6


class Model:
    """An agent is `(team, index)`. Only the cells on which agents enter come from the env."""

    def __init__(self, cell_of, half, respawns, respawn_delay, reinforce_at):
        self.cell_of, self.delay, self.time = cell_of, respawn_delay, 0
        self.agents = [(team, k) for team in HEALTH for k in range(half)]
        self.due = {("blue", k): reinforce_at for k in range(half - half // 2, half)}
        self.respawns = {("red", k): respawns for k in range(half)}
        self.cell, self.health = {}, {}
        for agent in self.agents:
            if agent not in self.due:
                self.enter(agent)

    def enter(self, agent):
        y, x = cell = self.cell_of(agent)
        assert self.at(cell) is None and (x < SIDE // 2) == (agent[0] == "red")
        self.cell[agent], self.health[agent] = (y, x), HEALTH[agent[0]]
        self.due.pop(agent, None)

    def at(self, cell):
        if not all(0 <= x < SIDE for x in cell):
            return "wall"
        return next((agent for agent, own in self.cell.items() if own == cell), None)

    def ahead(self, agent, way, far=1):
        return tuple(x + far * dx for x, dx in zip(self.cell[agent], WAYS[way], strict=True))

    def victim(self, agent, way):
        line = (self.at(self.ahead(agent, way, far + 1)) for far in range(REACH[agent[0]]))
        first = next(filter(None, line), "wall")
        return None if first == "wall" or first[0] == agent[0] else first

    def step(self, actions):
        self.time += 1
        rewards = Counter()
        hits = {x: self.victim(x, actions[x] - 5) for x in self.cell if actions[x] >= 5}
        for victim in filter(None, hits.values()):
            self.health[victim] -= 1
        dead = [agent for agent in self.cell if self.health[agent] <= 0]
        rewards.update({x: 0.1 + (victim in dead) for x, victim in hits.items() if victim})
        for agent in dead:
            rewards[agent] -= 1
            del self.cell[agent]
            if self.respawns.get(agent):
                self.respawns[agent] -= 1
                self.due[agent] = self.time + self.delay
        goals = {x: self.ahead(x, actions[x] - 1) for x in self.cell if 1 <= actions[x] <= 4}
        wishes = Counter(goals.values())
        self.cell.update({x: to for x, to in goals.items() if wishes[to] == 1 and not self.at(to)})
        return rewards, dead, len({team for team, _ in [*self.cell, *self.due]}) < 2

    def square(self, top, left, side):
        cells = np.zeros((side, side, 3), np.uint8)
        for y, x in np.ndindex(side, side):
            thing = self.at((top + y, left + x))
            if thing == "wall":
                cells[y, x, 0] = 1
            elif thing:
                cells[y, x, 1 + (thing[0] == "blue")] = self.health[thing]
        return cells

    def check(self, data, agents):
        np.testing.assert_array_equal(data["state"], self.square(0, 0, SIDE))
        for agent in agents:
            sight, (team, k) = SIGHT[agent[0]], agent
            seen, legal = data[team, "observation"][k], data[team, "action_mask"][k].tolist()
            if agent not in self.cell:
                assert not seen.any() and legal == [True] + [False] * 8
                continue
            y, x = self.cell[agent]
            np.testing.assert_array_equal(seen, self.square(y - sight, x - sight, 2 * sight + 1))
            moves = [self.at(self.ahead(agent, way)) != "wall" for way in range(4)]
            assert legal == [True, *moves, *(bool(self.victim(agent, way)) for way in range(4))]


def test_every_step_follows_the_rules():
    rows, events = 5, Counter()
    env = marl_envs.make("arena/skirmish", rows, seed=2, **OPTIONS)
    generator = torch.Generator().manual_seed(0)

    def model_of(row, data):
        def cell_of(agent):
            place = env.variables["place"][row, agent[1] + 3 * (agent[0] == "blue")]
            return tuple((place - 3).tolist())

        model = Model(cell_of, 3, 1, 2, 7)
        model.check(data[row], model.agents)
        return model

    data = env.reset()
    models = [model_of(row, data) for row in range(rows)]
    for _ in range(130):
        for team in HEALTH:  # Mostly legal, and keen to attack.
            weights = data[team, "action_mask"] * torch.tensor([1, 2, 2, 2, 2, 9, 9, 9, 9]) + 0.3
            draws = torch.multinomial(weights.flatten(0, 1), 1, generator=generator)
            data[team, "action"] = draws.view(rows, 3)
        step, data = env.step_and_maybe_reset(data)
        for row, model in enumerate(models):
            now, after, first = step[row], step["next"][row], data[row]
            assert [x for x in model.agents if now[x[0], "alive"][x[1]]] == sorted(
                model.cell, key=model.agents.index
            )
            actions = {x: int(now[x[0], "action"][x[1]]) for x in model.agents}
            present = list(model.cell)
            rewards, dead, won = model.step(actions)
            model.check(after, model.agents)
            assert (after["terminated"], after["truncated"]) == (won, model.time == 40)
            for team, k in model.agents:
                assert after[team, "reward"][k].item() == pytest.approx(rewards[team, k], abs=1e-6)
            for team, k in present:
                assert after[team, "terminated"][k] == ((team, k) in dead or won)
            if after["done"]:
                events["won" if won else "timed out"] += 1
                models[row] = model_of(row, data)
                continue
            born = [agent for agent, due in model.due.items() if due == model.time]
            for agent in born:
                model.enter(agent)
                events[agent[0]] += 1
            model.check(first, born)
    assert min(events[name] for name in ("won", "timed out", "red", "blue")) >= 3


def test_resetting_a_living_agent_moves_it():
    env = marl_envs.make("arena/skirmish", 5, seed=0, **OPTIONS)
    before = env.reset()["state"]
    after = env.reset({("red", "_reset"): torch.ones(5, 3, dtype=torch.bool)})["state"]
    assert (after[..., 1].count_nonzero((1, 2)) == 3).all() and (after != before).any()
    assert (after[..., 2] == before[..., 2]).all()


@pytest.mark.parametrize("n_agents", [4, 512])
def test_the_state_shows_exactly_the_living(n_agents):
    env = marl_envs.make("arena/skirmish", 1, seed=0, n_agents=n_agents, reinforce_at=2, debug=True)
    data = env.rollout(4)
    for channel, team in enumerate(HEALTH, 1):
        shown = data["state"][..., channel].count_nonzero((2, 3))
        assert (shown == data[team, "alive"].sum((2, 3))).all()
    assert data["blue", "alive"][0, 0].sum() == n_agents // 4 < data["blue", "alive"][0, 2].sum()


@pytest.mark.parametrize("n_agents", [2, 7, 514])
def test_other_sizes_are_refused(n_agents):
    with pytest.raises(InputError, match="n_agents must be"):
        marl_envs.make("arena/skirmish", n_agents=n_agents)
