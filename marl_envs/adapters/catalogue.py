"""The ids of outside simulators."""

from __future__ import annotations

from functools import partial

from marl_envs.adapters.vmas import catalogue as vmas
from marl_envs.core.entries import Entry


def ids() -> list[str]:
    return [f"vmas/{name}" for name in vmas.scenario_files()]


def entry(id: str) -> Entry | None:
    family, _, name = id.partition("/")
    if family == "vmas" and name in vmas.scenario_files():
        factory = "marl_envs.adapters.vmas.env:make_vmas"
        return Entry(factory, (name,), partial(vmas.check_options, name))
    return None
