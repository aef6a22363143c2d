"""Envs for the exports' tests, and the transitions that they give natively."""

from collections import defaultdict

import numpy as np
import torch
from torchrl.data import Bounded, Categorical, MultiCategorical, Unbounded

from marl_envs import Group, MultiAgentEnv

AGENTS, CHOICES, SEED = 3, 5, 11
LENGTHS = [3, 7, 4, 6]  # under the time limit of 5, two rows terminate and two are cut

LIVES = {
    "together": {},
    "deaths": {"lifetimes": [2, 9, 4]},
    "mixed": {"lifetimes": [2, 9, 5], "cut": [False, False, True]},
    "respawns": {"lifetimes": [2, 9, 3], "respawn": True},
    "late": {"lifetimes": [9, 1, 2], "joins_at": 2},
}


class Arena(MultiAgentEnv):
    """Agents observe who they are, their age, a random start and their last action."""

    def __init__(
        self,
        lengths=LENGTHS,
        lifetimes=(9,) * AGENTS,
        cut=False,
        respawn=False,
        joins_at=0,
        masks=False,
        turns=False,
        seed=SEED,
    ):
        self.__dict__["settings"] = joins_at, masks, turns
        lives = {"respawn": respawn, "joins_late": bool(joins_at)}
        n, lengths = len(lifetimes), torch.as_tensor(lengths)
        group = Group(
            n, Unbounded(4), Categorical(CHOICES), action_mask=masks, takes_turns=turns, **lives
        )
        options = {"bonus": 0.0}
        super().__init__(
            {"red": group},
            lengths.shape,
            state=Unbounded(2),
            max_steps=5,
            options=options,
            seed=seed,
        )
        self.lengths, self.lifetimes, self.cut = lengths, torch.tensor(lifetimes), torch.tensor(cut)
        self.who = 10.0 * lengths[..., None] + torch.arange(n)
        self.age, self.start, self.last = (torch.zeros_like(self.who) for _ in range(3))
        self.latecomer = torch.arange(n).expand_as(self.who) == (n - 1 if joins_at else -1)

    def on_reset(self, mask):
        self.on_spawn("red", mask[..., None].expand_as(self.who))
        return {"red": {"alive": ~self.latecomer}}

    def on_spawn(self, group, mask):
        self.start = torch.where(mask, self.random.uniform(shape=mask.shape[-1]), self.start)
        self.age, self.last = self.age * ~mask, self.last * ~mask

    def on_step(self, actions):
        alive = self.alive["red"]
        self.age, self.last = self.age + alive, torch.where(alive, actions["red"], self.last)
        ends = self.age >= self.lifetimes
        reward = self.who + self.last / 8 + self.options["bonus"][..., None]
        red = {"reward": reward, "terminated": ends & ~self.cut, "truncated": ends & self.cut}
        if joins_at := self.settings[0]:
            red["spawn"] = self.latecomer & (self.steps == joins_at)[..., None]
        return {"red": red, "terminated": self.steps >= self.lengths}

    def observe(self):
        _, masks, turns = self.settings
        red = {"observation": torch.stack([self.who, self.age, self.start, self.last], -1)}
        if masks:
            red["action_mask"] = legal(self.age)
        if turns:
            n = self.who.shape[-1]
            red["acting"] = self.steps[..., None] % n == torch.arange(n)
        return {"red": red, "state": torch.stack([self.lengths, self.steps], -1).float()}

    def render(self, row=0):
        return np.full((2, 3, 3), self.lengths.flatten()[row].item(), np.uint8)

    def double(self, number):
        return 2 * number


class Nested(MultiAgentEnv):
    """Two agents with dicts for observations and actions, who observe what they last did."""

    def __init__(self, batch_size=(), action=None):
        if action is None:
            action = {"say": MultiCategorical([2, 3]), "push": Bounded(-1, 1, (2,))}
        seen = {"own": {"said": Unbounded(2), "pushed": Unbounded(2)}, "step": Categorical(4)}
        masked = ["say"] if isinstance(action, dict) else False
        group = Group(2, seen, action, action_mask=masked, info={"level": Unbounded(1)})
        super().__init__({"red": group}, batch_size, max_steps=3)
        self.said, self.pushed = torch.zeros(2, *self.batch_size, 2, 2)
        self.masked = masked

    def on_reset(self, mask):
        self.said, self.pushed = (x * ~mask[..., None, None] for x in (self.said, self.pushed))

    def on_step(self, actions):
        if self.masked:
            self.said, self.pushed = actions["red"]["say"].float(), actions["red"]["push"]
        return {"red": {"reward": self.pushed.sum(-1)}}

    def observe(self):
        steps = self.steps[..., None].expand(*self.batch_size, 2)
        seen = {"own": {"said": self.said, "pushed": self.pushed}, "step": steps}
        red = {"observation": seen, "info": {"level": steps + 0.5}}
        if self.masked:
            say = torch.tensor([False, True, False, False, True]).expand(*steps.shape, 5)
            red["action_mask"] = {"say": say}
        return {"red": red}


def legal(age):
    return (torch.as_tensor(age)[..., None] + torch.arange(CHOICES)) % 2 == 0


def choose(observations):
    """A policy that follows from an `Arena`'s observations alone."""
    values = np.asarray(observations)
    return (values[..., 0] + 2 * values[..., 1] + 100 * values[..., 2]).astype(np.int64) % CHOICES


def transition(observation, action, reward, following, terminated, truncated):
    """In plain values, for comparing."""
    seen, then = (np.asarray(x, np.float32).tolist() for x in (observation, following))
    return seen, np.asarray(action).item(), float(reward), then, bool(terminated), bool(truncated)


def native(env, steps, actions=None, late=False):
    """An `Arena`'s transitions that count, by flat row of agents.

    `actions` is `(steps, rows)`, and by default `choose` acts. With `late`, agents that respawn at
    once do so after the next step, as under a plain `step`.
    """
    data, found = env.reset(), defaultdict(list)
    for step in range(steps):
        seen = data["red", "observation"]
        chosen = choose(seen) if actions is None else np.asarray(actions[step])
        data["red", "action"] = torch.as_tensor(chosen).long().reshape(seen.shape[:-1])
        if late:
            data = env.step(data)
            following = env.reset({"_reset": data["next", "done"]})
        else:
            data, following = env.step_and_maybe_reset(data)
        before, after = data["red"].reshape(-1), data["next", "red"].reshape(-1)
        columns = before["observation"], before["action"], after["reward"], after["observation"]
        for row in before["alive"].flatten().nonzero().flatten().tolist():
            flags = after["terminated"][row], after["truncated"][row]
            found[row].append(transition(*(x[row] for x in columns), *flags))
        data = following
    return dict(found)


def assert_starts_of(found, expected, episodes=3):
    """Each row's transitions are the first of those expected, and span some episodes."""
    assert found.keys() == expected.keys()
    for row, own in found.items():
        assert own == expected[row][: len(own)], row
        assert sum(x[-2] or x[-1] for x in own) >= episodes, row


def played(env, steps, group=()):
    """As `native`, for an exported `Arena` that has been imported again."""
    data, found = env.reset(), defaultdict(list)
    for _ in range(steps):
        data[(*group, "action")] = torch.as_tensor(choose(data[(*group, "observation")]))
        data, following = env.step_and_maybe_reset(data)
        before, after = (x[group] if group else x for x in (data, data["next"]))
        before, after = before.reshape(-1), after.reshape(-1)
        there = before["alive"] if group else after["info", "absent"] == 0
        for row in there.flatten().nonzero().flatten().tolist():
            values = before["observation"], before["action"], after["reward"], after["observation"]
            flags = after["terminated"][row], after["truncated"][row]
            found[row].append(transition(*(x[row] for x in values), *flags))
        data = following
    return dict(found)


def place_of(name):
    """An agent's place in its group, from the name of one of its lives."""
    return int(name.split(":")[0].rsplit("_", 1)[1])
