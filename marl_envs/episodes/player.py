"""One policy of a `Seats`, and what it reads."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

from tensordict.nn import (
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictModule,
    TensorDictSequential,
)
from torch import nn
from torchrl.modules import GRUModule, LSTMModule, ProbabilisticActor, SafeProbabilisticModule

from marl_envs.core.keys import ROOT, Key, as_key, is_under
from marl_envs.episodes.parts import in_sequence
from marl_envs.episodes.roster import Roster
from marl_envs.transforms.recurrent import InGroup, states_of

# These read nothing but their `in_keys`. A subclass might.
_SINGLES = TensorDictModule, ProbabilisticTensorDictModule, SafeProbabilisticModule, InGroup
_SEQUENCES = TensorDictSequential, ProbabilisticTensorDictSequential, ProbabilisticActor


class Player:
    def __init__(self, name: str, policy: Any, recorded: bool, roster: Roster) -> None:
        self.name, self.recorded, self.is_random = name, recorded, policy is None
        parts: list[tuple[Any, list[Key]]] = [] if self.is_random else [(policy, [])]
        if isinstance(policy, Mapping):
            parts = [(part, _group_named(group, roster)) for group, part in policy.items()]
        self.parts, self.act = [part for part, _ in parts], in_sequence(parts)
        self.modules = [part for part in self.parts if isinstance(part, nn.Module)]
        self.states = [state for module in self.modules for state in states_of(module, ROOT)]
        declared = all(
            _keeps_to_in_keys(x, GRUModule, LSTMModule) and x.in_keys for x in self.parts
        )
        self._reads = {as_key(key) for x in self.parts for key in x.in_keys} if declared else None
        self.keeps_to_in_keys = all(map(_keeps_to_in_keys, self.parts))
        self._may_read: dict[Key, bool] = {}

    def may_read(self, key: Key) -> bool:
        if key not in self._may_read:
            names, reads = tuple(part for part in key if isinstance(part, str)), self._reads
            self._may_read[key] = reads is None or any(is_under(names, x) for x in reads)
        return self._may_read[key]


def _group_named(name: Any, roster: Roster) -> list[Key]:
    """The group's path, unless `name` is an agent's or the root's."""
    seats = roster.named(name)
    paths = [path for path, own in roster.columns.items() if list(own) == seats]
    if not paths:
        warnings.warn(
            f"A dict of policies goes by group, and {name!r} is an agent. Its part acts for the "
            "whole group, over any earlier part. Make it a policy of its own, and seat it in the "
            "lineups.",
            stacklevel=1,
        )
    return [path for path in paths if path]


def _keeps_to_in_keys(module: Any, *others: type) -> bool:
    if type(module) in _SEQUENCES:
        return all(_keeps_to_in_keys(part, *others) for part in module.module.children())
    return type(module) in (*_SINGLES, *others)
