"""JaxMARL's `simple_spread`, run by the Python of an environment of its own.

For each line `ROWS SECONDS` on its input, it steps for that long and prints the seconds a step.
"""

import sys
import time
from functools import cache

import jax
import jaxmarl


@cache
def stepper(rows):
    env, key = jaxmarl.make("MPE_simple_spread_v3"), jax.random.PRNGKey(0)
    _, state = jax.vmap(env.reset)(jax.random.split(key, rows))
    keys = jax.random.split(key, len(env.agents))
    actions = {
        x: jax.random.randint(k, (rows,), 0, 5) for x, k in zip(env.agents, keys, strict=True)
    }

    @jax.jit
    def advance(key, state, actions):
        key, own = jax.random.split(key)
        seen, state, *rest = jax.vmap(env.step)(jax.random.split(own, rows), state, actions)
        return key, state, (seen, rest)

    def step():
        nonlocal key, state
        key, state, results = advance(key, state, actions)
        jax.block_until_ready(results)

    for _ in range(3):
        step()
    return step


if __name__ == "__main__":
    for line in sys.stdin:
        rows, seconds = line.split()
        step, count = stepper(int(rows)), 0
        start = time.perf_counter()
        while (elapsed := time.perf_counter() - start) < float(seconds):
            step()
            count += 1
        print("seconds", elapsed / count, flush=True)
