"""An env and a policy for steps that are sent and received."""

import torchrl.envs

from support import TwoAgentEnv


def steering(env):
    """A policy that depends on each row's own observations alone."""
    (key,) = env.action_keys
    key = key if isinstance(key, tuple) else (key,)

    def policy(data):
        seen = data[(*key[:-1], "observation")]
        data[key] = (seen[..., 0] * 100).long() % 3
        data["note"] = data[key].flatten(data.ndim - 1).reshape(*data.shape, -1).sum(-1)
        return data

    return policy


class Worded(TwoAgentEnv):
    def __init__(self, length):
        super().__init__(length)
        self.observation_spec["word"] = torchrl.data.NonTensor(shape=())

    def _data(self, agent_1_done):
        return super()._data(agent_1_done).set_non_tensor("word", f"{self.length}:{self.counter}")
