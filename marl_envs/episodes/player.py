"""One policy of a `Seats`, and what it reads."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tensordict.nn import (
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictModule,
    TensorDictModuleBase,
    TensorDictSequential,
)
from torch import nn
from torchrl.modules import ProbabilisticActor, SafeProbabilisticModule

from marl_envs.core.keys import ROOT, Key, as_key, is_under
from marl_envs.episodes.play import in_sequence
from marl_envs.episodes.roster import Roster
from marl_envs.transforms.recurrent import InGroup, states_of

# These read nothing but their `in_keys`. A subclass might.
_SINGLES = TensorDictModule, ProbabilisticTensorDictModule, SafeProbabilisticModule, InGroup
_SEQUENCES = TensorDictSequential, ProbabilisticTensorDictSequential, ProbabilisticActor


class Player:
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
        self.keeps_to_in_keys = all(map(_keeps_to_in_keys, self.parts))
        self._may_read: dict[Key, bool] = {}

    def may_read(self, key: Key) -> bool:
        if key not in self._may_read:
            names, reads = tuple(part for part in key if isinstance(part, str)), self._reads
            self._may_read[key] = reads is None or any(is_under(names, x) for x in reads)
        return self._may_read[key]


def _keeps_to_in_keys(module: Any) -> bool:
    if type(module) in _SEQUENCES:
        return all(map(_keeps_to_in_keys, module.module.children()))
    return type(module) in _SINGLES
