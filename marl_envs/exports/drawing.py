"""The pictures of an env's rows, through any wrappers and workers."""

from __future__ import annotations

import inspect
from typing import Any

from torchrl.envs import EnvBase, TransformedEnv

from marl_envs.adapters.spaces import Array
from marl_envs.batching.envs import BatchEnv
from marl_envs.batching.views import View


def artist_of(env: EnvBase) -> EnvBase | None:
    """The env inside `env` that has a `render(row)`, if there is one."""
    while isinstance(env, View | TransformedEnv) and not hasattr(type(env), "render"):
        env = env.base_env
    if isinstance(env, BatchEnv):
        # Outside code has a render() of another kind, and a worker's can't be inspected.
        return env if not env._edge.layout.foreign and hasattr(env, "render") else None
    method = getattr(type(env), "render", None)
    return env if callable(method) and "row" in inspect.signature(method).parameters else None


def pictures(artist: EnvBase, count: int) -> list[Array]:
    """The first `count` rows, by flat index."""
    # A batch answers with the picture of that row in each of its envs.
    drawn = [_flattened(artist.render(0))]
    each = artist.batch_size.numel() // len(drawn[0])
    drawn += [_flattened(artist.render(row)) for row in range(1, min(each, count))]
    return [drawn[row % each][row // each] for row in range(count)]


def _flattened(answer: Any) -> list[Array]:
    return [x for own in answer for x in _flattened(own)] if isinstance(answer, list) else [answer]
