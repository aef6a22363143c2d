"""A plain TorchRL env with any done tree, and a naive model of one of its rows."""

import torch
from tensordict import TensorDict
from torchrl.data import Categorical, Composite, Unbounded
from torchrl.envs import EnvBase

from support import FLAGS, flag

# A tree maps each level's path to its number of agents, or to None if it has no agent dimension.


def length(row, level, agent, resets):
    return 1 + (row * 7 + level * 3 + agent * 5 + resets * 2) % 6


def is_cut(row, agent, resets):
    return (row + agent + resets) % 3 == 0


class TreeEnv(EnvBase):
    """Each agent observes its age and its resets. Outside a mask, a reset returns rubbish."""

    def __init__(self, tree, batch_size=(), first_row=0):
        super().__init__(batch_size=batch_size)
        self.tree, self.age, self.resets, self.masks_seen = tree, {}, {}, None
        self.rows = first_row + torch.arange(self.batch_size.numel()).view(self.batch_size)
        specs = [Composite(shape=self.batch_size) for _ in range(3)]
        for path, n in tree.items():
            size = (*self.batch_size, *([n] if n else []))
            self.age[path] = torch.zeros(*size, 1, dtype=torch.int64)
            self.resets[path] = self.age[path].clone()
            own = (
                {"observation": Unbounded((*size, 2))},
                {"reward": Unbounded((*size, 1))},
                {name: flag(*size) for name in FLAGS},
            )
            for spec, leaves in zip(specs, own, strict=True):
                level = Composite(leaves, shape=size)
                spec.set(path, level) if path else spec.update(level)
        self.observation_spec, self.reward_spec, self.done_spec = specs
        self.action_spec = Categorical(2, self.batch_size)

    def _reset(self, tensordict, **kwargs):
        given = {} if tensordict is None else tensordict
        masks = {path: given.get((*path, "_reset"), None) for path in self.tree}
        if all(mask is None for mask in masks.values()):
            masks = {path: torch.ones_like(age, dtype=torch.bool) for path, age in self.age.items()}
        self.masks_seen = {path: mask.flatten().tolist() for path, mask in masks.items()}
        for path, mask in masks.items():
            self.age[path].masked_fill_(mask, 0)
            self.resets[path] += mask
        data = self._data().exclude(*self.reward_keys)
        for path, mask in masks.items():
            data[(*path, "observation")].masked_fill_(~mask, -99)
        return data

    def _step(self, tensordict):
        active = tensordict.get("_step", torch.ones(self.batch_size, dtype=torch.bool))
        for age in self.age.values():
            age += self._per_row(active, age)
        return self._data()

    def _set_seed(self, seed):
        pass

    def _per_row(self, values, like):
        return values.reshape(*self.batch_size, *[1] * (like.ndim - self.ndim))

    def _data(self):
        data = TensorDict(batch_size=self.batch_size)
        for level, (path, n) in enumerate(self.tree.items()):
            age, resets = self.age[path], self.resets[path]
            row, agent = self._per_row(self.rows, age), torch.arange(n)[:, None] if n else 0
            done, cut = age >= length(row, level, agent, resets), is_cut(row, agent, resets)
            own = TensorDict(
                observation=torch.cat([age, resets], -1).float(),
                reward=torch.ones_like(age, dtype=torch.float) + agent,
                done=done,
                terminated=done & ~cut,
                truncated=done & cut,
                batch_size=age.shape[:-1],
            )
            data.set(path, own) if path else data.update(own)
        return data


class TreeRow:
    """What one row should show, in plain Python."""

    def __init__(self, tree, row, limit):
        self.tree, self.row, self.limit = tree, row, limit
        self.agents = [(path, i) for path, n in tree.items() for i in range(n or 1)]
        self.age = dict.fromkeys(self.agents, 0)
        self.resets = dict.fromkeys(self.agents, 0)

    def parent(self, path):
        above = [path[:end] for end in range(len(path)) if path[:end] in self.tree]
        return above[-1] if above else None

    def flags(self, path, i):
        age, resets = self.age[path, i], self.resets[path, i]
        done = age >= length(self.row, list(self.tree).index(path), i, resets)
        cut = is_cut(self.row, i, resets)
        if self.parent(path) is None:
            return done and not cut, (done and cut) or age >= self.limit
        return (not cut, cut) if done else self.flags(self.parent(path), 0)

    def step(self):
        for agent in self.agents:
            self.age[agent] += 1

    def ended(self):
        return {(p, i) for p, i in self.agents if self.parent(p) is None and any(self.flags(p, i))}

    def reset(self, chosen):
        chosen = set(chosen)
        for path, i in self.agents:
            if (path, i) in chosen or (self.parent(path), 0) in chosen:
                chosen.add((path, i))
                self.age[path, i] = 0
                self.resets[path, i] += 1

    def shown(self, stepped=None):
        """Each key's values, agent by agent."""
        shown = {}
        for path, i in self.agents:
            age, (terminated, truncated) = self.age[path, i], self.flags(path, i)
            values = {
                "observation": [age, self.resets[path, i]],
                "done": [terminated or truncated],
                "terminated": [terminated],
                "truncated": [truncated],
                "is_init": [age == 0],
                "episode_reward": [age * (1 + i)],
            }
            if stepped is not None:
                values["reward"] = [(1 + i) * stepped]
            if self.parent(path) is None:
                values["step_count"] = [age]
            for name, value in values.items():
                shown.setdefault((*path, name), []).extend(value)
        return shown
