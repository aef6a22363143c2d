"""Seeds, and where an env's rows lie in a seeded batch."""

from __future__ import annotations

import hashlib
import secrets
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from marl_envs.core.keys import whole_number


def digest(*parts: object) -> int:
    """A signed 64-bit hash that is the same in every process."""
    data = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(data, "little", signed=True)


def checked_seed(seed: Any) -> int:
    """`seed` as an int; for None, one from the operating system."""
    if isinstance(seed, Tensor) and seed.numel() == 1:
        seed = seed.item()
    return secrets.randbits(31) if seed is None else whole_number("seed", seed, 0)


@dataclass(frozen=True)
class Seeding:
    """What an env is told about its place in a seeded batch."""

    seed: int | None  # None keeps the env's own seed, and only places its rows
    first_row: int = 0
    static: bool = False  # every env of a batch gets the same streams
    first_life: int = 0  # in a restarted worker, above the count of any life before the fault

    def of_child(self, index: int, rows: int) -> Seeding:
        return self if self.static else replace(self, first_row=self.first_row + index * rows)


def simulator_seed(seed: int, first_row: int) -> int:
    """A seed for a simulator that takes one number. It is `seed` for the first row.

    It fits 31 bits, which every library accepts, and the later rows' seeds all differ.
    """
    return seed if first_row == 0 else (digest(seed) + first_row * 0x2545F491) % 2**31
