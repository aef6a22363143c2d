"""Brings format 1 to format 2. It is the only place that knows format 1's private names."""

from __future__ import annotations

import ast
import re
from typing import Any

from marl_envs.core.engine import Layers
from marl_envs.snapshot.layers import SavedLayer
from marl_envs.snapshot.save_objects import Node

_SEEDS = {"seed": "_seed", "waiting seeds": "seeds"}
_VECTOR = {**_SEEDS, "simulator": "simulator", "restarted": "_restarted", "firsts": "_firsts"}
_GAMES = {**_SEEDS, "envs": "_envs", "alive": "_alive"}
# For each adapter's engine: the declared names, and the attributes that had their values.
_ADAPTERS = {
    "RowsEngine": {**_SEEDS, "envs": "_envs", "vector env": "_owner"},
    "VectorEngine": _VECTOR,
    "UnknownVectorEngine": _VECTOR,
    "_IsaacEngine": _VECTOR,
    "CartPoleEngine": {**_SEEDS, "simulator": "simulator", "generators": "_generators"},
    "ParallelEngine": _GAMES,
    "TurnEngine": _GAMES,
    "_TianshouEngine": {**_SEEDS, "simulator": "simulator"},
}
# Attributes of our envs and transforms that have a new name, or are no state.
_RENAMED = {"_n": "n", "_local_ratio": "local_ratio", "_ends_on_success": "ends_on_success"}
_DROPPED = {"_groups", "_rewards", "_sums", "_states", "_sizes", "_palette", "observe"}
_LINKS = {"_edge", "_lives", "_built"}  # on any env, and never more than a label


def upgraded(layers: Layers) -> Layers:
    return [[_Upgrade(part).part for part in parts] for parts in layers]


class _Upgrade:
    def __init__(self, old: SavedLayer) -> None:
        # The old root moves to the end, and a dict of declared names takes its place.
        self._nodes = nodes = [_moved(node, len(old["graph"])) for node in old["graph"]]
        nodes.append(nodes[0])
        root, text, frames = ["node", len(nodes) - 1], old["settings"], old["frames"]
        kind, settings = nodes[0]["class"], dict[str, Any]()
        if "clock" in frames:
            limit, ending = _fields(r"max_steps=(\w+), ends_when=(.*)", text)
            settings = {"max_steps": ast.literal_eval(limit), "ends_when": ending}
            objects = {"env": root}
        elif kind == "list" and text.startswith("VMAS "):
            name, limit = _fields(r"VMAS (.*), max_steps=(\w+)", text)
            settings = {"scenario": name, "max_steps": ast.literal_eval(limit)}
            objects = self._vmas(root)
        elif kind == "list":
            settings, objects = ({"transforms": text}, {"transforms": root}) if text else ({}, {})
        elif nodes[0]["module"].startswith("marl_envs.adapters."):
            objects = self._adapter(kind, root)
        else:
            objects = {"env": root}
        nodes[0] = self._nodes[self._new("dict", objects)[1]] | {"path": ""}
        self.part = {
            "batch_size": old["batch_size"],
            "settings": settings,
            "rows": frames,
            "graph": nodes,
        }

    def _adapter(self, kind: str, root: Any) -> dict[str, Any]:
        own = self._items(root)
        objects = {name: own[attribute] for name, attribute in _ADAPTERS[kind].items()}
        objects["reset options"] = self._new("dict", {})
        if _ADAPTERS[kind] is _GAMES:
            objects["accounts"] = self._new("dict", {})
        if kind == "RowsEngine":
            rows = list(self._items(objects["envs"]).values())
            copies = [self._items(x) for x in rows if self._nodes[x[1]]["class"] == "OneRow"]
            objects["row seeds"] = self._new("list", [row["_seed"] for row in copies])
            objects["envs"] = self._new("list", [row["_env"] for row in copies] or rows)
        return objects

    def _vmas(self, root: Any) -> dict[str, Any]:
        *entities, scenario, steps, resetter, step_stream, reset_stream = self._items(root).values()
        objects = {
            "entities": self._new("list", entities),
            "scenario": scenario,
            "steps": steps,
            "changed": False,
            "step stream": self._items(step_stream)["_states"],
            "reset stream": self._items(reset_stream)["_states"],
        }
        own = self._items(resetter)
        if "_spare" in own:
            objects.update({"spare": own["_spare"], "spare settings": own["_settings"]})
            objects.update(used=own["_used"], firsts=own.get("_first") or self._new("dict", {}))
        else:
            objects.update(built=self._world(own["_built"]), unplayed=self._world(own["_unplayed"]))
        return objects

    def _world(self, saved: Any) -> Any:
        if saved is None:
            return None
        own = self._items(saved)
        arrays = self._items(own["_rows"])["_saved"]
        return self._new("dict", {"arrays": arrays, "rings": own["_rings"]})

    def _items(self, reference: Any) -> dict[Any, Any]:
        return dict(self._nodes[reference[1]]["items"])

    def _new(self, kind: str, values: Any) -> list[Any]:
        items = [list(x) for x in (values.items() if kind == "dict" else enumerate(values))]
        node = {"kind": kind, "class": kind, "module": "builtins", "path": kind, "items": items}
        self._nodes.append(node)
        return ["node", len(self._nodes) - 1]


def _fields(pattern: str, text: str) -> tuple[str, ...]:
    found = re.fullmatch(pattern, text)
    if found is None:
        raise ValueError(f"Unknown settings: {text}")
    return found.groups()


def _moved(node: Node, root: int) -> Node:
    def value(saved: Any) -> Any:
        if isinstance(saved, list) and saved[0] == "tuple":
            return [*saved[:3], [value(part) for part in saved[3]]]
        return ["node", root] if saved == ["node", 0] else saved

    if "items" not in node:
        return {**node, "view": None}  # It isn't known which arrays shared memory.
    items = [[value(key), value(item)] for key, item in node["items"]]
    if node["kind"] == "object":
        items = [[k, x] for k, x in items if not (k in _LINKS and x == ["fixed", ""])]
        if node["module"].startswith(("marl_envs.worlds.", "marl_envs.transforms.")):
            items = [[_RENAMED.get(k, k), x] for k, x in items if k not in _DROPPED]
    return {**node, "items": items}
