"""Refuses an outside env that is to reset single agents, and never reads their mask.

Results can't show that: an agent at its start looks the same whether or not it was reset. Nor
does TorchRL let an env declare which masks it honours.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from marl_envs.core.errors import ContractError
from marl_envs.core.keys import Key, show

_COPIES = (torch.clone, Tensor.clone)


@contextmanager
def must_be_read(masks: dict[Key, Tensor], env_name: str) -> Iterator[None]:
    if not masks:
        yield
        return
    reads = _Reads(masks)
    with reads:
        yield
    for key in reads.unread:
        raise ContractError(
            f"{env_name} ignores {show(key)}, so it can't reset single agents and may have "
            "reset more. Read that mask in its _reset, or reset whole rows."
        )


class _Reads(TorchFunctionMode):
    """`unread` has each mask that no operation has used yet, with its clones."""

    def __init__(self, masks: dict[Key, Tensor]) -> None:
        super().__init__()
        self.unread = {key: [mask] for key, mask in masks.items()}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        # A shape or a dtype says nothing of the values.
        if self.unread and (isinstance(result, Tensor) or not _is_attribute(func)):
            used = set(map(id, _flat((args, list((kwargs or {}).values())))))
            for key in [key for key, own in self.unread.items() if used & set(map(id, own))]:
                if func in _COPIES:
                    self.unread[key].append(result)
                else:
                    del self.unread[key]
        return result


def _is_attribute(func: Any) -> bool:
    return getattr(func, "__name__", "") == "__get__"


def _flat(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return [x for part in value for x in _flat(part)]
    return [value]
