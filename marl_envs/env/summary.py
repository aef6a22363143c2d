"""What `repr(env)` says of an env's data."""

from __future__ import annotations

from torchrl.data import Categorical, MultiCategorical, NonTensor, TensorSpec

from marl_envs.core.keys import ALIVE, ROOT, SPAWNING, Key, is_under
from marl_envs.core.layout import Layout
from marl_envs.env.specs import groups_of

_MOST_ENTRIES = 8


def describe(layout: Layout) -> list[str]:
    """A line for the batch, one for each group, and one for the root. Shapes are one agent's."""
    groups, rank = groups_of(layout), len(layout.batch_size)
    owned: dict[Key, dict[str, list[str]]] = {path: {} for path in (*groups, ROOT)}
    for key, spec in {**layout.observations, **layout.actions}.items():
        path = max((path for path in owned if is_under(key, path)), key=len)
        if key[-1] not in (ALIVE, SPAWNING):
            unlike = any(isinstance(part, int) for part in key)
            form = _form(spec, len(layout.nodes[path]) - unlike)
            forms = owned[path].setdefault(_name(key[len(path) :]), [])
            forms += [] if form in forms else [form]
    lines = [f"batch_size {tuple(layout.batch_size)} on {layout.device}"]
    for path, entries in owned.items():
        parts = [f"{name} {' or '.join(forms)}" for name, forms in entries.items()]
        if len(parts) > _MOST_ENTRIES:
            parts[_MOST_ENTRIES - 1 : -1] = [f"{len(parts) - _MOST_ENTRIES} more"]
        size = " x ".join(map(str, layout.nodes[path][rank:]))
        spawns = ", spawning" if path in layout.spawning else ""
        spawns += ", rewards after death" * (path in layout.rewards_after_death)
        if parts:
            head = f"{_name(path)} ({size or 1}{spawns})" if path else "root"
            lines.append(f"{head}: {', '.join(parts)}")
    return lines


def _name(key: Key) -> str:
    return "/".join(part for part in key if isinstance(part, str))


def _form(spec: TensorSpec, leading: int) -> str:
    shape = tuple(spec.shape[leading:])
    if isinstance(spec, NonTensor):
        return "non-tensor"
    dtype = str(spec.dtype).removeprefix("torch.")
    if isinstance(spec, Categorical) and not isinstance(spec, MultiCategorical) and dtype != "bool":
        return f"{shape or ''} of {spec.space.n} choices".lstrip()
    return f"{shape}" if dtype == "float32" else f"{shape} {dtype}"
