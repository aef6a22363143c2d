"""Starts and stops worker processes."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import re
import socket
import sys
import time
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from marl_envs.batching import channel, worker
from marl_envs.batching.factories import PackedFactory
from marl_envs.core.errors import InputError, suggest

_MAIN_GUARD = re.compile(r"""__name__\s*[!=]=\s*["']__main__|__main__["']\s*[!=]=\s*__name__""")
_server_owner: int | None = None


class Handle(NamedTuple):
    process: Any
    connection: socket.socket
    lifeline: socket.socket  # The worker lives only while this is open.


def launch(index: int, factory: PackedFactory, method: str | None, threads: int) -> Handle:
    context = _context(method)
    ours, theirs = zip(socket.socketpair(), socket.socketpair(), strict=True)
    for end in *ours, *theirs:
        end.setblocking(True)
    forked = context.get_start_method() == "fork"
    settings = worker.Settings(threads, dict(os.environ), torch.get_default_dtype())
    # No daemon: a worker may have workers of its own.
    process = context.Process(
        target=worker.main,
        args=(*theirs, list(ours) if forked else [], index, factory, settings),
        name=f"marl_envs worker {index}",
    )
    with theirs[0], theirs[1], contextlib.nullcontext() if forked else _without_unguarded_main():
        process.start()
    return Handle(process, *ours)


def stop(handles: dict[int, Handle], patience: float) -> None:
    """Ask the workers to close their envs, and kill those that haven't in time."""
    for handle in handles.values():
        with contextlib.suppress(OSError):
            handle.connection.send(channel.CLOSE, socket.MSG_DONTWAIT)
        handle.connection.close()
    deadline = time.monotonic() + patience
    while handles:
        process, _, lifeline = handles.popitem()[1]
        process.join(max(0.0, deadline - time.monotonic()))
        if process.is_alive():
            process.kill()
            process.join()
        process.close()
        lifeline.close()


def _context(method: str | None) -> Any:
    """By default a fork server: safe beside threads and CUDA, and it imports torch only once."""
    global _server_owner
    methods = multiprocessing.get_all_start_methods()
    if method is None:
        # A forked process can't use its parent's server, nor start another.
        method = "forkserver" if _server_owner in (None, os.getpid()) else "spawn"
    if method not in methods:
        raise InputError(f"Unknown mp_start_method {method!r}. {suggest(method, methods)}")
    context = multiprocessing.get_context(method)
    if method == "forkserver" and _server_owner is None:
        context.set_forkserver_preload([worker.__name__])
        _server_owner = os.getpid()
    return context


@contextlib.contextmanager
def _without_unguarded_main() -> Iterator[None]:
    """Keep a new process from running a script that has no `__main__` guard all over again.

    It doesn't need the script: what the factory uses of it is pickled by value.
    """
    main = sys.modules["__main__"]
    try:
        guarded = _MAIN_GUARD.search(Path(main.__file__ or "").read_text(errors="replace"))
    except (AttributeError, OSError):
        guarded = None
    if not guarded:
        sys.modules["__main__"] = types.ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main
