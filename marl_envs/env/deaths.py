"""Keeps agents' deaths in data whose flags TorchRL code overwrites.

TorchRL's envs seldom give agents flags, so its scripts copy the root's over them. Ours have the
root's already, and the copy would only erase the deaths.
"""

from __future__ import annotations

from typing import Any

import torch
import torchrl.envs.transforms
from tensordict import TensorDictBase

from marl_envs.core import rules
from marl_envs.core.keys import ALIVE, FLAGS, NEXT, ROOT, Key, TimeStep, as_key
from marl_envs.core.masks import Level

_SPREADERS = tuple(
    getattr(torchrl.envs.transforms, name)
    for name in ("DoneTransform", "ExpandAs")
    if hasattr(torchrl.envs.transforms, name)  # Older versions lack them.
)


def groups_spread_over(transform: Any) -> list[Key]:
    """The groups whose flags `transform` overwrites with another level's."""
    keys = map(as_key, transform.out_keys) if isinstance(transform, _SPREADERS) else ()
    return list({key[:-1]: None for key in keys if key[-1] in FLAGS and key[:-1] not in _ROOTS})


_ROOTS = ROOT, (NEXT,)


def flags_of(data: TensorDictBase, groups: list[Key]) -> dict[Key, list[Any]]:
    """The three flags of each of `groups` that has them, in `data` and under its "next"."""
    paths = [(*root, *group) for root in _ROOTS for group in groups]
    found = {path: [data.get((*path, name), None) for name in FLAGS] for path in paths}
    return {path: flags for path, flags in found.items() if all(x is not None for x in flags)}


def merge_endings(data: TensorDictBase, before: dict[Key, list[Any]]) -> None:
    """Let the flags that were spread over `data` end the living, and change nothing else."""
    for path, (was_done, was_terminated, was_truncated) in before.items():
        done, terminated, truncated = (data.get((*path, name)) for name in FLAGS)
        if {done.shape, terminated.shape, truncated.shape} != {was_done.shape}:
            continue
        living = alive = data.get((*path, ALIVE), None)
        if alive is None or alive.shape != done.shape:
            living, alive = ~was_done, None
        cut = truncated | rules.implied_truncated(done, terminated)
        terminated = rules.end_flag(was_terminated, living, terminated)
        truncated = rules.end_flag(was_truncated, living, cut)
        done = rules.is_done(terminated, truncated)
        for name, flag in zip(FLAGS, (done, terminated, truncated), strict=True):
            data.set((*path, name), flag)
        if alive is not None:
            data.set((*path, ALIVE), rules.lives_on(alive, done))


def erased_deaths(level: Level, own: TimeStep, shown: TimeStep) -> TimeStep:
    """The flags of `shown`, with those of `own` for agents that are left dead with no cause."""
    explained = shown[level.done] & rules.is_done(shown[level.terminated], shown[level.truncated])
    lost = rules.and_not(own[level.done], shown[level.alive] | explained)
    return {key: torch.where(lost, own[key], shown[key]) for key in level.flags}


class KeepsDeaths:
    """The hooks with which a module that spreads flags keeps the deaths in a batch."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._before: dict[Key, list[Any]] = {}
        module.register_forward_pre_hook(self._note)
        module.register_forward_hook(self._merge)

    def _note(self, module: torch.nn.Module, args: tuple[Any, ...]) -> None:
        self._before = flags_of(args[0], groups_spread_over(module))

    def _merge(self, module: torch.nn.Module, args: tuple[Any, ...], batch: Any) -> None:
        before, self._before = self._before, {}
        merge_endings(batch, before)
