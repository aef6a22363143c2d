"""What a batch and one worker say to each other: single bytes for steps, pickles for the rest."""

from __future__ import annotations

import io
import os
import pickle
import select
import socket
import struct
import time
from typing import Any

import cloudpickle
import torch
from torch import Tensor

# To a worker.
STEP, STEP_AND_RESET, CLOSE = b"s", b"r", b"c"
# From a worker.
STEPPED, STEPPED_AND_RESET = b"S", b"R"
# Either way: a pickled message follows.
MESSAGE = b"m"

_LENGTH = struct.Struct("!Q")


_EAGER_SECONDS = 0.0007


class Listener:
    """Waits for commands. While they come in quick succession, it doesn't sleep between them.

    Waking a sleeping process costs as much as a small env's step. Under a slow policy the commands
    are far apart, and then the worker leaves the CPU to it.
    """

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._poll = select.poll()
        self._poll.register(connection, select.POLLIN)
        self._eager = False

    def next_byte(self) -> bytes:
        deadline = time.perf_counter() + _EAGER_SECONDS
        while self._eager and not self._poll.poll(0) and time.perf_counter() < deadline:
            os.sched_yield()
        byte = self._connection.recv(1)
        self._eager = time.perf_counter() < deadline
        return byte


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # Much faster than torch's own format, and a slice doesn't take its whole storage along.
        if type(value) is Tensor and value.is_cpu and not value.requires_grad:
            try:
                return _tensor, (value.numpy().copy(),)
            except (TypeError, RuntimeError):
                pass
        return super().reducer_override(value)


def _tensor(array: Any) -> Tensor:
    return torch.from_numpy(array)


def dumps(value: Any) -> bytes:
    buffer = io.BytesIO()
    _Pickler(buffer).dump(value)
    return buffer.getvalue()


def framed(value: Any) -> bytes:
    """`value`, ready to send."""
    data = dumps(value)
    return MESSAGE + _LENGTH.pack(len(data)) + data


def unframed(data: bytes) -> tuple[bytes, bytes | None]:
    """The first byte of something that came in one piece, and the pickle if one follows."""
    return data[:1], data[1 + _LENGTH.size :] or None


def read_message(channel: socket.socket) -> bytes:
    """The pickle that follows a `MESSAGE` byte."""
    (length,) = _LENGTH.unpack(_read(channel, _LENGTH.size))
    return _read(channel, length)


def loads(data: bytes) -> Any:
    return pickle.loads(data)


def _read(channel: socket.socket, length: int) -> bytes:
    parts = []
    while length:
        parts.append(channel.recv(min(length, 2**20)))
        if not parts[-1]:
            raise EOFError
        length -= len(parts[-1])
    return b"".join(parts)
