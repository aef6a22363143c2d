"""Checks a caller's masks, actions and reset options, before any row moves."""

from __future__ import annotations

import difflib
import warnings
from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from marl_envs.core.alignment import may_be_set
from marl_envs.core.errors import InputError, suggest
from marl_envs.core.keys import NEXT, RESET, STEP, Key, TimeStep, is_under, show
from marl_envs.core.layout import Layout
from marl_envs.core.masks import Masks, requested_masks
from marl_envs.core.validation import conform


def read_mask(value: Any, key: Key, shape: torch.Size, device: torch.device) -> Tensor:
    """A private copy of a boolean mask. Numbers are refused: they could be row indices."""
    if isinstance(value, np.ndarray | np.generic | list | tuple | bool):
        value = torch.as_tensor(np.array(value))
    if not isinstance(value, Tensor) or value.dtype != torch.bool:
        got = value.dtype if isinstance(value, Tensor) else type(value).__name__
        raise InputError(
            f"{show(key)} must be a torch.bool mask of shape {tuple(shape)}; got {got}."
        )
    mask = conform(value, key, (shape, torch.bool, device), InputError)
    return mask.clone(memory_format=torch.contiguous_format)


def rows_mask(layout: Layout, rows: Any) -> Tensor:
    """The mask for flat row indices: one, a sequence of them, or a slice."""
    mask = np.zeros(layout.batch_size.numel(), dtype=np.bool_)
    mask[row_indices(layout, rows, "rows").numpy()] = True
    return torch.from_numpy(mask).view(layout.tree.row_shape).to(layout.device)


def row_indices(layout: Layout, rows: Any, name: str) -> Tensor:
    """Flat indices on the CPU, in the order given; for a mask, in their own."""
    count = layout.batch_size.numel()
    if isinstance(rows, slice):
        rows = range(count)[rows]
    index = np.asarray(rows.cpu() if isinstance(rows, Tensor) else rows)
    if index.dtype == np.bool_:
        mask = read_mask(index, (name,), layout.tree.row_shape, torch.device("cpu"))
        return mask.flatten().nonzero().squeeze(1)
    if index.size and (
        index.dtype.kind not in "iu" or not -count <= index.min() <= index.max() < count
    ):
        raise InputError(f"{name} must be flat indices from 0 to {count - 1}; got {rows!r}.")
    if _may_be_coordinates(layout.batch_size, index, isinstance(rows, tuple)):
        warnings.warn(
            f"{name} has the shape {index.shape}, as coordinates from nonzero() do, and each "
            "number is read as a flat index. Pass the mask, or flat indices in one dimension.",
            stacklevel=1,
        )
    return torch.from_numpy(index.astype(np.int64).reshape(-1) % count)


def _may_be_coordinates(size: torch.Size, index: Any, by_dimension: bool) -> bool:
    """`recv` gives flat indices in the form of the batch, so that form is taken as it is."""
    if index.ndim != 2 or not index.size or (index.shape[1:] == size[1:] and not by_dimension):
        return False
    width = index.shape[0 if by_dimension else 1]
    return width > 1 and width in (len(size), len(size) + 1)


def take_step_mask(layout: Layout, given: TimeStep) -> Tensor | None:
    """Remove `_step` from `given`, and return the rows that step: None for all of them."""
    if (STEP,) not in given:
        return None
    step_mask = read_mask(given.pop((STEP,)), (STEP,), layout.tree.row_shape, layout.device)
    return step_mask if may_be_set(~step_mask) else None


def take_reset_masks(layout: Layout, given: TimeStep) -> Masks | None:
    """Remove the `_reset` masks from `given`. With none, a reset is of everything."""
    tree = layout.tree
    requests = {}
    for key in _leaf_keys(given):
        path = key[:-1]
        if key[-1] != RESET or key[0] == NEXT:
            continue
        if path not in tree.levels and any(signal[:-1] == path for signal in layout.signals):
            given.pop(key, None)  # TorchRL puts one beside each done key. The root's decides.
            continue
        if key not in given or not any(is_under(level, path) for level in tree.levels):
            known = [show((*level, RESET)) for level in tree.levels]
            raise InputError(
                f"{show(key)} is no mask of this env, which takes {', '.join(known)}. "
                "Nothing was reset."
            )
        shape = tree.levels[path].shape if path in tree.levels else (*layout.nodes[path], 1)
        requests[path] = read_mask(given.pop(key), key, torch.Size(shape), layout.device)
    if not requests:
        _refuse_misspelt_mask(layout, given)
        return None
    masks = requested_masks(tree, requests)
    for path in masks.given:
        if not tree.levels[path].resettable and masks.alone(path).any():
            raise InputError(
                f"{show((*path, RESET))} selects agents in rows that are not reset, but this env "
                "resets whole rows only. Use the root '_reset' mask, or give a MultiAgentEnv an "
                "on_spawn method."
            )
    return masks


def _leaf_keys(given: TimeStep) -> list[Key]:
    """The keys of `given`, also within nested TensorDicts that no spec mentions."""
    keys: list[Key] = []
    for key, value in given.items():
        inner = list(value.keys(True, True)) if isinstance(value, TensorDictBase) else []
        keys += [(*key, *((x,) if isinstance(x, str) else x)) for x in inner] or [key]
    return keys


def _refuse_misspelt_mask(layout: Layout, given: TimeStep) -> None:
    keys = _leaf_keys(given)
    for key in keys:
        if key in layout.outputs or key in layout.states or key in layout.actions or key[0] == NEXT:
            continue
        name = str(key[-1]).lower()
        boolean = getattr(given.get(key), "dtype", None) == torch.bool
        similar = "reset" in name or difflib.SequenceMatcher(None, name, RESET).ratio() > 0.7
        if (similar and boolean) or (len(keys) == 1 and (similar or boolean)):
            raise InputError(
                f"reset() got {show(key)} and no mask; the mask is named '_reset'. Nothing was "
                "reset. To reset everything, call reset() with no input."
            )


def require_options(layout: Layout, options: Any) -> None:
    """A dict, with no name that the env lacks."""
    if not isinstance(options, Mapping):
        raise InputError(f"Reset options are a dict by name; got {type(options).__name__}.")
    for name in () if layout.any_options else (x for x in options if x not in layout.options):
        fix = suggest(name, layout.options)
        if layout.foreign and not layout.options:
            fix += " TorchRL's own wrappers and batches hide those of an env inside, so use ours."
        raise InputError(f"Unknown reset option {name!r}. {fix}")


def read_options(layout: Layout, options: Any) -> dict[str, Any]:
    """Each option as one value per row. A single row's value goes to every row."""
    require_options(layout, options)
    values: dict[str, Any] = {}
    for name, value in options.items():
        if layout.any_options:
            values[name] = _for_each_row(layout, value)
            continue
        one_row, dtype = layout.options[name]
        every_row = torch.Size((*layout.batch_size, *one_row))
        shape = one_row if len(np.shape(value)) == len(one_row) else every_row
        value = conform(value, (name,), (shape, dtype, layout.device), InputError, "Reset option ")
        values[name] = value.expand(every_row).clone()
    return values


def _for_each_row(layout: Layout, value: Any) -> Any:
    """A `(*B, 1)` array of objects. Only such an array, flat or in the batch's shape, is by row."""
    values, value = np.empty(layout.tree.row_shape, object), deepcopy(value)
    shapes = (layout.batch_size, (values.size,)) if layout.batch_size else [()]
    if isinstance(value, np.ndarray) and value.dtype == object and value.shape in shapes:
        return value.reshape(values.shape)
    values.fill(value)
    return values


def wait_for_actions(layout: Layout, given: TimeStep) -> None:
    """A copy from a GPU that doesn't block arrives later, in pinned memory.

    TorchRL's collectors make such copies, and wait for them only if they are given `env_device`.
    """
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        for action in map(given.get, layout.actions):
            if isinstance(action, Tensor) and action.is_cpu and action.is_pinned():
                torch.cuda.synchronize()
                return
