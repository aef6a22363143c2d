"""Stands in for Isaac Lab 3.0.0, which needs Isaac Sim: its step order and its reuse of buffers.

A step is physics, flags, rewards, the reset of the ended rows, a reset that the viewer has asked
for, and then observations. A row observes its steps, its episode's number and its actions' sum.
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
        self.sim = SimpleNamespace(forward=self._refresh, handle=iter(()))  # as if in C
        self.extras, self.seeds, self.viewer_asks_for_reset = {}, [], False

    def reset(self, seed=None, options=None):
        return self._restart(torch.arange(self.num_envs), seed)

    def step(self, action):
        self.physics[:, 0] += 1
        self.physics[:, 2] += self._effort(action)
        self._refresh()
        *results, self.reset_buf = self._results()
        self._reset_ended()
        if self.viewer_asks_for_reset:  # It terminates the other rows, and keeps no final_obs.
            self.viewer_asks_for_reset, others = False, (~self.reset_buf).nonzero()[:, 0]
            for flag in results[1].values() if isinstance(results[1], dict) else [results[1]]:
                flag[others] = True
            self._reset_idx(others)
        self._refresh()
        return self._observe(), *results, self.extras

    def _restart(self, env_ids, seed):
        self.seeds.append(seed)
        if seed is not None:  # The episode's number stands for what is random.
            self.physics[:, 1] = 0
        self._reset_idx(env_ids)
        self._refresh()
        return self._observe(), self.extras

    def _reset_ended(self):
        if self.reset_buf.any():
            if getattr(self.cfg, "compute_final_obs", False):
                self._keep_finals()  # No copy, and they linger.
            self._reset_idx(self.reset_buf.nonzero()[:, 0])

    def _reset_idx(self, env_ids):
        self._clear(env_ids)

    def _clear(self, rows):
        self.physics[rows, 1] += 1
        self.physics[rows, 0] = self.physics[rows, 2] = 0

    def _refresh(self):
        self.sensor.copy_(self.physics)

    def _observe(self):
        return self._get_observations()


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


class Direct(SingleAgent):
    def _get_observations(self):
        return {"policy": self.sensor, "critic": self.sensor[:, :1]}

    def _keep_finals(self):
        self.extras["final_obs"] = self._get_observations()

    def _reset_ended(self):
        self._reset_envs_from_buffer()

    def _reset_envs_from_buffer(self):
        super()._reset_ended()


class ByMask(Direct):
    """Its own reset goes round `_reset_idx`. It must leave that to Isaac Lab for `final_obs`."""

    def _reset_envs_from_buffer(self):
        if self.cfg.compute_final_obs:
            super()._reset_envs_from_buffer()
        else:
            self._clear(self.reset_buf)


class Warp(SingleAgent):
    """It resets by mask on every step, ignores `compute_final_obs`, and observes into a buffer."""

    single_observation_space = spaces.Dict(policy=SEEN)
    # What stands in for the module `warp`.
    module = SimpleNamespace(bool=bool, from_torch=lambda x, dtype: SimpleNamespace(values=x))

    def _reset_idx(self, mask=None):
        self._clear(slice(None) if mask is None else mask.values)

    def _restart(self, env_ids, seed):
        return super()._restart(None, seed)

    def _reset_ended(self):
        self._reset_idx(mask=self.module.from_torch(self.reset_buf, bool))

    def _get_observations(self):
        self.torch_obs_buf = self.physics

    def _observe(self):
        self._get_observations()
        return {"policy": self.torch_obs_buf.clone()}


class History:
    """A row's first frame fills its history."""

    def __init__(self, length, rows):
        self.buffer, self._fresh = torch.zeros(rows, length, 3), torch.ones(rows, dtype=torch.bool)

    def reset(self, ids):
        self._fresh[ids], self.buffer[ids] = True, 0

    def append(self, frame):
        self.buffer.copy_(torch.cat([self.buffer[:, 1:], frame[:, None]], 1))
        self.buffer[self._fresh] = frame[self._fresh, None]
        self._fresh[:] = False


class Delay:
    """A ring of frames, with one place to write at for all rows."""

    def __init__(self, lag, rows):
        self._buffer, self._written = torch.zeros(lag + 1, rows, 3), torch.zeros((), dtype=int)
        self.num_pushes, self.time_lags = torch.zeros(rows, dtype=int), torch.full((rows,), lag)

    def reset(self, ids):
        self.num_pushes[ids] = 0

    def compute(self, frame, update_history):
        if update_history:
            self._buffer[self._written % len(self._buffer)] = frame
            self._written += 1
            self.num_pushes += 1
        at = self._written - 1 - self.time_lags.minimum(self.num_pushes - 1)
        return self._buffer[at % len(self._buffer), torch.arange(len(frame))]


class Manager:
    """With `memory`, it also gives the last three frames, and the frame of two steps ago."""

    def __init__(self, env, memory):
        self._sensor, rows = env.sensor, env.num_envs
        self._group_obs_term_history_buffer = {"past": {"all": History(3, rows)} if memory else {}}
        self._group_obs_term_delay_buffer = {"late": {"all": Delay(2, rows)} if memory else {}}

    def reset(self, ids):
        for buffer in self._buffers():
            buffer.reset(ids)

    def compute(self, update_history=False):
        seen = {"policy": self._sensor.clone(), "critic": self._sensor[:, :1].clone()}
        if self._buffers():
            history, delay = self._buffers()
            if update_history:
                history.append(self._sensor)
            seen["past"] = history.buffer.clone()
            seen["late"] = delay.compute(self._sensor, update_history=update_history)
        return seen

    def _buffers(self):
        histories, delays = self._group_obs_term_history_buffer, self._group_obs_term_delay_buffer
        return [*histories["past"].values(), *delays["late"].values()]


class ManagerBased(SingleAgent):
    def __init__(self, memory=False, **settings):
        super().__init__(**settings)
        self.observation_manager = Manager(self, memory)
        if memory:
            more = {"past": spaces.Box(-99, 99, (3, 3)), "late": SEEN}
            self.single_observation_space = spaces.Dict({**self.single_observation_space, **more})

    def reset(self, env_ids=slice(None), *, seed=None, options=None):
        return self._restart(env_ids, seed)

    def _reset_idx(self, env_ids):
        self._clear(env_ids)
        self.observation_manager.reset(env_ids)

    def _keep_finals(self):
        self.extras["final_obs"] = self.observation_manager.compute()

    def _observe(self):
        return self.observation_manager.compute(update_history=True)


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

    def _keep_finals(self):
        for name, observation in self._get_observations().items():
            self.extras[name]["final_obs"] = observation


class Joined(gymnasium.Env):
    """What `multi_agent_to_single_agent` returns. It has no simulator of its own."""

    device, single_action_space = "cpu", spaces.Box(-1, 1, (5,))

    def __init__(self, env, state_as_observation=False):
        self.env, self.cfg, self.num_envs = env, env.cfg, env.num_envs
        self._state_as_observation = state_as_observation
        seen = env.state_space if state_as_observation else spaces.Box(-99, 99, (7,))
        self.single_observation_space = spaces.Dict(policy=seen)

    def reset(self, seed=None, options=None):
        seen, extras = self.env.reset(seed, options)
        return self._joined(seen), extras

    def step(self, action):
        actions = dict(zip(self.env.possible_agents, action.split([2, 1, 2], 1), strict=True))
        seen, rewards, *flags, extras = self.env.step(actions)
        flags = (torch.stack(list(x.values())).all(0) for x in flags)
        return self._joined(seen), sum(rewards.values()), *flags, extras

    def _reset_idx(self, env_ids):
        raise AttributeError("It inherits this, and lacks what it needs.")

    def _joined(self, seen):
        joined = torch.cat(list(seen.values()), -1)
        return {"policy": self.env.state() if self._state_as_observation else joined}


def in_torch_alone(task):
    """A task with Isaac Lab's interface, and none of its state in C."""
    del task.sim.handle
    return task


def several(**settings):
    """Rows in which all terminate at 2; all time out at 3; the two mix; agents end one by one."""
    ends = [[2, 2, 2], [9, 9, 9], [4, 9, 4], [1, 5, 3]]
    return MultiAgent(ends, [[9] * 3, [3] * 3, [9, 4, 9], [9] * 3], **settings)
