"""Runs each policy of a `Seats` on its own rows, and puts their outputs together."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from tensordict import TensorDictBase, is_tensor_collection
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn

from marl_envs.core.errors import InputError
from marl_envs.core.keys import NEXT, ROOT, Key, TimeStep, as_key, is_under, show
from marl_envs.core.layout import Layout
from marl_envs.core.masks import align
from marl_envs.core.validation import conform
from marl_envs.env.packing import Packer
from marl_envs.episodes.play import IS_INIT, Numbers, Policy, in_sequence
from marl_envs.episodes.roster import POLICY, Roster
from marl_envs.episodes.shapes import packer_for
from marl_envs.transforms.recurrent import states_of

_MOST_PACKERS = 1024
_NOBODY = -1


class Player:
    """One of the policies."""

    def __init__(self, name: str, policy: Any, recorded: bool, roster: Roster) -> None:
        for group in policy if isinstance(policy, Mapping) else ():
            roster.named(group)
        self.name, self.recorded, self.is_random = name, recorded, policy is None
        self.parts = list(policy.values()) if isinstance(policy, Mapping) else [policy]
        self.parts = [] if self.is_random else self.parts
        self.act = in_sequence(self.parts)
        modules = [part for part in self.parts if isinstance(part, nn.Module)]
        self.states = [state for module in modules for state in states_of(module, ROOT)]
        declared = all(isinstance(x, TensorDictModuleBase) and x.in_keys for x in self.parts)
        self._reads = {as_key(key) for x in self.parts for key in x.in_keys} if declared else None
        self._may_read: dict[Key, bool] = {}

    def may_read(self, key: Key) -> bool:
        if key not in self._may_read:
            names, reads = tuple(part for part in key if isinstance(part, str)), self._reads
            self._may_read[key] = reads is None or any(is_under(names, x) for x in reads)
        return self._may_read[key]


class _Form(NamedTuple):
    """What one key of the data holds: its shape in a row, and who alone writes it, if anyone."""

    shape: torch.Size
    dtype: torch.dtype
    writer: str | None


class _Share:
    """The rows in which a policy plays, and its seats in them, `[row, seat]`."""

    def __init__(self, rows: Numbers, seats: NDArray[np.bool_], device: torch.device) -> None:
        self.rows, self.seats, self._device = rows, seats, device
        self.index = torch.from_numpy(rows).to(device)
        self._places: dict[range, tuple[Tensor | None, Tensor]] = {}

    def places(self, owners: range) -> tuple[Tensor | None, Tensor]:
        """Its agents among `owners`, by flat index: in its own rows, or None for all; in all."""
        if owners not in self._places:
            mine = self.seats[:, owners.start : owners.stop] if owners else self.seats.any(1)
            count, own = len(owners) or 1, np.flatnonzero(mine)
            whole = torch.from_numpy(self.rows[own // count] * count + own % count)
            some = None if len(own) == mine.size else torch.from_numpy(own).to(self._device)
            self._places[owners] = some, whole.to(self._device)
        return self._places[owners]


class Dispatcher:
    """Who sits where in one env, and what each policy remembers. `players` may grow."""

    def __init__(self, layout: Layout, players: list[Player], at_random: Policy | None) -> None:
        self.layout, self.roster = layout, Roster(layout)
        self._players, self._at_random = players, at_random
        self._rows, self._rank = layout.batch_size.numel(), len(layout.batch_size)
        self._policies = np.full((self._rows, self.roster.size), _NOBODY)
        self._shares: dict[int, _Share] = {}
        self._starting = np.zeros(self._rows, bool)
        self._memories: list[TimeStep] = []  # by policy, for every row
        self._known = 0  # how many of the players have shown their keys
        self._forms: dict[Key, _Form] = {}
        self._written = {*layout.actions, *((*path, POLICY) for path in self.roster.columns)}
        self._owners: dict[Key, range] = {}
        self._packers: dict[int, Packer] = {}
        self._packer = Packer(layout)

    @property
    def seated(self) -> NDArray[np.bool_]:
        seated: NDArray[np.bool_] = self._policies[:, 0] != _NOBODY
        return seated

    def seat(self, rows: Numbers, policies: Numbers) -> None:
        """New episodes start in `rows`, with these policies, `[row, seat]`."""
        self._policies[rows], self._starting[rows], self._shares = policies, True, {}

    def state(self) -> dict[str, Any]:
        memories = [
            dict(memory) for memory in self._memories
        ]  # Their tensors are never written to.
        return {"policies": torch.tensor(self._policies), "memories": memories}

    def load_state(self, state: dict[str, Any]) -> None:
        self._policies, self._shares = state["policies"].numpy(force=True).copy(), {}
        device = self.layout.device
        self._memories = [{k: x.to(device) for k, x in own.items()} for own in state["memories"]]
        self._written.update(key for memory in self._memories for key in memory)

    def __call__(self, data: TensorDictBase) -> TensorDictBase:
        layout, known = self.layout, self._known
        given = {
            key: value.reshape((self._rows, *value.shape[self._rank :]))
            for key, value in self._packer.unpack(data).items()
            if key in layout.observed or key in layout.states or self._is_callers(key, value)
        }
        self._memories += [self._first_memory(x) for x in self._players[len(self._memories) :]]
        if not self._shares:
            counts = np.bincount(self._policies.ravel())
            self._shares = {at: self._share(at) for at in np.flatnonzero(counts).tolist()}
        shares = dict(self._shares)
        # Every step must have the same keys, so a new policy with no seat shows its keys on a row.
        nowhere = np.zeros((1, self.roster.size), bool)
        for at, player in enumerate(self._players[known:], known):
            if player.recorded and at not in shares:
                shares[at] = _Share(np.zeros(1, np.int64), nowhere, layout.device)
        merged: TimeStep = {}
        for at, share in sorted(shares.items()):
            player = self._players[at]
            outputs = self._random(data, share) if player.is_random else self._run(at, share, given)
            self._merge(player, share, outputs, merged)
        self._starting[:], self._known = False, len(self._players)
        return data.update(self._packer.pack(self._completed(merged)))

    def _is_callers(self, key: Key, value: Any) -> bool:
        """The env hands the last step's outputs on, and they would be another policy's."""
        stale = key in self._written or key[0] == NEXT or key[-1] == POLICY
        return isinstance(value, Tensor) and not stale

    def _share(self, policy: int) -> _Share:
        seats = self._policies == policy
        rows = np.flatnonzero(seats @ np.ones(self.roster.size, bool))
        return _Share(rows, seats[rows], self.layout.device)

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

    def _random(self, data: TensorDictBase, share: _Share) -> TimeStep:
        assert self._at_random is not None
        drawn = self._packer.unpack(self._at_random(data.copy()))
        return {
            key: drawn[key].reshape((self._rows, *spec.shape[self._rank :]))[share.index]
            for key, spec in self.layout.actions.items()
        }

    def _run(self, at: int, share: _Share, given: TimeStep) -> TimeStep:
        """The policy's outputs, with the memory that it was given, for the rows of `share`."""
        player, memory, index = self._players[at], self._memories[at], share.index
        inputs = {
            key: x.index_select(0, index) if isinstance(x, Tensor) else x[index]
            for key, x in given.items()
        }
        for key, values in memory.items():
            fresh = torch.from_numpy(self._starting[share.rows]).to(values.device)
            values = values.index_select(0, index)
            fresh, level = align(fresh, values.shape), self.layout.tree.owner(key)
            if level and (first := inputs.get((*level.path, IS_INIT))) is not None:
                for agent in (part for part in key if isinstance(part, int)):
                    first = first[:, agent]
                fresh = fresh | align(first, values.shape)
            inputs[key] = values.masked_fill(fresh, 0)
        packer = self._packer_for(len(index))
        result = packer.unpack(player.act(packer.pack(inputs)))
        outputs = dict(_leaves({k: x for k, x in result.items() if k in memory or k not in given}))
        if share.seats.any():
            self._remember(player, memory, outputs, index)
        return outputs

    def _remember(self, player: Player, memory: TimeStep, outputs: TimeStep, index: Tensor) -> None:
        """A policy gets back what it wrote, as it would from the env if it played alone."""
        layout = self.layout
        for key, value in outputs.items():
            own = key[1:] if key[0] == NEXT else key
            if key[0] != NEXT and (NEXT, *key) in outputs:
                continue
            if own not in memory:
                if own in layout.actions or own in layout.observed or not player.may_read(own):
                    continue
                memory[own] = value.new_zeros((self._rows, *value.shape[1:]))
            self._written.add(own)
            memory[own] = memory[own].index_copy(0, index.to(value.device), value.detach())

    def _merge(self, player: Player, share: _Share, outputs: TimeStep, merged: TimeStep) -> None:
        layout = self.layout
        for key, spec in layout.actions.items():
            if key in outputs:
                shape = torch.Size((len(share.rows), *spec.shape[self._rank :]))
                source = f"From the policy {player.name!r}, "
                outputs[key] = conform(
                    outputs[key], key, (shape, spec.dtype, layout.device), InputError, source
                )
            elif len(share.places(self._owners_of(key))[1]):
                raise InputError(
                    f"The policy {player.name!r} wrote no {show(key)}, though it has a seat "
                    "there. Seat it elsewhere, or give it as a dict with a policy for each group."
                )
        for key, value in outputs.items():
            needed = key in layout.actions or key in layout.optional_inputs
            if not (needed or player.recorded):
                continue
            owners = self._owners_of(key)
            some, places = share.places(owners)
            form = _Form(value.shape[1:], value.dtype, None if owners else player.name)
            if self._forms.setdefault(key, form) != form:
                key = (*key[:-1], f"{key[-1]}_{player.name}")
                self._forms[key] = form
            if key not in merged:
                self._written.add(key)
                merged[key] = value.new_zeros((self._rows, *value.shape[1:]))
            count, size = len(owners) or 1, value.shape[1:].numel()
            values = value.reshape(len(value) * count, size // count)
            values = values if some is None else values.index_select(0, some)
            merged[key].view(self._rows * count, size // count).index_copy_(0, places, values)

    def _completed(self, merged: TimeStep) -> TimeStep:
        """In the env's batch size, with who played, and with zeros for the policies that didn't."""
        layout = self.layout
        for key in self._forms.keys() - merged.keys():
            shape, dtype, _ = self._forms[key]
            merged[key] = torch.zeros((self._rows, *shape), dtype=dtype, device=layout.device)
        result = {key: x.view((*layout.batch_size, *x.shape[1:])) for key, x in merged.items()}
        for path, seats in self.roster.columns.items():
            policies = torch.from_numpy(self._policies[:, seats.start : seats.stop].copy())
            result[(*path, POLICY)] = policies.view(*layout.nodes[path], 1).to(layout.device)
        return result

    def _owners_of(self, key: Key) -> range:
        if key not in self._owners:
            self._owners[key] = self.roster.owners(key)
        return self._owners[key]

    def _packer_for(self, rows: int) -> Packer:
        if rows not in self._packers:
            if len(self._packers) >= _MOST_PACKERS:
                self._packers.clear()
            self._packers[rows] = packer_for(self.layout, torch.Size([rows]))
        return self._packers[rows]


def _leaves(values: TimeStep) -> Iterator[tuple[Key, Tensor]]:
    for key, value in values.items():
        if is_tensor_collection(value):
            yield from (((*key, *as_key(name)), x) for name, x in value.items(True, True))  # type: ignore[attr-defined]
        else:
            yield key, value
