"""Objects that state may point at, and that a load must not write to."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator
from dataclasses import is_dataclass
from typing import Any

from marl_envs.snapshot.aliases import same_values
from marl_envs.snapshot.objects import children_of, contents_of
from marl_envs.snapshot.save_objects import Node, describe


def is_frozen(value: Any) -> bool:
    return bool(getattr(getattr(type(value), "__dataclass_params__", None), "frozen", False))


def parts_of(settings: Iterable[Any]) -> Iterator[Any]:
    """The containers and dataclasses that plain settings are made of."""
    found, seen = list(settings), set()
    for value in found:  # It grows as it is read.
        is_plain = isinstance(value, dict | list | tuple | set) or is_dataclass(type(value))
        if is_plain and id(value) not in seen:
            seen.add(id(value))
            found += (part for _, part in children_of(contents_of(value)))
            yield value


def is_as_saved(live: Any, nodes: list[Node], number: int, ignored: Container[str]) -> bool:
    """Whether `live` already has all that the node of this number leads to."""
    own, met = describe({"": live}, ignored, backup=True), set()

    def same_node(saved: int, now: int) -> bool:
        if (saved, now) in met:
            return True
        met.add((saved, now))
        one, other = nodes[saved], own[now]
        if one["class"] != other["class"] or repr(one.get("state")) != repr(other.get("state")):
            return False
        if "data" in one:  # It is a list where workers are joined.
            values = one["data"] if isinstance(one["data"], list) else [one["data"]]
            return all(
                x.shape == other["data"].shape and same_values(x, other["data"]) for x in values
            )
        items = [
            sorted(x["items"]) if x["kind"] == "object" else x.get("items", [])
            for x in (one, other)
        ]
        return all_same(*([part for item in x for part in item] for x in items))

    def all_same(saved: list[Any], now: list[Any]) -> bool:
        return len(saved) == len(now) and all(map(same, saved, now))

    def same(saved: Any, now: Any) -> bool:
        tags = {x[0] if isinstance(x, list) else None for x in (saved, now)}
        if tags == {"node"}:
            return same_node(saved[1], now[1])
        if tags == {"tuple"}:
            return saved[2] == now[2] and all_same(saved[3], now[3])
        return repr(saved) == repr(now)

    return same_node(number, 1)
