"""Refuses an outside env that is to reset single agents, and never reads their mask.

Results can't show that: an agent at its start looks the same whether or not it was reset. Nor
does TorchRL let an env declare which masks it honours.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import MethodWrapperType
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torchrl.envs import EnvBase

from marl_envs.core.errors import ContractError
from marl_envs.core.keys import Key, nested_key, show
from marl_envs.env import internals

_COPIES = (torch.clone, Tensor.clone)


@contextmanager
def must_be_read(masks: dict[Key, Tensor], env: EnvBase) -> Iterator[None]:
    """Under TorchRL's wrappers the inner env must read them too: a transform's look is no proof."""
    inner = internals.innermost(env)

    def for_inner(data: TensorDictBase | None) -> AbstractContextManager[None]:
        given = {key: None if data is None else data.get(nested_key(key), None) for key in masks}
        return _reading({key: x for key, x in given.items() if x is not None}, inner)

    with ExitStack() as stack:
        if inner is not env and not isinstance(inner, internals.EnvHooks):
            stack.enter_context(internals.around_reset(inner, for_inner))
        stack.enter_context(_reading(masks, env))
        yield


@contextmanager
def _reading(masks: dict[Key, Tensor], env: EnvBase) -> Iterator[None]:
    reads = _Reads(masks)
    with reads:
        yield
    for key in reads.unread:
        raise ContractError(
            f"{type(env).__name__} ignores {show(key)}, so it can't reset single agents and may "
            "have reset more. Read that mask in its _reset, or reset whole rows."
        )


class _Reads(TorchFunctionMode):
    """`unread` has each mask that no operation has used yet, with its clones."""

    def __init__(self, masks: dict[Key, Tensor]) -> None:
        super().__init__()
        self.unread = {key: [mask] for key, mask in masks.items()}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        # An attribute, such as the shape, says nothing of the values.
        if self.unread and (isinstance(result, Tensor) or not isinstance(func, MethodWrapperType)):
            used = set(map(id, _flat((args, list((kwargs or {}).values())))))
            for key in [key for key, own in self.unread.items() if used & set(map(id, own))]:
                if func in _COPIES:
                    self.unread[key].append(result)
                else:
                    del self.unread[key]
        return result


def _flat(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return [x for part in value for x in _flat(part)]
    return [value]
