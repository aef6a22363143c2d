"""For tests that step one of our worlds beside JaxMARL's, with all rows in one JAX call."""

import jax
import jax.numpy as jnp
import numpy as np


def batched(function, *axes):
    """`function` for all rows. Optimising it would take longer than the tests' few calls do."""
    options = {"xla_backend_optimization_level": 0, "xla_cpu_use_fusion_emitters": False}
    return jax.jit(jax.vmap(function, *axes), compiler_options=options)


def keys(rows, seed=0):
    return jax.random.split(jax.random.PRNGKey(seed), rows)


def stacked(values, agents):
    """JaxMARL's dict of agents, as one row of a group."""
    return jnp.stack([values[agent] for agent in agents])


def variables(env):
    return {name: x.numpy().copy() for name, x in env.variables.items()}


def on_host(tree):
    return jax.tree.map(np.array, tree)


def where(rows, new, old):
    """A state with the chosen rows of `new`, and the others of `old`."""

    def choose(one, other):
        return np.where(rows.reshape(-1, *[1] * (other.ndim - 1)), one, other).astype(other.dtype)

    return jax.tree.map(choose, new, old)


def blank(reset, rows):
    """A state of zeros, which saves compiling `reset`."""
    return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), jax.eval_shape(reset, keys(rows))[1])
