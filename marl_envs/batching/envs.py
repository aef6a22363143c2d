"""`SerialEnv` and `ParallelEnv`."""

from __future__ import annotations

import inspect
import math
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal, Self

from torchrl.envs import EnvBase

from marl_envs import limits
from marl_envs.batching.attributes import look_up
from marl_envs.batching.engine import BatchEngine
from marl_envs.batching.factories import PackedFactory, own_copy
from marl_envs.batching.pool import Pool, PoolSettings
from marl_envs.batching.processes import ProcessPool
from marl_envs.batching.remote import RemoteTransport
from marl_envs.batching.selection import Selection, chosen_envs
from marl_envs.batching.shard import EnvFactory
from marl_envs.batching.transport import LocalTransport, Transport
from marl_envs.core import internals
from marl_envs.core.errors import CallOrderError, InputError, WorkerError, suggest
from marl_envs.core.keys import whole_number
from marl_envs.env.base import Env
from marl_envs.env.render import checked_row

# TorchRL's switches between its ways of moving data, and options for processes that a serial batch
# doesn't have. They change no result, so they are accepted and ignored.
_IGNORED = """
    allow_step_when_done auto_wrap_envs consolidate daemon memmap metadata_from_workers
    mp_start_method non_blocking num_sub_threads num_threads pin_memory policy_proof
    serial_for_single share_individual_td shared_memory shutdown_timeout use_buffers
""".split()  # noqa: SIM905


class _Envs(Env):
    """What a batch and a selection from it share: the way to each env."""

    num_workers: int

    @abstractmethod
    def _selection(self) -> tuple[BatchEnv, list[int]]:
        """The batch that holds the envs, and their indices there."""

    @property
    def _caller(self) -> BatchEngine | Selection:
        self._boundary.require_open()
        assert isinstance(self._boundary.engine, BatchEngine | Selection)
        return self._boundary.engine

    def __getitem__(self, item: Any) -> Env:
        """The envs at an int, a slice or a list, as a batch that shares them with this one."""
        whole, indices = self._selection()
        return SomeEnvs(whole, [indices[at] for at in chosen_envs(item, self.num_workers)])

    def start(self) -> None:
        """Does nothing: the envs start with the batch."""

    def render(self, row: int | None = None, **kwargs: Any) -> Any:
        """A picture of the row with this flat index, by default the first.

        With no row, envs that are not ours give a list of what each renders, as in TorchRL.
        """
        if row is None and not self._renders_one_row():
            return self._caller.call_all("invoke", ("render",), (), kwargs)
        each = self.batch_size.numel() // self.num_workers
        at, own = divmod(checked_row(self, 0 if row is None else row), each)
        whole, indices = self._selection()
        try:
            return whole._batch.call("render", {indices[at]: (own, kwargs)})[0]
        except WorkerError as error:
            harmless = isinstance(error.__cause__, InputError | CallOrderError | AttributeError)
            raise (error.__cause__ if harmless and error.__cause__ else error) from None

    def _can_render(self) -> bool:
        return all(self._caller.call_all("can_render"))

    def _renders_one_row(self) -> bool:
        return all(self._caller.call_all("renders_one_row"))

    def _for_each_inner(self, function: Callable[[EnvBase], None]) -> None:
        self._caller.call_all("apply", function)

    def __getattr__(self, name: str) -> Any:
        """An attribute that the batch lacks is looked up in each env."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            boundary = vars(self).get("_boundary")
            if name.startswith("__") or boundary is None or hasattr(type(self), name):
                raise
        if boundary.closed:
            raise AttributeError(
                f"The batch is closed, so its envs can't be asked for {name!r}. Read it before "
                "close()."
            )
        return look_up(self._caller, (name,))


class SomeEnvs(_Envs):
    """`batch[indices]`. Closing it leaves the batch open."""

    def __init__(self, whole: BatchEnv, indices: list[int]) -> None:
        engine = Selection(whole, indices)
        super().__init__(batch_size=engine.layout.batch_size, device=engine.layout.device)
        self.num_workers = len(indices)
        self.__dict__["_chosen"] = whole, indices
        self._attach(engine)

    def _selection(self) -> tuple[BatchEnv, list[int]]:
        chosen: tuple[BatchEnv, list[int]] = self._chosen
        return chosen

    def _title(self) -> str:
        whole, indices = self._selection()
        return f"{whole._title()}[{indices}]"


class _Factories(list[EnvFactory]):
    """A pickled batch goes without them, since they may be lambdas."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _Factories, ()

    def __deepcopy__(self, memo: Any) -> _Factories:
        return self


class BatchEnv(_Envs):
    """`n` envs under a new leading batch dimension."""

    _max_restarts: int | None = None
    _limit = limits.SIMULATORS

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
            known = [*_IGNORED, *inspect.signature(type(self).__init__).parameters]
            raise InputError(
                f"{type(self).__name__} has no option {name!r}. {suggest(name, known)}"
            )
        count = self._limit.check(whole_number("The number of envs", n, 1))
        factories = _each_factory(count, create_env_fn, create_env_kwargs)
        engine = self._started(factories, device and internals.full_device(device))
        super().__init__(batch_size=engine.layout.batch_size, device=engine.layout.device)
        self.num_workers = len(factories)
        self._attach(engine)

    @abstractmethod
    def _connect(self, factories: list[EnvFactory]) -> Transport: ...

    def _started(self, factories: list[EnvFactory], device: Any) -> BatchEngine:
        transport = self._connect(factories)
        try:
            engine = BatchEngine(transport, device, self._max_restarts)
        except BaseException:
            transport.close()
            raise
        self.__dict__["_factories"] = _Factories(factories)
        return engine

    def _simulations(self) -> list[Any]:
        return [*super()._simulations(), *self._batch.transport.simulations()]

    @property
    def _batch(self) -> BatchEngine:
        assert isinstance(self._caller, BatchEngine)
        return self._caller

    def _selection(self) -> tuple[BatchEnv, list[int]]:
        return self, list(range(self.num_workers))

    def update_kwargs(self, kwargs: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        """Make the envs anew, with these arguments over the old ones. Reset the batch afterwards.

        They lose their reset options. They keep their seeds, and so play their first episodes again
        unless you call `set_seed`.

        Args:
            kwargs: a dict for all envs, or a list with one for each.
        """
        old, makers = self._batch, self._factories
        if not makers or any(isinstance(x.factory, EnvBase) for x in makers):
            raise InputError(
                "This batch can't make its envs anew: it is a pickled copy, or was given envs and "
                "no function. Make another batch."
            )
        old.workers.require_idle("make its envs anew")
        new = _each_factory(self.num_workers, [x.factory for x in makers], kwargs)
        merged = [
            EnvFactory(x.factory, {**x.kwargs, **y.kwargs})
            for x, y in zip(makers, new, strict=True)
        ]
        engine = self._started(merged, self.device)
        for index, seeding in enumerate(old.recovery.seedings):
            engine.recovery.seedings[index] = seeding
            engine.call("seed", {index: (seeding,)})
        old.close()
        self._attach(engine)

    def to(self, device: Any) -> Self:
        """Choose where the batch's data lives. The envs stay where they are."""
        if internals.full_device(device) != self.device:
            self._batch.move_to(internals.full_device(device))
            self._attach(self._batch)
        return self

    def _for_each_inner_and_heir(self, function: Callable[[EnvBase], Any]) -> None:
        self._batch.recovery.orders = self._batch.call_all("apply", function)

    def _title(self) -> str:
        return f"{type(self).__name__}({self.num_workers})"


class SerialEnv(BatchEnv):
    """`n` envs, stepped in turn in this process, under a new leading batch dimension.

    Args:
        n: how many envs. It may also be passed as `num_workers`.
        create_env_fn: makes one `EnvBase`; or a list of `n` such factories.
        create_env_kwargs: a dict of arguments for the factory, or a list of `n` dicts.
        device: where the batch's data lives; by default, where the envs' does.
    """

    def _connect(self, factories: list[EnvFactory]) -> Transport:
        return LocalTransport([own_copy(factory) for factory in factories])


class RemoteEnv(BatchEnv):
    """A batch whose envs are in other processes."""

    @property
    def restarts(self) -> list[int]:
        """How often each worker has been restarted."""
        assert isinstance(self._boundary.engine, BatchEngine)
        return list(self._boundary.engine.recovery.restarts)

    def _configure(
        self,
        pool: Callable[..., Pool],
        *,
        timeout: float | None,
        startup_timeout: float | None,
        on_failure: str,
        max_restarts: int,
        num_sub_threads: int,
        shutdown_timeout: float,
    ) -> None:
        if on_failure not in ("raise", "restart"):
            raise InputError(f"on_failure must be 'raise' or 'restart'; got {on_failure!r}.")
        most = whole_number("max_restarts", max_restarts, 0)
        settings = PoolSettings(
            whole_number("num_sub_threads", num_sub_threads, 1),
            _seconds("timeout", timeout),
            _seconds("startup_timeout", startup_timeout),
            float(shutdown_timeout),
        )
        self.__dict__["_max_restarts"] = most if on_failure == "restart" else None
        self.__dict__["_make_pool"] = partial(pool, settings=settings)

    def _connect(self, factories: list[EnvFactory]) -> Transport:
        packed = [PackedFactory.of(factory) for factory in factories]
        return RemoteTransport(len(packed), partial(self._make_pool, packed))


class ParallelEnv(RemoteEnv):
    """`n` envs, each in a worker process, under a new leading batch dimension.

    It takes the arguments of `SerialEnv`, and:

    Args:
        timeout: the seconds that a worker may take over a call; None for no limit.
        startup_timeout: the same for making its env.
        on_failure: "raise"; or "restart" a worker that raises, dies or hangs. Its rows then end as
            truncated, with "faulted" true.
        max_restarts: for each worker.
        num_sub_threads: torch threads in each worker.
        mp_start_method: "forkserver" by default; or "spawn"; or "fork", which is unsafe once a
            library such as Ray or JAX has started threads.
        shutdown_timeout: the seconds that `close` waits before it kills a worker.
    """

    _limit = limits.WORKERS

    def __init__(
        self,
        n: int | None = None,
        create_env_fn: Any = None,
        create_env_kwargs: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
        *,
        device: Any = None,
        timeout: float | None = 300.0,
        startup_timeout: float | None = 600.0,
        on_failure: Literal["raise", "restart"] = "raise",
        max_restarts: int = 10,
        num_sub_threads: int = 1,
        mp_start_method: str | None = None,
        shutdown_timeout: float = 5.0,
        **torchrl_options: Any,
    ) -> None:
        self._configure(
            partial(ProcessPool, start_method=mp_start_method),
            timeout=timeout,
            startup_timeout=startup_timeout,
            on_failure=on_failure,
            max_restarts=max_restarts,
            num_sub_threads=num_sub_threads,
            shutdown_timeout=shutdown_timeout,
        )
        super().__init__(n, create_env_fn, create_env_kwargs, device=device, **torchrl_options)


def _seconds(name: str, value: Any) -> float:
    if value is not None and not (isinstance(value, int | float) and value > 0):
        raise InputError(f"{name} must be a number of seconds above 0, or None; got {value!r}.")
    return math.inf if value is None else float(value)


def _each_factory(count: int, factories: Any, kwargs: Any) -> list[EnvFactory]:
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
    return [EnvFactory(factory, dict(own)) for factory, own in zip(factories, kwargs, strict=True)]
