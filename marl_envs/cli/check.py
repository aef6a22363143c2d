"""`marl-envs check`."""

from __future__ import annotations

import argparse
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from marl_envs.cli.targets import OwnEntry, Target


def check(target: Target, args: argparse.Namespace) -> None:
    factory = _as_it_is(target) or partial(target.make, args.envs, seed=0, max_steps=args.max_steps)
    from marl_envs.testing.check import check_env

    print(check_env(factory, max_steps=max(500, 3 * args.max_steps)))


def _as_it_is(target: Target) -> Callable[[], Any] | None:
    """A user's factory, with no wrapper to hide its faults, unless it needs a number of rows."""
    if not isinstance(target.entry, OwnEntry):
        return None
    factory = target.entry.load()
    function = factory.__init__ if isinstance(factory, type) else factory  # type: ignore[misc]
    try:
        inspect.signature(function).bind(*[None] * isinstance(factory, type), **target.options)
    except TypeError:
        return None

    def make() -> Any:
        with target.making():
            return factory(**target.options)

    return make
