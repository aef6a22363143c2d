"""Lays out a kernel env's row: its slots, and what the phases and each hook find on it."""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchrl.data import Bounded

from marl_envs.authoring.group import SPAWN, Group
from marl_envs.authoring.kernel.declaration import (
    OPTIONS,
    RANDOM,
    STEPS,
    Declaration,
    dtype_name,
)
from marl_envs.authoring.kernel.fields import Copies, Field, Home, Move, Namespace, Random, Slot
from marl_envs.core.keys import ACTING, ALIVE, REWARD, ROOT, TERMINATED, TRUNCATED, Key, is_under
from marl_envs.core.layout import Layout
from marl_envs.core.masks import Level
from marl_envs.core.seeding import digest
from marl_envs.core.validation import ActionRule

# A slot's name: its role, and then a key or a name within that role.
Name = tuple[Any, ...]
CLOCK, CURRENT, VARIABLE, OPTION, NEXT_OPTION = "clock", "current", "variable", "option", "next"
ACTION, STEP_MASK, RESET_MASK = "action", "step mask", "reset mask"
WANTED = "wanted"
_NO_LIMIT = 2**63 - 1


class Ending(NamedTuple):
    """What ends an episode, besides the root flags that `on_step` sets."""

    max_steps: int | None
    ends_when: Any
    deciders: Sequence[Level]


class Program(NamedTuple):
    """All that a back end needs, besides the hooks. It is the same for any number of rows."""

    slots: tuple[Slot, ...]
    row: Namespace  # for `phases.py`
    outputs: tuple[tuple[int, ...], tuple[int, ...]]  # the slots copied out after each phase
    observations: tuple[int, ...]  # the slots that `observe` fills, and that no step reads


class Builder:
    """Makes the `program`, the slots' `names`, and the `values` of the shared ones.

    `uses` has, for each hook, every name that its code has, to spare the scratch that it lacks.
    """

    def __init__(
        self,
        declared: Declaration,
        groups: dict[Key, Group],
        layout: Layout,
        ending: Ending,
        uses: Mapping[str, Container[str]],
    ) -> None:
        self._declared, self._groups, self._layout = declared, groups, layout
        self._ending, self._uses = ending, uses
        self._levels, self._root = layout.tree.below, layout.tree.levels[ROOT]
        self._rank = len(layout.batch_size)
        # Late joiners need no `on_spawn`, without which nobody can be reset alone.
        self.can_spawn = bool(layout.spawning) or not layout.whole_rows_only
        self._slots: list[Slot] = []
        self.names: dict[Name, int] = {}
        self.values: dict[Name, Tensor] = {}
        status = {*layout.flags, *(key for x in self._levels for key in (x.alive, x.spawning))}
        self._seen = [key for key in layout.observed if key not in status]
        self._status = [key for key in layout.observed if key in status]

        # Those that change with each call come first, in this order.
        for key, spec in layout.actions.items():
            self._add((ACTION, key), Home.INPUT, spec.dtype, spec.shape[self._rank :])
        self._add((STEP_MASK,), Home.INPUT, torch.bool, ())
        for path in layout.tree.levels:
            self._flags((RESET_MASK, path), Home.INPUT, path)
        row = self._row()
        after, first = (tuple(map(self._result, x)) for x in (layout.outputs, layout.observed))
        seen = tuple(self._current(key).slot for key in self._seen if key[-1] != ACTING)
        self.program = Program(tuple(self._slots), row, (after, first), seen)

    # Slots. Each of these methods adds its slot on first use.

    def _add(self, name: Name, home: Home, dtype: torch.dtype, shape: Iterable[int]) -> Field:
        if name not in self.names:
            self.names[name] = len(self._slots)
            self._slots.append(Slot(home, dtype_name(dtype), tuple(shape)))
        return self._field(name)

    def _field(self, name: Name) -> Field:
        home, dtype, shape = self._slots[self.names[name]]
        return Field(self.names[name], dtype, shape, home not in (Home.INPUT, Home.SHARED))

    def _shared(self, name: Name, value: Tensor) -> Field:
        self.values[name] = value
        return self._add(name, Home.SHARED, value.dtype, value.shape)

    def _flags(self, name: Name, home: Home, path: Key) -> Field:
        """One flag for each agent of a group, or one for the root."""
        return self._add(name, home, torch.bool, (self._groups[path].n,) if path else ())

    def _all(self, value: bool, path: Key) -> Field:
        return self._shared(("all", value, path), torch.full((self._groups[path].n,), value))

    def _clock(self, term: str) -> Field:
        return self._add(
            (CLOCK, term), Home.INPUT if term == "keys" else Home.STATE, torch.long, ()
        )

    def _current(self, key: Key) -> Field:
        """Flags have a last dimension of 1 in the env's data, and none in a kernel."""
        if key in self._status or key[:-1] in self._groups and key[-1] == ACTING:  # noqa: RUF021
            return self._flags((CURRENT, key), Home.STATE, key[:-1])
        spec = self._layout.observed[key]
        return self._add((CURRENT, key), Home.STATE, spec.dtype, spec.shape[self._rank :])

    def _reward(self, path: Key) -> Field:
        """An agent's reward has a dimension of objectives only if there are several."""
        spec = self._layout.rewards[(*path, REWARD)]
        shape = spec.shape[self._rank : -1 if path and spec.shape[-1] == 1 else None]
        return self._add((REWARD, path), Home.RESULT, spec.dtype, shape)

    def _reported(self, key: Key) -> Field:
        return self._flags(("reported", key), Home.PRIVATE, key[:-1])

    def _mark(self, name: str, path: Key) -> Field:
        return self._flags((name, path), Home.PRIVATE, path)

    def _like(self, name: Name, home: Home, field: Field) -> Field:
        return self._add(name, home, getattr(torch, field.dtype), field.shape)

    def _taken(self, key: Key) -> Field:
        return self._like(("taken", key), Home.PRIVATE, self._field((ACTION, key)))

    def _result(self, key: Key) -> int:
        if key in self._layout.rewards:
            return self._reward(key[:-1]).slot
        return self._current(key).slot

    def _copies(self, pairs: Iterable[tuple[Field, Field | None]], pieces: int = 1) -> Copies:
        moves = []
        for target, source in pairs:
            slot = self._slots[target.slot]
            moves.append(Move(target.slot, source and source.slot, slot.size, slot.itemsize))
        return Copies(tuple(moves), pieces)

    def _own(self, role: str, home: Home, values: dict[str, Tensor]) -> dict[str, Field]:
        return {name: self._add((role, name), home, x.dtype, x.shape) for name, x in values.items()}

    def _restarts(
        self, role: str, home: Home, values: dict[str, Tensor]
    ) -> list[tuple[Field, Field | None]]:
        """The moves that give arrays their declared values."""
        return [
            (field, self._shared(("start", name), values[name]) if _any_bit(values[name]) else None)
            for name, field in self._own(role, home, values).items()
        ]

    def _fresh_scratch(self, hook: str) -> list[tuple[Field, Field | None]]:
        used = {name: x for name, x in self._declared.scratch.items() if name in self._uses[hook]}
        return self._restarts("scratch", Home.PRIVATE, used)

    def _options(self, role: str, home: Home) -> dict[str, Field]:
        forms = self._layout.options
        return {name: self._add((role, name), home, x[1], x[0]) for name, x in forms.items()}

    def _kept(self, level: Level) -> list[tuple[Field, Field]]:
        """Each of a group's observations, with a place for its old values during a spawn."""
        own = [key for key in self._seen if self.can_spawn and is_under(key, level.path)]
        fields = {key: self._current(key) for key in own}
        return [(x, self._like(("kept", key), Home.PRIVATE, x)) for key, x in fields.items()]

    # What the phases see.

    def _row(self) -> Namespace:
        declared, ending, levels = self._declared, self._ending, self._levels
        clock = {name: self._clock(name) for name in ("keys", "episodes", "steps", "spawns")}
        done, terminated, truncated = self._root.flags
        place = self._add(("place",), Home.PRIVATE, torch.int64, ())
        reported = [(*x, name) for x in (ROOT, *self._groups) for name in (TERMINATED, TRUNCATED)]
        reported += [(*path, SPAWN) for path in self._groups]
        options = self._options(OPTION, Home.STATE), self._options(NEXT_OPTION, Home.INPUT)
        start: list[tuple[Field, Field | None]] = [(clock[x], None) for x in ("steps", "spawns")]
        start += self._restarts(VARIABLE, Home.STATE, declared.variables)
        start += zip(options[0].values(), options[1].values(), strict=True)
        start += [
            (self._current(key), self._all(True, key[:-1]) if key[-1] == ALIVE else None)
            for key in self._status
        ]
        unsigned = {name.replace("keys", "key"): _unsigned(x) for name, x in clock.items()}
        limit = torch.tensor(min(ending.max_steps or _NO_LIMIT, _NO_LIMIT))
        names: dict[str, Any] = {
            **clock,
            "clock": Namespace({**unsigned}),
            "place": _unsigned(place),
            "done": self._current(done),
            "terminated": self._current(terminated),
            "truncated": self._current(truncated),
            "reported_terminated": self._reported(terminated),
            "reported_truncated": self._reported(truncated),
            "step_mask": self._field((STEP_MASK,)),
            "reset_mask": self._field((RESET_MASK, ROOT)),
            "limit": self._shared(("limit",), limit),
            "derives_ending": terminated not in declared.flags or ending.ends_when is not None,
            "ends_with_any": ending.ends_when == "any",
            "can_spawn": self.can_spawn,
            "groups": _listed(map(self._group, levels)),
            "actions": _listed(map(self._action, self._layout.actions)),
            "before_step": self._copies((self._reward(x[:-1]), None) for x in self._layout.rewards),
            "before_on_step": self._copies(
                [*((self._reported(x), None) for x in reported), *self._fresh_scratch("on_step")]
            ),
            "before_on_reset": self._copies([*start, *self._fresh_scratch("on_reset")]),
            "before_observe": self._copies(
                [*((self._current(x), None) for x in self._seen), *self._fresh_scratch("observe")]
            ),
            "want_all": self._copies(
                (self._mark(WANTED, x.path), self._all(True, x.path)) for x in levels
            ),
            "keep_observations": self._copies(
                (kept, now) for level in levels for now, kept in self._kept(level)
            ),
            **{f"{hook}_salt": _salt(hook) for hook in ("step", "reset", "observe")},
            **self._hooks(Random(place.slot)),
        }
        return Namespace(names)

    def _group(self, level: Level) -> Namespace:
        path, group = level.path, self._groups[level.path]
        keys = dict(zip(("done", "terminated", "truncated"), level.flags, strict=True))
        keys.update({"alive": level.alive, **({"due": level.spawning} if level.spawns else {})})
        # The phases write "due" only in a group that spawns.
        never = {"due": self._all(False, path)._replace(writable=True)}
        reward = self._reward(path)
        born = [
            (self._mark(SPAWN, other), self._mark(WANTED, path) if other == path else None)
            for other in self._groups
        ]
        names: dict[str, Any] = {
            **never,
            **{name: self._current(key) for name, key in keys.items()},
            **{f"reported_{x}": self._reported((*path, x)) for x in (TERMINATED, TRUNCATED, SPAWN)},
            "reward": reward._replace(shape=(group.n, math.prod(reward.shape[1:]))),
            "rewards_after_death": level.rewards_after_death,
            "reset_mask": self._field((RESET_MASK, path)),
            "wanted": self._mark(WANTED, path),
            "spawns": level.spawns,
            "respawn": bool(group.respawn),
            "has_absent": self._has_absent(level),
            "reports_endings": self._reports_endings(level),
            "reports_spawn": (*path, SPAWN) in self._declared.flags,
            "decides": level in self._ending.deciders,
            "spawn_salt": _salt(f"spawn {path}"),
            "before_on_spawn": self._copies([*born, *self._fresh_scratch("on_spawn")]),
            "restore_observations": self._copies(self._kept(level), group.n),
        }
        return Namespace(names)

    def _reports_endings(self, level: Level) -> bool:
        return any(key in self._declared.flags for key in level.causes)

    def _has_absent(self, level: Level) -> bool:
        """Whether a row that steps can have an agent that isn't alive."""
        late = bool(self._groups[level.path].joins_late)
        return late or level.spawns or self._reports_endings(level)

    def _action(self, key: Key) -> Namespace:
        """The phases see each action, and its limits, as a line of numbers for each agent."""
        layout, spec = self._layout, self._layout.actions[key]
        level = layout.tree.owner(key)
        assert level is not None
        group, given = self._groups[level.path], self._field((ACTION, key))
        lines = group.n, int(np.prod(given.shape[1:], dtype=np.int64))
        one_row = spec[(0,) * self._rank].to("cpu") if self._rank else spec.to("cpu")
        rule = ActionRule(key, one_row, torch.device("cpu"), bounded=False)
        clamps = isinstance(spec, Bounded) and spec.dtype.is_floating_point
        limits = {"low": rule.low, "high": rule.high, "idle": rule.idle}
        limits["floor"] = one_row.space.low if clamps else rule.idle
        limits["ceiling"] = one_row.space.high if clamps else rule.idle
        limits = {name: torch.as_tensor(x, dtype=spec.dtype) for name, x in limits.items()}
        limits["ends_span"] = torch.zeros(given.shape, dtype=torch.bool)
        for _, stop in rule.one_hot:
            limits["ends_span"][..., stop - 1] = True
        acting = (*level.path, ACTING)
        names: dict[str, Any] = {
            **{
                name: self._shared((name, key), x.expand(given.shape).reshape(lines))
                for name, x in limits.items()
            },
            "given": given._replace(shape=lines),
            "taken": self._taken(key)._replace(shape=lines),
            "alive": self._current(level.alive),
            "acting": self._current(acting) if group.takes_turns else self._all(True, level.path),
            "may_idle": bool(group.takes_turns) or self._has_absent(level),
            "whole": rule.whole,
            "one_hot": bool(rule.one_hot),
            "clamps": clamps,
        }
        return Namespace(names)

    # What the hooks see.

    def _hooks(self, random: Random) -> dict[str, Namespace]:
        declared, groups = self._declared, self._groups
        variables = self._own(VARIABLE, Home.STATE, declared.variables)
        constants = {
            name: self._shared(("constant", name), x) for name, x in declared.constants.items()
        }
        scratch = self._own("scratch", Home.PRIVATE, declared.scratch)
        common: dict[Key, Field] = {(name,): x for name, x in {**variables, **constants}.items()}
        common.update({(OPTIONS, name): x for name, x in self._options(OPTION, Home.STATE).items()})
        common[STEPS,] = self._clock("steps")

        def hook(
            reads: dict[Key, Field], writes: dict[Key, Field], changes: bool = True
        ) -> Namespace:
            own = {**scratch, **(variables if changes else {})}
            fields: dict[Key, Any] = {
                key: x._replace(writable=False) for key, x in {**common, **reads}.items()
            }
            fields.update(writes)
            fields.update({(name,): x for name, x in own.items()})
            fields[RANDOM,] = random
            return _nested(fields)

        def current(name: str, paths: Iterable[Key]) -> dict[Key, Field]:
            return {(*path, name): self._current((*path, name)) for path in paths}

        def marks(name: str) -> dict[Key, Field]:
            return {(*path, name): self._mark(name, path) for path in groups}

        alive = current(ALIVE, groups)
        acting = current(ACTING, [path for path, x in groups.items() if x.takes_turns])
        actions = {key: self._taken(key) for key in self._layout.actions}
        results = {key: self._reward(key[:-1]) for key in self._layout.rewards}
        results.update({key: self._reported(key) for key in declared.flags})
        seen = {key: self._current(key) for key in self._seen}
        return {
            "on_reset": hook({}, current(ALIVE, [p for p, x in groups.items() if x.joins_late])),
            "on_step": hook({**actions, **alive, **acting}, results),
            "on_spawn": hook({**alive, **marks(SPAWN)}, {}),
            "observe": hook({**alive, **marks(WANTED)}, seen, changes=False),
        }


def _nested(fields: dict[Key, Any]) -> Namespace:
    row = Namespace({})
    for key, field in fields.items():
        part: Any = row
        for name in key[:-1]:
            part = part.names.setdefault(name, Namespace({}, (*part.path, str(name))))
        part.names[key[-1]] = field
    return row


def _listed(parts: Iterable[Namespace]) -> Namespace:
    return Namespace({str(at): part for at, part in enumerate(parts)})


def _unsigned(field: Field) -> Field:
    return field._replace(dtype="uint64")


def _salt(hook: str) -> np.uint64:
    return np.uint64(digest(hook, "", 1) % 2**64)


def _any_bit(value: Tensor) -> bool:
    return any(value.numpy().tobytes())
