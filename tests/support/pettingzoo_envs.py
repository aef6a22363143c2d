"""Small PettingZoo envs."""

from functools import partial

import numpy as np
import pettingzoo
from gymnasium import spaces


class Lives(pettingzoo.ParallelEnv):
    """Each agent joins, and ends, at a given step. It has masks in its infos, and a state."""

    metadata = {"name": "lives"}  # noqa: RUF012
    render_mode = None

    def __init__(self, ends=(5, 2, 5), joins=(0, 0, 0), truncated=(), action=None):
        self.possible_agents = [f"unit_{i}" for i in range(len(ends))]
        self.ends, self.joins = (dict(zip(self.possible_agents, x)) for x in (ends, joins))  # noqa: B905
        self.truncated = [self.possible_agents[i] for i in truncated]
        self.action, self.resets = action or spaces.Discrete(4), 0
        self.seen = {name: np.zeros(2, np.float32) for name in self.possible_agents}

    def observation_space(self, agent):
        return spaces.Box(0, 99, (2,))

    def action_space(self, agent):
        return self.action

    def state(self):
        return np.full((2, 3), self.time)

    def reset(self, seed=None, options=None):
        self.time, self.resets = 0, self.resets + 1
        self.agents = [name for name, start in self.joins.items() if start == 0]
        return self._observe({})

    def step(self, actions):
        assert set(actions) == set(self.agents)
        self.time += 1
        self.agents = self.agents + [x for x, start in self.joins.items() if start == self.time]
        seen, infos = self._observe(actions)
        ended = {name: self.ends[name] == self.time for name in self.agents}
        truncations = {name: x and name in self.truncated for name, x in ended.items()}
        terminations = {name: x and name not in self.truncated for name, x in ended.items()}
        self.agents = [name for name in self.agents if not ended[name]]
        return seen, {x: int(x in actions) for x in seen}, terminations, truncations, infos

    def _observe(self, actions):
        for name in self.agents:
            self.seen[name][:] = self.time, np.sum(actions.get(name, 0))
        legal = np.int8([0, 1, 0, self.time % 2])
        if isinstance(self.action, spaces.MultiDiscrete):
            legal = legal, np.int8([1, 1, 0])
        infos = {name: {"action_mask": legal, "time": self.time} for name in self.agents}
        return {name: self.seen[name] for name in self.agents}, infos


LIVES = [
    Lives,
    partial(Lives, (2, 4, 4), truncated=[2]),
    partial(Lives, (3, 2, 6), joins=(0, 0, 2)),
    partial(Lives, (1, 3, 2), joins=(0, 1, 1)),
]
