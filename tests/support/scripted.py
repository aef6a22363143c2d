"""One row that does as it is told, on each back end, for the tables of specs/rules.md.

It has four agents: two in `red`, which respawns, and two in `blue`. With `absent`, the second of
each group has yet to join. Endings and flags are written in the tables' letters.
"""

from functools import cache, partial, reduce
from operator import or_
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torchrl.data import Categorical, Unbounded

from marl_envs import Group, KernelEnv, MultiAgentEnv
from marl_envs.core import rules

LIMIT = 3
NAMES = ("red", "blue")
SCRIPT = {name: np.zeros(5, bool) for name in ("ends", "cuts", "asks")}  # the agents, then the root


class Shown(NamedTuple):
    root: str
    agents: str
    alive: str
    rewards: list
    spawns: str
    steps: int
    resets: bool


def letter(terminated, truncated):
    return ".XCB"[bool(terminated) + 2 * bool(truncated)]


def letters(flags):
    return "".join("FT"[bool(flag)] for flag in flags)


def script(root, agents, spawn):
    return {
        "ends": [x in "XB" for x in agents + root],
        "cuts": [x in "CB" for x in agents + root],
        "asks": [x == "T" for x in spawn + "F"],
    }


class ByFunctions:
    """The functions of `rules` alone, on flags that `flag` makes."""

    def __init__(self, flag, ends_when, absent=False, pays_dead=False):
        self.pays_dead = flag(pays_dead)
        self.flag, self.ends_when, self.steps = flag, ends_when, 0
        self.alive = [flag(not (absent and at % 2)) for at in range(4)]
        self.ends, self.cuts, self.due = ([flag(False)] * 5 for _ in range(3))

    def step(self, root=".", agents="....", spawn="FFFF", step_mask=True, autoreset=False):
        flag, ends, cuts, alive = self.flag, self.ends, self.cuts, self.alive
        moves = rules.takes_step(flag(step_mask), rules.is_done(ends[4], cuts[4]))
        done = map(rules.is_done, ends, cuts)
        paid = (rules.is_paid(*own, self.pays_dead) for own in zip(alive, done, strict=False))
        rewards = [int(rules.earns(x, moves)) for x in paid]
        if moves:
            self._advance(*(list(map(flag, x)) for x in script(root, agents, spawn).values()))
        over = rules.is_done(ends[4], cuts[4])
        shown = [
            [rules.end_flag(own[at], alive[at], own[4]) for own in (ends, cuts)] for at in range(4)
        ]
        return Shown(
            letter(ends[4], cuts[4]),
            "".join(letter(*own) for own in shown),
            letters(rules.lives_on(alive[at], rules.is_done(*shown[at])) for at in range(4)),
            rewards,
            letters(rules.spawns(due, over) for due in self.due[:4]),
            self.steps,
            autoreset and bool(rules.autoresets(flag(step_mask), over)),
        )

    def _advance(self, told_ends, told_cuts, asks):
        flag, ends, cuts, alive, due = self.flag, self.ends, self.cuts, self.alive, self.due
        self.steps += 1
        done = []
        for at in range(4):
            ends[at] = rules.end_flag(ends[at], alive[at], told_ends[at])
            cuts[at] = rules.end_flag(cuts[at], alive[at], told_cuts[at])
            done.append(rules.is_done(ends[at], cuts[at]))
            alive[at] = rules.lives_on(alive[at], done[at])
            due[at] = rules.spawning(due[at], asks[at], alive[at], done[at], flag(at < 2))
        ends[4], cuts[4] = told_ends[4], told_cuts[4] | flag(rules.out_of_time(self.steps, LIMIT))
        if self.ends_when is not None:
            deciders = range(2 if self.ends_when == "red" else 4)
            there = (rules.keeps_episode_open(alive[at], due[at], done[at]) for at in deciders)
            ended = reduce(or_, done) if self.ends_when == "any" else flag(not reduce(or_, there))
            cut = reduce(or_, (rules.implied_truncated(done[at], ends[at]) for at in deciders))
            derived = rules.derived_ending(ended, cut)
            ends[4], cuts[4] = ends[4] | derived[0], cuts[4] | derived[1]


def settings(ends_when, pays_dead):
    both = {"joins_late": True, "rewards_after_death": pays_dead}
    groups = {
        name: Group(2, Unbounded(1), Categorical(2), respawn=name == "red", **both)
        for name in NAMES
    }
    options = {"absent": False}
    return {"groups": groups, "max_steps": LIMIT, "ends_when": ends_when, "options": options}


class TensorScript(MultiAgentEnv):
    def __init__(self, ends_when, pays_dead):
        super().__init__(batch_size=1, state=Unbounded(1), **settings(ends_when, pays_dead))
        self.variables = {name: torch.tensor(x)[None] for name, x in SCRIPT.items()}
        self.count = torch.zeros(1, 1)

    def on_reset(self, mask):
        self.count[mask] = 0
        alive = ~(self.options["absent"][:, None] & torch.tensor([False, True]))
        return {name: {"alive": alive} for name in NAMES}

    def on_spawn(self, group, mask):
        pass

    def on_step(self, actions):
        self.count += 1
        ends, cuts, asks = self.variables.values()
        own = {"terminated": ends, "truncated": cuts, "spawn": asks}
        groups = {
            name: {"reward": 1.0, **{key: x[:, at : at + 2] for key, x in own.items()}}
            for name, at in zip(NAMES, (0, 2), strict=True)
        }
        return {**groups, "terminated": ends[:, 4], "truncated": cuts[:, 4]}

    def observe(self):
        return {**{name: torch.zeros(1, 2, 1) for name in NAMES}, "state": self.count}


class KernelScript(KernelEnv):
    def __init__(self, ends_when, pays_dead, debug):
        flags = ["terminated", "truncated"]
        super().__init__(
            batch_size=1,
            variables={**SCRIPT, "count": 0},
            flags=flags + [(name, flag) for name in NAMES for flag in (*flags, "spawn")],
            state=Unbounded(1),
            debug=debug,
            **settings(ends_when, pays_dead),
        )

    @staticmethod
    def on_reset(row):
        row.red.alive[1] = row.blue.alive[1] = not row.options.absent

    @staticmethod
    def on_spawn(row):
        pass

    @staticmethod
    def on_step(row):
        row.count += 1
        for i in range(2):
            row.red.reward[i] = row.blue.reward[i] = 1
            row.red.terminated[i], row.blue.terminated[i] = row.ends[i], row.ends[i + 2]
            row.red.truncated[i], row.blue.truncated[i] = row.cuts[i], row.cuts[i + 2]
            row.red.spawn[i], row.blue.spawn[i] = row.asks[i], row.asks[i + 2]
        row.terminated, row.truncated = row.ends[4], row.cuts[4]

    @staticmethod
    def observe(row):
        row.state[0] = row.count


@cache
def made(kind, ends_when, pays_dead):
    """Each env is made once, since compiling takes seconds."""
    if kind == "tensors":
        return TensorScript(ends_when, pays_dead)
    if kind == "compiled":
        pytest.importorskip("numba")
    return KernelScript(ends_when, pays_dead, debug=kind == "debug")


class ByEnv:
    def __init__(self, kind, ends_when, absent=False, pays_dead=False):
        self.env = made(kind, ends_when, pays_dead)
        self.env.reset(options={"absent": absent})

    def step(self, root=".", agents="....", spawn="FFFF", step_mask=True, autoreset=False):
        env = self.env
        for name, flags in script(root, agents, spawn).items():
            env.variables[name][0] = torch.tensor(flags)
        data = env.full_action_spec.zero().set("_step", torch.tensor([step_mask]))
        if autoreset:
            data, following = env.step_and_maybe_reset(data)
        else:
            following = env.step(data)["next"]
        after = data["next"]

        def of_agents(key, source=after):
            return torch.cat([source[name, key].flatten() for name in NAMES])

        resets = bool(following["state"] < after["state"])
        ended = of_agents("terminated"), of_agents("truncated")
        assert torch.equal(of_agents("done"), ended[0] | ended[1])
        assert after["done"] == after["terminated"] | after["truncated"]
        if autoreset and not resets:
            alive = of_agents("alive") | of_agents("spawning")
            assert torch.equal(of_agents("alive", following), alive)
        return Shown(
            letter(after["terminated"], after["truncated"]),
            "".join(map(letter, *ended)),
            letters(of_agents("alive")),
            of_agents("reward").int().tolist(),
            letters(of_agents("spawning")),
            int(after["state"]),
            resets,
        )


FLAG_TYPES = {"bools": bool, "numpy": np.array, "torch": torch.tensor}
BACK_ENDS = {
    **{name: partial(ByFunctions, flag) for name, flag in FLAG_TYPES.items()},
    **{kind: partial(ByEnv, kind) for kind in ("tensors", "compiled", "debug")},
}
