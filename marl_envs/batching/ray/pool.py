"""Workers as Ray actors: one message each way for a step, with its tensors."""

from __future__ import annotations

import contextlib
import mmap
import os
import sys
from collections.abc import Collection, Sequence
from functools import cache
from typing import Any

import torch

from marl_envs.batching import channel
from marl_envs.batching.buffers import Buffers, Plan
from marl_envs.batching.factories import PackedFactory
from marl_envs.batching.pool import Pool, PoolSettings, Ticket
from marl_envs.batching.ray import chunks, cluster
from marl_envs.batching.ray.actor import Worker
from marl_envs.batching.ray.payload import BatchSide
from marl_envs.core.errors import InputError, WorkerError

_SHUT_DOWN = "went with Ray, which has been shut down"


class ActorPool(Pool):
    """Ray ends the actors when this is collected or the program exits, since it owns them."""

    def __init__(
        self, factories: Sequence[PackedFactory], settings: PoolSettings, needs: cluster.Needs
    ) -> None:
        if any(factory.shared for factory in factories):
            raise InputError(
                "create_env_fn or its kwargs hold a shared tensor or a multiprocessing object, "
                "which can't be shared with a Ray actor. Pass a copy, or use a Ray object."
            )
        super().__init__(factories, settings)
        self._ray, self._needs = cluster.join(), needs
        self._actors: dict[int, Any] = {}
        # By the reference of a reply's last piece: its worker, and those of all its pieces.
        self._awaited: dict[Any, tuple[int, list[Any]]] = {}
        self._reply_size = 0.0  # the largest of late
        self._methods: dict[tuple[int, int], Any] = {}  # by worker and number of pieces

    def start(self, indices: Collection[int]) -> dict[int, Ticket]:
        ray, restarting = self._ray, bool(self.rows_each)
        for index in indices:
            self._remove(index)
        lack = "Ray has been shut down" if not ray.is_initialized() else self._too_small()
        if not lack and (busy := cluster.too_busy(ray, self._needs, len(indices))):
            lack = self._too_small() or busy  # By now Ray may have noticed that a node is gone.
        if lack and restarting:
            index = next(iter(indices))
            self.dead[index] = self._error(index, "can't be restarted", f": {lack}.")
            raise WorkerError(str(self.dead[index]), index)
        if lack:
            raise InputError(f"RayEnv can't start: {lack}.")
        return super().start(indices)

    def allocate(self, plan: Plan) -> Buffers:
        self._plan, memory = plan, mmap.mmap(-1, plan.size, flags=mmap.MAP_PRIVATE)
        shards = range(len(self._factories))
        self._sides = [BatchSide(Buffers(memory, plan, index), plan) for index in shards]
        return Buffers(memory, plan)

    def attach(self, index: int) -> None:
        if index in self._actors:
            self._actors[index].attach.remote(self._plan)

    def close(self) -> None:
        super().close()
        with contextlib.suppress(Exception):  # The cluster may be gone already.
            if self._ray.is_initialized() and self._actors:
                closing = [actor.close.remote() for actor in self._actors.values()]
                patience = self._settings.shutdown_timeout
                self._ray.wait(closing, num_returns=len(closing), timeout=patience)
        for index in list(self._actors):
            self._kill(index)
        self._sides = []

    def _launch(self, index: int) -> None:
        custom = dict(self._needs)
        actor = _actor_class(self._ray).options(
            num_cpus=custom.pop("CPU", 0), num_gpus=custom.pop("GPU", 0), resources=custom
        )
        self._actors[index] = actor.remote()
        threads, paths = self._settings.threads, [os.path.abspath(path) for path in sys.path]
        started = self._actors[index].start.remote(
            self._factories[index], threads, torch.get_default_dtype(), paths
        )
        self._awaited[started] = index, [started]

    def _send(self, index: int, message: bytes) -> None:
        if not self._ray.is_initialized():
            self._lose(index, _SHUT_DOWN)
            return
        content, count = [message, self._sides[index].inputs()], chunks.count_for(self._reply_size)
        if (index, count) not in self._methods:
            self._methods[index, count] = self._actors[index].answer.options(num_returns=count)
        sent = chunks.cut(content, chunks.count_for(chunks.size_of(content)))
        reply = self._methods[index, count].remote(count, *sent)
        references = [reply] if count == 1 else reply
        self._awaited[references[-1]] = index, references

    def _listen(self, seconds: float) -> None:
        ray = self._ray
        if not ray.is_initialized():
            for index in list(self._owed):
                self._lose(index, _SHUT_DOWN)
        ready = list(self._awaited)
        if len(ready) > 1:  # For a single reply, `get` does the waiting, which saves a call.
            ready, rest = ray.wait(ready, timeout=seconds)
            if ready and len(rest) > 1:
                ready += ray.wait(rest, num_returns=len(rest), timeout=0)[0]
        for reference in ready:
            index, references = self._awaited[reference]
            try:
                message, *tensors = chunks.joined(ray.get(references, timeout=seconds))
                if tensors:
                    self._reply_size = max(chunks.size_of(tensors), 0.99 * self._reply_size)
                    self._sides[index].store(*tensors)
                del self._awaited[reference]
            except ray.exceptions.GetTimeoutError:
                continue
            except Exception as error:
                self._lose(index, error)
            except BaseException:
                self._cut_off(index)
                raise
            else:
                self._deliver(index, *channel.unframed(message))

    def _silent_fault(self, index: int) -> str | None:
        """Ray would wait for ever for a node that has been lost since the actor was asked for."""
        lack = self._owed[index].limit == "startup_timeout" and self._too_small()
        return f"can't start: {lack}" if lack else None

    def _cause_of_death(self, index: int, error: BaseException) -> str:
        return f"was lost: {type(error).__name__}: {error}"

    def _kill(self, index: int) -> None:
        self._awaited = {key: own for key, own in self._awaited.items() if own[0] != index}
        self._methods = {key: own for key, own in self._methods.items() if key[0] != index}
        actor = self._actors.pop(index, None)
        if actor is not None and self._ray.is_initialized():
            with contextlib.suppress(Exception):  # It may be of a cluster that is gone.
                self._ray.kill(actor)

    def _too_small(self) -> str | None:
        return cluster.too_small(self._ray, self._needs, len(self._factories))


@cache
def _actor_class(ray: Any) -> Any:
    # Restarts are ours: Ray's would bring an actor back without telling the batch.
    options = {"max_restarts": 0, "scheduling_strategy": "DEFAULT", "enable_task_events": False}
    return ray.remote(**options)(Worker)
