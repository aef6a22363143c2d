"""What the particle worlds share: specs, variables, options and drawing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torchrl.data import Bounded, Categorical, Unbounded

from marl_envs.authoring.group import Group
from marl_envs.authoring.kernel.env import KernelEnv
from marl_envs.authoring.kernel.memory import COPIES, require_memory
from marl_envs.core.errors import InputError
from marl_envs.core.keys import whole_number
from marl_envs.env.render import Image
from marl_envs.worlds.mpe.physics import MOVES
from marl_envs.worlds.options import switch
from marl_envs.worlds.render import Colour, canvas, disc, one_row

BLUE, RED, GREEN = (0.35, 0.35, 0.85), (0.85, 0.35, 0.35), (0.35, 0.85, 0.35)
GREY = (0.25, 0.25, 0.25)
_PIXELS, _CYCLES = 400, 25


class Kind(NamedTuple):
    """The agents of one group."""

    n: int
    width: int  # of an observation
    size: float = 0.05
    moves: bool = True
    words: int = 0
    figures: int = 0  # in its benchmark data

    def group(self, continuous: bool, benchmark: bool = False) -> Group:
        if continuous:
            action = Bounded(0, 1, (MOVES * self.moves + self.words,), dtype=torch.float32)
        else:
            action = Categorical((MOVES if self.moves else 1) * max(self.words, 1))
        info = floats(self.figures if benchmark else 0)
        return Group(self.n, floats(self.width), action, info=info)


def floats(width: int) -> Any:
    return Unbounded(width, dtype=torch.float32) if width else None


def time_limit(max_cycles: int | None, max_steps: int | None) -> int:
    if max_cycles is None:
        return _CYCLES if max_steps is None else max_steps
    if max_steps not in (None, max_cycles):
        raise InputError(f"max_cycles={max_cycles} and max_steps={max_steps} disagree; give one.")
    return whole_number("max_cycles", max_cycles, 1)


def picture(points: Any, sizes: Sequence[float], colours: Sequence[Colour]) -> Image:
    """Discs, the first on top, in a view that widens to keep them all in sight."""
    image = canvas(_PIXELS, _PIXELS, (1, 1, 1))
    scale = _PIXELS / 2 / max(1.2, float(np.abs(points).max()) + max(sizes))
    for (x, y), size, colour in reversed(list(zip(points, sizes, colours, strict=True))):
        disc(image, _PIXELS / 2 + x * scale, _PIXELS / 2 - y * scale, size * scale, colour)
    return image


def _both(first: Any, second: Any) -> Any:
    def hook(row: Any) -> None:
        first(row)
        second(row)

    return hook


class ParticleEnv(KernelEnv):
    """Agents are numbered through all groups, in the order of `kinds`."""

    def __init__(
        self,
        batch_size: int | Sequence[int],
        kinds: dict[str, Kind],
        landmarks: int,
        landmark_size: float = 0.05,
        *,
        variables: dict[str, Any] | None = None,
        constants: dict[str, Any] | None = None,
        max_cycles: int | None = None,
        max_steps: int | None = None,
        continuous_actions: bool = False,
        benchmark_data: bool = False,
        **settings: Any,
    ) -> None:
        continuous = switch("continuous_actions", continuous_actions)
        benchmark = switch("benchmark_data", benchmark_data)
        if benchmark:
            self.__dict__["observe"] = _both(self.observe, self.benchmark)
        width = sum(kind.n * kind.width for kind in kinds.values())
        # It grows with the square of the agents, and even its spec holds a row of it.
        require_memory(type(self).__name__, 1, COPIES * 2 * 4 * width)
        sizes = [kind.size for kind in kinds.values() for _ in range(kind.n)]
        # Contacts are stiff enough to blow float32's rounding up within an episode.
        motion = {name: np.zeros((len(sizes), 2)) for name in ("position", "velocity", "force")}
        super().__init__(
            {name: kind.group(continuous, benchmark) for name, kind in kinds.items()},
            batch_size,
            variables={**motion, "landmarks": np.zeros((landmarks, 2)), **(variables or {})},
            constants={"size": sizes, **(constants or {})},
            state=floats(width),
            max_steps=time_limit(max_cycles, max_steps),
            **settings,
        )
        self._sizes = sizes + [landmark_size] * landmarks
        self.declare_state(ignored=["_sizes", "observe"])

    @staticmethod
    def benchmark(row: Any) -> None:
        """Write each group's `info`."""

    def render(self, row: int = 0) -> Image:
        """The row with this flat index, as `(400, 400, 3)` RGB bytes."""
        values = one_row(self, self.variables, row)
        points = np.concatenate([values["position"], values["landmarks"]])
        return picture(points, self._sizes, self._colours(values))

    def _colours(self, values: dict[str, Any]) -> list[Colour]:
        """Of the agents, then of the landmarks."""
        raise NotImplementedError
