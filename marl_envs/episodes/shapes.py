"""An env's layout, for data that has other batch dimensions."""

from __future__ import annotations

from dataclasses import replace

import torch

from marl_envs.core.layout import Layout
from marl_envs.env.packing import Packer


def packer_for(layout: Layout, size: torch.Size) -> Packer:
    """Packs and unpacks data with `size` in place of the env's batch size."""
    rank = len(layout.batch_size)
    return Packer(
        replace(
            layout,
            nodes={path: size + own[rank:] for path, own in layout.nodes.items()},
            agent_dims={path: dim - rank + len(size) for path, dim in layout.agent_dims.items()},
        )
    )
