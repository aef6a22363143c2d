"""Keeps envs out of `torch.inference_mode`, whose tensors can't be written to afterwards."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import ParamSpec, TypeVar

import torch
from torch.compiler import is_dynamo_compiling

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


@contextmanager
def leaving_inference() -> Iterator[None]:
    with torch.inference_mode(False), torch.no_grad():
        yield


def outside_inference(call: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    @wraps(call)
    def guarded(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if is_dynamo_compiling() or not torch.is_inference_mode_enabled():
            return call(*args, **kwargs)
        with leaving_inference():
            return call(*args, **kwargs)

    return guarded
