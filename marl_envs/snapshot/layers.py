"""One layer's part of a snapshot, and which parts hold a layer's rows."""

from __future__ import annotations

from fractions import Fraction
from math import ceil, floor
from typing import Any, NamedTuple

import torch
from torch import Tensor

from marl_envs.core.engine import Engine, Layers
from marl_envs.core.errors import InputError
from marl_envs.core.keys import FLAGS, TimeStep
from marl_envs.core.layout import Layout
from marl_envs.core.masks import complete_flags
from marl_envs.core.state import Rows
from marl_envs.snapshot.load_objects import Restorer
from marl_envs.snapshot.recut import Cut, Recut
from marl_envs.snapshot.save_objects import describe
from marl_envs.snapshot.settings import (
    plain_settings,
    require_same,
    warn_of_last_draws,
    warn_of_other_defaults,
)

SavedLayer = dict[str, Any]


def save_layers(engine: Engine, backup: bool = False) -> Layers:
    return engine.save(_Whole(backup))


def load_layers(engine: Engine, layers: Layers) -> None:
    engine.load([Span(parts, Fraction(0), Fraction(len(parts))) for parts in layers])


class _Whole(NamedTuple):
    backup: bool

    def __call__(self, engine: Engine) -> SavedLayer:
        return _save_part(engine, self.backup)

    def share(self, index: int, count: int) -> _Whole:
        return self


def _save_part(engine: Engine, backup: bool) -> SavedLayer:
    state, rows = engine.state(), {}
    for name, time_step in state.rows.items():
        if not all(isinstance(value, Tensor) for value in time_step.values()):
            raise InputError("The env can't be saved: it has NonTensor specs.")
        rows[name] = {key: value.detach().to("cpu", copy=True) for key, value in time_step.items()}
    return {
        "batch_size": list(engine.layout.batch_size),
        "settings": plain_settings(state.settings),
        "agents": engine.layout.agents,
        "defaults": plain_settings(state.defaults),
        **({"drawn": state.drawn} if state.drawn else {}),
        "rows": rows,
        "graph": describe(state.objects, state.ignored, backup),
    }


class Span(NamedTuple):
    """The parts that have an engine's rows, which lie from `start` to `stop`, counted in parts."""

    parts: list[SavedLayer]
    start: Fraction
    stop: Fraction

    @property
    def was_reset(self) -> bool:
        return bool(self.parts[0]["rows"]["current"])

    def share(self, index: int, count: int) -> Span:
        width = (self.stop - self.start) / count
        start, stop = self.start + index * width, self.start + (index + 1) * width
        first = floor(start)
        return Span(self.parts[first : ceil(stop)], start - first, stop - first)

    def load_into(self, engine: Engine) -> None:
        state, layout, first = engine.state(), engine.layout, self.parts[0]
        cut = Cut(first["batch_size"], layout.batch_size, self.start, self.stop)
        if not cut.is_one_part and not state.rows_are_independent:
            raise InputError(
                "This simulator's rows share state, so its snapshot loads only on the number of "
                "workers that it was saved on."
            )
        for part in self.parts:
            require_same(part["settings"], plain_settings(state.settings))
            for group, here, there in layout.reordered(part.get("agents", {})):
                raise InputError(
                    f"The snapshot has the agents of {group!r} in the order {there}, and this env "
                    f"has {here}. Make this env with the same order."
                )
        names = {name for name, _ in first["graph"][0]["items"]}
        if names != state.objects.keys() or not first["rows"].keys() <= state.rows.keys():
            raise InputError("The snapshot is of an env with other transforms or wrappers.")
        rows = {name: self._frame(name, cut, layout, state.rows) for name in first["rows"]}
        for name in rows.keys() & {"options", "next_options"}:
            rows[name] = _with_own_options(rows[name], state.rows["next_options"])
        objects = dict(state.objects)
        time_steps = [x for time_step in state.rows.values() for x in time_step.values()]
        arguments = (
            objects,
            state.ignored,
            layout.device,
            [*time_steps, *layout.no_rewards.values()],
        )
        if cut.is_one_part and list(layout.batch_size) == first["batch_size"]:
            Restorer(first["graph"], *arguments).run()
        else:
            Recut([part["graph"] for part in self.parts], cut, *arguments).run()
        engine.load_state(rows, objects)
        defaults = plain_settings(state.defaults)
        for part in self.parts:
            warn_of_other_defaults(part.get("defaults", {}), defaults)
            warn_of_last_draws(part.get("drawn", []), state.drawn)

    def _frame(self, name: str, cut: Cut, layout: Layout, live: Rows) -> dict[Any, Tensor]:
        # A part has rewards only if its last call was a step. No later step reads them.
        saved = [part["rows"][name] for part in self.parts]
        keys = [key for key in saved[0] if all(key in own for own in saved)]
        time_step = {key: cut.rows([own[key] for own in saved]).to(layout.device) for key in keys}
        for key, value in time_step.items():
            like = live[name].get(key, layout.outputs.get(key) if name == "current" else None)
            if like is not None and (like.shape, like.dtype) != (value.shape, value.dtype):
                raise InputError(f"The snapshot's {key} doesn't have this env's shape and dtype.")
        if layout.regained and self.was_reset:
            return _with_regained(time_step, live[name], layout)
        return time_step


def _with_regained(saved: TimeStep, live: TimeStep, layout: Layout) -> TimeStep:
    """Gives a group the flags that a transform had dropped, and zeros for its other new entries."""
    groups = {key[:-1] for key in layout.regained}
    new = {
        key for key in live.keys() - saved.keys() - layout.no_rewards.keys() if key[:-1] in groups
    }
    filled = {**saved, **{key: torch.zeros_like(live[key]) for key in new}}
    for path in groups:
        keys = [(*path, name) for name in FLAGS]
        if keys[0] in saved and new.intersection(keys):
            done, terminated, truncated = map(saved.get, keys)
            flags = complete_flags(done, terminated, truncated, torch.zeros_like(saved[keys[0]]))
            filled.update(zip(keys, flags, strict=True))
    return filled


def _with_own_options(saved: dict[Any, Tensor], own: dict[Any, Tensor]) -> dict[Any, Tensor]:
    """A reset option that the env has gained since the snapshot keeps its value."""
    for name in saved.keys() - own.keys():
        raise InputError(
            f"The snapshot is of another env: it has the reset option {name!r}, and this env has "
            f"{list(own) or 'none'}. Make this env with the same options."
        )
    return {name: saved[name] if name in saved else value.clone() for name, value in own.items()}
