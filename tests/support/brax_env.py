"""A small Brax env."""

import jax
import jax.numpy as jnp
from brax import envs


class Drift(envs.Env):
    """Starts anywhere, drifts with its actions, and counts its steps in `info`."""

    observation_size, action_size, backend = 3, 2, "none"

    def reset(self, rng):
        start = jax.random.uniform(rng, (2,))
        observation = {"at": start, "steps": jnp.zeros(1)}
        return envs.State(None, observation, jnp.float32(0), jnp.float32(0), info={"count": 0.0})

    def step(self, state, action):
        state.info["count"] += 1
        at = state.obs["at"] + jnp.abs(action) / 2
        observation = {"at": at, "steps": jnp.reshape(state.info["count"], 1)}
        return state.replace(obs=observation, reward=at[1], done=jnp.float32(at[0] > 1.3))
