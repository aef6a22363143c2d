"""Runs each policy of a `Seats` on its own rows, and puts their outputs together."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import NonTensor

from marl_envs.core.alignment import align
from marl_envs.core.errors import InputError
from marl_envs.core.internals import leaves
from marl_envs.core.keys import IS_INIT, NEXT, ROOT, Key, TimeStep, show
from marl_envs.core.layout import Layout
from marl_envs.core.non_tensors import is_leaf, moved
from marl_envs.core.validation import conform
from marl_envs.env.packing import Packer
from marl_envs.env.storage import is_dense
from marl_envs.episodes.play import Numbers, Policy
from marl_envs.episodes.player import Player
from marl_envs.episodes.roster import POLICY, Roster
from marl_envs.episodes.seating import NOBODY, Seating
from marl_envs.episodes.shapes import packer_for
from marl_envs.episodes.shares import AgentShares, Shares, is_in_group

_MOST_PACKERS = 1024
_APART = " agents_apart=True gives it groups of one agent. If it needs them whole, leave that out."


class _Form(NamedTuple):
    """What one key of the data holds: its shape in a row, and who alone writes it, if anyone."""

    shape: torch.Size
    dtype: torch.dtype | None  # None for an action that is text
    writer: str | None


class Dispatcher:
    """Who sits where in one env, and what each policy remembers. `players` may grow."""

    def __init__(
        self, layout: Layout, players: list[Player], at_random: Policy | None, agents_apart: bool
    ) -> None:
        self.layout, self.roster = layout, Roster(layout)
        self._apart = _only_group(layout, self.roster) if agents_apart else None
        self._players, self._at_random = players, at_random
        self._rows, self._rank = layout.batch_size.numel(), len(layout.batch_size)
        self._policies = np.full((self._rows, self.roster.size), NOBODY)
        self._shares: Shares | None = None
        self._starting = np.zeros(self._rows, bool)
        self._memories: list[TimeStep] = []  # by policy, for every row
        self._known = 0  # how many of the players have shown their keys
        self._forms: dict[Key, _Form] = {}
        self._written = {*layout.actions, *((*path, POLICY) for path in self.roster.columns)}
        self._actions = {key: (x.shape[self._rank :], x.dtype) for key, x in layout.actions.items()}
        self._needed = {*layout.actions, *layout.optional_inputs}
        self._from_env = {*layout.observed, *layout.states}
        self._is_plain = not (layout.agent_dims or layout.classes)
        self._owners: dict[Key, range] = {}
        self._packers: dict[int, Packer] = {}
        self._packer = Packer(layout)

    @property
    def seated(self) -> NDArray[np.bool_]:
        seated: NDArray[np.bool_] = self._policies[:, 0] != NOBODY
        return seated

    def seat(self, rows: Numbers, policies: Numbers) -> None:
        """New episodes start in `rows`, with these policies, `[row, seat]`."""
        self._policies = self._policies.copy()
        self._policies[rows], self._starting[rows], self._shares = policies, True, None

    @property
    def seating(self) -> Seating:
        return Seating([x.name for x in self._players], self._policies, list(self._memories))

    def load(self, policies: Numbers, memories: list[TimeStep]) -> None:
        self._policies, self._shares, device = policies, None, self.layout.device
        self._starting[:] = False  # A call that raised leaves it set.
        self._memories = [{key: x.to(device) for key, x in own.items()} for own in memories]
        self._written.update(key for memory in self._memories for key in memory)

    def __call__(self, data: TensorDictBase) -> TensorDictBase:
        if data.device not in (None, self.layout.device):
            self._move_to(data.device)
        players, shares = self._players, self._shares
        given = {
            key: value
            for key, value in self._packer.unpack(data).items()
            if key in self._from_env or self._is_callers(key, value)
        }
        if self._rank != 1:
            given = {key: self._by_row(value) for key, value in given.items()}
        if shares is None or self._known < len(players):
            self.meet_newcomers()
            # Every step must have the same keys, so a new policy with no seat shows its own.
            guests = [at for at in range(self._known, len(players)) if players[at].recorded]
            who = self._policies, len(players), guests, self.layout.device
            shares = AgentShares(*who, self._apart) if self._apart else Shares(*who)
            self._shares = None if shares.guests else shares
        results = {
            at: (self._random(at, shares, data), {})
            if players[at].is_random
            else self._run(at, shares, given)
            for at in shares.rows
        }
        written: dict[Key, dict[int, Tensor]] = {}
        for at, (outputs, unchanged) in results.items():
            if not players[at].is_random and at not in shares.guests:  # now that none has raised
                self._memories[at] = self._remembered(at, shares, outputs)
            # Where one policy overwrites the caller's entry, another may write just what it held.
            also = {k: x for k, x in unchanged.items() if any(k in y for y, _ in results.values())}
            self._file(at, shares, outputs | also, written)
        self._starting[:], self._known = False, len(players)
        return data.update(self._packer.pack(self._merged(shares, written)))

    def _move_to(self, device: torch.device) -> None:
        """A collector with a `policy_device` moves the data there."""
        self.layout = replace(self.layout, device=device)
        self._packer, self._packers, self._shares = Packer(self.layout), {}, None
        self._memories = [{key: x.to(device) for key, x in own.items()} for own in self._memories]

    def _by_row(self, value: Tensor) -> Tensor:
        return value.reshape((self._rows, *value.shape[self._rank :]))

    def _by_batch(self, value: Tensor) -> Tensor:
        return value.view((*self.layout.batch_size, *value.shape[1:]))

    def meet_newcomers(self) -> None:
        self._memories += map(self._first_memory, self._players[len(self._memories) :])

    def _is_callers(self, key: Key, value: Any) -> bool:
        """The env hands the last step's outputs on, and they would be another policy's."""
        stale = key in self._written or key[0] == NEXT or key[-1] == POLICY
        return is_leaf(value) and not stale

    def _first_memory(self, player: Player) -> TimeStep:
        layout, memory = self.layout, {}
        for path, key, spec in player.states:
            if (*path, IS_INIT) not in layout.observations:
                raise InputError(
                    f"The policy {player.name!r} is recurrent, and needs {show((*path, IS_INIT))}. "
                    "Use TransformedEnv(env, transforms.InitTracker())."
                )
            shape = (self._rows, *layout.nodes[path][self._rank :], *spec.shape)
            memory[(*path, *key)] = torch.zeros(shape, dtype=spec.dtype, device=layout.device)
        return memory

    def _random(self, at: int, shares: Shares, data: TensorDictBase) -> TimeStep:
        assert self._at_random is not None
        drawn = self._packer.unpack(self._at_random(data.copy()).to(self.layout.device))
        return {key: shares.take(at, key, self._by_row(drawn[key])) for key in self._actions}

    def _run(self, at: int, shares: Shares, given: TimeStep) -> tuple[TimeStep, TimeStep]:
        """The policy's outputs, with its memory, and the caller's entries that it left alone."""
        player, memory = self._players[at], self._memories[at]
        only_declared = player.keeps_to_in_keys and self._is_plain
        inputs = {
            key: shares.take(at, key, given[key])
            for key in (filter(player.may_read, given) if only_declared else given)
        }
        for key, values in memory.items():
            fresh = torch.from_numpy(self._starting[shares.rows[at]]).to(values.device)
            values = shares.take(at, key, values)
            fresh, level = align(fresh, values.shape), self.layout.tree.owner(key)
            if level and (first := given.get((*level.path, IS_INIT))) is not None:
                first = shares.take(at, (*level.path, IS_INIT), first)
                for agent in (part for part in key if isinstance(part, int)):
                    first = first[:, agent]
                fresh = fresh | align(first, values.shape)
            inputs[key] = values.masked_fill(fresh, 0)
        packer = self._packer_for(len(shares.rows[at]))
        try:
            result = packer.unpack(player.act(packer.pack(inputs)))
        except Exception as error:
            error.add_note(f"Raised by the policy {player.name!r}.{_APART if self._apart else ''}")
            raise
        unchanged = {
            key: result[key]
            for key in (given.keys() - self._from_env) & inputs.keys() & result.keys()
            if isinstance(given[key], Tensor)
            and _is_copy(result[key], shares.take(at, key, given[key]))
        }
        envs = given.keys() & self._from_env
        own = {k: x for k, x in result.items() if k in memory or not (k in envs or k in unchanged)}
        outputs = dict(_leaves(own))
        for key in [key for key, value in outputs.items() if not isinstance(value, Tensor)]:
            if key not in self._actions:
                del outputs[key]
                if key not in given:
                    _warn_of_dropped(player, key)
        if self._apart:
            _require_by_agent(player, outputs, self._apart)
        for key, value in list(outputs.items()):  # Later steps have the memory, so this one must.
            if key[0] == NEXT and key[1:] not in outputs and self._is_memory(player, key[1:]):
                outputs[key[1:]] = torch.zeros_like(value)
        return outputs, unchanged

    def _remembered(self, at: int, shares: Shares, outputs: TimeStep) -> TimeStep:
        """A policy gets back what it wrote, as it would from the env if it played alone."""
        player, memory = self._players[at], dict(self._memories[at])
        for key, value in outputs.items():
            own = key[1:] if key[0] == NEXT else key
            if key[0] != NEXT and (NEXT, *key) in outputs:
                continue
            if own not in memory:
                if not self._is_memory(player, own):
                    continue
                memory[own] = value.new_zeros((self._rows, *shares.row_shape(value)))
            self._written.add(own)
            memory[own] = shares.put(at, memory[own], value.detach())
        return memory

    def _is_memory(self, player: Player, key: Key) -> bool:
        layout = self.layout
        return key not in layout.actions and key not in layout.observed and player.may_read(key)

    def _file(
        self, at: int, shares: Shares, outputs: TimeStep, written: dict[Key, dict[int, Tensor]]
    ) -> None:
        """Check a policy's actions, and put its outputs under their keys in the data."""
        player = self._players[at]
        for key, (shape, dtype) in self._actions.items():
            if key in outputs and not isinstance(self.layout.actions[key], NonTensor):
                wanted = shares.part_shape(at, shape), dtype, self.layout.device
                source = f"From the policy {player.name!r}, "
                outputs[key] = conform(outputs[key], key, wanted, InputError, source)
            elif key not in outputs and shares.has_seat(at, self._owners_of(key)):
                raise InputError(
                    f"The policy {player.name!r} wrote no {show(key)}, though it has a seat "
                    "there. Seat it elsewhere, or give it as a dict with a policy for each group."
                )
        for key, value in outputs.items():
            if player.recorded or key in self._needed:
                writer = None if self._owners_of(key) else player.name
                dtype = value.dtype if isinstance(value, Tensor) else None
                form = _Form(shares.row_shape(value), dtype, writer)
                if (known := self._forms.setdefault(key, form)) != form:
                    if key[0] == NEXT and key in self._needed and key[1:] not in self._memories[at]:
                        raise InputError(
                            f"The policies {known.writer!r} and {player.name!r} both write "
                            f"{show(key)}, of which the env carries one for a whole row. Keep that "
                            "memory inside the agents' group."
                        )
                    if known._replace(dtype=dtype) == form:
                        _warn_of_other_dtype(player, key, dtype)
                    key = (*key[:-1], f"{key[-1]}_{player.name}")
                    self._forms[key] = form
                written.setdefault(key, {})[at] = value

    def _merged(self, shares: Shares, written: dict[Key, dict[int, Tensor]]) -> TimeStep:
        """In the env's batch size, with who played, and with zeros for the policies that didn't."""
        layout = self.layout
        self._written.update(written)
        result = {key: shares.merged(own, self._owners_of(key)) for key, own in written.items()}
        for key in self._forms.keys() - result.keys():
            shape, dtype, _ = self._forms[key]
            result[key] = torch.zeros((self._rows, *shape), dtype=dtype, device=layout.device)
        if self._rank != 1:
            result = {key: moved(self._by_batch, x) for key, x in result.items()}
        for path, seats in self.roster.columns.items():
            own = self._policies[:, seats.start : seats.stop].reshape(*layout.nodes[path], 1)
            result[(*path, POLICY)] = torch.from_numpy(own.copy()).to(layout.device)
        return result

    def _owners_of(self, key: Key) -> range:
        """An action outside all groups is the root's own seat's."""
        if key not in self._owners:
            owners = self.roster.owners(key)
            at_root = key in self._actions and not owners
            self._owners[key] = self.roster.columns[ROOT] if at_root else owners
        return self._owners[key]

    def _packer_for(self, rows: int) -> Packer:
        if rows not in self._packers:
            if len(self._packers) >= _MOST_PACKERS:
                self._packers.clear()
            self._packers[rows] = packer_for(self.layout, torch.Size([rows]), self._apart)
        return self._packers[rows]


def _only_group(layout: Layout, roster: Roster) -> Key | None:
    """The group whose agents can be taken apart; None if a row has one seat anyway."""
    if roster.size == 1:
        return None
    group, *others = roster.columns
    if others or not is_dense(layout) or len(layout.nodes[group]) != len(layout.batch_size) + 1:
        raise InputError(
            "agents_apart=True needs an env with one group, whose agents are alike and whose "
            f"entries are all tensors. This one has the groups {list(roster.groups)}. Leave it out."
        )
    return group


def _require_by_agent(player: Player, outputs: TimeStep, group: Key) -> None:
    for key, value in outputs.items():
        if not is_in_group(key, group) or value.shape[1:2] != (1,):
            raise InputError(
                f"The policy {player.name!r} wrote {show(key)}, which is no single agent's. Have "
                f"it write in {show(group)} alone, or leave out agents_apart=True."
            )


def _is_copy(value: Any, old: Tensor) -> bool:
    """It may be on another device, or in another dtype."""
    if not isinstance(value, Tensor) or value.shape != old.shape:
        return False
    old = old.to(value)
    return bool(((value == old) | (value.isnan() & old.isnan())).all())


def _leaves(values: TimeStep) -> Iterator[tuple[Key, Tensor]]:
    for key, value in values.items():
        if is_leaf(value):
            yield key, value
        else:
            yield from (((*key, *name), x) for name, x in leaves(value))


def _warn_of_other_dtype(player: Player, key: Key, dtype: torch.dtype | None) -> None:
    warnings.warn(
        f"The policy {player.name!r} alone writes {show(key)} as {dtype}, so that key is 0 on its "
        f"steps, and its values are in '{key[-1]}_{player.name}'. Give them one dtype.",
        stacklevel=1,
    )


def _warn_of_dropped(player: Player, key: Key) -> None:
    warnings.warn(
        f"The policy {player.name!r} wrote {show(key)}, which is no tensor and no action, so Seats "
        "leaves it out. To keep it, write it as a tensor.",
        stacklevel=1,
    )
