"""Holds running normalisers still, ours and TorchRL's, wherever in an env they are."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from functools import partial

from torchrl.envs import EnvBase

from marl_envs.env.base import Env


@contextlib.contextmanager
def frozen_statistics(env: EnvBase) -> Iterator[None]:
    _hold(env, holding=True)
    try:
        yield
    finally:
        _hold(env, holding=False)


def _hold(env: EnvBase, holding: bool) -> None:
    for module in env.modules():
        if isinstance(module, Env):
            module._for_each_inner(partial(_hold, holding=holding))
        elif holding and hasattr(type(module), "unfreeze") and not module.frozen:
            module.freeze().__dict__["_held"] = True
        elif not holding and module.__dict__.pop("_held", False):
            module.unfreeze()
