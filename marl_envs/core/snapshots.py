"""Snapshots as users see them: the format, its checks, and files. See specs/snapshots.md."""

from __future__ import annotations

import os
import tempfile
import warnings
from collections.abc import Mapping
from fractions import Fraction
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torchrl.collectors import Collector
from torchrl.envs import EnvCreator

from marl_envs.core.edge import Edge
from marl_envs.core.engine import Engine
from marl_envs.core.errors import InputError, WorkerError
from marl_envs.core.keys import FAULTED, show
from marl_envs.core.layout import Layout
from marl_envs.core.parts import Layers, Span

FORMAT, VERSION = "marl_envs.snapshot", 1


def take(edge: Edge) -> dict[str, Any]:
    edge.require_consistent("save it")
    layout = edge.layout
    head = {"format": FORMAT, "version": VERSION, "rows": layout.batch_size.numel()}
    return {**head, "keys": _keys(layout), "layers": edge.engine.save()}


def restore(edge: Edge, snapshot: Any) -> None:
    """All of it, or nothing."""
    edge.require_open()
    edge.workers.require_idle("load a snapshot")
    _check(edge.layout, snapshot)
    backup, failed = edge.engine.save(), edge.failed
    if len(backup) != len(snapshot["layers"]):
        raise InputError("The snapshot is of an env with other transforms or wrappers.")
    try:
        _load(edge.engine, snapshot["layers"])
    except BaseException as error:
        _load(edge.engine, backup)
        if failed:
            edge.engine.current = {}
        cause = error.__cause__ if isinstance(error, WorkerError) else error
        if isinstance(cause, InputError) or not isinstance(error, Exception):
            raise cause or error from None
        raise InputError(f"The snapshot is damaged, or is of another env: {cause!r}.") from error
    edge.mark_sound()
    edge.workers.failed.clear()


def save_file(snapshot: dict[str, Any], path: str | os.PathLike[str]) -> None:
    """The file is replaced only by a complete one."""
    target = Path(path).expanduser().resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".snapshot.") as folder:
        with open(Path(folder, "new"), "wb") as file:
            torch.save(snapshot, file)
            file.flush()
            os.fsync(file.fileno())
        os.replace(file.name, target)


def load_file(path: str | os.PathLike[str]) -> Any:
    with open(Path(path).expanduser(), "rb") as file:
        try:
            return torch.load(file, weights_only=True, map_location="cpu")
        except Exception as error:
            raise InputError(f"{path} is cut short, damaged, or no snapshot.") from error


def is_for_torchrl(caller: FrameType, loading: Any = None) -> bool:
    """Whether TorchRL is moving transforms' buffers, which it also does through `state_dict`.

    An `EnvCreator` copies them into every env that it makes; a snapshot would make those all alike.
    """
    owner = caller.f_locals.get("self")
    if isinstance(owner, Collector) and isinstance(loading, Mapping) and "format" not in loading:
        warnings.warn(
            "A collector's state_dict() has no simulator state, so the env goes on from where it "
            "is. To resume a run, save state['env_state_dict'] = env.state_dict() too.",
            stacklevel=3,
        )
        return True
    return isinstance(owner, EnvCreator)


def _load(engine: Engine, layers: Layers) -> None:
    engine.load([Span(parts, Fraction(0), Fraction(len(parts))) for parts in layers])


def _keys(layout: Layout) -> dict[str, str]:
    rank, specs = len(layout.batch_size), {**layout.actions, **layout.outputs}
    specs.pop((FAULTED,), None)
    return {show(key): f"{tuple(x.shape[rank:])} of {x.dtype}" for key, x in specs.items()}


def _check(layout: Layout, snapshot: Any) -> None:
    if not isinstance(snapshot, Mapping) or snapshot.get("format") != FORMAT:
        raise InputError("This is no marl_envs snapshot. Pass what env.state_dict() returned.")
    if not isinstance(snapshot.get("version"), int) or snapshot["version"] > VERSION:
        raise InputError(
            f"The snapshot has format version {snapshot.get('version')}, and this marl_envs reads "
            f"up to {VERSION}. Upgrade marl_envs."
        )
    for name in {"rows", "keys", "layers"} - snapshot.keys():
        raise InputError(f"The snapshot is incomplete: it has no {name!r}.")
    mine = {"the number of rows": layout.batch_size.numel(), **_keys(layout)}
    theirs = {"the number of rows": snapshot["rows"], **snapshot["keys"]}
    for name in {**mine, **theirs}:
        if mine.get(name) != theirs.get(name):
            raise InputError(
                f"The snapshot is of another env: {name} is {theirs.get(name, 'absent')} there, "
                f"and {mine.get(name, 'absent')} here."
            )
