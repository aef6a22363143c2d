"""An env's seats: every agent that acts, in one order."""

from __future__ import annotations

import warnings
from typing import Any

from marl_envs.core.errors import InputError, suggest
from marl_envs.core.keys import NEXT, ROOT, Key, is_under, nested_key
from marl_envs.core.layout import Layout
from marl_envs.env.specs import distinct_names, groups_of

POLICY = "policy"  # in each group: which policy plays each agent


def agent_names(layout: Layout, path: Key, group: str, count: int) -> list[str]:
    names = layout.group_map.get(nested_key(path), [])
    return list(names) if len(names) == count else [f"{group}_{at}" for at in range(count)]


class Roster:
    """An env with flat keys has one seat, in the group "agent"."""

    def __init__(self, layout: Layout) -> None:
        paths, rank = groups_of(layout), len(layout.batch_size)
        if not all(any(is_under(key, path) for path in paths) for key in layout.actions):
            paths.append(ROOT)
        self.columns: dict[Key, range] = {}
        self.groups: dict[str, Key] = {}
        self.size, names = 0, {}
        for path in paths:
            group = "/".join(map(str, path)) or "agent"
            names[path] = agent_names(layout, path, group, layout.nodes[path][rank:].numel())
            self.columns[path] = range(self.size, self.size + len(names[path]))
            self.size, self.groups[group] = self.columns[path].stop, path
        self.agents = distinct_names(names)
        self._given = [name for own in names.values() for name in own]

    def sides(self) -> list[str]:
        """Who plays against whom, as far as the env shows: its groups, or one group's agents."""
        return list(self.groups) if len(self.groups) > 1 else list(self.agents)

    def named(self, name: Any) -> list[int]:
        """The seats of a group, or the seat of an agent."""
        text = "/".join(map(str, name)) if isinstance(name, tuple) else name
        if isinstance(text, str) and text in self.groups:
            return list(self.columns[self.groups[text]])
        if text in self.agents:
            return [self.agents.index(text)]
        if text in self._given:
            seat = self._given.index(text)
            warnings.warn(
                f"Several agents are named {text!r}. This means {self.agents[seat]!r}; write the "
                "group's name in front to say which.",
                stacklevel=1,
            )
            return [seat]
        hint = suggest(text, [*self.groups, *self.agents])
        raise InputError(f"The env has no group or agent {name!r}. {hint}")

    def under(self, path: Key) -> list[int]:
        """The seats at or below `path`; or, if there are none, those that it belongs to."""
        below = [x for group, own in self.columns.items() if is_under(group, path) for x in own]
        return below or list(self.owners(path))

    def owners(self, key: Key) -> range:
        """The seats that have a part each in the value at `key`; none if it is the whole row's."""
        key = key[1:] if key[:1] == (NEXT,) else key
        above = [path for path in self.columns if is_under(key, path) and (path or self.size == 1)]
        if not above:
            return range(0)
        own = self.columns[max(above, key=len)]
        index = next((part for part in key if isinstance(part, int)), None)
        return own if index is None else own[index : index + 1]
