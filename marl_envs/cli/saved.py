"""The folder of `--out`. Only files that a save has written are ever replaced."""

from __future__ import annotations

import contextlib
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote

from marl_envs.core.errors import InputError

if TYPE_CHECKING:
    from tensordict import TensorDictBase

_META = "meta.json"
_PICKLES = "other.pickle", "pickle.pkl"  # where tensordict keeps data that is no tensor


def check_target(target: Path, force: bool) -> None:
    with _explained(target):
        if not (target.exists() or target.is_symlink()):
            return
        if target.is_dir() and not any(target.iterdir()):
            return
        if Path("mask.memmap") not in _written(target):
            raise InputError(f"{target} exists and holds no saved episodes. Choose another --out.")
    if not force:
        raise InputError(f"{target} holds episodes already. Add --force to replace them.")


@contextlib.contextmanager
def staged(target: Path, force: bool) -> Iterator[Path]:
    """A folder to write into, whose files go to `target` only once they are complete."""
    target = target.resolve()
    with _explained(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(dir=target.parent, prefix=f".{target.name}.")
    with scratch:
        new = Path(scratch.name, "new")
        yield new
        check_target(target, force)
        with _explained(target):
            if target.exists():
                _exchange(target, new, Path(scratch.name, "old"))
            else:
                new.rename(target)


def write(episodes: TensorDictBase, folder: Path, target: Path) -> None:
    """In tensordict's format, by plain writes: through a memory map, a full disk is a bus error."""
    import torch

    with _explained(target):
        try:
            empty = episodes.memmap_like(folder)
        except RuntimeError as error:  # torch's, for a file that it can't make
            raise OSError(str(error).splitlines()[0]) from error
        for source, file in zip(_tensors(episodes), _tensors(empty), strict=True):
            if source.numel():
                with open(file.filename, "r+b") as stream:
                    stream.write(source.contiguous().view(-1).view(torch.uint8).numpy().data)


def _tensors(data: TensorDictBase) -> Iterator[TensorDictBase]:
    from tensordict import LazyStackedTensorDict, is_tensor_collection
    from tensordict.utils import is_non_tensor

    stacked = isinstance(data, LazyStackedTensorDict)
    for value in data.tensordicts if stacked else map(data.get, sorted(data.keys())):
        if not is_tensor_collection(value):
            yield value
        elif not is_non_tensor(value):
            yield from _tensors(value)


def _written(folder: Path) -> list[Path]:
    """The files that the "meta.json" files in `folder` account for, those files last."""
    try:
        meta = dict(json.loads((folder / _META).read_bytes()))
    except (FileNotFoundError, NotADirectoryError, ValueError, TypeError):
        return []
    files = []
    for path in sorted(x for x in folder.iterdir() if not x.is_symlink()):
        if path.is_dir():
            if unquote(path.name) in meta or ("stack_dim" in meta and path.name.isdigit()):
                files += [path.name / inner for inner in _written(path)]
        elif (path.suffix == ".memmap" and isinstance(meta.get(unquote(path.stem)), dict)) or (
            path.name in _PICKLES and "NonTensor" in str(meta.get("_type"))
        ):
            files.append(Path(path.name))
    return [*files, Path(_META)]


def _exchange(target: Path, new: Path, old: Path) -> None:
    """Move the last save's files out and the new ones in; or, if that fails, leave it as it was."""
    outgoing = _written(target)[::-1]  # With no "meta.json", a mixture of the two can't be loaded.
    incoming = [x.relative_to(new) for x in new.rglob("*") if x.is_file()]
    incoming.sort(key=lambda name: name == Path(_META))
    for name in set(incoming).difference(outgoing):
        if (target / name).exists() or (target / name).is_symlink():
            raise InputError(f"{target / name} is no part of the saved episodes. Move it away.")
    moves = [(target / x, old / x) for x in outgoing] + [(new / x, target / x) for x in incoming]
    with contextlib.ExitStack() as back:
        for source, destination in moves:
            destination.parent.mkdir(parents=True, exist_ok=True)
            back.callback(_move_back, destination, source)
            source.rename(destination)
        back.pop_all()
    for folder in sorted({x for name in outgoing for x in name.parents[:-1]}, reverse=True):
        if not any((target / folder).iterdir()):
            (target / folder).rmdir()


def _move_back(destination: Path, source: Path) -> None:
    if not source.exists():
        destination.rename(source)


@contextlib.contextmanager
def _explained(target: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Can't save to {target}: {error.strerror or error}.") from error
