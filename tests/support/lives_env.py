"""A `MultiAgentEnv` with every kind of life, and a naive model of one of its rows."""

import torch
from torchrl.data import Categorical, Unbounded

from marl_envs import Group, MultiAgentEnv

# A group is `(n, kind)`. These kinds spawn: at once; when told; once, late.
KINDS = ("mortal", "instant", "told", "late")


def lifetime(row, agent, lives):
    return 1 + (row * 3 + agent * 2 + lives) % 4


def episode_length(row, episodes):
    return 3 + (row * 5 + episodes * 3) % 7


def is_told(row, agent, steps):
    return (row + agent + steps) % 3 == 0


class Lives(MultiAgentEnv):
    """Agents observe their age, and the episode's number plus their spawns in it."""

    def __init__(self, groups, batch_size=(), first_row=0):
        declared = {
            path: Group(
                n,
                Unbounded(2),
                Categorical(5),
                respawn=kind in ("instant", "told"),
                joins_late=kind == "late",
            )
            for path, (n, kind) in groups.items()
        }
        super().__init__(declared, batch_size)
        self.kinds = {path if len(path) > 1 else path[0]: own for path, own in groups.items()}
        self.row = (first_row + torch.arange(self.batch_size.numel())).view(*self.batch_size, 1)
        self.episodes = torch.zeros_like(self.row)
        self.age = {
            name: torch.zeros(*self.batch_size, n).long() for name, (n, _) in self.kinds.items()
        }
        self.lives = {name: age.clone() for name, age in self.age.items()}

    def on_reset(self, mask):
        self.episodes += mask[..., None]
        for name, age in self.age.items():
            age[mask] = 0
            self.lives[name] = torch.where(mask[..., None], self.episodes, self.lives[name])
        return {
            name: {"alive": (torch.arange(n) == 0).expand_as(self.age[name])}
            for name, (n, kind) in self.kinds.items()
            if kind == "late"
        }

    def on_spawn(self, group, mask):
        self.age[group][mask] = 0
        self.lives[group] += mask

    def on_step(self, actions):
        steps = self.steps[..., None]
        result = {"terminated": steps >= episode_length(self.row, self.episodes)}
        for name, (n, kind) in self.kinds.items():
            self.age[name] += self.alive[name]
            dies = self.age[name] >= lifetime(self.row, torch.arange(n), self.lives[name])
            result[name] = {"reward": (torch.arange(n) + 1.0).expand_as(dies), "terminated": dies}
            if kind in ("told", "late"):
                result[name]["spawn"] = is_told(self.row, torch.arange(n), steps)
        return result

    def observe(self):
        return {
            name: torch.stack([age, self.lives[name]], -1).float() for name, age in self.age.items()
        }


class Agent:
    def __init__(self, path, index, kind):
        self.path, self.index, self.kind, self.lives = path, index, kind, 0

    def begin(self, alive=True):
        self.alive, self.dead, self.due, self.new = alive, False, False, True
        self.lives += 1
        self.age = self.action = 0
        self.stack = [0, self.lives] * 2


class LivesRow:
    """What one row should show, in plain Python."""

    def __init__(self, groups, row, limit):
        self.row, self.limit, self.episodes = row, limit, 0
        self.agents = [Agent(path, i, kind) for path, (n, kind) in groups.items() for i in range(n)]

    def reset(self, chosen):
        if ((), 0) in chosen:
            self.steps, self.episodes = 0, self.episodes + 1
            for agent in self.agents:
                agent.lives = self.episodes - 1
                agent.begin(alive=agent.kind != "late" or agent.index == 0)
        else:
            for agent in self.agents:
                if (agent.path, agent.index) in chosen:
                    agent.begin()

    def step(self, actions):
        self.steps += 1
        rewards = []
        for agent, action in zip(self.agents, actions, strict=True):
            rewards.append((agent.index + 1) * agent.alive)
            agent.new = False
            if agent.alive:
                agent.age, agent.action = agent.age + 1, action
                agent.dead = agent.age >= lifetime(self.row, agent.index, agent.lives)
                agent.alive = not agent.dead
            agent.stack = [*agent.stack[2:], agent.age, agent.lives]
            told = is_told(self.row, agent.index, self.steps)
            agent.due = {
                "mortal": False,
                "instant": agent.dead,
                "told": agent.dead and told,
                "late": told and not (agent.alive or agent.dead),
            }[agent.kind]
        return rewards

    def flags(self):
        return self.steps >= episode_length(self.row, self.episodes), self.steps >= self.limit

    def to_reset(self):
        return {((), 0)} if any(self.flags()) else {(x.path, x.index) for x in self.agents if x.due}

    def shown(self, rewards=None):
        terminated, truncated = self.flags()
        ended = terminated or truncated
        shown = {("terminated",): [terminated], ("truncated",): [truncated], ("done",): [ended]}
        shown |= {("step_count",): [self.steps], ("is_init",): [self.steps == 0]}
        for at, agent in enumerate(self.agents):
            values = {
                "observation": agent.stack,
                "previous_action": [agent.action],
                "alive": [agent.alive and not ended],
                "done": [agent.dead or (agent.alive and ended)],
                "terminated": [agent.dead or (agent.alive and terminated)],
                "truncated": [agent.alive and truncated],
                "is_init": [agent.new],
                "episode_reward": [agent.age * (agent.index + 1)],
            }
            if agent.kind != "mortal":
                values["step_count"] = [agent.age]
            if rewards is not None:
                values["reward"] = [rewards[at]]
            for name, value in values.items():
                shown.setdefault((*agent.path, name), []).extend(value)
        return shown
