"""`marl-envs check`."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Callable
from functools import partial, reduce
from importlib import import_module
from pathlib import Path
from typing import Any

from marl_envs.core.errors import InputError, suggest
from marl_envs.registry import make, require_id


def check(args: argparse.Namespace) -> None:
    if is_factory(args.target):
        factory = _import(args.target)
    else:
        require_id(args.target)
        factory = partial(make, args.target, args.envs, seed=0, max_steps=args.max_steps)
    from marl_envs.testing.check import check_env

    print(check_env(factory, max_steps=max(500, 3 * args.max_steps)))


def is_factory(target: str) -> bool:
    module, colon, _ = target.partition(":")
    return bool(colon) and ("/" not in module or module.endswith(".py"))


def _import(target: str) -> Callable[[], Any]:
    name, _, attribute = target.partition(":")
    folder = os.getcwd()
    if name.endswith(".py"):
        folder, name = str(Path(name).resolve().parent), Path(name).stem
    sys.path.insert(0, folder)
    try:
        module = import_module(name)
    except ModuleNotFoundError as error:
        raise InputError(f"Can't import {name!r} from {folder}: {error}.") from None
    try:
        factory: Callable[[], Any] = reduce(getattr, attribute.split("."), module)  # type: ignore[assignment]
    except AttributeError:
        raise InputError(
            f"{name} has no {attribute!r}. {suggest(attribute, dir(module), 0)}"
        ) from None
    return factory
