"""A team that is paid after its deaths, as tensors and as a kernel, and one row of it by hand.

`red` has three agents. With `blue`, there are also two that earn two objectives and nothing once
dead. Agent `i` of a group dies on step `i + 1` of an episode, except red's last. With `respawn`,
the red ones come back on step 4.
"""

import torch
from torchrl.data import Binary, Categorical, Unbounded

from marl_envs import Group, KernelEnv, MultiAgentEnv

BACK = 4


def settings(blue=False, respawn=False, objectives=1, turns=False, pays_dead=True, **more):
    red = Group(
        3,
        Unbounded(1),
        Categorical(3),
        info={"score": Unbounded(1)},
        respawn=respawn,
        takes_turns=turns,
        action_mask=True,
        rewards_after_death=pays_dead,
    )
    groups = {"red": red}
    if blue:
        groups["blue"] = Group(2, Unbounded(1), Categorical(3), reward=Unbounded(2))
    info = {"won": Binary(1, dtype=torch.bool), "score": Unbounded(1)}
    own = {"reward": Unbounded(objectives), "info": info, "options": {"length": 0}}
    return {"groups": groups, **own, **more}


class Team(MultiAgentEnv):
    def __init__(self, lengths=(3, 6, 7), **kwargs):
        super().__init__(batch_size=torch.tensor(lengths).shape, **settings(**kwargs))
        self.set_reset_options({"length": torch.tensor(lengths)})
        self.kind = {"blue": False, "respawn": False, "objectives": 1, "turns": False, **kwargs}

    def on_reset(self, mask):
        pass

    def on_spawn(self, group, mask):
        pass

    def on_step(self, actions):
        t, i = self.steps[..., None], torch.arange(3)
        result = {
            "red": {"reward": 10 * t + i, "terminated": (t == i + 1) & (i < 2)},
            "reward": 100 * t + torch.arange(self.kind["objectives"]),
            "terminated": self.steps == self.options["length"],
        }
        if self.kind["respawn"]:
            result["red"]["spawn"] = (t == BACK).expand(*self.batch_size, 3)
        if self.kind["blue"]:
            reward = torch.stack([t + i[:2], -t.expand(*self.batch_size, 2)], -1)
            result["blue"] = {"reward": reward, "terminated": t == i[:2] + 1}
        return result

    def observe(self):
        alive, t = self.alive["red"], self.steps[..., None]
        seen = t.expand_as(alive)
        legal = alive[..., None] & torch.tensor([False, True, True])
        red = {"observation": seen * alive, "info": {"score": -seen}, "action_mask": legal}
        if self.kind["turns"]:  # Nobody is to act after step 4.
            red["acting"] = (t % 3 == torch.arange(3)) & (t != 4)
        info = {"won": self.steps == self.options["length"], "score": t}
        return {"red": red, "info": info, **({"blue": seen[..., :2]} if self.kind["blue"] else {})}


class TeamKernel(KernelEnv):
    """`Team(blue=True, respawn=True, objectives=2)`."""

    def __init__(self, lengths=(3, 6, 7), debug=False):
        flags = ["terminated", ("red", "terminated"), ("red", "spawn"), ("blue", "terminated")]
        own = settings(blue=True, respawn=True, objectives=2)
        super().__init__(batch_size=len(lengths), flags=flags, debug=debug, **own)
        self.set_reset_options({"length": torch.tensor(lengths)})

    @staticmethod
    def on_reset(row):
        pass

    @staticmethod
    def on_spawn(row):
        pass

    @staticmethod
    def on_step(row):
        t = row.steps
        for i in range(3):
            row.red.reward[i] += 10 * t + i
            row.red.terminated[i], row.red.spawn[i] = t == i + 1 and i < 2, t == BACK
        for i in range(2):
            row.reward[i] += 100 * t + i
            row.blue.reward[i, 0], row.blue.reward[i, 1] = t + i, -t
            row.blue.terminated[i] = t == i + 1
        row.terminated = t == row.options.length

    @staticmethod
    def observe(row):
        row.blue.observation[:] = row.steps
        row.red.info.score[:] = -row.steps
        for i in range(3):
            row.red.observation[i] = row.steps * row.red.alive[i]
            row.red.action_mask[i, 1:] = row.red.alive[i]
        row.info.won[0], row.info.score[0] = row.steps == row.options.length, row.steps


def by_hand(t, length, objectives=1):
    """What is under "next" on step `t` of an episode."""
    return {
        ("red", "reward"): [[10 * t + i] for i in range(3)],
        ("blue", "reward"): [[t + i, -t] if t <= i + 1 else [0, 0] for i in range(2)],
        ("reward",): [100 * t + k for k in range(objectives)],
        ("info", "won"): [t == length],
        ("info", "score"): [t],
    }


def lives_by_hand(length, respawn):
    """For each red agent, each life's steps: from its first until the next life's or the end."""
    cut = BACK if respawn and length > BACK else length
    two = [range(1, cut + 1), range(cut + 1, length + 1)]
    return [[x for x in two if x]] * 2 + [[range(1, length + 1)]]


def returns_by_name(length, respawn):
    return {
        f"red_{agent}" + ":2" * life: sum(10 * t + agent for t in steps)
        for agent, lives in enumerate(lives_by_hand(length, respawn))
        for life, steps in enumerate(lives)
    }
