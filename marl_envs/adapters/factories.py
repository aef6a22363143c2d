"""Batches of simulators that hold one row each, in this process or in workers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from marl_envs import limits
from marl_envs.adapters.base import SimulatorEngine, SimulatorEnv
from marl_envs.batching.envs import ParallelEnv
from marl_envs.core.errors import InputError
from marl_envs.core.keys import whole_number
from marl_envs.env.base import Env
from marl_envs.env.sharing import require_new

# Takes the simulators and the batch size.
EngineMaker = Callable[[list[Any], tuple[int, ...]], SimulatorEngine]


def from_factories(
    make_engine: EngineMaker, factories: Any, num_envs: int | None, num_workers: int
) -> Env:
    """`(num_envs,)` rows, or `(num_workers, rows each)`, as `make` gives."""
    total = None if num_envs is None else whole_number("num_envs", num_envs, 1)
    workers = limits.WORKERS.check(whole_number("num_workers", num_workers, 0))
    limits.SIMULATORS.check(limits.ROWS.check(total or 1) // max(workers, 1))
    if callable(factories):
        factories = [factories] * (total or workers or 1)
    if not factories or not all(map(callable, factories)):
        raise InputError(
            f"A list must hold a function for each row, which makes its env; got {factories!r}."
        )
    if total not in (None, len(factories)):
        raise InputError(f"num_envs is {total}, but there are {len(factories)} factories.")
    if not workers:
        return in_this_process(make_engine, factories)
    each, left = divmod(len(factories), workers)
    if left:
        raise InputError(
            f"{len(factories)} envs can't be shared equally by {workers} workers. The number of "
            f"envs is the total; try {(each + 1) * workers}."
        )
    shares = [factories[start : start + each] for start in range(0, len(factories), each)]
    return ParallelEnv(workers, [partial(in_this_process, make_engine, x) for x in shares])


def in_this_process(make_engine: EngineMaker, factories: Sequence[Callable[[], Any]]) -> Env:
    limits.SIMULATORS.check(len(factories))
    with ExitStack() as made:
        simulators = []
        for factory in factories:
            simulators.append(factory())
            made.callback(getattr(simulators[-1], "close", lambda: None))
        require_new(simulators)
        env = SimulatorEnv(make_engine(simulators, (len(simulators),)))
        made.pop_all()
    return env


def is_factory(source: Any) -> bool:
    is_env = hasattr(source, "step") and not isinstance(source, type)  # It may be callable too.
    return (callable(source) and not is_env) or isinstance(source, list | tuple)


def require_no_counts(name: str, num_envs: int | None, num_workers: int) -> None:
    if num_envs is not None or num_workers:
        raise InputError(
            f"num_envs and num_workers need a function that makes an env, as in {name}(lambda: "
            "..., num_envs=8); got an env that is made already."
        )
