"""Stands in for Isaac Lab, which needs Isaac Sim: its step order and its reuse of buffers.

A step is physics, flags, rewards, `_reset_idx` of the ended rows, and then observations. A row
observes its steps, its episode's number and the sum of its actions.
"""

from types import SimpleNamespace

import gymnasium
import torch
from gymnasium import spaces

SEEN, ACTION = spaces.Box(-99, 99, (3,)), spaces.Box(-1, 1, (2,))


class Base(gymnasium.Env):
    """`final_obs` is None for a version with no `compute_final_obs`."""

    device = "cpu"

    def __init__(self, lengths, limit, final_obs):
        self.lengths, self.limit, self.num_envs = torch.tensor(lengths), limit, len(lengths)
        self.cfg = SimpleNamespace(
            **({} if final_obs is None else {"compute_final_obs": final_obs})
        )
        self.physics, self.sensor = torch.zeros(2, self.num_envs, 3)
        self.scene = SimpleNamespace(write_data_to_sim=lambda: None)
        self.sim = SimpleNamespace(forward=self._refresh)
        self.extras, self.seeds = {}, []

    def reset(self, *, seed=None, options=None, env_ids=None):
        assert env_ids is None or hasattr(self, "observation_manager")
        self.seeds.append(seed)
        if seed is not None:  # The episode's number stands for what is random.
            self.physics[:, 1] = 0
        self._reset_idx(torch.arange(self.num_envs) if env_ids is None else env_ids)
        self._refresh()
        return self._observe(), self.extras

    def step(self, action):
        self.physics[:, 0] += 1
        self.physics[:, 2] += self._effort(action)
        self._refresh()
        *results, ended = self._results()
        if ended.any():
            if getattr(self.cfg, "compute_final_obs", False):
                self._keep(self._observe())  # No copy, and it lingers.
            self._reset_idx(ended.nonzero()[:, 0])
            self._refresh()
        return self._observe(), *results, self.extras

    def _reset_idx(self, env_ids):
        self.physics[env_ids, 1] += 1
        self.physics[env_ids, 0] = self.physics[env_ids, 2] = 0

    def _refresh(self):
        self.sensor.copy_(self.physics)


class SingleAgent(Base):
    single_observation_space = spaces.Dict(policy=SEEN, critic=spaces.Box(0, 99, (1,)))
    single_action_space = ACTION

    def __init__(self, lengths=(2, 3, 5, 9), limit=4, final_obs=True):
        super().__init__(lengths, limit, final_obs)
        self.reward = torch.zeros(self.num_envs)
        self.terminated, self.truncated = torch.zeros(2, self.num_envs, dtype=torch.bool)

    def _effort(self, action):
        return action.clamp_(-0.5, 0.5)[:, 1]

    def _results(self):
        self.reward[:] = self.physics[:, 2]
        self.terminated[:] = self.physics[:, 0] >= self.lengths
        self.truncated[:] = self.physics[:, 0] >= self.limit
        return self.reward, self.terminated, self.truncated, self.terminated | self.truncated

    def _observe(self):
        return {"policy": self.sensor, "critic": self.sensor[:, :1]}

    def _keep(self, observations):
        self.extras["final_obs"] = observations


class Direct(SingleAgent):
    _get_observations = SingleAgent._observe


class ManagerBased(SingleAgent):
    def __init__(self, **settings):
        super().__init__(**settings)
        self.observation_manager = SimpleNamespace(compute=self._observe)


class MultiAgent(Base):
    """It resets a row only if all agents terminate, or all time out. Its flags don't last."""

    possible_agents = ("arm_0", "cart", "arm_1")

    def __init__(self, ends, timeouts, final_obs=True, state_space=-1):
        super().__init__(ends, None, final_obs)
        self.timeouts = torch.tensor(timeouts)
        self.observation_spaces = dict.fromkeys(self.possible_agents, SEEN)
        self.observation_spaces["cart"] = spaces.Box(0, 99, (1,))
        self.action_spaces = {"arm_0": ACTION, "cart": spaces.Discrete(3), "arm_1": ACTION}
        self.cfg.state_space, self.state_space = state_space, spaces.Box(0, 99, (7,))
        if state_space > 0:
            self.state_space = SEEN
        self.extras = {name: {} for name in self.possible_agents}

    def state(self):
        return self.physics

    def _effort(self, actions):
        self.actions = actions
        assert actions["cart"].shape == (self.num_envs, 1)
        return actions["cart"][:, 0]

    def _results(self):
        steps = self.physics[:, :1]
        terminated, truncated = steps == self.lengths, steps == self.timeouts
        tables = steps * torch.tensor([1, 10, 100]), terminated, truncated
        by_agent = [dict(zip(self.possible_agents, x.unbind(1), strict=True)) for x in tables]
        return *by_agent, terminated.all(1) | truncated.all(1)

    def _get_observations(self):
        return {"arm_0": self.sensor, "cart": self.sensor[:, :1], "arm_1": self.sensor * 2}

    _observe = _get_observations

    def _keep(self, observations):
        for name, observation in observations.items():
            self.extras[name]["final_obs"] = observation


def several(**settings):
    """Rows in which all terminate at 2; all time out at 3; the two mix; agents end one by one."""
    ends = [[2, 2, 2], [9, 9, 9], [4, 9, 4], [1, 5, 3]]
    return MultiAgent(ends, [[9] * 3, [3] * 3, [9, 4, 9], [9] * 3], **settings)
