"""Where a picture goes. A file is replaced only by a complete one."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from marl_envs.core.errors import InputError

TIMELINE_SUFFIXES = (".png", ".svg", ".pdf")


class PictureFile:
    """A path that was found writable before the work. With no suffix, it gets the first."""

    def __init__(
        self, path: str | os.PathLike[str], suffixes: Sequence[str], replace: bool = True
    ) -> None:
        if not isinstance(path, str | os.PathLike):
            raise InputError(f"path must be the name of a file; got {path!r}.")
        given = os.path.expanduser(path)
        if os.path.basename(given) in ("", ".", "..") or os.path.isdir(given):
            example = os.path.join(given, f"picture{suffixes[0]}")
            raise InputError(f"{given!r} names no file. Give one, such as {example}.")
        self.path = Path(given if Path(given).suffix else given + suffixes[0])
        self.format, self._replace = self.path.suffix.lower()[1:], replace
        if f".{self.format}" not in suffixes:
            raise InputError(f"The name of {self.path} must end in {' or '.join(suffixes)}.")
        with self._explained():
            self._target = Path(os.path.realpath(self.path))  # A link is written through.
            self._require_free()
            tempfile.TemporaryFile(dir=next(x for x in self._target.parents if x.exists())).close()

    @contextmanager
    def draft(self) -> Iterator[Path]:
        """A file to write, which then takes the path's place."""
        with self._explained():
            self._target.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self._target.parent, prefix=".picture.") as folder:
                draft = Path(folder, f"draft.{self.format}")
                yield draft
                self._require_free()
                draft.replace(self._target)

    def _require_free(self) -> None:
        if not self._target.exists():
            return
        if not self._target.is_file():
            raise InputError(f"{self.path} exists, and is no ordinary file. Choose another name.")
        if not self._replace:
            raise InputError(f"{self.path} exists. Add --force to replace it.")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(f"Can't write {self.path}: {error.strerror or error}.") from error
