"""`from_brax`."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack
from torchrl.data import Bounded, Unbounded

from marl_envs import limits
from marl_envs.adapters.base import SimulatorEngine, SimulatorEnv, flat_layout
from marl_envs.adapters.render import guarded_frame
from marl_envs.core import rules
from marl_envs.core.engine import NO_ARGS, ResetArgs
from marl_envs.core.errors import InputError
from marl_envs.core.keys import (
    ACTION,
    DONE,
    OBSERVATION,
    REWARD,
    ROOT,
    TERMINATED,
    TRUNCATED,
    Key,
    TimeStep,
    whole_number,
)
from marl_envs.core.masks import Masks
from marl_envs.core.seeding import checked_seed
from marl_envs.env.base import Env, default_device
from marl_envs.env.render import Image
from marl_envs.extras import require


def from_brax(env: Any, *, num_envs: int | None = None, seed: int | None = None) -> Env:
    """A Brax env, with batch size `(num_envs,)`, on JAX's default device.

    Args:
        env: the result of `envs.create`, `envs.get_environment` or `training.wrap`. Its time limit
            and action repeat are kept; its batching and auto-reset are replaced.
        num_envs: the number of rows. By default the env's `batch_size`, or else 1.
        seed: seeds every row.
    """
    if not isinstance(env, require("brax.envs", "brax").Env):
        raise InputError(
            f"from_brax takes what brax.envs.create(...) returns; got {type(env).__name__}. For a "
            "name, use make('brax/NAME')."
        )
    single, own = _single(env)
    if None not in (own, num_envs) and own != num_envs:
        raise InputError(f"num_envs is {num_envs}, but the env was made with batch_size={own}.")
    count = whole_number("num_envs", (own or 1) if num_envs is None else num_envs, 1)
    limits.ROWS.check(count)
    return SimulatorEnv(_BraxEngine(single, count, checked_seed(seed)))


def make_brax(
    name: str, num_envs: int, seed: int | None = None, physics: str | None = None, **options: Any
) -> Env:
    """`physics` is Brax's `backend`, a name that `make` has taken."""
    envs = require("brax.envs", "brax")
    if physics is not None:
        options["backend"] = physics
    try:
        env = envs.create(name, **options)
    except KeyError as error:
        raise InputError(f"Brax has no env {name!r}. Try 'ant' or 'hopper'.") from error
    except TypeError as error:
        raise InputError(f"brax/{name} refuses the options {options}: {error}") from error
    return from_brax(env, num_envs=num_envs, seed=seed)


def _single(env: Any) -> tuple[Any, int | None]:
    """`env` for one row and with no auto-reset, and the batch size that it had."""
    wrappers = require("brax.envs.wrappers.training", "brax")
    removable = wrappers.AutoResetWrapper, wrappers.VmapWrapper, wrappers.EpisodeWrapper
    size, limits = None, []
    while type(env) in removable:
        size = vars(env).get("batch_size", size)
        if type(env) is wrappers.EpisodeWrapper:
            limits.append((env.episode_length, env.action_repeat))
        env = env.env
    inner = env
    while isinstance(inner, wrappers.Wrapper):
        if isinstance(inner, (*removable[:2], wrappers.DomainRandomizationVmapWrapper)):
            raise InputError(
                "from_brax batches and resets the env itself, and can't take "
                f"{type(inner).__name__} out of this one. Put your wrappers on "
                "envs.get_environment(...), or on envs.create(..., auto_reset=False) with no "
                "batch_size."
            )
        inner = inner.env
    for limit in reversed(limits):
        env = wrappers.EpisodeWrapper(env, *limit)
    return env, size


class _BraxEngine(SimulatorEngine):
    """JAX's arrays never change, so time steps share their memory through DLPack."""

    is_pure = True

    def __init__(self, env: Any, count: int, seed: int) -> None:
        self._jax = jax = require("jax", "brax")
        self.simulator = env
        self._keys = jax.random.split(jax.random.PRNGKey(0), count)
        shapes = jax.eval_shape(jax.vmap(env.reset), self._keys)
        # Pinned to their device, as later results are, or the reset would be compiled twice.
        self._pinned = partial(jax.device_put, device=self._keys.device)
        self._state = jax.tree.map(lambda x: self._pinned(jax.numpy.zeros_like(x)), shapes)
        samples = {k: from_dlpack(x) for k, x in _flat(self._state.obs).items()}
        layout = flat_layout(
            torch.Size([count]),
            default_device(next(iter(samples.values())).device),
            {key: Unbounded(x.shape[1:], dtype=x.dtype) for key, x in samples.items()},
            {(REWARD,): Unbounded((1,), dtype=torch.float32)},
            {(ACTION,): Bounded(-1, 1, (env.action_size,), dtype=torch.float32)},
        )
        super().__init__(layout, seed)
        self._every_row = torch.ones(count, 1, dtype=torch.bool, device=layout.device)
        self._reset, self._step = jax.jit(self._traced_reset), jax.jit(self._traced_step)

    def reset(self, masks: Masks | None, args: ResetArgs = NO_ARGS) -> TimeStep:
        mask = self._every_row if masks is None else masks.given.get(ROOT)
        if mask is None:
            return self.current
        if self.seeds:
            # A row's key only moves on with its own resets, so any can be replaced now.
            seeds = np.array([self.seeds.pop(row, -1) for row in range(self.count)], np.int32)
            keys = self._pinned(self._jax.vmap(self._jax.random.PRNGKey)(seeds))
            self._keys = self._where(seeds >= 0, keys, self._keys)
        self._keys, self._state, results = self._reset(self._keys, self._state, self._to_jax(mask))
        return self._show(results)

    def step(self, inputs: TimeStep, step_mask: Tensor | None) -> TimeStep:
        rows = self._to_jax(self._every_row if step_mask is None else step_mask)
        self._state, results = self._step(self._state, self._to_jax(inputs[ACTION,]), rows)
        return self._show(results)

    def render(self, row: int) -> Image:
        def draw() -> Any:
            state = self._jax.tree.map(lambda x: x[row], self._state.pipeline_state)
            return self.simulator.unwrapped.render([state])[0]

        return guarded_frame("Brax", draw)

    def _traced_reset(self, keys: Any, old: Any, mask: Any) -> Any:
        jax = self._jax
        pairs = jax.vmap(jax.random.split)(keys)
        fresh = jax.vmap(self.simulator.reset)(pairs[:, 1])
        keys, state = self._where(mask, (pairs[:, 0], fresh), (keys, old))
        return keys, state, self._results(state)

    def _traced_step(self, old: Any, action: Any, step_mask: Any) -> Any:
        jax = self._jax
        moves = rules.takes_step(step_mask, old.done[:, None] != 0)
        # Tasks write to the dicts of the state that they are given.
        new = jax.vmap(self.simulator.step)(jax.tree.map(lambda x: x, old), action)
        state = self._where(moves, new, old)
        reward = jax.numpy.where(moves, new.reward[:, None], 0).astype("float32")
        return state, {**self._results(state), (REWARD,): reward}

    def _where(self, mask: Any, new: Any, old: Any) -> Any:
        def pick(chosen: Any, other: Any) -> Any:
            rows = mask.reshape(-1, *(1,) * (other.ndim - 1))
            return self._jax.numpy.where(rows, chosen, other)

        return self._jax.tree.map(pick, new, old)

    def _results(self, state: Any) -> dict[Key, Any]:
        done = state.done[:, None] != 0
        truncated = done & (state.info.get("truncation", state.done * 0)[:, None] != 0)
        terminated = rules.implied_terminated(done, truncated)
        flags = {DONE: done, TERMINATED: terminated, TRUNCATED: truncated}
        return {**_flat(state.obs), **_flat(flags, ROOT)}

    def _to_jax(self, tensor: Tensor) -> Any:
        # A copy, since JAX may read it after this call has returned.
        return self._jax.dlpack.from_dlpack(tensor.clone(memory_format=torch.contiguous_format))

    def _show(self, results: dict[Key, Any]) -> TimeStep:
        self.current = {key: from_dlpack(value) for key, value in results.items()}
        return self.current


def _flat(value: Any, key: Key = (OBSERVATION,)) -> dict[Key, Any]:
    if not isinstance(value, Mapping):
        return {key: value}
    return {k: x for name, part in value.items() for k, x in _flat(part, (*key, name)).items()}
