"""A CUDA graph's behaviour on the CPU: Python runs once, and a replay repeats the operations alone.

Within `host_graphs`, the env also takes the paths that it takes on a GPU, which look at no mask.
"""

from contextlib import contextmanager
from functools import partial
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from marl_envs.collection import capture
from marl_envs.core import alignment
from support.host_gpu import HostDriver


class Recorder(TorchDispatchMode):
    def __init__(self, launches):
        super().__init__()
        self.launches = launches

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        args = tree_map_only(torch.Tensor, torch.Tensor.detach, given := args)
        if func is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        if func._schema.is_mutable:
            self.launches.append(partial(func, *args, **kwargs))
            return kwargs.get("out", given[0]) if func._schema.returns else None
        result = func(*given, **kwargs)
        if not func.is_view and "empty" not in func.__name__:
            targets = [x.detach() for x in tree_leaves(result)]  # whatever shape they later get
            self.launches.append(partial(_again, func, args, kwargs, targets))
        self.launches.append(lambda: result)  # A graph's memory stays where it is.
        return result


def _again(func, args, kwargs, targets):
    for target, value in zip(targets, tree_leaves(func(*args, **kwargs)), strict=True):
        target.copy_(value)


class Graphs:
    made = replays = 0

    def graph_of(self, step, device):
        launches = HostDriver.graph = []
        try:
            with (
                torch.random.fork_rng(),
                Recorder(launches),
            ):
                step()
        finally:
            HostDriver.graph = None
        self.made += 1

        def replay():
            self.replays += 1
            for launch in launches:
                launch()

        return replay


@contextmanager
def host_graphs():
    graphs = Graphs()
    with (
        mock.patch.object(capture, "has_graphs", lambda device: True),
        mock.patch.object(capture, "graph_of", graphs.graph_of),
        mock.patch.object(alignment, "is_dynamo_compiling", lambda: True),
    ):
        yield graphs
