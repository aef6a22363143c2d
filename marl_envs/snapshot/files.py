"""Snapshot files. One is replaced only by a complete one."""

from __future__ import annotations

import fcntl
import io
import os
import secrets
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import torch

from marl_envs.core.errors import InputError

_PARTIAL = ".snapshot.{}.partial"


def save_file(snapshot: dict[str, Any], path: str | os.PathLike[str]) -> None:
    target, content = Path(path).expanduser().resolve(), io.BytesIO()
    torch.save(snapshot, content)  # On a full disk, torch's own error would not name the cause.
    target.parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned(target.parent)
    file = _new_partial(target.parent)
    try:
        with file:
            file.write(content.getbuffer())
            file.flush()
            os.fsync(file.fileno())
            os.replace(file.name, target)
    finally:
        Path(file.name).unlink(missing_ok=True)


def load_file(path: str | os.PathLike[str]) -> Any:
    with open(Path(path).expanduser(), "rb") as file:
        try:
            snapshot = torch.load(file, weights_only=True, map_location="cpu")
            if "checksum" not in snapshot and zipfile.is_zipfile(file):
                _check_archive(file)
        except Exception as error:
            raise InputError(f"{path} is cut short, damaged, or no snapshot.") from error
    return snapshot


def _check_archive(file: IO[bytes]) -> None:
    """Format 1 has only the archive's own checksums, which torch writes but doesn't read."""
    with zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            if member.CRC:  # Torch can be told to leave them out.
                archive.read(member)


def _new_partial(folder: Path) -> IO[bytes]:
    """A new file, locked for as long as it is open, so that other saves leave it alone."""
    while True:
        file = open(folder / _PARTIAL.format(secrets.token_hex(8)), "xb")  # noqa: SIM115
        with suppress(OSError):  # Some network file systems have no locks.
            fcntl.flock(file, fcntl.LOCK_EX)
        if os.fstat(file.fileno()).st_nlink:
            return file
        file.close()  # Another save removed it before the lock.


def _remove_abandoned(folder: Path) -> None:
    for path in folder.glob(_PARTIAL.format("*")):
        with suppress(OSError), open(path, "r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            path.unlink()
