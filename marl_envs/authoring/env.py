"""`MultiAgentEnv`: an env written in tensor operations over the batch."""

from __future__ import annotations

import math
import warnings
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from marl_envs import limits
from marl_envs.authoring.group import Group, Root, layout_of, read_groups
from marl_envs.authoring.lives import LivesEngine
from marl_envs.authoring.streams import RowRandom
from marl_envs.core.engine import Engine
from marl_envs.core.errors import InputError
from marl_envs.core.keys import nested_key, show, whole_number
from marl_envs.core.state import DeclaresState
from marl_envs.env.base import Env, default_device

_HOOK_FOR = {"_step": "on_step", "_reset": "on_reset"}
_PROVIDED = frozenset({"alive", "steps", "options", "random"})


class AuthoredEnv(DeclaresState, Env):
    """What `MultiAgentEnv` and `KernelEnv` share: all but the form of their hooks."""

    _lives: Any  # the engine, with its `status`, `clock` and `options`

    def __init__(
        self,
        groups: Mapping[Any, Group],
        batch_size: int | Sequence[int] = (),
        *,
        state: Any = None,
        max_steps: int | None = None,
        ends_when: Any = None,
        options: Mapping[str, Any] | None = None,
        seed: int | None = None,
        device: Any = None,
        reward: Any = None,
        info: Any = None,
    ) -> None:
        sizes = batch_size if isinstance(batch_size, Sequence) else (batch_size,)
        size = torch.Size(whole_number("batch_size", n, 1) for n in sizes)
        limits.ROWS.check(math.prod(size))
        device = default_device(device)
        super().__init__(batch_size=size, device=device)
        paths = read_groups(groups)
        layout = layout_of(paths, Root(state, reward, info), size, device)
        if not self._can_spawn():
            for path in (path for path, group in paths.items() if group.respawn):
                raise InputError(
                    f"{show(path)} has respawn=True, so {type(self).__name__} needs an "
                    "on_spawn method that starts those agents' new lives."
                )
            layout = replace(layout, whole_rows_only=frozenset(paths))
        limit = None if max_steps is None else whole_number("max_steps", max_steps, 1)
        defaults = {name: _option(name, x).to(device) for name, x in (options or {}).items()}
        self.__dict__["_lives"] = self._engine(paths, layout, limit, ends_when, defaults, seed)
        self._attach(self._lives)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name, hook in _HOOK_FOR.items():
            if name in vars(cls):
                raise TypeError(f"{cls.__name__}.{name} would be skipped. Write {hook} instead.")

    def _can_spawn(self) -> bool:
        raise NotImplementedError

    def _engine(self, *settings: Any) -> Engine:
        raise NotImplementedError

    @property
    def alive(self) -> dict[Any, Tensor]:
        """Each group's living agents, `(*B, n)`."""
        levels, status = self._lives.layout.tree.below, self._lives.status
        return {nested_key(x.path): status[x.alive].squeeze(-1).clone() for x in levels}

    @property
    def steps(self) -> Tensor:
        """Each row's steps in this episode, `(*B,)`. In `on_step` it includes the present one."""
        steps: Tensor = self._lives.clock.steps
        return steps.squeeze(-1).clone()

    @property
    def options(self) -> dict[str, Tensor]:
        """The reset options of each row's episode, `(*B, ...)`."""
        return {name: value.clone() for name, value in self._lives.options.items()}

    def __setattr__(self, name: str, value: Any) -> None:
        # Rebinding state is an author's commonest statement, and nn.Module makes it slow.
        if type(value) is Tensor and type(self.__dict__.get(name)) is Tensor:
            self.__dict__[name] = value
        elif name in _PROVIDED:
            raise AttributeError(f"The env keeps self.{name} for you; use another name.")
        else:
            if name == "max_steps" and "_lives" in self.__dict__:
                self._warn_of_other_limit(value)
            super().__setattr__(name, value)

    def _warn_of_other_limit(self, value: Any) -> None:
        limit = self._lives.state().settings["max_steps"]
        if limit is not None and isinstance(value, int) and value != limit:
            warnings.warn(
                f"Setting max_steps doesn't change the limit of {limit} that this env was made "
                "with. For a limit that changes, add transforms.StepCounter and set its max_steps.",
                stacklevel=3,
            )


class MultiAgentEnv(AuthoredEnv):
    """Subclass this, declare the groups, and write `on_reset`, `on_step` and `observe`.

    Below, `B` is the batch size and `n` a group's size.

    Args:
        groups: each group's name and `Group`. A tuple of names nests a group.
        batch_size: the number of rows, or a shape; `()` for a single one.
        state: the spec of one row's global state, which `observe` then gives as "state".
        max_steps: a time limit, reported as a truncation.
        ends_when: "all" or "any" agents are done, or all of the group named. The default is "all",
            unless `on_step` returns a root "terminated" of its own.
        options: the names of reset options, each with one row's default value.
        seed: for `self.random`. Without one, each env is different.
        device: where the env's tensors live.
        reward: the spec of a reward for the whole team, which `on_step` then gives as "reward".
        info: the spec of a row's further values, such as `won`, which `observe` gives as "info".
    """

    @abstractmethod
    def on_reset(self, mask: Tensor) -> Mapping[Any, Any] | None:
        """Start a new episode in the rows of the `(*B,)` mask, and change no other row.

        May return `{group: {"alive": (*B, n)}}` for agents that are absent at first, and
        `{"terminated": (*B,)}` for starts that are already solved, which are drawn again.
        """

    @abstractmethod
    def on_step(self, actions: dict[Any, Any]) -> Mapping[Any, Any]:
        """Advance every row, given each group's `(*B, n, ...)` action.

        Returns `{group: {"reward": (*B, n)}}`. A group may add "terminated", "truncated" and
        "spawn", each `(*B, n)`; the root may add "terminated" and "truncated", each `(*B,)`.
        It has "reward", `(*B,)`, if that is declared. A vector reward has one dimension more.
        """

    @abstractmethod
    def observe(self) -> Mapping[Any, Any]:
        """Return `{group: (*B, n, ...)}` for every row, and change nothing.

        A group with more to give has a dict: "observation", "info", "acting", "action_mask".
        The root has "state" and "info", if they are declared.
        """

    def on_spawn(self, group: Any, mask: Tensor) -> None:
        """Start a new life for the agents in the `(*B, n)` mask, and change no other agent."""

    @property
    def random(self) -> RowRandom:
        """Random numbers, `(*B, ...)`, from each row's own stream."""
        return RowRandom(self._lives.clock)

    def _can_spawn(self) -> bool:
        return type(self).on_spawn is not MultiAgentEnv.on_spawn

    def _engine(self, *settings: Any) -> LivesEngine:
        return LivesEngine(self, *settings)


def _option(name: str, default: Any) -> Tensor:
    try:
        value = torch.as_tensor(
            default.copy() if isinstance(default, np.ndarray) else default
        ).clone()
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"The reset option {name!r} needs numbers; got {default!r}.") from None
    return value.float() if isinstance(default, np.ndarray) and value.is_floating_point() else value
