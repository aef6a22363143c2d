"""A JaxMARL env that compiles at once."""

import contextlib
import io

import jax
import jax.numpy as jnp

with contextlib.redirect_stdout(io.StringIO()):
    from jaxmarl.environments import MultiAgentEnv, spaces


class Race(MultiAgentEnv):
    """Runners drop out at random steps, and the race ends with the last of them or at the limit.

    Each observes the step, its own end and the sum of its actions, whatever its space declares.
    Everyone is paid the step's number, in the race or not.
    """

    def __init__(self, runners=3, max_steps=5):
        super().__init__(runners)
        self.max_steps = max_steps
        self.observation_spaces = dict.fromkeys(self.agents, spaces.Box(0, 1, (7,)))
        self.action_spaces = dict.fromkeys(self.agents, spaces.Discrete(4))

    def reset(self, key):
        ends = jax.random.randint(key, (self.num_agents,), 1, 7)
        state = {
            "step": 0,
            "ends": ends,
            "sums": jnp.zeros(self.num_agents),
            "key": jax.random.key(0),
        }
        return self.get_obs(state), state

    def step_env(self, key, state, actions):
        state = {**state, "step": state["step"] + 1}
        state["sums"] += jnp.stack([actions[x] for x in self.agents])
        out = state["step"] >= state["ends"]
        over = out.all() | (state["step"] >= self.max_steps)
        dones = {**dict(zip(self.agents, out | over, strict=True)), "__all__": over}
        rewards = {**dict.fromkeys(self.agents, state["step"]), "__all__": -state["step"]}
        infos = {"wind": jax.random.uniform(key), "out": dict(zip(self.agents, out, strict=True))}
        return self.get_obs(state), state, rewards, dones, infos

    def get_obs(self, state):
        table = jnp.stack(
            [jnp.full(self.num_agents, state["step"]), state["ends"], state["sums"]], 1
        )
        return {**dict(zip(self.agents, table, strict=True)), "world_state": state["ends"]}

    def get_avail_actions(self, state):
        return dict.fromkeys(self.agents, jnp.array([0, 0, 1, 1], jnp.uint8))
