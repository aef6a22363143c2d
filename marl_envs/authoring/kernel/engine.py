"""`LivesEngine` with kernels for hooks. Only the calls differ; the rules are all inherited."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from operator import is_
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchrl.data import Bounded

from marl_envs.authoring.kernel.fields import WANTED, Fields, plans_of
from marl_envs.authoring.lives import SPAWN, LivesEngine
from marl_envs.core.conform import conform
from marl_envs.core.engine import NO_ARGS, ResetArgs
from marl_envs.core.errors import InputError
from marl_envs.core.keys import ROOT, Frame
from marl_envs.core.masks import Level, Masks
from marl_envs.core.seeding import digest

Kernel = Callable[[Sequence[Tensor], Tensor | None, int], None]


class Declaration(NamedTuple):
    """What a `KernelEnv` declares, beyond what any authored env does."""

    variables: dict[str, Tensor]  # one row's, as each episode starts
    constants: dict[str, Tensor]
    flags: Iterable[Any]
    kernel: Callable[[str, Fields], Kernel | None]  # by the hook's name


class KernelEngine(LivesEngine):
    def __init__(self, env: Any, declared: Declaration, *settings: Any) -> None:
        super().__init__(env, *settings)
        layout, size = self.layout, self.layout.batch_size
        self._env = env
        self._plans = plans_of(layout, self._groups, self._seen, *declared[:3])
        self._kernels = {name: declared.kernel(name, x.fields) for name, x in self._plans.items()}
        self._initial, self._constants = declared.variables, list(declared.constants.values())
        vars(env)["variables"] = {
            name: x.expand((*size, *x.shape)).clone(memory_format=torch.contiguous_format)
            for name, x in declared.variables.items()
        }
        self._variables: list[Tensor] = list(env.variables.values())
        self._bounds = {
            key: (spec.space.low.contiguous(), spec.space.high.contiguous())
            for key, spec in layout.actions.items()
            if isinstance(spec, Bounded) and spec.dtype.is_floating_point
        }
        specs = {**layout.outputs, **{(*x.path, SPAWN): layout.flags[x.done] for x in self._levels}}
        self._forms = {key: (tuple(x.shape), _numpy_dtype(x.dtype)) for key, x in specs.items()}
        self._all_wanted = {(*x.path, WANTED): ~self._false[x.path] for x in self._levels}
        self.options = self._next_options = {
            name: x.contiguous() for name, x in self.options.items()
        }
        self.disposable = frozenset(self._seen)
        self._no_spawns = torch.zeros_like(self.clock.steps)

    def reset(self, masks: Masks | None, args: ResetArgs = NO_ARGS) -> Frame:
        self._adopt_variables()
        return super().reset(masks, args)

    def step(self, inputs: Frame, active: Tensor | None) -> Frame:
        self._adopt_variables()
        return super().step(inputs, active)

    def _saved_rows(self) -> None:
        return None  # The kernels pass over frozen rows.

    def _call_step(self, inputs: Frame, active: Tensor | None) -> Frame:
        given = dict(self.current)
        for key, level, _, _, idle in self._action_routes:
            action, counts = inputs[key], self._counted(key, level, active)
            if key in self._bounds:
                action = action.clamp(*self._bounds[key])
            given[key] = action if counts is None else torch.where(counts, action, idle)
        return self._run("on_step", given, active)

    def _call_reset(self, rows: Tensor) -> Frame | None:
        return self._run("on_reset", {}, rows) or None

    def _call_spawn(self, level: Level, agents: Tensor) -> None:
        born = {
            (*x.path, SPAWN): agents if x is level else self._false[x.path] for x in self._levels
        }
        self._run("on_spawn", {**self.status, **born}, agents.any(-2))

    def _seen_after_step(self, active: Tensor | None) -> Frame:
        self.clock.enter("observe")
        return self._run("observe", {**self.status, **self._all_wanted}, active)

    def _seen_after_reset(self, masks: Masks) -> Frame:
        self.clock.enter("observe")
        rows = masks.rows()
        if masks.given.keys() != {ROOT}:
            wanted = {(*path, WANTED): mask for path, mask in masks.resolved().items()}
            # Nothing is read outside the masks, so the other rows can stay as they come.
            seen = self._run("observe", {**self.status, **wanted}, rows, zeros=False)
            return self._blend_seen(seen, masks)
        # Whole rows need no blending: the kernel writes them over a copy of the old frame.
        given = {**self.status, **self._all_wanted}
        if np.count_nonzero(rows.numpy()) == rows.numel():
            return self._run("observe", given, None)
        return self._run("observe", given, rows, old=self.current)

    def _run(
        self,
        hook: str,
        given: Frame,
        rows: Tensor | None,
        old: Frame | None = None,
        zeros: bool = True,
    ) -> Frame:
        """What `hook` writes in `rows`. The other rows are those of `old`, or zeros."""
        plan, kernel, clock = self._plans[hook], self._kernels[hook], self.clock
        if old is None:
            allocate = np.zeros if zeros and rows is not None else np.empty
            outputs = {key: torch.from_numpy(allocate(*self._forms[key])) for key in plan.outputs}
        else:
            outputs = {key: torch.from_numpy(old[key].numpy().copy()) for key in plan.outputs}
        keys, episodes, steps, spawns = clock.terms()
        clock_terms = keys, episodes, steps, spawns if hook == "on_spawn" else self._no_spawns
        tensors = [
            *map(_contiguous, clock_terms),
            *self._variables,
            *self._constants,
            *map(_contiguous, map(self.options.__getitem__, self.layout.options)),
            *map(_contiguous, map(given.__getitem__, plan.inputs)),
            *outputs.values(),
        ]
        if hook == "on_reset":
            tensors += self._initial.values()
        assert kernel is not None
        kernel(tensors, None if rows is None else rows.contiguous(), _salt(clock.hook))
        return outputs

    def _adopt_variables(self) -> None:
        """Kernels get bare addresses, so a tensor that was put in `env.variables` is checked."""
        variables, known = self._env.variables, self._variables
        if len(variables) == len(known) and all(map(is_, variables.values(), known)):
            return
        if variables.keys() != self._initial.keys():
            raise InputError(
                f"env.variables must keep the names {list(self._initial)}; got {list(variables)}."
            )
        checked: dict[str, Tensor] = {}
        for name, one_row in self._initial.items():
            shape = torch.Size((*self.layout.batch_size, *one_row.shape))
            form = shape, one_row.dtype, one_row.device
            value = conform(variables[name], (name,), form, InputError, "The variable ")
            kept = value is known[len(checked)]
            checked[name] = value if kept else value.clone(memory_format=torch.contiguous_format)
        variables.clear()
        variables.update(checked)
        self._variables = list(checked.values())


_contiguous = Tensor.contiguous


@cache
def _salt(hook: str) -> int:
    return digest(hook, "", 1)


def _numpy_dtype(dtype: torch.dtype) -> Any:
    return torch.empty(0, dtype=dtype, device="cpu").numpy().dtype
