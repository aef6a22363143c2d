"""The adapters against their simulators' own batches, with the same random actions.

A step counts if it is a real transition: the filler steps of next-step autoreset don't.
"""

import itertools
import multiprocessing
from functools import partial

import numpy as np
import torch

from benchmarks.timing import Result, in_turns
from marl_envs import from_envpool, from_gymnasium, from_pettingzoo, make

ROUND = 20  # steps in one timed call


def random_actions(choices, *shape):
    return np.random.default_rng(0).integers(choices, size=(1009, *shape))


def ours(env, key, actions):
    """Constant actions would end CartPole's episodes twice as often, so they are cycled."""
    data = env.reset()
    shape = env.full_action_spec[key].shape
    stream = itertools.cycle(torch.from_numpy(actions).view(-1, *shape).unbind(0))

    def steps():
        nonlocal data
        for action in itertools.islice(stream, ROUND):
            data.set(key, action)
            _, data = env.step_and_maybe_reset(data)

    return steps


class NextStep:
    """Steps a vector env that spends the step after an ending on the reset."""

    def __init__(self, env, actions):
        self.env, self.stream = env, itertools.cycle(actions)
        env.reset()

    def __call__(self):
        for action in itertools.islice(self.stream, ROUND):
            self.env.step(action)

    def real_share(self):
        """Counted apart from the timing, to which it would add."""
        results = (self.env.step(action) for action in itertools.islice(self.stream, 500))
        return 1 - np.mean([terminated | truncated for _, _, terminated, truncated, _ in results])


def compare(work, env, key, actions, peer, name, target, **timing):
    rows = env.batch_size.numel()
    seconds = in_turns(ours(env, key, actions), peer, **timing)
    env.close()
    mine, theirs = (rows * ROUND / x for x in seconds)
    share = peer.real_share()
    figures = f"ours {mine:,.0f} steps/s, {name} {theirs * share:,.0f}"
    if share < 0.999:
        figures += f" ({theirs:,.0f} with its filler steps)"
    return Result(work, figures, mine / (theirs * share), target)


def gymnasium_speed(**timing):
    import gymnasium

    factory, actions = partial(gymnasium.make, "CartPole-v1"), random_actions(2, 64)
    for workers, target in (0, 1.0), (2, 1.4):
        env = from_gymnasium(factory, num_envs=64, num_workers=workers, seed=0)
        peer = NextStep(gymnasium.vector.SyncVectorEnv([factory] * 64), actions)
        work = f"Gymnasium CartPole x64, {workers} workers"
        yield compare(work, env, "action", actions, peer, "SyncVectorEnv", target, **timing)


def envpool_speed(**timing):
    import envpool

    for name, rows, choices, target in ("CartPole-v1", 64, 2, 0.7), ("Pong-v5", 8, 6, 0.9):
        pool = partial(envpool.make, name, env_type="gymnasium", num_envs=rows, seed=0)
        actions = random_actions(choices, rows)
        env, peer = from_envpool(pool()), NextStep(pool(), actions)
        work = f"EnvPool {name} x{rows}"
        yield compare(work, env, "action", actions, peer, "bare", target, **timing)


def spread():
    from mpe2 import simple_spread_v4

    return simple_spread_v4.parallel_env()


def bare_loop(connection, actions):
    envs, stream = [spread() for _ in actions[0]], itertools.cycle(actions.tolist())
    for env in envs:
        env.reset()
    while connection.recv():
        for rows in itertools.islice(stream, ROUND):
            for env, own in zip(envs, rows, strict=True):
                env.step(dict(zip(env.agents, own, strict=True)))
                if not env.agents:
                    env.reset()
        connection.send(None)


class BareLoops:
    """Two processes that each step half of the envs, and hand nothing back."""

    def __init__(self, actions):
        context, self.connections = multiprocessing.get_context("spawn"), []
        for half in np.split(actions, 2, axis=1):
            connection, theirs = context.Pipe()
            context.Process(target=bare_loop, args=(theirs, half), daemon=True).start()
            self.connections.append(connection)

    def __call__(self):
        self.tell(True)
        for connection in self.connections:
            connection.recv()

    def tell(self, go_on):
        for connection in self.connections:
            connection.send(go_on)

    def real_share(self):
        return 1.0


def pettingzoo_speed(**timing):
    actions = random_actions(5, 16, 3)
    peer = BareLoops(actions)
    for state, note in (True, ""), (False, ", return_state=False"):
        env = from_pettingzoo(spread, num_envs=16, num_workers=2, seed=0, return_state=state)
        work, key = f"mpe2 simple_spread x16, 2 workers{note}", ("agent", "action")
        yield compare(work, env, key, actions, peer, "two bare loops", 0.85, **timing)
    peer.tell(False)


class JaxmarlsOwn:
    """Its jitted `step`, which resets by itself, called once a step as ours is."""

    def __init__(self, env, rows, actions):
        import jax

        def step(key, state, chosen):
            key, use = jax.random.split(key)
            by_agent = dict(zip(env.agents, chosen.T, strict=True))
            seen, state, *results = jax.vmap(env.step)(jax.random.split(use, rows), state, by_agent)
            return key, state, (seen, results)

        self.key, self.step, self.wait = jax.random.PRNGKey(0), jax.jit(step), jax.block_until_ready
        self.state = jax.jit(jax.vmap(env.reset))(jax.random.split(self.key, rows))[1]
        self.stream = itertools.cycle([jax.device_put(x.astype(np.int32)) for x in actions])

    def __call__(self):
        for action in itertools.islice(self.stream, ROUND):
            self.key, self.state, results = self.step(self.key, self.state, action)
        self.wait(results)

    def real_share(self):
        return 1.0


def jaxmarl_speed(rows=1024, **timing):
    for name, options in (
        ("MPE_simple_spread_v3", {}),
        ("overcooked", {}),
        ("HeuristicEnemySMAX", {"scenario": "2s3z"}),
    ):
        env = make(f"jaxmarl/{name}", rows, seed=0, **options)
        actions = random_actions(5, rows, env.simulator.num_agents)
        peer, work = JaxmarlsOwn(env.simulator, rows, actions), f"JaxMARL {name} x{rows:,}"
        yield compare(work, env, env.action_key, actions, peer, "its own step", 0.8, **timing)
