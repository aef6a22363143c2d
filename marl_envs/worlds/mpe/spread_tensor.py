"""`mpe/simple_spread_tensor`: `simple_spread` in tensor operations, for any device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from marl_envs.authoring.env import MultiAgentEnv
from marl_envs.core.keys import whole_number
from marl_envs.env.render import Image
from marl_envs.worlds.mpe.base import BLUE, GREY, Kind, floats, picture, time_limit
from marl_envs.worlds.mpe.physics import DAMPING, SOFTNESS, STIFFNESS, THRUST, TIME_STEP
from marl_envs.worlds.mpe.spread import COVERED, SIZE
from marl_envs.worlds.options import share, switch
from marl_envs.worlds.render import one_row


class TensorSpread(MultiAgentEnv):
    def __init__(
        self,
        batch_size: int | Sequence[int] = (),
        *,
        N: int = 3,
        local_ratio: float = 0.5,
        max_cycles: int | None = None,
        max_steps: int | None = None,
        continuous_actions: bool = False,
        terminate_on_success: bool = False,
        **settings: Any,
    ) -> None:
        n = whole_number("N", N, 1)
        group = Kind(n, 6 * n).group(switch("continuous_actions", continuous_actions))
        limit = time_limit(max_cycles, max_steps)
        super().__init__(
            {"agent": group}, batch_size, state=floats(6 * n * n), max_steps=limit, **settings
        )
        self.n, self.local_ratio = n, share("local_ratio", local_ratio)
        self.ends_on_success = switch("terminate_on_success", terminate_on_success)
        self.position = torch.zeros(
            (*self.batch_size, n, 2), dtype=torch.float32, device=self.device
        )
        self.velocity, self.landmarks = self.position.clone(), self.position.clone()
        self.declare_state(
            per_row=["position", "velocity", "landmarks"],
            settings=["n", "local_ratio", "ends_on_success"],
        )

    def on_reset(self, mask: Tensor) -> None:
        rows = mask[..., None, None]
        position, landmarks = self.random.uniform(-1, 1, (2, self.n, 2)).unbind(-3)
        self.position = torch.where(rows, position, self.position)
        self.landmarks = torch.where(rows, landmarks, self.landmarks)
        self.velocity = self.velocity.masked_fill(rows, 0)

    def on_step(self, actions: dict[Any, Any]) -> dict[Any, Any]:
        action = actions["agent"]
        if action.is_floating_point():
            move = action.clamp(0, 1)
        else:
            move = (action.unsqueeze(-1) == torch.arange(5, device=self.device)).float()
        force = (move[..., 2::2] - move[..., 1::2]) * THRUST

        towards = _offsets(self.position, self.position)
        apart = towards.norm(dim=-1, keepdim=True)
        depth = functional.softplus(2 * SIZE - apart, beta=1 / SOFTNESS)
        # An agent's offset to itself is 0, and so is that force.
        force = force - STIFFNESS * (towards / apart.clamp(min=1e-12) * depth).sum(-2)
        self.position = self.position + self.velocity * TIME_STEP
        self.velocity = self.velocity * (1 - DAMPING) + force * TIME_STEP

        gaps = _offsets(self.landmarks, self.position).norm(dim=-1).amin(-1)
        collisions = (_offsets(self.position, self.position).norm(dim=-1) < 2 * SIZE).sum(-1) - 1
        ratio = self.local_ratio
        reward = -gaps.sum(-1, keepdim=True) * (1 - ratio) - collisions * ratio
        success = (gaps < COVERED).all(-1) & self.ends_on_success
        return {"agent": {"reward": reward}, "terminated": success}

    def observe(self) -> dict[Any, Any]:
        n, size = self.n, self.batch_size
        pairs = _offsets(self.position, self.position).flatten(-3, -2)
        # Without the first pair, each agent's pair with itself ends a run of n + 1.
        others = pairs[..., 1:, :].reshape(*size, n - 1, n + 1, 2)[..., :n, :]
        others = others.reshape(*size, n, 2 * (n - 1))
        landmarks = _offsets(self.position, self.landmarks).flatten(-2)
        silence = torch.zeros_like(others)
        seen = torch.cat([self.velocity, self.position, landmarks, others, silence], -1)
        return {"agent": seen, "state": seen.flatten(-2)}

    def render(self, row: int = 0) -> Image:
        """The row with this flat index, as `(400, 400, 3)` RGB bytes."""
        values = one_row(self, {"agents": self.position, "landmarks": self.landmarks}, row)
        points, n = np.concatenate(list(values.values())), self.n
        return picture(points, [SIZE] * n + [0.05] * n, [BLUE] * n + [GREY] * n)


def _offsets(origins: Tensor, targets: Tensor) -> Tensor:
    """`(*B, origin, target, 2)`."""
    return targets.unsqueeze(-3) - origins.unsqueeze(-2)
