"""`ROWS STEPS ROUNDS`: prints the seconds a step of JaxMARL's `scan` with an 18-64-64-5 MLP."""

import itertools
import sys

import jax
import jax.numpy as jnp
import jaxmarl

from benchmarks.timing import in_turns


def main(rows, steps, rounds):
    env, key = jaxmarl.make("MPE_simple_spread_v3"), jax.random.PRNGKey(0)
    sizes = itertools.pairwise((18, 64, 64, 5))
    layers = [(jax.random.normal(key, size) / 8, jnp.zeros(size[1])) for size in sizes]

    @jax.jit
    def rollout(carry, layers):
        def step(carry, _):
            key, observations, state = carry
            hidden = jnp.stack([observations[agent] for agent in env.agents])
            for weight, bias in layers[:-1]:
                hidden = jnp.tanh(hidden @ weight + bias)
            choices = (hidden @ layers[-1][0] + layers[-1][1]).argmax(-1)
            key, own = jax.random.split(key)
            actions = dict(zip(env.agents, choices, strict=True))
            after, state, *rest = jax.vmap(env.step)(jax.random.split(own, rows), state, actions)
            return (key, after, state), (observations, choices, rest)

        return jax.lax.scan(step, carry, length=steps)

    carry = key, *jax.vmap(env.reset)(jax.random.split(key, rows))

    def run():
        nonlocal carry
        carry, _ = jax.block_until_ready(rollout(carry, layers))

    run()
    print(in_turns(run, rounds=rounds)[0] / steps)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
