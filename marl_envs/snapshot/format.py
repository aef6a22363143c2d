"""Snapshots as users see them: the format and its checks. See specs/snapshots.md."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from marl_envs.core.engine import Engine, Layers
from marl_envs.core.errors import InputError, WorkerError
from marl_envs.core.keys import FAULTED, show
from marl_envs.core.layout import Layout
from marl_envs.snapshot import v1
from marl_envs.snapshot.layers import load_layers, save_layers

FORMAT, VERSION = "marl_envs.snapshot", 2


def take(engine: Engine) -> dict[str, Any]:
    layout = engine.layout
    snapshot = {"format": FORMAT, "version": VERSION, "rows": layout.batch_size.numel()}
    snapshot.update(keys=row_forms(layout), layers=save_layers(engine))
    return {**snapshot, "checksum": checksum(snapshot)}


def restore(engine: Engine, snapshot: Any) -> None:
    """All of it, or nothing."""
    _check(engine.layout, snapshot)
    backup = save_layers(engine, backup=True)
    if len(backup) != len(snapshot["layers"]):
        raise InputError(
            "The snapshot is of an env with other transforms or wrappers: it has "
            f"{_outer_layers(snapshot['layers'])}, and this env has {_outer_layers(backup)}. "
            "Make it with the same ones. FlatBatch is such a view; workers and SerialEnv are not."
        )
    try:
        layers = snapshot["layers"]
        if engine.layout.regained and snapshot["version"] == 1:
            engine.reset(None)  # Each layer then has the entries that the snapshot lacks.
        load_layers(engine, v1.upgraded(layers) if snapshot["version"] == 1 else layers)
    except BaseException as error:
        try:
            load_layers(engine, backup)
        except BaseException:
            engine.current = {}  # It is neither as it was nor as it was saved.
            raise
        cause = error.__cause__ if isinstance(error, WorkerError) else error
        if isinstance(cause, InputError) or not isinstance(error, Exception):
            raise cause or error from None
        raise InputError(f"The snapshot is damaged, or is of another env: {cause!r}.") from error


def checksum(snapshot: Mapping[str, Any]) -> str:
    """It is the same on any device."""
    digest = hashlib.sha256()

    def add(value: Any) -> None:
        if isinstance(value, Tensor):
            digest.update(f"{value.dtype}{list(value.shape)}".encode())
            flat = torch.empty(value.shape, dtype=value.dtype).copy_(value.to_dense()).view(-1)
            digest.update(flat.view(torch.uint8).numpy().data)
        elif isinstance(value, Mapping):
            add(list(value.items()))
        elif isinstance(value, list | tuple):
            digest.update(b"[")
            for part in value:
                add(part)
            digest.update(b"]")
        else:
            digest.update(f"{value!a},".encode())

    add(snapshot)
    return digest.hexdigest()


def row_forms(layout: Layout) -> dict[str, str]:
    rank, specs = len(layout.batch_size), {**layout.actions, **layout.outputs}
    specs.pop((FAULTED,), None)
    return {show(key): f"{tuple(x.shape[rank:])} of {x.dtype}" for key, x in specs.items()}


def _outer_layers(layers: Layers) -> str:
    settings = (parts[0]["settings"] for parts in layers[1:])  # In version 1 they are text.
    names = (x.get("transforms") if isinstance(x, Mapping) else x for x in settings)
    return ", ".join(name or "a view or a wrapper" for name in names) or "none"


def _gained(layout: Layout, snapshot: Mapping[str, Any]) -> set[str]:
    """Version 1 lacks a group's `regained` flags, and what transforms add to such a group."""
    groups = {key[:-1] for key in layout.regained if show(key) not in snapshot["keys"]}
    return {show(key) for key in layout.observed if key[:-1] in groups}.difference(snapshot["keys"])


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
    # A checkpoint may have entries of its own beside ours.
    own = {name: snapshot[name] for name in ("format", "version", "rows", "keys", "layers")}
    if (own["version"] != 1 or "checksum" in snapshot) and snapshot.get("checksum") != checksum(
        own
    ):
        raise InputError("The snapshot is damaged: its checksum is wrong. Use an earlier one.")
    mine = {"the number of rows": layout.batch_size.numel(), **row_forms(layout)}
    theirs = {"the number of rows": snapshot["rows"], **snapshot["keys"]}
    gained = _gained(layout, snapshot) if own["version"] == 1 else ()
    for name in {**mine, **theirs}:
        if mine.get(name) != theirs.get(name) and name not in gained:
            raise InputError(
                f"The snapshot is of another env: {name} is {theirs.get(name, 'absent')} there, "
                f"and {mine.get(name, 'absent')} here."
            )
