"""Counts the calls that would wait for a device."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class CountSyncs(TorchDispatchMode):
    """Answers each question about a meta tensor's value with False, and refuses mixed devices."""

    syncs = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:
            self.syncs += 1
            return False
        if func in (torch.ops.aten.allclose.default, torch.ops.aten.equal.default):
            self.syncs += 1
            return False
        assert len({x.device for x in args if isinstance(x, torch.Tensor) and x.ndim}) <= 1, func
        return func(*args, **(kwargs or {}))
