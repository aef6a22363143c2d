"""Compiled code on disk. A file that is damaged, or a folder that can't be used, is passed over."""

from __future__ import annotations

import hashlib
import os
import secrets
from contextlib import suppress
from pathlib import Path

from numba.misc.appdirs import user_cache_dir

_DIGEST = 32  # bytes


def load(key: str) -> bytes | None:
    for path in _paths(key):
        with suppress(OSError):
            stored = path.read_bytes()
            if stored[:_DIGEST] == _checksum(key, stored[_DIGEST:]):
                return stored[_DIGEST:]
    return None


def store(key: str, data: bytes) -> None:
    for path in _paths(key):
        new = path.with_suffix(f".{secrets.token_hex(4)}.tmp")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            new.write_bytes(_checksum(key, data) + data)
            new.replace(path)
            return
        except OSError:
            with suppress(OSError):
                new.unlink()


def _checksum(key: str, data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=_DIGEST, key=key.encode()).digest()


def _paths(key: str) -> list[Path]:
    chosen = os.environ.get("NUMBA_CACHE_DIR")
    usual = Path(__file__).with_name("__pycache__"), Path(user_cache_dir("marl_envs"))
    return [folder / f"kernel_{key}.nbc" for folder in ([Path(chosen)] if chosen else usual)]
