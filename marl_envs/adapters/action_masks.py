"""Action masks, from the forms in which envs give them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torchrl.data import MultiCategorical

from marl_envs.adapters.spaces import Actions, Array, Leaf, fitted
from marl_envs.core.errors import ContractError, InputError
from marl_envs.core.keys import Key, show
from marl_envs.core.layout import Specs, flag_spec
from marl_envs.env.sampling import mask_key, mask_shape

_BOOL = np.dtype(np.bool_)
_ADVICE = "Give a 0 or a 1 for each choice; for a MultiDiscrete, a tuple of such arrays."


def is_maskable(actions: Actions) -> bool:
    return any(mask_shape(leaf.spec) is not None for leaf in actions.leaves)


class ActionMasks:
    """A mask for each discrete part of an action. `example` is a mask of the env's, or None."""

    def __init__(self, actions: Actions, example: Any) -> None:
        self._routes = [tuple(map(str, leaf.route)) for leaf in actions.leaves]
        shapes = {leaf: mask_shape(leaf.spec) for leaf in actions.leaves}
        self._shapes = {leaf: tuple(shape) for leaf, shape in shapes.items() if shape is not None}
        for leaf, mask in self._by_leaf(example).items():
            if _is_joint(leaf, mask):
                self._shapes[leaf] = tuple(leaf.spec.nvec.tolist())
        self._keys = {leaf: mask_key(leaf.key) for leaf in self._shapes}

    @property
    def specs(self) -> Specs:
        cpu = torch.device("cpu")
        return {self._keys[leaf]: flag_spec(shape, cpu) for leaf, shape in self._shapes.items()}

    def read(self, given: Any, acts: bool) -> dict[Key, Any]:
        """Where it is given no mask, an agent that `acts` may do anything."""
        masks: dict[Key, Any] = {}
        for leaf, mask in self._by_leaf(given).items():
            key, shape = self._keys[leaf], self._shapes[leaf]
            if mask is not None and _is_in_parts(mask):
                mask = _joined(mask, leaf)
            if mask is not None and np.size(mask) == math.prod(shape):
                mask = np.reshape(mask, shape)  # A board, say.
            masks[key] = acts if mask is None else fitted(mask, key, shape, _BOOL, _ADVICE)
        return masks

    def _by_leaf(self, given: Any) -> dict[Leaf, Any]:
        leaves = list(self._shapes)
        if given is None or isinstance(given, Mapping) or _is_in_parts(given):
            return {leaf: self._part(given, leaf) for leaf in leaves}
        if len(leaves) == 1:
            return {leaves[0]: given}
        if np.ndim(given) > 1:
            return {leaf: self._part(given, leaf) for leaf in leaves}
        ends = np.cumsum([math.prod(shape) for shape in self._shapes.values()])
        return dict(zip(leaves, np.split(np.ravel(given), ends[:-1]), strict=True))

    def _part(self, given: Any, leaf: Leaf) -> Any:
        """None where the env has left the part out, which a misnamed one must not pass for."""
        for depth, name in enumerate(leaf.route):
            if given is None:
                break
            if isinstance(given, Mapping):
                by_name, above = {str(k): x for k, x in given.items()}, leaf.route[:depth]
                if str(name) not in by_name and by_name.keys() - self._names_under(above):
                    raise _misfit(leaf, f"the keys {list(given)}")
                given = by_name.get(str(name))
            elif isinstance(name, int) and name < len(given):
                given = given[name]
            else:
                raise _misfit(leaf, f"a {type(given).__name__} of length {len(given)}")
        return given

    def _names_under(self, route: tuple[Any, ...]) -> set[str]:
        start = tuple(map(str, route))
        return {own[len(start)] for own in self._routes if own[: len(start)] == start}


def _misfit(leaf: Leaf, got: str) -> ContractError:
    return ContractError(
        f"The env's action mask has no part for {show(leaf.key)}; got {got}. Nest it like the "
        "action, or give one flat array."
    )


def _is_in_parts(mask: Any) -> bool:
    return isinstance(mask, list | tuple) and not all(np.isscalar(part) for part in mask)


def _joined(parts: Any, leaf: Leaf) -> Array:
    """A part that is None has no illegal choice."""
    counts = leaf.spec.nvec.tolist() if isinstance(leaf.spec, MultiCategorical) else []
    arrays = [
        np.ones(counts[at], bool) if part is None and at < len(counts) else _flat(part)
        for at, part in enumerate(parts)
    ]
    return np.concatenate(arrays)


def _flat(mask: Any) -> Array:
    return np.concatenate([_flat(x) for x in mask]) if _is_in_parts(mask) else np.ravel(mask)


def _is_joint(leaf: Leaf, mask: Any) -> bool:
    """Whether `mask` has an entry for each combination of a MultiDiscrete's choices."""
    if mask is None or not isinstance(leaf.spec, MultiCategorical) or len(leaf.shape) != 1:
        return False
    counts = tuple(leaf.spec.nvec.tolist())
    if isinstance(mask, np.ndarray) and mask.shape == counts == (2, 2):
        raise InputError(
            f"The mask of {show(leaf.key)} has the shape (2, 2), which may mean a row for each "
            "part or an entry for each pair of choices. Give a tuple of two arrays for the first; "
            "for the second, make the action a Discrete(4)."
        )
    size = len(_joined(mask, leaf) if _is_in_parts(mask) else np.ravel(mask))
    return size == math.prod(counts) != sum(counts)
