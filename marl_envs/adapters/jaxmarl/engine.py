"""A batch of JaxMARL games. JAX's arrays never change, so time steps share the large ones."""

from __future__ import annotations

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from marl_envs.adapters.base import SimulatorEngine
from marl_envs.adapters.jaxmarl.game import Game, Row
from marl_envs.core.alignment import may_be_set
from marl_envs.core.engine import NO_ARGS, ResetArgs, with_frozen_rows
from marl_envs.core.errors import ContractError, InputError
from marl_envs.core.internals import put_rows
from marl_envs.core.keys import DONE, ROOT, TimeStep
from marl_envs.core.layout import Specs, zeros
from marl_envs.core.masks import Masks, without_rows
from marl_envs.core.state import Rows, State
from marl_envs.env.render import Image

# A reset is compiled for this share of the rows, and called as often as needed. Most are of few.
_PARTS, _FEWEST = 8, 32
_MOST_COPIED = 2**17  # elements; sharing an array through DLPack takes longer than copying these


class JaxEngine(SimulatorEngine):
    is_pure = True

    def __init__(self, game: Game, seed: int) -> None:
        super().__init__(game.layout, seed)
        self.simulator, self._game = game.env, game
        key = jax.random.PRNGKey(0)
        # Pinned to their device, as later results are, or each function would be compiled twice.
        self._pinned = partial(jax.device_put, device=key.device)
        forms = jax.eval_shape(game.reset, key)[0]
        self._rows: Row = jax.tree.map(
            lambda x: self._pinned(_blank((self.count, *x.shape), x)), forms
        )
        self._at_once = max(min(self.count, _FEWEST), -(-self.count // _PARTS))
        self._on_cpu = self.layout.device.type == "cpu"
        self._reset, self._step = jax.jit(self._traced_reset), jax.jit(self._traced_step)

    def reset(self, masks: Masks | None, args: ResetArgs = NO_ARGS) -> TimeStep:
        layout = self.layout
        if masks is None:
            rows, fresh = np.arange(self.count), zeros(layout.observed)
        elif ROOT in masks.given:
            rows = np.flatnonzero(masks.given[ROOT].cpu().numpy())
            fresh = {key: self.current[key].clone() for key in layout.observed}
        else:
            return self.current
        self._use_seeds()
        for start in range(0, len(rows), self._at_once):
            own = rows[start : start + self._at_once]
            padded = np.full(self._at_once, self.count, np.int32)
            padded[: len(own)] = own
            self._rows, results = self._reset(self._rows, padded)
            index = torch.from_numpy(own).to(layout.device)
            for key, value in _tensors(layout.observed, results, self._on_cpu).items():
                put_rows(fresh[key], index, value[: len(own)])
        self.current = fresh
        return fresh

    def step(self, inputs: TimeStep, step_mask: Tensor | None) -> TimeStep:
        layout, before = self.layout, self.current
        if may_be_set(before[DONE,]):
            step_mask = without_rows(step_mask, before[DONE,])
        moves = None if step_mask is None else self._to_jax(step_mask)
        actions = [self._to_jax(inputs[key]) for key in layout.actions]
        self._rows, results = self._step(self._rows, actions, moves)
        self.current = _tensors(layout.outputs, results, self._on_cpu)
        if step_mask is not None:
            self.current = with_frozen_rows(layout, self.current, before, step_mask)
        return self.current

    def render(self, row: int) -> Image:
        raise InputError("JaxMARL's envs draw no frames. Draw the observations yourself.")

    def settings(self) -> dict[str, Any]:
        env = self.simulator
        own = {**vars(getattr(env, "_env", env)), **vars(env)}  # A scripted enemy has one inside.
        plain = {k: x for k, x in own.items() if isinstance(x, int | float | str | jax.Array)}
        plain = {k: np.asarray(x) if isinstance(x, jax.Array) else x for k, x in plain.items()}
        return {"class": type(env).__name__, **plain, "our max_steps": self._game.limit}

    def state(self) -> State:
        self._use_seeds()
        arrays = jax.tree_util.tree_leaves_with_path(self._rows)
        saved = {(jax.tree_util.keystr(path),): _as_bytes(array) for path, array in arrays}
        rows: Rows = {"current": self.current, "jaxmarl": saved}
        return State(rows, {}, self.settings(), rows_are_independent=True)

    def load_state(self, rows: Rows, objects: dict[str, Any]) -> None:
        def loaded(path: Any, like: Any) -> Any:
            return self._pinned(_from_bytes(rows["jaxmarl"][jax.tree_util.keystr(path),], like))

        self._rows = jax.tree_util.tree_map_with_path(loaded, self._rows)
        self.current, self.seeds = rows["current"], {}

    def _use_seeds(self) -> None:
        """The key of a row's episodes is read only by its resets, so it can be replaced at once."""
        if self.seeds:
            seeds = np.array([self.seeds.pop(row, -1) for row in range(self.count)], np.int32)
            keys = _seeded(seeds, self._rows.episodes)
            self._rows = self._rows._replace(episodes=self._pinned(keys))

    def _traced_reset(self, rows: Row, ids: Any) -> tuple[Row, list[Any]]:
        """`ids` is padded with one that is out of range."""
        fresh, results = jax.vmap(self._game.reset)(rows.episodes.at[ids].get(mode="clip"))
        rows = jax.tree.map(lambda x, y: x.at[ids].set(_like(y, x), mode="drop"), rows, fresh)
        return rows, results

    def _traced_step(self, rows: Row, actions: list[Any], moves: Any) -> tuple[Row, list[Any]]:
        # A copy of the tree, since some envs write to the dicts of the state that they are given.
        new, results = jax.vmap(self._game.step)(jax.tree.map(lambda x: x, rows), actions)
        jax.tree_util.tree_map_with_path(_require_fits, new, rows)
        new = jax.tree.map(_like, new, rows)
        if moves is not None:  # It is compiled apart, since the choice costs a pass over the state.
            new = jax.tree.map(partial(_where, moves), new, rows)
        return new, results

    def _to_jax(self, tensor: Tensor) -> Any:
        """A copy, since JAX may read it after this call has returned."""
        dtype = torch.int32 if tensor.dtype == torch.int64 else tensor.dtype
        own = tensor.to(dtype, memory_format=torch.contiguous_format, copy=True)
        return own.numpy() if self._on_cpu else jax.dlpack.from_dlpack(own)


@jax.jit  # type: ignore[untyped-decorator]
def _seeded(seeds: Any, keys: Any) -> Any:
    return _where(seeds >= 0, jax.vmap(jax.random.PRNGKey)(seeds), keys)


def _where(rows: Any, chosen: Any, other: Any) -> Any:
    return jnp.where(rows.reshape(-1, *(1,) * (other.ndim - 1)), chosen, other)


def _blank(shape: tuple[int, ...], like: Any) -> Any:
    return (jnp if _is_key(like) else np).zeros(shape, like.dtype)  # JAX would compile for each.


def _like(value: Any, other: Any) -> Any:
    return value if _is_key(other) else value.astype(other.dtype)


def _require_fits(path: Any, value: Any, other: Any) -> None:
    """The state keeps the dtypes of its reset, which must not drop a step's fractions."""
    if jnp.issubdtype(value.dtype, jnp.inexact) and not jnp.issubdtype(other.dtype, jnp.inexact):
        raise ContractError(
            f"The env's {jax.tree_util.keystr(path)[1:]} is {other.dtype} after a reset and "
            f"{value.dtype} after a step. Start it as a float."
        )


def _is_key(array: Any) -> bool:
    return bool(jnp.issubdtype(array.dtype, jax.dtypes.prng_key))


def _tensors(specs: Specs, arrays: list[Any], on_cpu: bool) -> TimeStep:
    time_step = {}
    for (key, spec), array in zip(specs.items(), arrays, strict=True):
        copies = on_cpu and array.size <= _MOST_COPIED and array.dtype.kind in "biuf"
        value = torch.from_numpy(np.array(array)) if copies else from_dlpack(array)
        time_step[key] = value if value.dtype == spec.dtype else value.to(spec.dtype)
    return time_step


def _as_bytes(array: Any) -> Tensor:
    """`(rows, bytes)`: torch can't save or cut every dtype of JAX's."""
    data = np.array(jax.random.key_data(array) if _is_key(array) else array, order="C")
    return torch.from_numpy(data.reshape(len(data), -1).view(np.uint8))


def _from_bytes(saved: Tensor, like: Any) -> Any:
    form = jax.random.key_data(like) if _is_key(like) else like
    data = jnp.array(saved.cpu().contiguous().numpy().view(form.dtype).reshape(form.shape))
    return jax.random.wrap_key_data(data, impl=jax.random.key_impl(like)) if _is_key(like) else data
