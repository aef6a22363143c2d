"""One layer's share of a snapshot, and how it is cut anew for another number of workers."""

from __future__ import annotations

from fractions import Fraction
from math import ceil, floor, prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from marl_envs.core.errors import InputError
from marl_envs.core.graph import Skip, describe
from marl_envs.core.layout import Layout
from marl_envs.core.regraph import Restorer

Part = dict[str, Any]
Layers = list[list[Part]]  # from the inside out; each has a part for every copy of that layer


class Holdings(NamedTuple):
    """A layer's state."""

    frames: dict[str, dict[Any, Tensor]]  # per row, and never written to
    root: Any  # the rest is whatever this object holds
    skip: Skip
    rows_are_independent: bool = False
    settings: str = ""  # what a load must find as it was
    constants: tuple[Any, ...] = ()  # arrays that a load must not write to


class Span(NamedTuple):
    """The parts that have an engine's rows, which lie from `start` to `stop`, counted in parts."""

    parts: list[Part]
    start: Fraction
    stop: Fraction

    @property
    def is_one_part(self) -> bool:
        return self.start == 0 and self.stop == 1

    def share(self, index: int, count: int) -> Span:
        width = (self.stop - self.start) / count
        start, stop = self.start + index * width, self.start + (index + 1) * width
        first = floor(start)
        return Span(self.parts[first : ceil(stop)], start - first, stop - first)

    def rows(self, values: list[Tensor], batch_size: torch.Size) -> Tensor:
        """The engine's rows, from each part's value."""
        saved = self.parts[0]["batch_size"]
        flat = torch.cat(
            [value.reshape(prod(saved), *value.shape[len(saved) :]) for value in values]
        )
        own = flat[int(self.start * prod(saved)) : int(self.stop * prod(saved))]
        return own.reshape(*batch_size, *own.shape[1:]) if batch_size else own[0]


def save_part(layout: Layout, holdings: Holdings) -> Part:
    frames = {}
    for name, frame in holdings.frames.items():
        if not all(isinstance(value, Tensor) for value in frame.values()):
            raise InputError("The env can't be saved: it has NonTensor specs.")
        frames[name] = {key: value.detach().to("cpu", copy=True) for key, value in frame.items()}
    graph = describe(holdings.root, holdings.skip)
    head = {"batch_size": list(layout.batch_size), "settings": holdings.settings}
    return {**head, "frames": frames, "graph": graph}


def load_part(layout: Layout, holdings: Holdings, span: Span) -> dict[str, dict[Any, Tensor]]:
    """Restore `holdings.root`, and return the frames."""
    first, size = span.parts[0], layout.batch_size
    whole = span.is_one_part
    if not whole and not holdings.rows_are_independent:
        raise InputError(
            "This simulator's rows share state, so its snapshot loads only on the number of "
            "workers that it was saved on."
        )
    if first["settings"] != holdings.settings:
        raise InputError(
            f"The snapshot is of another env: it has [{first['settings']}], and this one "
            f"[{holdings.settings}]."
        )
    if first["frames"].keys() != holdings.frames.keys():
        raise InputError("The snapshot is of an env with other transforms or wrappers.")
    frames = {
        name: {
            key: span.rows([part["frames"][name][key] for part in span.parts], size).to(
                layout.device
            )
            for key in frame
        }
        for name, frame in first["frames"].items()
    }
    for name, frame in frames.items():
        for key, value in frame.items():
            like = holdings.frames[name].get(
                key, layout.outputs.get(key) if name == "current" else None
            )
            if like is not None and (like.shape, like.dtype) != (value.shape, value.dtype):
                raise InputError(f"The snapshot's {key} doesn't have this env's shape and dtype.")
    settings = first["graph"], holdings.root, holdings.skip, layout.device, holdings.constants
    if whole and list(size) == first["batch_size"]:
        Restorer(*settings).run()
    else:
        _Recut(span, size, *settings).run()
    return frames


class _Recut(Restorer):
    """Arrays that start with the batch size are cut anew. All else must not depend on the cut."""

    def __init__(self, span: Span, size: torch.Size, *settings: Any) -> None:
        super().__init__(*settings)
        self._span, self._size = span, size
        self._saved_size = torch.Size(span.parts[0]["batch_size"])
        for part in span.parts[1:]:
            for mine, theirs in zip(self.nodes, part["graph"], strict=False):
                if "state" in mine or mine.get("items") != theirs.get("items"):
                    raise _tied(mine["path"])
        for node in self.nodes if not span.is_one_part else ():
            if node["kind"] == "random":
                raise _tied(node["path"])

    def data(self, number: int, live: Any) -> Tensor:
        values: list[Tensor] = [part["graph"][number]["data"] for part in self._span.parts]
        shape, rank = values[0].shape, len(self._saved_size)
        per_row = shape[:rank] == self._saved_size and all(x.shape == shape for x in values)
        if per_row and (live is None or live.shape == self._size + shape[rank:]):
            return self._span.rows(values, self._size)
        fits = live is None or live.shape == shape
        if not fits or not all(torch.equal(value, values[0]) for value in values):
            raise _tied(self.nodes[number]["path"])
        return values[0]

    def plain(self, saved: Any, live: Any, path: str) -> Any:
        if type(live) is not type(saved) or saved == live or self._span.is_one_part:
            return saved
        if (saved, live) != (self._saved_size.numel(), self._size.numel()):
            raise _tied(path)
        return live


def _tied(path: str) -> InputError:
    return InputError(
        f"{path} has state that belongs to no single row, so the snapshot loads only on the "
        "number of workers that it was saved on."
    )
