"""Refuses a size that can't fit in memory, before anything is allocated."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torchrl.data import Composite, TensorSpec

from marl_envs.authoring.group import Group, Root
from marl_envs.core.errors import InputError

# A step holds the env's own observations, the caller's input, and a transition and a next input.
# Its last transition is usually still alive too, and a wrapper keeps a time step of its own.
COPIES = 6
_AGENT_BYTES, _ROW_BYTES = 16, 16  # rewards, flags and the clock
_LIMIT_FILES = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"


def row_bytes(groups: Mapping[Any, Group], root: Root, variables: int) -> int:
    """About how much memory one row takes while the env steps."""
    per_step = _ROW_BYTES + sum(map(_spec_bytes, root))
    for group in groups.values():
        own = sum(map(_spec_bytes, (group.observation, group.info, group.action, group.reward)))
        per_step += group.n * (own + _AGENT_BYTES)
    return variables + COPIES * per_step


def require_memory(name: str, rows: int, each: int, device: torch.device | None = None) -> None:
    on_gpu = device is not None and device.type == "cuda"
    limit = torch.cuda.get_device_properties(device).total_memory if on_gpu else memory_limit()
    if rows * each > limit:
        advice = f"Use at most {limit // each:,} rows" if each <= limit else "Make a row smaller"
        raise InputError(
            f"{rows:,} rows of {name} need about {rows * each / 2**30:,.1f} GiB, and "
            f"{device if on_gpu else 'this machine'} has {limit / 2**30:,.1f} GiB. {advice}."
        )


def memory_limit() -> int:
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for file in _LIMIT_FILES:
        with suppress(OSError, ValueError):  # no container, or one without a limit
            limits.append(int(Path(file).read_text()))
    return min(limits)


def _spec_bytes(spec: Any) -> int:
    if isinstance(spec, Mapping | Composite):
        return sum(map(_spec_bytes, spec.values()))
    if isinstance(spec, TensorSpec) and spec.dtype is not None:
        return int(spec.shape.numel() * spec.dtype.itemsize)
    return 0
