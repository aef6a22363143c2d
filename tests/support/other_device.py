"""A second device for a machine with no card. Its tensors are in the host's memory.

As on a card, an operation refuses tensors from two devices, NumPy can't read them, and a copy to
the host that doesn't block holds nonsense until something waits for the device.

It can't be taken out of torch again, so its tests have a process of their own.
"""

from contextlib import ExitStack, contextmanager
from functools import cache, partial
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import (
    _DummyBackendModule,
    _setup_privateuseone_for_python_backend,
)

NAME = "npu"  # TorchRL waits only for the kinds of device that it knows.
CPU, TENSOR, aten = torch.device("cpu"), torch.TensorType.get(), torch.ops.aten
CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
INDEXING = {aten.index, aten._index_put_impl_}  # Their indices may be on the host.
# torch would build these from parts that the CPU lacks, or from a resize.
WHOLE = [
    aten.gru.input,
    aten.lstm.input,
    aten.arange.default,
    aten.arange.start,
    aten.arange.start_step,
]
arriving = []  # the copies to the host that nothing has waited for


def wait(device=None):
    while arriving:
        target, values = arriving.pop(0)
        target.copy_(values)


def is_arriving(x):
    return any(x is target for target, _ in arriving)


def is_there(x):
    return isinstance(x, torch.Tensor) and x.device.type == NAME


def point_at(x, like):
    """Make `x` a view of the memory of `like`, which is on the other device."""
    own = like.untyped_storage()
    memory = torch._C._construct_storage_from_data_pointer(own.data_ptr(), x.device, own.nbytes())
    memory.owner = own
    where = like.storage_offset(), like.shape, like.stride()
    return aten.set_.source_Storage_storage_offset.redispatch(CPU_KERNEL, x, memory, *where)


def on_host(x):
    if isinstance(x, torch.device):
        return CPU
    return point_at(torch.empty(0, dtype=x.dtype), x) if is_there(x) else x


def there(x):
    is_tensor = isinstance(x, torch.Tensor)
    return point_at(torch._C._acc.create_empty_tensor((0,), x.dtype), x) if is_tensor else x


def copy(source, target, non_blocking=False):
    if is_there(target):
        on_host(target).copy_(on_host(source))
    else:
        arriving.append((target, torch.empty_like(target).copy_(on_host(source))))
        target.fill_(77)
        if not non_blocking:
            wait()
    return target


def to_copy(x, *, device=None, non_blocking=False, **form):
    return copy(x, torch.empty_like(x, device=device or x.device, **form), non_blocking)


def resize(x, size, **form):
    return point_at(x, on_host(x).clone().resize_(size, **form))


def run(op, *args, **kwargs):
    if op.is_view or op.overloadpacket is aten.set_:
        return op.redispatch(CPU_KERNEL, *args, **kwargs)
    given = (args[0], args[2:]) if op.overloadpacket in INDEXING else (args, kwargs)
    if any(isinstance(x, torch.Tensor) and x.is_cpu and x.ndim for x in tree_leaves(given)):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {op}.")
    if op is aten._local_scalar_dense.default:
        wait()
    kinds = (x.type for x in op._schema.arguments)  # torch hands a wrapped number over bare.
    args = [
        torch.as_tensor(x) if kind == TENSOR else x for x, kind in zip(args, kinds, strict=False)
    ]
    outs = {x.name: kwargs[x.name] for x in op._schema.arguments if x.is_out}
    # An empty one is about to be resized, which borrowed memory can't be.
    grown = {name: torch.empty(0, dtype=x.dtype) for name, x in outs.items() if not x.numel()}
    result = op(*tree_map(on_host, args), **tree_map(on_host, kwargs) | grown)
    for name, values in grown.items():
        point_at(outs[name], values)
    if result is None or not op._schema.is_mutable:
        return tree_map(there, result)
    written = tuple(outs.values()) or args[:1]
    return written[0] if len(written) == 1 else written


@contextmanager
def as_cuda(device):
    """For code that asks CUDA by name whether a copy is under way, and waits for it."""
    with ExitStack() as stack:
        if device.type == NAME:
            stack.enter_context(mock.patch.object(torch.Tensor, "is_pinned", is_arriving))
            stack.enter_context(mock.patch("torch.cuda.is_initialized", lambda: True))
            stack.enter_context(mock.patch("torch.cuda.synchronize", wait))
        yield


@cache
def install():
    module = _DummyBackendModule()
    module.synchronize = wait
    _setup_privateuseone_for_python_backend(NAME, module)
    rest, own = (torch.library.Library(x, "IMPL", "PrivateUse1") for x in ("_", "aten"))
    rest.fallback(run)
    for name, kernel in {"_copy_from": copy, "_to_copy": to_copy, "resize_": resize}.items():
        own.impl(name, kernel)
    for op in WHOLE:
        own.impl(op, partial(run, op))
    # A storage would ask the device for memory, and it has no allocator.
    deepcopy = torch.Tensor.__deepcopy__
    torch.Tensor.__deepcopy__ = lambda x, memo: x.clone() if is_there(x) else deepcopy(x, memo)
    return rest, own
