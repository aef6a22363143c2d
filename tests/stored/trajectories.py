"""Seeded runs of compiled envs, through every kind of call."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from marl_envs import make
from stored.kernels import Cards, Hunt, Teams
from stored.tape import act, autoreset_steps

ARCHIVE = "trajectories_v1.zip"
TOLERANCE = 2e-6
PLAIN, BOTH = ("debug",), ("compiled", "debug")


class Case(NamedTuple):
    build: Callable
    modes: tuple = ("compiled",)  # Compiling takes seconds, so some run only with `debug=True`.
    options: tuple = ()  # two sets of reset options
    respawn: tuple = ()  # the groups whose agents can be reset by hand
    steps: int = 19  # of the closing run, which nothing interrupts


def world(id, rows=3, **options):
    return partial(make, id, rows, seed=11, **options)


def mpe(name, **options):
    return world(f"mpe/simple_{name}", **{"max_cycles": 6, **options})


def skirmish(n_agents, rows, steps, **options):
    build = world("arena/skirmish", rows, n_agents=n_agents, **options)
    return Case(build, ("compiled",) if n_agents <= 16 else PLAIN, respawn=(("red",),), steps=steps)


STAGES = ({"curriculum_stage": 1}, {"curriculum_stage": 0})
NEAREST = {"num_agent_neighbors": 1, "num_landmark_neighbors": 5, "radius": 1.0}
MASKED = {"num_landmark_neighbors": 1, "radius": 0.9, "knn_mode": "masked"}
CROWD = {"num_good": 3, "num_adversaries": 2, "num_obstacles": 3}
TEAMS = {
    "options": ({"bonus": 2.0}, {"bonus": -1.0, "offset": [3.0, 4.0]}),
    "respawn": (("red", "scouts"), ("red", "guards"), ("blue",), ("red",)),
}
GOALS = ({"goal": 2}, {"goal": 8})

CASES = {
    "spread": Case(mpe("spread")),
    "spread, continuous": Case(mpe("spread", continuous_actions=True), PLAIN),
    "spread, benchmark": Case(mpe("spread", N=5, local_ratio=0.2, benchmark_data=True)),
    "spread, masked": Case(mpe("spread", N=4, **MASKED), PLAIN),
    "spread, curriculum": Case(mpe("spread", curriculum=True), options=STAGES),
    "spread, success": Case(mpe("spread", rows=16, N=1, terminate_on_success=True)),
    "tag": Case(mpe("tag")),
    "tag, benchmark": Case(mpe("tag", benchmark_data=True, **CROWD), PLAIN),
    "tag, nearest": Case(mpe("tag", continuous_actions=True, **NEAREST, **CROWD)),
    "tag, curriculum": Case(mpe("tag", curriculum=True), PLAIN, STAGES),
    "adversary": Case(mpe("adversary")),
    "adversary, nearest": Case(mpe("adversary", N=3, **NEAREST)),
    "adversary, benchmark": Case(mpe("adversary", N=4, benchmark_data=True), PLAIN),
    "push": Case(mpe("push")),
    "push, continuous": Case(mpe("push", continuous_actions=True, **MASKED), PLAIN),
    "reference": Case(mpe("reference")),
    "reference, continuous": Case(mpe("reference", continuous_actions=True, local_ratio=0.9)),
    "speaker_listener": Case(mpe("speaker_listener")),
    "speaker_listener, continuous": Case(
        mpe("speaker_listener", continuous_actions=True, benchmark_data=True), PLAIN
    ),
    "connect_four": Case(world("games/connect_four", 7, max_steps=20), steps=60),
    "skirmish, 4": skirmish(4, 9, 240, max_steps=80, respawns=1, respawn_delay=2, reinforce_at=3),
    "skirmish, 16": skirmish(16, 3, 120, max_steps=40, respawn_delay=2, reinforce_at=4),
    "skirmish, 32": skirmish(32, 2, 36, max_steps=12, respawns=1, respawn_delay=1, reinforce_at=2),
    "teams": Case(partial(Teams, 5, max_steps=9, seed=1), BOTH, **TEAMS),
    "teams, 2 by 3": Case(partial(Teams, (2, 3), seed=2), **TEAMS),
    "teams, no batch": Case(partial(Teams, (), max_steps=6, seed=2**40 + 3), **TEAMS),
    "cards, all": Case(partial(Cards, 3, max_steps=10, seed=4), BOTH, GOALS),
    "cards, any": Case(partial(Cards, 5, ends_when="any", seed=5), PLAIN, GOALS),
    "hunt, all": Case(partial(Hunt, 5, max_steps=9, seed=6), PLAIN, respawn=(("hunters",),)),
    "hunt, any": Case(partial(Hunt, 2, ends_when="any", seed=7), PLAIN, respawn=(("hunters",),)),
    "hunt, prey": Case(partial(Hunt, 4, ends_when="prey", seed=8), BOTH, respawn=(("hunters",),)),
}


def play(case, env, tape):
    def mask(name, shape, share):
        return tape.given(name, lambda: torch.rand(*shape, 1) < share)

    def reset(masks=None, **options):
        data = env.reset(masks, **options)
        tape.returned("reset", data)
        return data

    def step(data):
        transition = env.step(data)
        tape.returned("plain", transition["next"])
        return env.step_mdp(transition).exclude("_step")

    rows = env.batch_size
    data = autoreset_steps(env, tape, reset(), 3)
    for turn in range(3):
        # Rows restart at different times, so they reach their limits at different times too.
        data = autoreset_steps(env, tape, reset({"_reset": mask("rows", rows, 0.4)}), 4)
        if case.options and turn == 0:
            env.set_reset_options(case.options[0], mask("rows", rows, 0.6)[..., 0])
        if case.options and turn == 1:
            data = reset({"_reset": mask("rows", rows, 0.5)}, options=case.options[1])

        # Frozen rows.
        for _ in range(3):
            data = autoreset_steps(env, tape, data.set("_step", mask("rows", rows, 0.6)), 1)
            data = data.exclude("_step")

        # Plain steps. Only rows are reset, so agents that are due wait for their new lives.
        for _ in range(4):
            data = step(act(env, tape, data))
            if data["done"].any():
                data = reset({"_reset": data["done"]})
        # Rows that end now stay frozen for a while.
        for _ in range(3):
            data = step(act(env, tape, data).set("_step", ~data["done"] & mask("rows", rows, 0.8)))
        data = env.maybe_reset(data)
        tape.returned("maybe_reset", data)

        # Agents, living or not, beside whole rows.
        for group in case.respawn:
            masks = {(*group, "_reset"): mask(f"agents {group}", data[group].shape, 0.4)}
            if turn:
                masks["_reset"] = mask("rows", rows, 0.2)
            data = autoreset_steps(env, tape, reset(masks), 1)
    autoreset_steps(env, tape, reset(), case.steps)
    env.set_seed(99)
    autoreset_steps(env, tape, reset(), 3)
    tape.returned("variables", dict(env.variables))
