"""Sizes that can only be mistakes. They are refused before any memory or process is spent."""

from __future__ import annotations

from typing import NamedTuple

from marl_envs.core.errors import InputError


class Limit(NamedTuple):
    most: int
    what: str
    fix: str

    def check(self, count: int) -> int:
        if count > self.most:
            raise InputError(f"The limit is {self.most:,} {self.what}; got {count:,}. {self.fix}.")
        return count


ROWS = Limit(2**24, "rows in an env", "Take more steps with fewer rows")
SIMULATORS = Limit(2**16, "single envs in one process", "Use fewer, or spread them over workers")
WORKERS = Limit(2**10, "worker processes", "Use about one for each core, with many rows in each")
ACTORS = Limit(2**13, "Ray actors", "Use fewer, with many rows in each")
EPISODES = Limit(10**7, "episodes in one call", "Play them over several calls")
STEPS = Limit(10**9, "steps in one call", "Play them over several calls")
FRAMES = Limit(10**5, "steps in a GIF", "Play fewer")
