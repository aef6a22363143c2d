"""The private names that tell an object's state from a library's notes, and a write from none."""

from __future__ import annotations

from typing import Any

import torch
from tensordict import TensorDictBase
from torch import nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.conv import _ConvNd
from torchrl.envs import EnvBase, Transform

from marl_envs.core.state import NotState

MODULE_CONTENTS = {"_buffers", "_modules", "_parameters"}
HELD = "_frozen_for_a_while"  # our note on a normaliser that is to be unfrozen again

_ON_MODULES = vars(torch.nn.Module()).keys() - MODULE_CONTENTS
_ON_TENSORDICTS = {"_batch_size", "_cache", "_device"}
_ON_TRANSFORMS = {"_batch_size", "_collector", "_container", "_device", "_missing_tolerance"}
_ON_TRANSFORMS |= {"_parent", HELD}
_ON_ENVS = set(
    """
    _allow_done_after_reset _batch_size _cache _cache_in_keys _collector _device _inplace_update
    _input_spec _is_spec_locked _output_spec _run_type_checks _state_keys is_closed
    """.split()  # noqa: SIM905
)
_LAYERS = nn.Linear, _ConvNd, nn.RNNBase, nn.RNNCellBase, nn.LayerNorm, nn.GroupNorm, _NormBase
_OUR_LINKS = {"_boundary", "_built", "_lives", "_outer", "_tracker"}


def is_bookkeeping(holder: object, name: str, value: Any) -> bool:
    """Whether an attribute is a library's note. On another class, its name may be a user's."""
    if not isinstance(holder, torch.nn.Module):
        is_note = name.startswith(("_last_op", "_lock", "_cache"))
        return is_note and isinstance(holder, TensorDictBase)
    if name in _ON_MODULES or (name in _OUR_LINKS and isinstance(value, NotState)):
        return True
    if isinstance(holder, Transform):
        is_cache = name.startswith("_") and name.endswith(("_keys", "_key")) and _is_keys(value)
        return is_cache or name in _ON_TRANSFORMS
    if isinstance(holder, EnvBase):
        return name in _ON_ENVS
    return name in _ON_TENSORDICTS and isinstance(holder, TensorDictBase)


def learned_by(layer: object) -> list[str]:
    """If it is one of torch's layers, the attributes that hold its weights and statistics."""
    if not isinstance(layer, _LAYERS):
        return []
    names = ["_parameters", *layer._parameters]
    names += ["_flat_weights"] if isinstance(layer, nn.RNNBase) else []
    return names + (["_buffers", *layer._buffers] if isinstance(layer, _NormBase) else [])


def is_our_env(value: object) -> bool:
    return isinstance(value, EnvBase) and isinstance(vars(value).get("_boundary"), NotState)


def _is_keys(value: Any) -> bool:
    if isinstance(value, list | tuple | set):
        return all(map(_is_keys, value))
    return value is None or isinstance(value, str)


def writes_to(tensor: torch.Tensor) -> int:
    """A number that grows with each write in place. Inference mode's tensors keep no count."""
    return 0 if tensor.is_inference() else tensor._version
