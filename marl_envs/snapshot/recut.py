"""Loads the objects of a snapshot on another number of workers."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from fractions import Fraction
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from marl_envs.core.errors import InputError
from marl_envs.snapshot.aliases import View, same_values
from marl_envs.snapshot.load_objects import Item, Restorer
from marl_envs.snapshot.save_objects import Node


class Cut(NamedTuple):
    """An engine's rows, which lie from `start` to `stop` in a run of parts, counted in parts."""

    saved_size: Sequence[int]
    size: torch.Size
    start: Fraction
    stop: Fraction

    @property
    def is_one_part(self) -> bool:
        return self.start == 0 and self.stop == 1

    def rows(self, values: list[Tensor]) -> Tensor:
        """The engine's rows, from each part's value."""
        each, rank = prod(self.saved_size), len(self.saved_size)
        flat = torch.cat([value.reshape(each, *value.shape[rank:]) for value in values])
        own = flat[int(self.start * each) : int(self.stop * each)]
        return own.reshape((*self.size, *own.shape[1:]))


class Recut(Restorer):
    """Arrays that start with the batch size are cut anew. All else must not depend on the cut."""

    def __init__(self, graphs: list[list[Node]], cut: Cut, *arguments: Any) -> None:
        super().__init__(_joined(graphs), *arguments)
        self._cut = cut
        self._was_cut: set[int] = set()
        for node in () if cut.is_one_part else self.nodes:
            if node["kind"] == "random":
                raise _tied(node["path"])

    def data(self, number: int, live: Any) -> Tensor:
        node, cut = self.nodes[number], self._cut
        values: list[Tensor] = node["data"]
        shape, rank = values[0].shape, len(cut.saved_size)
        if any(value.shape != shape for value in values):
            raise _tied(node["path"])
        by_rows = live is not None and self._changes_rows(shape[:rank], live.shape[: len(cut.size)])
        is_index = by_rows and cut.size.numel() > 1 and all(map(_counts_up, [live, *values]))
        if is_index or (by_rows and number in self.shared):
            _warn_of_rows(node["path"])
        is_table = number in self.shared or (live is not None and live.shape == shape)
        if list(shape[:rank]) == cut.saved_size and not is_table:
            self._was_cut.add(number)
            return cut.rows(values)
        fits = live is None or live.shape == shape or number in self.shared
        if not fits or not all(same_values(value, values[0]) for value in values):
            raise _tied(node["path"])
        return values[0]

    def _paired_items(self, number: int) -> list[Item]:
        node, live = self.nodes[number], self._live.get(number)
        if isinstance(live, list) and self._changes_rows([len(node["items"])], [len(live)]):
            _warn_of_rows(node["path"])
        return super()._paired_items(number)

    def _changes_rows(self, saved: Sequence[int], live: Sequence[int]) -> bool:
        """Whether these are the two numbers of rows, and differ."""
        rows = prod(self._cut.saved_size), self._cut.size.numel()
        return (prod(saved), prod(live)) == rows and rows[0] != rows[1]

    def views(self, numbers: list[int], values: list[Any]) -> list[View] | None:
        """Within a row, the arrays lie as they did."""
        saved, size = super().views(numbers, values), self._cut.size
        if saved is None or not self._was_cut.issuperset(numbers):
            return saved if self._was_cut.isdisjoint(numbers) else None
        inner = [(offset, strides[len(self._cut.saved_size) :]) for offset, strides in saved]
        row = max(
            offset
            + x.itemsize
            + sum((n - 1) * y for n, y in zip(x.shape[len(size) :], strides, strict=True))
            for x, (offset, strides) in zip(values, inner, strict=True)
        )
        row += -row % max(x.itemsize for x in values)
        outer = [row * prod(size[at + 1 :]) * (n > 1) for at, n in enumerate(size)]
        return [(offset, (*outer, *strides)) for offset, strides in inner]

    def plain(self, saved: Any, live: Any, path: str, is_shared: bool) -> Any:
        """The number of rows, and a shape that starts with the batch size, stay the env's own."""
        cut = self._cut
        if type(live) is not type(saved):
            return saved
        if isinstance(saved, tuple):
            is_shape = all(type(x) is int for x in (*saved, *live))
            rest = live[len(cut.size) :]
            fits = is_shape and (saved, live) == ((*cut.saved_size, *rest), (*cut.size, *rest))
            return live if fits else saved
        if saved == live or cut.is_one_part:
            return saved
        if (saved, live) == (prod(cut.saved_size), cut.size.numel()):
            return live
        if not is_shared:
            raise _tied(path, _DECLARE_NUMBERS)
        return saved


def _joined(graphs: list[list[Node]]) -> list[Node]:
    """One graph that follows the same paths through all. Each array has a list of values."""
    found, numbers = [(0,) * len(graphs)], {(0,) * len(graphs): 0}
    groups: dict[tuple[int, ...], int] = {}

    def join(values: Sequence[Any], path: str) -> Any:
        first = values[0]
        tags = {value[0] if isinstance(value, list) else None for value in values}
        if tags == {"node"}:
            own = tuple(value[1] for value in values)
            if numbers.setdefault(own, len(found)) == len(found):
                found.append(own)
            return ["node", numbers[own]]
        if tags == {"tuple"} and len({len(value[3]) for value in values}) == 1:
            return [*first[:3], [join(x, path) for x in zip(*(y[3] for y in values), strict=True)]]
        if any(repr(value) != repr(first) for value in values):
            raise _tied(path)
        return first

    joined: list[Node] = []
    for own in found:  # It grows as it is read.
        nodes = [graph[at] for graph, at in zip(graphs, own, strict=True)]
        node, path = dict(nodes[0]), nodes[0]["path"]
        outlines = [(x["class"], len(x.get("items", ())), x.get("settings")) for x in nodes]
        if any(repr(outline) != repr(outlines[0]) for outline in outlines):
            raise _tied(path)
        if "items" in node:
            # Workers may have set their attributes in different orders.
            tables = [sorted(x["items"]) if node["kind"] == "object" else x["items"] for x in nodes]
            node["items"] = [
                [join(side, path) for side in zip(*items, strict=True)]
                for items in zip(*tables, strict=True)
            ]
        if "data" in node:
            node["data"], views = [x["data"] for x in nodes], [x.get("view") for x in nodes]
            if all(views) and all(x["view"][1:] == node["view"][1:] for x in nodes):
                group = groups.setdefault(tuple(x["view"][0] for x in nodes), len(joined))
                node["view"] = [group, *node["view"][1:]]
            elif views[0]:
                del node["view"]
        joined.append(node)
    return joined


def _counts_up(array: Any) -> bool:
    return all(type(x := own.item()) is int and x == at for at, own in enumerate(array.reshape(-1)))


def _warn_of_rows(path: str) -> None:
    warnings.warn(
        f"{path} seems to depend on the number of rows, and the snapshot had another in each "
        "process, so rows may now read each other's state. Declare an index of the rows as "
        "ignored, and keep rows' state in arrays that start with the batch size.",
        stacklevel=1,
    )


_DECLARE_NUMBERS = (
    " If that is a number which doesn't depend on the number of rows, such as a count of steps, "
    "name it in declare_state(shared=...)."
)


def _tied(path: str, fix: str = "") -> InputError:
    return InputError(
        f"{path} has state that belongs to no single row, so the snapshot loads only on the "
        f"number of workers that it was saved on.{fix}"
    )
