"""An env that draws its rows."""

import random

import gymnasium
import numpy as np
import torch


class Painter(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(0, 4, ()), gymnasium.spaces.Discrete(2)

    def __init__(self, draw, modes=("rgb_array",), render_mode=None):
        self.draw, self.metadata, self.render_mode = draw, {"render_modes": modes}, render_mode

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.noise(), {}

    def step(self, action):
        assert self.render_mode is None
        return self.noise(), 0, False, False, {}

    def noise(self):
        draws = self.np_random.random(), np.random.rand(), random.random(), torch.rand(()).item()
        return np.float32(sum(draws))

    def render(self):
        self.noise()
        return self.draw()
