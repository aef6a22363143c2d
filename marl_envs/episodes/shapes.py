"""An env's layout, for data that has other batch dimensions."""

from __future__ import annotations

from dataclasses import replace

import torch

from marl_envs.core.errors import InputError
from marl_envs.core.keys import Key, is_under
from marl_envs.core.layout import Layout
from marl_envs.env.packing import Packer


def packer_for(layout: Layout, size: torch.Size, one_agent: Key | None = None) -> Packer:
    """Packs and unpacks data with `size` in place of the env's batch size.

    The group `one_agent` has a single agent in that data.
    """
    rank = len(layout.batch_size)
    nodes = {}
    for path, own in layout.nodes.items():
        is_cut = one_agent is not None and is_under(path, one_agent)
        nodes[path] = torch.Size((*size, 1, *own[rank + 1 :])) if is_cut else size + own[rank:]
    return Packer(
        replace(
            layout,
            nodes=nodes,
            agent_dims={path: dim - rank + len(size) for path, dim in layout.agent_dims.items()},
        ),
        in_order=True,
    )


def require_time_last(names: list[str | None], noun: str) -> None:
    """`noun` is what the message calls the data."""
    if "time" in names[:-1]:
        raise InputError(
            f"Time must be the last batch dimension; the {noun}'s are named {names}. Move it "
            f"there with {noun}.permute."
        )
