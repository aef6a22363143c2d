"""Conversion between time steps and TensorDicts."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from functools import lru_cache, partial
from itertools import filterfalse
from types import CodeType
from typing import Any, NamedTuple

import torch
from tensordict import LazyStackedTensorDict, TensorDict, TensorDictBase
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from marl_envs.core.internals import clone_all, entries, shallow_copy, unchecked_tensordict
from marl_envs.core.keys import NEXT, ROOT, Key, TimeStep, is_under
from marl_envs.core.layout import Layout
from marl_envs.env.specs import as_tensorclasses

_MOST_PLANS = 64

Builder = Callable[[list[Any]], TensorDictBase]


class _Build(NamedTuple):
    """One TensorDict to make from a list of values, to which it is then added."""

    places: tuple[tuple[str, int], ...]  # by name
    batch_size: torch.Size
    agents: tuple[int, ...]  # of an unlike group: where each agent's own entries are
    agent_dim: int


class Packer:
    """Packs and unpacks the data of one layout. Neither direction copies a tensor.

    `unpack` passes over the keys in `skip`. With `in_order`, packed entries follow the specs:
    whoever joins the parts of an observation needs one order in inputs and under "next".
    """

    def __init__(self, layout: Layout, skip: Collection[Key] = (), in_order: bool = False) -> None:
        self._order = tuple(_also_under_next(layout.outputs)) if in_order else ()
        self._device = layout.device
        self._nodes = _also_under_next(layout.nodes)
        self._agent_dims = _also_under_next(layout.agent_dims)
        self._classes = _also_under_next(layout.classes)
        self._declared = set(
            _also_under_next({**layout.outputs, **layout.actions, **layout.states})
        )
        skipped, leaves, nodes = map(_by_parent, (skip, self._declared, self._nodes))
        self._names = {
            path: (skipped[path], leaves[path], nodes[path]) for path in {*self._nodes, *leaves}
        }
        self._plans: dict[tuple[Key, ...], Builder] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_plans": {}}

    def pack(self, time_step: TimeStep) -> TensorDictBase:
        return self.pack_values(tuple(time_step), list(time_step.values()))

    def pack_values(self, keys: tuple[Key, ...], values: list[Any]) -> TensorDictBase:
        build = self._plans.get(keys)
        if build is None:
            build = self.builder({key: at for at, key in enumerate(keys)}, len(keys))
            if not is_dynamo_compiling():
                remember(self._plans, keys, build)
        return build(values)

    def builder(self, places: dict[Key, int], count: int) -> Builder:
        """What makes a TensorDict from a list of `count` values, with each key's at its place."""
        plan: list[_Build] = []
        places = {**{key: places[key] for key in self._order if key in places}, **places}
        self._plan(ROOT, places, count, self._nodes[ROOT], plan)
        if self._agent_dims or self._classes or is_dynamo_compiling():
            return partial(self._follow, plan)
        return _as_expression(plan, count, self._device)

    def _follow(self, plan: list[_Build], values: list[Any]) -> TensorDictBase:
        values = list(values)
        for places, size, agents, dim in plan:
            source = {name: values[at] for name, at in places}
            data = unchecked_tensordict(source, size, self._device)
            if agents:
                parts = zip(agents, data.unbind(dim), strict=True)
                data = LazyStackedTensorDict(
                    *(values[at].update(shared) for at, shared in parts), stack_dim=dim
                )
            values.append(data)
        return as_tensorclasses(data, self._classes) if self._classes else data

    def unpack(
        self, data: TensorDictBase, path: Key = ROOT, time_step: TimeStep | None = None
    ) -> TimeStep:
        """The entries of `data`. A nested TensorDict that no spec mentions stays in one piece."""
        time_step = {} if time_step is None else time_step
        if path in self._agent_dims:
            self._unpack_agents(data, path, time_step)
            return time_step
        own, (skipped, leaves, nodes) = entries(data), self._names[path]
        for name in filterfalse(skipped.__contains__, own):
            value = own[name]
            if name in leaves and type(value) is Tensor:
                time_step[leaves[name]] = value
                continue
            if name in nodes and (type(value) is TensorDict or not isinstance(value, Tensor)):
                self.unpack(value, nodes[name], time_step)
                continue
            key, size = (*path, name), self._nodes[path]
            if isinstance(value, Tensor):
                fits = data.batch_size == size or value.shape[: len(size)] == size
                if fits or _matters(key, self._declared):
                    time_step[key] = value
            elif not path or data.batch_size == size or key in self._declared:
                time_step[key] = shallow_copy(value)
        return time_step

    def _unpack_agents(self, data: TensorDictBase, path: Key, time_step: TimeStep) -> None:
        dim, size = self._agent_dims[path], self._nodes[path]
        if data.batch_size != size:
            data = data.copy()
            try:
                data.batch_size = size
            except RuntimeError:
                return  # Nothing in it is per agent; the caller reports what is missing.
        own = [self.unpack(agent, (*path, index)) for index, agent in enumerate(data.unbind(dim))]
        for key in list(own[0]):
            rest = key[len(path) + 1 :]
            parts = [agent.get((*path, index, *rest)) for index, agent in enumerate(own)]
            shared = (*path, *rest)
            is_node = shared in self._nodes and not isinstance(own[0][key], Tensor)
            if (is_node or _matters(shared, self._declared)) and all(
                part is not None and part.shape == own[0][key].shape for part in parts
            ):
                value = torch.stack([x.pop((*path, at, *rest)) for at, x in enumerate(own)], dim)
                if is_node:
                    self.unpack(value, shared, time_step)
                else:
                    time_step[shared] = value
        for agent in own:
            time_step.update(agent)

    def _plan(
        self, path: Key, places: dict[Key, int], count: int, outer: torch.Size, plan: list[_Build]
    ) -> int:
        """Add the steps that build the TensorDict at `path`, and return its place in the list."""
        if path in places:
            return places[path]
        size, dim = self._nodes.get(path, outer), self._agent_dims.get(path)
        parts = dict.fromkeys(key[len(path)] for key in places if is_under(key, path))
        names = tuple(part for part in parts if isinstance(part, str))
        found = [self._plan((*path, name), places, count, size, plan) for name in names]
        indices = range(0 if dim is None else size[dim])
        agents = tuple(self._plan((*path, index), places, count, size, plan) for index in indices)
        plan.append(_Build(tuple(zip(names, found, strict=True)), size, agents, dim or 0))
        return count + len(plan) - 1


def remember(plans: dict[tuple[Key, ...], Any], keys: tuple[Key, ...], plan: Any) -> None:
    """Callers choose the keys, so there may be no end to them."""
    if len(plans) >= _MOST_PLANS:
        plans.clear()
    plans[keys] = plan


def _as_expression(plan: list[_Build], count: int, device: torch.device) -> Builder:
    """Nested dict displays take half the time of loops. No key's text goes into the code."""
    known: dict[str, Any] = {"new": unchecked_tensordict, "device": device}

    def constant(value: Any) -> str:
        known[name := f"c{len(known)}"] = value
        return name

    parts = [f"values[{at}]" for at in range(count)]
    for build in plan:
        items = ", ".join(f"{constant(name)}: {parts[at]}" for name, at in build.places)
        parts.append(f"new({{{items}}}, {constant(build.batch_size)}, device)")
    function: Builder = eval(_code(parts[-1]), known)
    return function


@lru_cache(maxsize=256)
def _code(expression: str) -> CodeType:
    return compile(f"lambda values: {expression}", "<packing>", "eval")


def copied(time_step: dict[Any, Tensor]) -> dict[Any, Tensor]:
    return dict(zip(time_step, clone_all(tuple(time_step.values())), strict=True))


def _matters(key: Key, declared: set[Key]) -> bool:
    """Whether a key is read by the env, and so must be seen even if its shape is wrong."""
    return key in declared or "reset" in str(key[-1]).lower() or key[-1] == "_step"


def _by_parent(keys: Iterable[Key]) -> defaultdict[Key, dict[Any, Key]]:
    """The keys at each path, by name."""
    found = defaultdict[Key, dict[Any, Key]](dict)
    for key in filter(None, keys):
        found[key[:-1]][key[-1]] = key
    return found


def _also_under_next(table: dict[Key, Any]) -> dict[Key, Any]:
    return {**table, **{(NEXT, *key): value for key, value in table.items()}}
