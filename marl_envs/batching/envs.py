"""`SerialEnv` and `ParallelEnv`."""

from __future__ import annotations

from abc import abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from typing import Any, Self

from torchrl.envs import EnvBase

from marl_envs.batching.attributes import look_up
from marl_envs.batching.engine import BatchEngine
from marl_envs.batching.processes import ProcessTransport
from marl_envs.batching.recipes import is_shared
from marl_envs.batching.shard import Recipe
from marl_envs.batching.transport import LocalTransport, Transport
from marl_envs.core import internals
from marl_envs.core.env import Env
from marl_envs.core.errors import InputError, suggest
from marl_envs.core.keys import whole_number

# TorchRL's switches between its ways of moving data, and options for processes that a serial batch
# doesn't have. They change no result, so they are accepted and ignored.
_IGNORED = """
    auto_wrap_envs consolidate daemon memmap metadata_from_workers non_blocking num_sub_threads
    num_threads pin_memory policy_proof serial_for_single share_individual_td shared_memory
    shutdown_timeout use_buffers
""".split()  # noqa: SIM905


class BatchEnv(Env):
    """`n` envs under a new leading batch dimension."""

    def __init__(
        self,
        n: int | None = None,
        create_env_fn: Any = None,
        create_env_kwargs: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
        *,
        device: Any = None,
        **torchrl_options: Any,
    ) -> None:
        n = torchrl_options.pop("num_workers", None) if n is None else n
        for name in torchrl_options.keys() - _IGNORED:
            known = [*_IGNORED, "create_env_fn", "create_env_kwargs", "device", "mp_start_method"]
            raise InputError(
                f"{type(self).__name__} has no option {name!r}. {suggest(name, known)}"
            )
        recipes = _recipes(
            whole_number("The number of envs", n, 1), create_env_fn, create_env_kwargs
        )
        transport = self._connect(recipes)
        try:
            engine = BatchEngine(transport, device and internals.full_device(device))
        except BaseException:
            transport.close()
            raise
        super().__init__(batch_size=engine.layout.batch_size, device=engine.layout.device)
        self.num_workers = len(recipes)
        self._attach(engine)

    @abstractmethod
    def _connect(self, recipes: list[Recipe]) -> Transport: ...

    @property
    def _batch(self) -> BatchEngine:
        self._edge.require_open()
        assert isinstance(self._edge.engine, BatchEngine)
        return self._edge.engine

    def start(self) -> None:
        """Does nothing: the envs start with the batch."""

    def to(self, device: Any) -> Self:
        """Choose where the batch's data lives. The envs stay where they are."""
        if internals.full_device(device) != self.device:
            self._batch.move_to(internals.full_device(device))
            self._attach(self._batch)
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> OrderedDict[str, Any]:
        """Each env's own `state_dict()`."""
        states = self._batch.call_all("invoke", ("state_dict",), (), {})
        return OrderedDict((f"worker{index}", state) for index, state in enumerate(states))

    def load_state_dict(self, state_dict: Mapping[str, Any], **kwargs: Any) -> None:
        shared = "worker0" not in state_dict
        calls = {
            i: (("load_state_dict",), (state_dict if shared else state_dict[f"worker{i}"],), kwargs)
            for i in range(self.num_workers)
        }
        self._batch.transport.call("invoke", calls)

    def _for_each_inner(self, function: Callable[[EnvBase], None]) -> None:
        self._batch.call_all("apply", function)

    def __getattr__(self, name: str) -> Any:
        """An attribute that the batch lacks is looked up in each env."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            edge = vars(self).get("_edge")
            if name.startswith("__") or edge is None or edge.closed or hasattr(type(self), name):
                raise
        return look_up(self._batch, (name,))


class SerialEnv(BatchEnv):
    """`n` envs, stepped in turn in this process, under a new leading batch dimension.

    Args:
        n: how many envs. It may also be passed as `num_workers`.
        create_env_fn: makes one `EnvBase`; or a list of `n` such factories.
        create_env_kwargs: a dict of arguments for the factory, or a list of `n` dicts.
        device: where the batch's data lives; by default, where the envs' does.
    """

    def _connect(self, recipes: list[Recipe]) -> Transport:
        return LocalTransport([Recipe(x.factory, _own_copy(x.kwargs)) for x in recipes])


class ParallelEnv(BatchEnv):
    """`n` envs, each in a worker process, under a new leading batch dimension.

    It takes the arguments of `SerialEnv`, and:

    Args:
        num_sub_threads: torch threads in each worker.
        mp_start_method: "forkserver" by default; or "spawn" or "fork".
        shutdown_timeout: the seconds that `close` waits before it kills a worker.
    """

    def __init__(
        self,
        n: int | None = None,
        create_env_fn: Any = None,
        create_env_kwargs: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
        *,
        device: Any = None,
        num_sub_threads: int = 1,
        mp_start_method: str | None = None,
        shutdown_timeout: float = 5.0,
        **torchrl_options: Any,
    ) -> None:
        self.__dict__["_settings"] = {
            "mp_start_method": mp_start_method,
            "num_sub_threads": whole_number("num_sub_threads", num_sub_threads, 1),
            "shutdown_timeout": float(shutdown_timeout),
        }
        super().__init__(n, create_env_fn, create_env_kwargs, device=device, **torchrl_options)

    def _connect(self, recipes: list[Recipe]) -> Transport:
        return ProcessTransport(recipes, *self._settings.values())


def _own_copy(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Envs must not share a list or a tensor by accident, but a lock or a queue is meant to be."""

    def copy(value: Any) -> Any:
        if is_shared(value):
            return value
        try:
            return deepcopy(value)
        except (TypeError, RuntimeError):
            return value

    return {name: copy(value) for name, value in kwargs.items()}


def _recipes(count: int, factories: Any, kwargs: Any) -> list[Recipe]:
    if callable(factories):
        factories = [factories] * count
    if kwargs is None or isinstance(kwargs, Mapping):
        kwargs = [kwargs or {}] * count
    for name, items in ("create_env_fn", factories), ("create_env_kwargs", kwargs):
        if not isinstance(items, list | tuple) or len(items) != count:
            got = f"{len(items)}" if isinstance(items, list | tuple) else repr(items)
            raise InputError(f"{name} must be one for all envs, or a list of {count}; got {got}.")
    for factory, own in zip(factories, kwargs, strict=True):
        if not callable(factory) or (isinstance(factory, EnvBase) and own):
            raise InputError(
                f"create_env_fn must be a function that makes an env; got {factory!r}."
            )
    return [Recipe(factory, dict(own)) for factory, own in zip(factories, kwargs, strict=True)]
