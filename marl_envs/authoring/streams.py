"""Per-row random streams.

A draw is a hash of the seed, the row's flat index, its episode and step, and the draw's place in
the hook that made it. No generator advances, so no row can disturb another.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from marl_envs.core.errors import InputError
from marl_envs.core.seeding import Seeding, checked_seed, digest
from marl_envs.core.state import NotState

_ROW, _EPISODE, _STEP, _SPAWN, _ELEMENT = (
    digest(name) | 1 for name in ("row", "episode", "step", "spawn", "element")
)
# For compiled code, which makes the same draws one at a time.
TERM_WEIGHTS, ELEMENT_WEIGHT = (1, _EPISODE, _STEP, _SPAWN), _ELEMENT
# The SplitMix64 finaliser: shift and multiply twice, then shift.
MIX_SHIFTS, MIX_FACTORS = (30, 27, 31), (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)


def _mix(bits: Tensor) -> Tensor:
    """Torch has no unsigned shift, hence the masks."""
    for shift, factor in zip(MIX_SHIFTS, (*MIX_FACTORS, None), strict=True):
        bits = bits ^ ((bits >> shift) & (2 ** (64 - shift) - 1))
        bits = bits if factor is None else bits * (factor - 2**64)
    return bits


def _row_keys(seed: int, rows: Tensor) -> Tensor:
    return _mix(rows * _ROW + digest(seed))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _salt(hook: str, stream: str, draw: int) -> int:
    return digest(hook, stream, draw)


class RowClock(NotState):
    """Where each row is in its stream. All tensors are `(*B, 1)`."""

    def __init__(self, batch_size: torch.Size, device: torch.device, seed: int | None) -> None:
        self.batch_size = batch_size
        self._zero = torch.zeros((*batch_size, 1), dtype=torch.int64, device=device)
        self.steps = self.spawns = self._zero
        self.one = self._zero + 1  # Adding a tensor is faster than adding a number.
        self._hook = ""
        self._draws: dict[str, int] = {}
        self._seed, self._was_given_seed = checked_seed(seed), seed is not None
        self.reseed(Seeding(None))

    def reseed(self, seeding: Seeding) -> None:
        if seeding.first_row and self._draws and not self._hook and self._was_given_seed:
            warnings.warn(
                "The env drew from self.random before it knew its place in the batch, so envs with "
                "one seed have drawn the same numbers. If it keeps them, draw them at a reset.",
                stacklevel=1,
            )
        self._seed = self._seed if seeding.seed is None else seeding.seed
        rows = torch.arange(self.batch_size.numel(), device=self._zero.device) + seeding.first_row
        self._keys = _row_keys(self._seed, rows.view_as(self._zero))
        self.episodes = self._zero

    def use_streams(self, seed: int, streams: Tensor) -> None:
        """Start the rows with a non-negative entry on the stream of the row with that index."""
        self._keys = torch.where(streams < 0, self._keys, _row_keys(seed, streams))
        self.episodes = torch.where(streams < 0, self.episodes, self._zero)

    def start_episodes(self, rows: Tensor) -> None:
        self.episodes = self.episodes + rows
        self.steps = torch.where(rows, self._zero, self.steps)
        if self.spawns is not self._zero:
            self.spawns = torch.where(rows, self._zero, self.spawns)

    def state(self) -> dict[str, Tensor]:
        return dict(zip(("keys", "episodes", "steps", "spawns"), self.terms(), strict=True))

    def load_state(self, state: dict[str, Tensor]) -> None:
        self._keys, self.episodes, self.steps, self.spawns = (state[name] for name in self.state())

    def enter(self, hook: str) -> None:
        """Count draws from the start of `hook`, which other rows may or may not have caused."""
        self._hook = hook
        self._draws.clear()

    def terms(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """What `bits` sums with the weights `TERM_WEIGHTS`; the last only while spawning."""
        return self._keys, self.episodes, self.steps, self.spawns

    @property
    def hook(self) -> str:
        return self._hook

    def bits(self, stream: str, shape: Sequence[int]) -> Tensor:
        """64 random bits for each element of `(*B, *shape)`."""
        draw = self._draws[stream] = self._draws.get(stream, 0) + 1
        place = self._keys + self.episodes * _EPISODE + self.steps * _STEP
        if self._hook.startswith("spawn"):
            place = place + self.spawns * _SPAWN
        elements = torch.arange(math.prod(shape), device=place.device) * _ELEMENT
        bits = _mix(place + (elements + _salt(self._hook, stream, draw)))
        return bits.view((*self.batch_size, *shape))


class RowRandom(NotState):
    """Random numbers of shape `(*batch_size, *shape)`, each row from its own stream.

    Arrays among the arguments broadcast against that shape. With no `shape`, their
    dimensions after the batch's give it.
    """

    def __init__(self, clock: RowClock, name: str = "") -> None:
        self._clock = clock
        self._name = name

    def stream(self, name: str) -> RowRandom:
        """A separate stream, for draws whose number depends on the data, as in a retry loop."""
        return RowRandom(self._clock, f"{self._name}/{name}")

    def uniform(
        self, low: float | Tensor = 0.0, high: float | Tensor = 1.0, shape: int | Sequence[int] = ()
    ) -> Tensor:
        """Floats from `low` up to, but without, `high`."""
        low, high = self._as_tensor(low), self._as_tensor(high)
        unit = (self._bits(shape, low, high) & (2**24 - 1)).to(torch.float32) * 2.0**-24
        span = _widened(high) - _widened(low)
        # Rounding takes half a step's share from `low`, and gives it to `high`.
        rounded_up = (unit * span + low >= high) * span > 0
        return unit.masked_fill(rounded_up, 0) * span + low

    def normal(
        self, mean: float | Tensor = 0.0, std: float | Tensor = 1.0, shape: int | Sequence[int] = ()
    ) -> Tensor:
        """Normally distributed floats."""
        mean, std = self._as_tensor(mean), self._as_tensor(std)
        bits = self._bits(shape, mean, std)
        # Odd multiples of 2**-24: exact in float32, and strictly between -1 and 1.
        centred = ((bits & (2**24 - 1)) * 2 - (2**24 - 1)).to(torch.float32)
        return torch.erfinv(centred * 2.0**-24) * (math.sqrt(2) * std) + mean

    def integers(
        self, low: float | Tensor, high: float | Tensor, shape: int | Sequence[int] = ()
    ) -> Tensor:
        """Whole numbers from `low` up to, but without, `high`. A float bound makes them floats."""
        low, high = self._as_tensor(low), self._as_tensor(high)
        start, stop = _rounded_up(low), _rounded_up(high)
        span = stop - start
        if isinstance(span, int) and not (span <= 2**63 and -(2**63) <= start < stop <= 2**63):
            limit = "" if span <= 0 else ", within int64 and at most 2**63 apart"
            raise InputError(f"integers() needs low < high{limit}; got low={low}, high={high}.")
        bits = self._bits(shape, low, high) & (2**63 - 1)
        drawn: Tensor = (bits if isinstance(span, int) and span == 2**63 else bits % span) + start
        if any(isinstance(x, int) and abs(x) > 2**24 for x in (start, stop)):
            return drawn  # Floats would round them.
        return drawn if start is low and stop is high else drawn.to((drawn + low + high).dtype)

    def _as_tensor(self, argument: float | Tensor | NDArray[Any]) -> float | Tensor:
        if isinstance(argument, np.ndarray):
            return torch.tensor(argument.copy(), device=self._clock.one.device)
        return int(argument) if isinstance(argument, np.integer) else argument

    def _bits(self, shape: int | Sequence[int], *arguments: Any) -> Tensor:
        sizes = (shape,) if isinstance(shape, int | np.integer) else shape
        rank = len(self._clock.batch_size)
        wider = [x.shape[rank:] for x in arguments if isinstance(x, Tensor) and x.ndim > rank]
        if wider and not sizes:
            sizes = torch.broadcast_shapes(*wider)  # type: ignore[no-untyped-call]
        for own in () if sizes else (x.shape for x in arguments if isinstance(x, Tensor)):
            rows = self._clock.batch_size[rank - len(own) :]
            if any(size not in (1, count) for size, count in zip(own, rows, strict=True)):
                raise InputError(
                    f"An array of shape {tuple(own)} is read as one number for each row, and "
                    f"doesn't fit. To draw so many in each row, pass shape={tuple(own)}."
                )
        return self._clock.bits(self._name, sizes)


def _widened(bound: float | Tensor) -> float | Tensor:
    """The range between narrow integers may overflow."""
    return bound.long() if isinstance(bound, Tensor) and not bound.is_floating_point() else bound


def _rounded_up(bound: Any) -> Any:
    """As a float, the remainder would lose its low bits. A narrow integer's range may overflow."""
    if isinstance(bound, Tensor):
        return bound.ceil().long() if bound.is_floating_point() else bound.long()
    return math.ceil(bound) if isinstance(bound, float | np.floating) else bound
