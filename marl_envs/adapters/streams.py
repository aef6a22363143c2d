"""Private random streams for a simulator that draws from the global generators."""

from __future__ import annotations

import random
from typing import Any

import numpy as np
import torch


class PrivateStream:
    """Within `with stream:`, the global generators are this stream's."""

    def __init__(self, seed: int, device: torch.device) -> None:
        seed %= 2**63
        self._accelerator = None if device.type == "cpu" else device
        places = [torch.device("cpu"), *([device] if self._accelerator else [])]
        self.states: list[Any] = [
            random.Random(seed).getstate(),
            np.random.RandomState(divmod(seed, 2**32)).get_state(),
            *(torch.Generator(place).manual_seed(seed).get_state() for place in places),
        ]

    def load(self, states: list[Any]) -> None:
        """Those of another stream, which may have been on another device."""
        self.states = (states + self.states[len(states) :])[: len(self.states)]

    def __enter__(self) -> None:
        self._swap()

    def __exit__(self, *exception: object) -> None:
        self._swap()

    def _swap(self) -> None:
        states, device = self.states, self._accelerator
        self.states = [random.getstate(), np.random.get_state(), torch.get_rng_state()]
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])
        if device is not None:
            module = torch.get_device_module(device)
            self.states.append(module.get_rng_state(device))
            module.set_rng_state(states[3], device)
