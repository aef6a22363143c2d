"""JaxMARL's worlds, in a process of its own, with all the threads that it wants."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import cache

from benchmarks.timing import seconds_a_call

SCAN_STEPS = 100


@contextmanager
def jaxmarl(platform):
    """Gives a function of `(way, rows, seconds)`, which times JaxMARL's step on `platform`.

    A way is one of stepping `simple_spread`, or the id of a world to play at random. With
    "scan:" before the id, the draws and the steps are in one compiled loop.
    """
    command = [sys.executable, "-m", "benchmarks.jaxmarl_peer"]
    settings = {"JAX_PLATFORMS": platform, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env={**os.environ, **settings}, **pipes) as peer:
        answers = (line.split()[1] for line in peer.stdout if line.startswith("answer"))
        if next(answers, None) is None:
            hint = "`make bench` installs JaxMARL."
            if platform == "cuda":
                hint = 'Add JAX for CUDA: pip install -c constraints.txt torch "jax[cuda13]"'
            raise SystemExit(f"JaxMARL did not start on {platform}. {hint}")

        def measure(way, rows, seconds):
            print(way, rows, seconds, file=peer.stdin, flush=True)
            return float(next(answers))

        yield measure


def seconds_a_turn(draw, step, seconds):
    """The mean time of `step`. The policy, `draw`, runs before each and is left out."""
    spent, count = 0.0, 0
    while spent < seconds:
        draw()
        start = time.perf_counter()
        step()
        spent, count = spent + time.perf_counter() - start, count + 1
    return spent / count


@cache
def _stepper(way, rows):
    """A function that takes some steps and waits for them, and how many it takes.

    The ways: "step" waits for each jitted step, "queue" only for the last of many, and "scan"
    has them all in one compiled loop.
    """
    import jax
    import jaxmarl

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

    @jax.jit
    def scan(carry, actions):
        # The results are carried, so each step writes them and none is stored.
        def body(carry, _):
            return advance(*carry[:2], actions), None

        return jax.lax.scan(body, carry, length=SCAN_STEPS)[0]

    carry, steps = advance(key, state, actions), 1 if way == "step" else SCAN_STEPS

    def run():
        nonlocal carry
        if way == "scan":
            carry = scan(carry, actions)
        else:
            for _ in range(steps):
                carry = advance(*carry[:2], actions)
        jax.block_until_ready(carry[2])

    for _ in range(3):
        run()
    return run, steps


def _game(id, rows):
    """Jitted functions that draw legal actions and take a step; and the first keys and state."""
    import jax
    import jax.numpy as jnp
    import jaxmarl
    from jaxmarl.environments.smax import map_name_to_scenario

    family, name = id.split("/")
    if family == "smax":
        env = jaxmarl.make("HeuristicEnemySMAX", scenario=map_name_to_scenario(name))
        legal = env.get_avail_actions
    elif id == "hanabi/full":
        env = jaxmarl.make("hanabi")
        legal = env.get_legal_moves
    else:
        env = jaxmarl.make("overcooked_v2", layout=name)
        legal = lambda state: dict.fromkeys(env.agents, jnp.ones(env.num_actions))  # noqa: E731

    @jax.jit
    @jax.vmap
    def choose(key, state):
        key, own, *keys = jax.random.split(key, 2 + len(env.agents))
        masks = zip(legal(state).items(), keys, strict=True)
        return key, own, {x: jax.random.categorical(k, jnp.log(mask)) for (x, mask), k in masks}

    keys = jax.random.split(jax.random.PRNGKey(0), rows)
    return choose, jax.jit(jax.vmap(env.step)), keys, jax.jit(jax.vmap(env.reset))(keys)[1]


@cache
def _scanner(id, rows):
    """A function that plays `SCAN_STEPS` random steps in one compiled loop, and waits for them."""
    import jax

    choose, advance, keys, state = _game(id, rows)

    def play(keys, state):
        keys, step_keys, actions = choose(keys, state)
        seen, state, *rest = advance(step_keys, state, actions)
        return keys, state, (seen, rest)

    @jax.jit
    def scan(carry):
        return jax.lax.scan(lambda x, _: (play(*x[:2]), None), carry, length=SCAN_STEPS)[0]

    carry = play(keys, state)

    def run():
        nonlocal carry
        carry = jax.block_until_ready(scan(carry))

    run()
    return run


@cache
def _player(id, rows):
    """Two functions: one draws legal actions, and the other takes a jitted step with them.

    Action masks are worked out by the first, although our step includes them.
    """
    import jax

    (choose, advance, keys, state), step_keys, actions = _game(id, rows), None, None

    def draw():
        nonlocal keys, step_keys, actions
        keys, step_keys, actions = jax.block_until_ready(choose(keys, state))

    def step():
        nonlocal state
        state = jax.block_until_ready(advance(step_keys, state, actions))[1]

    for _ in range(30):
        draw()
        step()
    return draw, step


def _seconds_a_step(way, rows, seconds):
    if way.startswith("scan:"):
        return seconds_a_call(_scanner(way.removeprefix("scan:"), rows), seconds) / SCAN_STEPS
    if "/" in way:
        return seconds_a_turn(*_player(way, rows), seconds)
    run, steps = _stepper(way, rows)
    return seconds_a_call(run, seconds) / steps


def _serve():
    import jax
    import jaxmarl  # noqa: F401

    print("answer", jax.default_backend(), flush=True)
    for line in sys.stdin:
        way, rows, seconds = line.split()
        print("answer", _seconds_a_step(way, int(rows), float(seconds)), flush=True)


if __name__ == "__main__":
    _serve()
