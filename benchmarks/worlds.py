"""The compiled worlds, through the public API, with validation on and resets happening."""

import os
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from itertools import cycle

import torch
import torchrl.envs
from torchrl.envs import VmasEnv

import marl_envs
from benchmarks.jaxmarl_peer import jaxmarl
from benchmarks.timing import Result, duration, in_turns, medians, seconds_a_call, stepper
from marl_envs.worlds import catalogue

SPREAD, CYCLES = "mpe/simple_spread", 25


def out_of_phase(env):
    """Spreads the episodes evenly, so that 4% of the rows end on each step. Returns the input."""
    places = torch.arange(env.batch_size.numel(), device=env.device).view(*env.batch_size, 1)
    data = env.reset()
    for phase in range(CYCLES - 1):
        data = env.step_mdp(env.rand_step(data))
        data = env.reset(data.set("_reset", places % CYCLES == phase))
    return data


def staggered(rows, device=None):
    out_of_phase(env := marl_envs.make(SPREAD, rows, seed=0, device=device))
    return env


def spread(rows):
    env = staggered(rows)
    return stepper(env, data=env.current_input())


def bare_kernel(rows):
    """Only the compiled call of that step, into fixed destinations."""
    env = staggered(rows)
    return env._lives.bare_step(dict(env.full_action_spec.rand().items(True, True)))


def on_threads(threads, step, seconds):
    """The seconds a step, with that many threads."""
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        return seconds_a_call(step, seconds)
    finally:
        torch.set_num_threads(before)


def on_one_thread(*steps, rounds=7, seconds=0.5):
    return medians(*(partial(on_threads, 1, step, seconds) for step in steps), rounds=rounds)


def versus_vmas():
    peer = VmasEnv("simple_spread", num_envs=4_096, continuous_actions=False, seed=0)
    ours, theirs = in_turns(spread(4_096), stepper(peer), rounds=7, seconds=0.4)
    figures = f"ours {duration(ours)}, VmasEnv with no resets {duration(theirs)}"
    yield Result(f"{SPREAD}, 4,096 rows", figures, theirs / ours, 12)


def versus_jaxmarl(rounds=7, seconds=0.3):
    with jaxmarl("cpu") as peer:
        for rows, target in (64, 5), (4_096, 18):
            ours, theirs = medians(
                partial(on_threads, 1, spread(rows), seconds),
                partial(peer, "step", rows, seconds),
                rounds=rounds,
            )
            figures = f"ours on one thread {duration(ours)}, JaxMARL {duration(theirs)}"
            yield Result(f"{SPREAD}, {rows:,} rows", figures, theirs / ours, target)


def versus_bare_kernel(**timing):
    for rows, target in (64, None), (4_096, 0.75), (65_536, 0.75):
        whole, bare = on_one_thread(spread(rows), bare_kernel(rows), **timing)
        work = f"{SPREAD}, {rows:,} rows, one thread: share of the bare kernel's speed"
        yield Result(work, f"{duration(whole)}, bare {duration(bare)}", bare / whole, target)


def under_transforms(**timing):
    def steps(rows, wrapper, library):
        reward = ("agent", "reward")
        total = library.RewardSum(in_keys=[reward], out_keys=[("agent", "episode_reward")])
        env = wrapper(marl_envs.make(SPREAD, rows, seed=0), total)
        return stepper(env, data=out_of_phase(env))

    for rows in 1_024, 16_384:
        ours, mixed, theirs, bare = on_one_thread(
            steps(rows, marl_envs.TransformedEnv, marl_envs.transforms),
            steps(rows, marl_envs.TransformedEnv, torchrl.envs),
            steps(rows, torchrl.envs.TransformedEnv, torchrl.envs),
            spread(rows),
            **timing,
        )
        peer = f"TorchRL's in its own wrapper {duration(theirs)}"
        work = f"{SPREAD}, {rows:,} rows, one thread, under "
        figures = f"{duration(ours)}; {peer}; with none {duration(bare)}"
        yield Result(f"{work}our RewardSum", figures, theirs / ours, None)
        work += "TorchRL's RewardSum in our wrapper"
        yield Result(work, f"{duration(mixed)}; {peer}", theirs / mixed, None)


def two_threads(rows=65_536, rounds=9, seconds=0.5):
    step = spread(rows)
    one, two = medians(*(partial(on_threads, n, step, seconds) for n in (1, 2)), rounds=rounds)
    work = f"{SPREAD}, {rows:,} rows: two threads over one"
    yield Result(work, f"{duration(two)}, {duration(one)}", one / two, 1.6)


def skirmish(agents, rows):
    """A step function with changing random actions, well into the episodes."""
    env = marl_envs.make("arena/skirmish", rows, seed=0, n_agents=agents)
    draws = cycle([list(env.full_action_spec.rand().items(True, True)) for _ in range(61)])
    data = env.reset()

    def step():
        nonlocal data
        for key, action in next(draws):
            data.set(key, action)
        _, data = env.step_and_maybe_reset(data)
        return data

    for _ in range(100):
        step()
    return step


def skirmish_speed(slots=8_192, sizes=(4, 32, 512)):
    steps = [skirmish(n, slots // n) for n in sizes]
    times = on_one_thread(*steps)
    for n, step, own in zip(sizes, steps, times, strict=True):
        # Only living agents count, over the length of an episode.
        inputs = (step() for _ in range(200))
        alive = statistics.mean(
            int(x["red", "alive"].sum() + x["blue", "alive"].sum()) for x in inputs
        )
        work = (
            f"arena/skirmish, {slots // n:,} rows x {n} agents, one thread: M agent-steps a second"
        )
        yield Result(work, f"{duration(own)}, {alive / slots:.0%} alive", alive / own / 1e6, 3)
    work = f"arena/skirmish, time per agent, {sizes[-1]} agents over {sizes[0]}"
    figures = f"{duration(times[-1])}, {duration(times[0])}"
    yield Result(work, figures, times[-1] / times[0], 1, at_most=True)


_PEAK = """
import ctypes, re, sys, marl_envs
from benchmarks.timing import stepper
def peak_after(rows):
    step = stepper(marl_envs.make(sys.argv[1], rows))
    for _ in range(60):
        step()
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
peak_after(1)
ctypes.CDLL(None).malloc_trim(0)  # What starting up has freed would hide some of the rows.
open("/proc/self/clear_refs", "w").write("5")  # The peak starts again from what is in use.
before = peak_after(1)
print(peak_after(int(sys.argv[2])) - before)
"""


def scaling():
    cases = {
        SPREAD: (4_096, spread),
        "arena/skirmish": (512, lambda n: skirmish(16, n)),
    }
    for id, (rows, step) in cases.items():
        sizes = rows, 10 * rows
        small, large = in_turns(*map(step, sizes), rounds=5, seconds=0.5)
        work = f"{id}, {sizes[1]:,} rows over {rows:,}"
        figures = f"{duration(large)}, {duration(small)}"
        yield Result(f"{work}: time a step", figures, large / small, 12, at_most=True)
        commands = ([sys.executable, "-c", _PEAK, id, str(n)] for n in sizes)
        small, large = (int(subprocess.check_output(command)) / 1024 for command in commands)
        figures = f"{large:.0f} MiB, {small:.0f} MiB"
        yield Result(f"{work}: peak memory", figures, large / small, 11, at_most=True)


_COMPILE = """
import sys, time, numba, marl_envs
marl_envs.KernelEnv  # Importing torch is no part of compiling.
start = time.perf_counter()
env = marl_envs.make(sys.argv[1], 2)
env.step_and_maybe_reset(env.rand_action(env.reset()))
print(time.perf_counter() - start)
"""


def cold_compile(ids=None):
    for id in ids or [id for id in catalogue.examples() if id != "mpe/simple_spread_tensor"]:
        with tempfile.TemporaryDirectory() as cache:
            command, settings = [sys.executable, "-c", _COMPILE, id], {"NUMBA_CACHE_DIR": cache}
            cold, cached = (
                float(subprocess.check_output(command, env={**os.environ, **settings}))
                for _ in range(2)
            )
        work = f"{id}: seconds from `make` to the first step, with no cache"
        yield Result(work, f"{cold:.1f} s; with the cache {cached:.1f} s", cold, 15, at_most=True)
