"""The values of Gymnasium spaces as flat arrays."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torchrl.data import TensorSpec, Unbounded

from marl_envs.adapters.space_specs import WIDER, spaces, spec_of, start_of
from marl_envs.core.errors import ContractError, InputError
from marl_envs.core.keys import Key, show
from marl_envs.env.memory import numpy_dtype

Array = NDArray[Any]


class Leaf:
    """One array of a space: its key in our data, and its `route` in the simulator's values."""

    def __init__(self, key: Key, route: tuple[Any, ...], spec: TensorSpec) -> None:
        self.key, self.route, self.spec = key, route, spec
        self.shape, self.dtype = tuple(spec.shape), numpy_dtype(spec.dtype)
        self.form = self.shape, self.dtype

    def pick(self, value: Any) -> Any:
        try:
            for part in self.route:
                value = value[part]
        except (KeyError, IndexError, TypeError):
            raise ContractError(
                f"The simulator returned no {show(self.key)}, though its space declares it."
            ) from None
        return value

    def read(self, value: Any, lead: tuple[int, ...] = ()) -> Array:
        """This leaf of `value`, with the batch dimensions `lead`. It may be the simulator's own."""
        return self.fit(self.pick(value) if self.route else value, lead)

    def fit(self, value: Any, lead: tuple[int, ...]) -> Array:
        shape = lead + self.shape
        if type(value) is np.ndarray and value.shape == shape and value.dtype == self.dtype:
            return value
        return fitted(value, self.key, shape, self.dtype)


def fitted(
    value: Any,
    key: Key,
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    advice: str = "Declare a space that describes it.",
) -> Array:
    """`value` in this form. NumPy's own assignment would broadcast and round without a word."""
    try:
        array = np.asarray(value.detach().cpu() if isinstance(value, torch.Tensor) else value)
    except ValueError:  # Its parts differ in length.
        array = np.empty(len(value), object)
    if array.dtype.kind in "biuf" and shape in (array.shape, (*array.shape, 1), array.shape[:-1]):
        cast = array.astype(dtype)
        if cast.size == np.prod(shape) and (dtype.kind == "f" or np.array_equal(cast, array)):
            return cast.reshape(shape)
    raise ContractError(
        f"The simulator's {show(key)} must have shape {shape} and fit {dtype}; got "
        f"{type(value).__name__} of shape {array.shape} and {array.dtype}. {advice}"
    )


class Actions:
    """An action space. Discrete actions count from 0 on our side, whatever their `start`."""

    def __init__(self, space: Any, key: Key) -> None:
        parts = list(_parts(space, key, ()))
        self.leaves = [Leaf(k, route, spec_of(part, k, action=True)) for k, route, part in parts]
        self._forms = [(part.dtype, start_of(part)) for _, _, part in parts]
        self._whole = [isinstance(part, spaces().Discrete) for _, _, part in parts]
        self._assemble = _assembler(space)
        self._nested = bool(parts[0][1])

    def batched(self, arrays: Sequence[Array]) -> Any:
        """The simulator's action for a batch, in new arrays, from an array for each leaf."""
        return self._assemble(iter(self._converted(arrays)))

    def by_row(self, arrays: Sequence[Array]) -> list[Any]:
        """The simulator's action for each row."""
        columns = [
            list(array) if whole or array.ndim > 1 else [x.reshape(()) for x in array[:, None]]
            for array, whole in zip(self._converted(arrays), self._whole, strict=True)
        ]
        if not self._nested:
            return columns[0]
        return [self._assemble(iter(values)) for values in zip(*columns, strict=True)]

    def idle(self) -> Any:
        """The simulator's action for one row that is nearest to all zeros."""
        zeros = [leaf.spec.project(leaf.spec.zero()).numpy()[None] for leaf in self.leaves]
        return self.by_row(zeros)[0]

    def as_tensors(self, tensors: Sequence[Tensor]) -> Any:
        """As `batched`, for a simulator in torch, which takes a Discrete as a column."""
        parts = []
        for tensor, (_, start), whole in zip(tensors, self._forms, self._whole, strict=True):
            own = tensor.clone() if start is None else tensor + tensor.new_tensor(start)
            parts.append(own[:, None] if whole else own)
        return self._assemble(iter(parts))

    def _converted(self, arrays: Sequence[Array]) -> list[Array]:
        return [
            (array if start is None else array + start).astype(dtype, order="C")
            for array, (dtype, start) in zip(arrays, self._forms, strict=True)
        ]


def leaves_of(space: Any, key: Key, route: tuple[Any, ...] = ()) -> list[Leaf]:
    """The arrays of an observation. A Tuple's parts are named "0", "1" and so on."""
    return [
        Leaf(k, way, spec_of(part, k, action=False)) for k, way, part in _parts(space, key, route)
    ]


def leaves_like(value: Any, key: Key, route: tuple[Any, ...] = ()) -> list[Leaf]:
    """As `leaves_of`, from an example, where there is no space."""
    if isinstance(value, Mapping):
        parts = (leaves_like(x, (*key, str(name)), (*route, name)) for name, x in value.items())
        return [leaf for part in parts for leaf in part]
    array = np.asarray(value)
    if array.dtype.kind not in "biuf":
        raise InputError(f"{show(key)} is a {type(value).__name__}, which no tensor can hold.")
    like = torch.tensor(array.astype(WIDER.get(array.dtype.name, array.dtype)))
    return [Leaf(key, route, Unbounded(like.shape, dtype=like.dtype))]


def _children(space: Any) -> dict[Any, Any]:
    if isinstance(space, spaces().Dict):
        return dict(space.spaces)
    return dict(enumerate(space.spaces)) if isinstance(space, spaces().Tuple) else {}


def _parts(space: Any, key: Key, route: tuple[Any, ...]) -> Iterator[tuple[Key, Any, Any]]:
    children = _children(space)
    if not children:
        yield key, route, space
    for name, child in children.items():
        yield from _parts(child, (*key, str(name)), (*route, name))


def _assembler(space: Any) -> Callable[[Iterator[Any]], Any]:
    children = {name: _assembler(child) for name, child in _children(space).items()}
    if not children:
        return next
    if isinstance(space, spaces().Tuple):
        return lambda values: tuple(build(values) for build in children.values())
    return lambda values: {name: build(values) for name, build in children.items()}
