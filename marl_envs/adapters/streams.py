"""Private random streams for a simulator that draws from the global generators."""

from __future__ import annotations

import os
import random
import threading
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from marl_envs.env.threads import others_draw

_DRAWS = frozenset(
    """
    bernoulli bernoulli_ binomial cauchy_ exponential_ geometric_ log_normal_ multinomial normal
    normal_ poisson rand rand_like randint randint_like randn randn_like random_ randperm uniform_
    """.split()  # noqa: SIM905
)


class _Turns:
    """The global generators are the whole process's, so one stream at a time can have them."""

    lock = threading.RLock()

    @classmethod
    def start_again(cls) -> None:
        cls.lock = threading.RLock()


os.register_at_fork(after_in_child=_Turns.start_again)


def one_thread_at_a_time() -> AbstractContextManager[object]:
    """For a block that changes something of the whole process, and then puts it back."""
    return _Turns.lock


class PrivateStream:
    """Within `with stream:`, draws from the global generators are this stream's."""

    def __init__(self, seed: int, device: torch.device) -> None:
        seed %= 2**63
        self._accelerator = None if device.type == "cpu" else device
        self._places = [torch.device("cpu"), *([device] if self._accelerator else [])]
        self.states: list[Any] = [
            random.Random(seed).getstate(),
            np.random.RandomState(divmod(seed, 2**32)).get_state(),
            *(torch.Generator(place).manual_seed(seed).get_state() for place in self._places),
        ]
        self._way_out: ExitStack | None = None

    def load(self, states: list[Any]) -> None:
        """Those of another stream, which may have been on another device."""
        self.states = (states + self.states[len(states) :])[: len(self.states)]

    def __enter__(self) -> None:
        with ExitStack() as stack:
            stack.enter_context(_Turns.lock)
            self._swap()
            stack.callback(self._swap)
            if _is_only_thread():
                self._swap_torch()
                stack.callback(self._swap_torch)
            else:  # Slower, but another thread's policy can go on drawing from torch's own.
                own = zip(self._places, self.states[2:], strict=True)
                generators = [torch.Generator(place).set_state(state) for place, state in own]
                stack.callback(self._keep, generators)
                stack.enter_context(_DrawsFrom(generators))
            self._way_out = stack.pop_all()

    def __exit__(self, *exception: object) -> None:
        way_out, self._way_out = self._way_out, None
        assert way_out is not None
        way_out.close()

    def _swap(self) -> None:
        own, self.states = self.states, [random.getstate(), np.random.get_state(), *self.states[2:]]
        random.setstate(own[0])
        np.random.set_state(own[1])

    def _swap_torch(self) -> None:
        own, device = self.states, self._accelerator
        self.states = [*own[:2], torch.get_rng_state()]
        torch.set_rng_state(own[2])
        if device is not None:
            module = torch.get_device_module(device)
            self.states.append(module.get_rng_state(device))
            module.set_rng_state(own[3], device)

    def _keep(self, generators: list[torch.Generator]) -> None:
        self.states = [*self.states[:2], *(generator.get_state() for generator in generators)]


def _is_only_thread() -> bool:
    """Most daemons don't count: progress bars and loggers have them, and draw nothing."""
    main = threading.main_thread()
    return not others_draw() and all(x is main or x.daemon for x in threading.enumerate())


class _DrawsFrom(TorchFunctionMode):
    """Gives this thread's random functions a generator."""

    def __init__(self, generators: list[torch.Generator]) -> None:
        super().__init__()
        self._generators = {generator.device.type: generator for generator in generators}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") in _DRAWS and kwargs.get("generator") is None:
            values = (*args, *kwargs.values())
            like = next((x.device for x in values if isinstance(x, Tensor)), None)
            device = torch.device(kwargs.get("device") or like or torch.get_default_device())
            kwargs = {**kwargs, "generator": self._generators.get(device.type)}
        return func(*args, **kwargs)
