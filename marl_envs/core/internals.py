"""The private names of torch, TorchRL and tensordict that data needs.

Those of envs, transforms and collectors are in `env/internals.py`. `tests/core/test_internals.py`
pins what both assume, and `pyproject.toml` holds the versions.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.base import _is_leaf_nontensor
from torch._C._dynamo.guards import TensorGuards, _empty_strided_cpu  # type: ignore[attr-defined]
from torchrl._utils import _make_ordinal_device
from torchrl.data import Bounded, Composite, TensorSpec

from marl_envs.core.keys import Key, as_key

# Takes a shape and strides as tuples, and a dtype. It costs half of `torch.empty`.
empty_on_cpu = _empty_strided_cpu


def _renew_thread_pool() -> None:
    """After a fork, torch renews it with no lock, so two threads that start envs can clash.

    A larger pool would start threads in every child, and torch's OpenMP isn't safe there anyway.
    """
    if torch.get_num_threads() == 1:
        torch.set_num_threads(1)


os.register_at_fork(after_in_child=_renew_thread_pool)
_renew_thread_pool()  # The fork may have come first.


def unchecked_tensordict(
    source: dict[str, Any], batch_size: torch.Size, device: torch.device
) -> TensorDict:
    """A TensorDict around `source` itself, at a third of the cost of its own unchecked one."""
    data = object.__new__(TensorDict)
    data._tensordict, data._batch_size, data._device = source, batch_size, device
    data._td_dim_names = None
    return data


def is_open_tensordict(data: Any, batch_size: torch.Size) -> bool:
    """A plain one of this size that isn't locked. Its own properties are slower to ask."""
    return type(data) is TensorDict and data._batch_size == batch_size and not data._is_locked


def entries(data: TensorDictBase) -> dict[str, Any]:
    """Not to be written to."""
    own: dict[str, Any] = (
        data._tensordict
        if type(data) is TensorDict
        else dict(data.items(is_leaf=_is_leaf_nontensor))
    )
    return own


def plain_entries(data: Any, batch_size: torch.Size) -> dict[str, Any] | None:
    """`entries`, if `data` is a plain TensorDict of this size."""
    return data._tensordict if type(data) is TensorDict and data._batch_size == batch_size else None


def leaves(data: TensorDictBase) -> Iterator[tuple[Key, Any]]:
    """Its tensors at any depth, and its text and other objects too."""
    return ((as_key(key), x) for key, x in data.items(True, True, is_leaf=_is_leaf_nontensor))


def entry(data: TensorDictBase, name: str) -> Any:
    return data._tensordict[name] if type(data) is TensorDict else data.get(name)


def set_unchecked(data: TensorDictBase, name: str, value: Any) -> None:
    """`data.set`, without its checks where they can't matter."""
    plain = type(data) is TensorDict and not data._is_locked and data._td_dim_names is None
    if plain and data._device in (None, value.device):
        data._tensordict[name] = value
    else:
        data.set(name, value)


_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def put_rows(target: torch.Tensor, rows: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """`index_copy_`, which torch lacks for its wider unsigned types."""
    if (signed := _SIGNED.get(target.dtype)) is None:
        return target.index_copy_(0, rows, values)
    target.view(signed).index_copy_(0, rows, values.view(signed))
    return target


def where(mask: torch.Tensor, chosen: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """`torch.where`, which torch 2.11 lacks for those types too."""
    if (signed := _SIGNED.get(other.dtype)) is None or chosen.dtype != other.dtype:
        return torch.where(mask, chosen, other)
    return torch.where(mask, chosen.view(signed), other.view(signed)).view(other.dtype)


def is_slice(value: torch.Tensor) -> bool:
    """A part or a view of another tensor, and no broadcast one."""
    if value.untyped_storage().nbytes() > value.nbytes:
        return True
    return value._base is not None and value._base.numel() >= value.numel()


def assert_later(condition: torch.Tensor, message: str) -> None:
    torch._assert_async(condition, message)


def copy_each(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)  # type: ignore[arg-type]


def exactly_like(likes: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """A quick test for tensors with the types, forms and strides of these, and no gradients.

    It also fails for a tensor that is given twice, and under another mode, such as autocast.
    """
    test: Callable[..., bool] = TensorGuards(
        *likes, dynamic_dims_sizes=None, dynamic_dims_strides=None
    ).check
    return test


def shallow_copy(data: Any) -> Any:
    """`data.copy()`, many times faster for a plain TensorDict of tensors."""
    if type(data) is TensorDict and data._td_dim_names is None:
        own = dict(data._tensordict)
        if set(map(type, own.values())) == {torch.Tensor}:
            return unchecked_tensordict(own, data._batch_size, data._device)
    return data.copy()


def clone_all(values: tuple[Any, ...]) -> list[Any]:
    try:
        return list(torch._foreach_clone(values))
    except (AttributeError, TypeError, RuntimeError):
        # torch 2.11 has no such function; or not all are tensors, or there are none.
        return [value.clone() for value in values]


def full_device(device: Any) -> torch.device:
    """A device as TorchRL compares them: "cuda" is "cuda:0"."""
    full: torch.device = _make_ordinal_device(torch.device(device))
    return full


def set_bounded(node: Composite, name: str, spec: Bounded) -> None:
    """`node[name] = spec`, for a new spec that fits. Bounds that all rows share are kept once.

    TorchRL compares the rows in floats, which takes 25 times the memory of bounds that are bytes.
    """
    box, first = spec.space, (0,) * node.ndim
    bounds = box.low, box.high
    if all(x.numel() and torch.equal(x, x[first].expand_as(x)) for x in bounds):
        box._low, box._high = (x[first].clone() for x in bounds)
        box._batch_size = node.shape
    node._specs[name] = spec


def stacked_specs(spec: TensorSpec) -> Sequence[TensorSpec]:
    specs: Sequence[TensorSpec] = spec._specs
    return specs
