"""Brings values to the shape and dtype of their spec, where that can't change their meaning."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchrl.data import TensorSpec

from marl_envs.core.keys import Key, show

Form = tuple[torch.Size, torch.dtype, torch.device]


def form_of(spec: TensorSpec, device: torch.device) -> Form:
    return spec.shape, spec.dtype, device


def conform(value: Any, key: Key, form: Form, error: type[Exception], source: str = "") -> Tensor:
    """`value` as a tensor of this form. It is never broadcast, and may be `value` itself."""
    if type(value) is Tensor and (value.shape, value.dtype, value.device) == form:
        return value.detach() if value.requires_grad else value
    shape, dtype, device = form
    if not isinstance(value, Tensor):
        try:
            value = torch.as_tensor(np.array(value))
        except (TypeError, ValueError, RuntimeError):
            raise error(
                f"{source}{show(key)} must be a tensor of shape {tuple(shape)}; "
                f"got {type(value).__name__}."
            ) from None
    tensor: Tensor = value.detach() if value.requires_grad else value
    if tensor.shape != shape:
        if shape == (*tensor.shape, 1):
            tensor = tensor.unsqueeze(-1)
        elif tensor.shape == (*shape, 1):
            tensor = tensor.squeeze(-1)
        else:
            raise error(
                f"{source}{show(key)} must have shape {tuple(shape)}; got {tuple(tensor.shape)}."
            )
    if tensor.dtype != dtype:
        cast = tensor.real.to(dtype) if tensor.is_complex() else tensor.to(dtype)
        widened = dtype.is_floating_point or (
            tensor.dtype in (torch.bool, torch.int32) and (dtype == torch.int64)
        )
        if tensor.is_complex() or not (widened or torch.equal(cast.to(tensor.dtype), tensor)):
            lost = tensor[cast.to(tensor.dtype) != tensor]
            example = f" with the value {lost[0].item()}" if len(lost) else ""
            raise error(f"{source}{show(key)} must hold {dtype}; got {tensor.dtype}{example}.")
        tensor = cast
    return tensor if tensor.device == device else tensor.to(device)
