"""The ids of outside simulators."""

from __future__ import annotations

from functools import partial

from marl_envs.adapters.vmas import catalogue as vmas
from marl_envs.entries import Entry

# Families that take any name their library knows. Listing those would mean importing it.
_OPEN = {
    "brax": "marl_envs.adapters.brax:make_brax",
    "envpool": "marl_envs.adapters.envpool.env:make_envpool",
    "gymnasium": "marl_envs.adapters.gymnasium.env:make_gymnasium",
    "jaxmarl": "marl_envs.adapters.jaxmarl.env:make_jaxmarl",
    "pettingzoo": "marl_envs.adapters.pettingzoo.env:make_pettingzoo",
}


def ids() -> list[str]:
    return [f"vmas/{name}" for name in vmas.scenario_files()]


def entry(id: str) -> Entry | None:
    family, _, name = id.partition("/")
    if family == "vmas":
        vmas.require_vmas()
    if family == "vmas" and name in vmas.scenario_files():
        factory = "marl_envs.adapters.vmas.env:make_vmas"
        return Entry(factory, (name,), partial(vmas.check_options, name))
    return Entry(_OPEN[family], (name,)) if family in _OPEN and name else None
