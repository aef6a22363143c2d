"""Holds running normalisers still, ours and TorchRL's, wherever in an env they are."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torchrl.envs import EnvBase

from marl_envs.core.state import DeclaresState
from marl_envs.env.base import Env
from marl_envs.snapshot.internals import HELD


@contextlib.contextmanager
def frozen_statistics(env: EnvBase) -> Iterator[None]:
    """A worker that is restarted meanwhile is held too, with the statistics that ours had."""
    try:
        _hold(env)
        yield
    finally:
        _release(env)


def _hold(env: EnvBase) -> Callable[[EnvBase], object]:
    """Returns what to call on an env that takes the place of this one."""
    for module in _normalizers(env):
        if not module.frozen:
            module.freeze().__dict__[HELD] = True
    for batch in _ours(env):
        batch._for_each_inner_and_heir(_hold)
    return partial(_take_over, [module.get_extra_state() for module in _own_normalizers(env)])


def _take_over(statistics: list[Any], env: EnvBase) -> None:
    for module, own in zip(_own_normalizers(env), statistics, strict=True):
        module.set_extra_state(own)
    _hold(env)


def _release(env: EnvBase) -> None:
    for module in _normalizers(env):
        if module.__dict__.pop(HELD, False):
            module.unfreeze()
    for batch in _ours(env):
        batch._for_each_inner_and_heir(_release)


def _ours(env: EnvBase) -> list[Env]:
    return [module for module in env.modules() if isinstance(module, Env)]


def _normalizers(env: EnvBase) -> list[Any]:
    return [x for x in env.modules() if hasattr(type(x), "unfreeze") and not isinstance(x, Env)]


def _own_normalizers(env: EnvBase) -> list[Any]:
    return [module for module in _normalizers(env) if isinstance(module, DeclaresState)]
