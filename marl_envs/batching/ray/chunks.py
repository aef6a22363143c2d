"""Cuts a message into pieces that Ray sends inside the call itself.

A value over 100 KiB goes through Ray's object store, which costs milliseconds whatever its size,
and only pays from about a megabyte.
"""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from typing import Any

_CHUNK, _MOST_CHUNKS = 98_000, 12
_FRAMING = 1_000  # bytes that pickling may add


def size_of(content: Any) -> int:
    """The bytes in nested lists of `bytes` and arrays."""
    if isinstance(content, list):
        return sum(map(size_of, content))
    return len(content) if isinstance(content, bytes) else getattr(content, "nbytes", 0)


def count_for(size: float) -> int:
    count = int(size + _FRAMING) // _CHUNK + 1
    return count if count <= _MOST_CHUNKS else 1


def cut(content: list[Any], count: int) -> list[Any]:
    if count == 1 and size_of(content) > _CHUNK:
        return [content]  # Ray copies arrays straight into the store.
    data = pickle.dumps(content, pickle.HIGHEST_PROTOCOL)
    length = len(data) // count + 1
    return [data[at * length : (at + 1) * length] for at in range(count)]


def joined(parts: Sequence[Any]) -> list[Any]:
    content: list[Any] = pickle.loads(b"".join(parts)) if isinstance(parts[0], bytes) else parts[0]
    return content
