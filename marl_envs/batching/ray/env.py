"""`RayEnv`."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import partial
from numbers import Real
from typing import Any, Literal

from marl_envs import limits
from marl_envs.batching.envs import RemoteEnv
from marl_envs.batching.ray.cluster import Needs
from marl_envs.batching.ray.pool import ActorPool
from marl_envs.core.errors import InputError


class RayEnv(RemoteEnv):
    """`ParallelEnv` with a Ray actor for each worker, on a cluster that is already running.

    It takes the arguments of `ParallelEnv`, except `mp_start_method`, and:

    Args:
        num_cpus, num_gpus: what Ray reserves for each actor. They may be fractions.
        resources: the same for the cluster's custom resources, by name.
    """

    _limit = limits.ACTORS

    def __init__(
        self,
        n: int | None = None,
        create_env_fn: Any = None,
        create_env_kwargs: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
        *,
        device: Any = None,
        num_cpus: float = 1,
        num_gpus: float = 0,
        resources: Mapping[str, float] | None = None,
        timeout: float | None = 300.0,
        startup_timeout: float | None = 600.0,
        on_failure: Literal["raise", "restart"] = "raise",
        max_restarts: int = 10,
        num_sub_threads: int = 1,
        shutdown_timeout: float = 5.0,
        **torchrl_options: Any,
    ) -> None:
        pool = partial(ActorPool, needs=_needs(num_cpus, num_gpus, resources or {}))
        self._configure(
            pool,
            on_failure=on_failure,
            max_restarts=max_restarts,
            timeout=timeout,
            startup_timeout=startup_timeout,
            shutdown_timeout=shutdown_timeout,
            num_sub_threads=num_sub_threads,
        )
        super().__init__(n, create_env_fn, create_env_kwargs, device=device, **torchrl_options)


def _needs(cpus: Any, gpus: Any, custom: Any) -> Needs:
    if not isinstance(custom, Mapping) or {"CPU", "GPU"} & custom.keys():
        raise InputError(
            f"resources is a dict of custom resources, apart from num_cpus and num_gpus; got "
            f"{custom!r}."
        )
    needs = {"CPU": cpus, "GPU": gpus, **custom}
    for name, amount in needs.items():
        if not isinstance(amount, Real) or not 0 <= float(amount) < math.inf:
            raise InputError(f"A worker's {name} must be a number, 0 or more; got {amount!r}.")
    return {name: float(amount) for name, amount in needs.items() if amount}
