"""The compiled worlds, through the public API, with validation on and resets happening.

To compare with JaxMARL, set JAXMARL_PYTHON to the Python of an environment that has it.
"""

import os
import statistics
import subprocess
import sys
import time
from contextlib import contextmanager
from itertools import cycle
from pathlib import Path

import torch
from tensordict.nn import TensorDictModule
from torchrl.envs import VmasEnv

import marl_envs
from benchmarks.timing import Result, duration, in_turns, stepper
from marl_envs.authoring.kernel.threads import Splitter

SPREAD, CYCLES = "mpe/simple_spread", 25
PATTERNS = {"all rows ending together": False, "4% of rows ending each step": True}


def spread(rows, staggered):
    """A step function. With `staggered`, the rows' episodes are evenly out of phase."""
    env = marl_envs.make(SPREAD, rows, seed=0)

    def stagger(env):
        for phase in range(CYCLES - 1):
            env.rand_step()
            env.reset({"_reset": torch.arange(rows) % CYCLES == phase})

    return stepper(env, stagger if staggered else None)


@contextmanager
def kernel_clock():
    """Adds up the time in compiled code, in the list that it gives."""
    run, spent = Splitter.run, [0.0]

    def timed(*args):
        start = time.perf_counter()
        run(*args)
        spent[0] += time.perf_counter() - start

    Splitter.run = timed
    try:
        yield spent
    finally:
        Splitter.run = run


def kernel_share(step, steps=500):
    with kernel_clock() as spent:
        start = time.perf_counter()
        for _ in range(steps):
            step()
        return spent[0] / (time.perf_counter() - start)


def versus_vmas():
    steps = [spread(4_096, staggered) for staggered in PATTERNS.values()]
    peer = VmasEnv("simple_spread", num_envs=4_096, continuous_actions=False, seed=0)
    *ours, theirs = in_turns(*steps, stepper(peer), rounds=7, seconds=0.4)
    for pattern, step, mine in zip(PATTERNS, steps, ours, strict=True):
        figures = (
            f"ours {duration(mine)} ({kernel_share(step):.0%} of the bare kernels' speed), "
            f"VmasEnv with no resets {duration(theirs)}"
        )
        yield Result(f"{SPREAD}, 4,096 rows, {pattern}", figures, theirs / mine, 12)


def versus_jaxmarl(rounds=7, seconds=0.3):
    python = os.environ.get("JAXMARL_PYTHON")
    if not python:
        print("JaxMARL is left out: JAXMARL_PYTHON is not set.", file=sys.stderr)
        return
    command = [python, "-P", str(Path(__file__).with_name("jaxmarl_peer.py"))]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env={**os.environ, "JAX_PLATFORMS": "cpu"}, **pipes) as peer:
        answers = (float(line.split()[1]) for line in peer.stdout if line.startswith("seconds"))
        for rows, target in (4_096, 15), (64, 8):
            steps, turns = [spread(rows, staggered) for staggered in PATTERNS.values()], []
            for _ in range(rounds):
                print(rows, seconds, file=peer.stdin, flush=True)
                turns.append([next(answers), *in_turns(*steps, rounds=1, seconds=seconds)])
            theirs, *ours = map(statistics.median, zip(*turns, strict=True))
            for pattern, mine in zip(PATTERNS, ours, strict=True):
                figures = f"ours {duration(mine)}, JaxMARL {duration(theirs)}"
                yield Result(f"{SPREAD}, {rows:,} rows, {pattern}", figures, theirs / mine, target)


def rollout():
    layers = [torch.nn.Linear(18, 64), torch.nn.Tanh(), torch.nn.Linear(64, 64), torch.nn.Tanh()]
    network = torch.nn.Sequential(*layers, torch.nn.Linear(64, 5))
    module = TensorDictModule(
        lambda seen: network(seen).argmax(-1), [("agent", "observation")], [("agent", "action")]
    )
    env, shares, totals = marl_envs.make(SPREAD, 1_024, seed=0), [], []
    with kernel_clock() as spent, torch.no_grad():

        def policy(td):
            start = time.perf_counter()
            module(td)
            spent[0] += time.perf_counter() - start
            return td

        for _ in range(15):
            spent[0], start = 0.0, time.perf_counter()
            env.rollout(100, policy, break_when_any_done=False)
            totals.append(time.perf_counter() - start)
            shares.append(spent[0] / totals[-1])
    work = "rollout of 100 steps, 1,024 rows, an 18-64-64-5 MLP: share in the policy and kernels"
    yield Result(work, duration(statistics.median(totals)), statistics.median(shares), 0.7)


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
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    steps = [skirmish(n, slots // n) for n in sizes]
    times = in_turns(*steps, rounds=7, seconds=0.5)
    torch.set_num_threads(threads)
    for n, step, own in zip(sizes, steps, times, strict=True):
        # Only living agents count, over the length of an episode.
        inputs = (step() for _ in range(200))
        alive = statistics.mean(
            int(x["red", "alive"].sum() + x["blue", "alive"].sum()) for x in inputs
        )
        work = (
            f"arena/skirmish, {slots // n:,} rows x {n} agents, one thread: M agent-steps a second"
        )
        yield Result(work, f"{duration(own)}, {alive / slots:.0%} alive", alive / own / 1e6, 2)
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
        SPREAD: (4_096, lambda n: spread(n, True)),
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
        yield Result(f"{work}: peak memory", figures, large / small, 12, at_most=True)
