"""TorchRL's `EnvCreator`, which loads its first env's `state_dict()` into every later one.

It means to share the transforms' buffers, and a snapshot would make its envs twins. So it tells
that first env that it is a template.
"""

from __future__ import annotations

from collections import OrderedDict
from functools import wraps
from typing import Any
from weakref import WeakSet

from torchrl.envs import EnvBase, EnvCreator

from marl_envs.snapshot.format import FORMAT


class SharedBuffers(OrderedDict[str, Any]):
    """TorchRL's kind of `state_dict`, which is no snapshot."""


TEMPLATES: WeakSet[Any] = WeakSet()  # Their `state_dict()` is `SharedBuffers`.
_stock_init = EnvCreator.init_


@wraps(_stock_init)
def _init(creator: EnvCreator) -> Any:
    factory, parts = creator.create_env_fn, list[Any]()

    def make_template(**kwargs: Any) -> EnvBase:
        env = factory(**kwargs)
        parts.extend(env.modules())
        TEMPLATES.update(parts)
        return env

    creator.create_env_fn = make_template
    try:
        result = _stock_init(creator)
    finally:
        creator.create_env_fn = factory
        TEMPLATES.difference_update(parts)
    _drop_snapshots(creator.state_dict())
    return result


def _drop_snapshots(state: Any) -> None:
    """The envs in one of TorchRL's batches are out of reach, and have not been told."""
    for name, value in state.items():
        if isinstance(value, dict):
            if value.get("format") == FORMAT:
                state[name] = SharedBuffers()
            else:
                _drop_snapshots(value)


EnvCreator.init_ = _init
