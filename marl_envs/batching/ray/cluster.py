"""Joins the user's Ray cluster, and tells whether it has room."""

from __future__ import annotations

import math
import time
from typing import Any

from marl_envs.core.errors import InputError
from marl_envs.extras import require

# What one actor reserves, under Ray's names: "CPU", "GPU", and custom ones.
Needs = dict[str, float]

_RELEASE_SECONDS = 5.0  # Ray takes a moment to count a killed actor's resources as free.


def join() -> Any:
    """The `ray` module, connected. Any other call would have Ray start a cluster by itself."""
    ray = require("ray", "ray")
    if not ray.is_initialized():
        try:
            ray.init(address="auto")
        except ConnectionError as error:
            raise InputError(
                "There is no Ray cluster to join. Call ray.init() first for one on this machine, "
                "or start one with 'ray start' and set RAY_ADDRESS."
            ) from error
    return ray


def too_small(ray: Any, needs: Needs, actors: int) -> str | None:
    """Why the living nodes could not hold that many actors even if they were idle."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    room = sum(_room(node, needs) for node in nodes)
    if room >= actors:
        return None
    have = {name: sum(node.get(name, 0) for node in nodes) for name in needs}
    return (
        f"the Ray cluster has room for {room} of {actors} workers that need {_listed(needs)} each: "
        f"its {len(nodes)} node(s) have {_listed(have)}. Ask for less, or add nodes"
    )


def too_busy(ray: Any, needs: Needs, actors: int) -> str | None:
    """Why that many more actors could not start now."""
    deadline = time.monotonic() + _RELEASE_SECONDS
    while _room(free := ray.available_resources(), needs) < actors:
        if time.monotonic() > deadline:
            left = {name: free.get(name, 0) for name in needs}
            return (
                f"{actors} worker(s) need {_listed(needs)} each, but other work leaves only "
                f"{_listed(left)} of the Ray cluster free, or a node has just been lost. Ask for "
                "less, close other envs, or add nodes"
            )
        time.sleep(0.1)
    return None


def _room(resources: dict[str, float], needs: Needs) -> float:
    # The margin is for fractions such as 0.1, which are not exact.
    fits = (int(resources.get(name, 0) / amount + 1e-6) for name, amount in needs.items())
    return min(fits, default=math.inf)


def _listed(amounts: dict[str, float]) -> str:
    return ", ".join(f"{amount:g} {name}" for name, amount in amounts.items())
