"""The collector's uses of private names of torch and TorchRL."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from copy import deepcopy
from functools import partial
from inspect import GEN_CLOSED, getgeneratorstate, signature
from types import FunctionType, MethodType
from typing import Any

import torch
import torchrl.collectors
from tensordict import TensorDictBase
from torch import Tensor
from torch.distributions import Distribution
from torch.utils._python_dispatch import TorchDispatchMode
from torchrl.modules.distributions import continuous

from marl_envs.collection.turns import Turns
from marl_envs.core.errors import InputError
from marl_envs.core.internals import copy_each
from marl_envs.core.keys import ACTION_MASK, Key, as_key
from marl_envs.core.validation import conform
from marl_envs.env.base import Env
from marl_envs.env.loop import Policy, as_result, on_device
from marl_envs.transforms.env import TransformedEnv

_MOST_FOR_A_BLOCK = 2**13  # elements


class _Older:
    """What TorchRL's collector lacks in some earlier versions. Its own come first."""

    pre_collect_hook: Any = None
    post_collect_hook: Any = None
    replay_write_mode: Any = None
    trajs_per_batch: Any = None
    track_traj_ids = True
    _compact_next_keys = ()
    _weight_update_lock: Any = nullcontext()

    def _record_stepped_frames(self, frames: int) -> None: ...

    def _start_new_trajectories(self) -> None: ...


class CollectorHooks(torchrl.collectors.Collector, _Older):
    """TorchRL's collector, with its private parts under names of our own."""

    frames_per_batch: int  # of one row
    _carrier: TensorDictBase
    _turns: Turns
    _episodes: Generator[TensorDictBase, None, None] | None = None

    def __iter__(self) -> Iterator[TensorDictBase]:
        """After an error, TorchRL's shuts down and closes the env, which then can't be saved."""
        if self._holds_episodes_back:
            for batch in self._whole_episodes():  # noqa: UP028, since `yield from` would close it
                yield batch
            return
        self._iteration_started = True
        try:
            yield from self.iterator()
        except (Exception, KeyboardInterrupt):
            self._start_iterating_anew()
            self._lose_batch()  # Also if it was whole, and `postproc` or a hook has raised.
            raise

    def _whole_episodes(self) -> Iterator[TensorDictBase]:
        """One iterator for all loops, since the episodes under way are lost with it."""
        if self._episodes is not None and getgeneratorstate(self._episodes) == GEN_CLOSED:
            if self._frames < self.total_frames and not self.closed:
                self.reset()
            self._episodes = None
        self._episodes = self._episodes or self._turns.each(super().__iter__())
        return self._episodes

    def _lose_batch(self) -> None:
        raise NotImplementedError

    def _init_policy(self, policy: Any, factory: Any, env: Any, trusted: bool | None) -> Any:
        """TorchRL passes a function the observations that it names. Any other gets them all."""
        if isinstance(policy, Mapping) and not callable(policy):
            raise InputError(
                "A collector takes one policy. Join the groups' modules in a TensorDictSequential."
            )
        if policy is None and factory is None and _has_masks(env):
            # TorchRL's random policy would make illegal moves.
            policy = (env if isinstance(env, Env) else TransformedEnv(env)).rand_action
        if trusted is None and isinstance(policy, FunctionType | MethodType | partial):
            names = list(signature(policy).parameters)
            trusted = (len(names) == 1 and names[0] not in env.observation_spec) or None
        return super()._init_policy(policy, factory, env, trusted)

    def _maybe_setup_policy_env_transforms(self, env: Any, policy: Any) -> Any:
        """TorchRL would warn that any module lacks an `InitTracker`, even one that reads none."""
        modules = policy.modules() if isinstance(policy, torch.nn.Module) else ()
        keys = (key for module in modules for key in getattr(module, "in_keys", ()))
        if self._auto_register_policy_transforms or any(as_key(x)[-1] == "is_init" for x in keys):
            return super()._maybe_setup_policy_env_transforms(env, policy)
        return env

    def _maybe_make_final_rollout(self, make_rollout: bool) -> None:
        """TorchRL's loop stacks into a whole batch. Until it runs, one step stands for that."""
        length, self.frames_per_batch = self.frames_per_batch, 1
        first, self._carrier = self._carrier, self._carrier.clone()  # The policy may write to it.
        try:
            super()._maybe_make_final_rollout(make_rollout)
        except AttributeError:  # as it does for a result that is no TensorDict
            as_result(self._wrapped_policy(first.clone().to(self.policy_device)))
            raise
        self.frames_per_batch, self._carrier = length, first
        if make_rollout:
            step = self._final_rollout
            if self._policy_is_elsewhere and self.storing_device is None:
                step = step.to(self.env_device).clear_device_()
            self._final_rollout: Any = step.expand(*step.shape[:-1], length)
            self._final_rollout.refine_names(..., "time")
        self._has_whole_batch = not make_rollout

    @property
    def _first_step(self) -> TensorDictBase | None:
        """A step with the form of all that the policy writes, if TorchRL has made one."""
        return self._final_rollout[..., 0] if self._use_buffers else None

    def _increment_frames(self, numel: int) -> bool:
        """TorchRL's closes the env with the last batch, after which it could not be saved."""
        self._frames += numel
        return bool(self._frames >= self.total_frames)

    def _torchrls_rollout(
        self, wrap: Callable[[Policy], Policy], at_random: Policy
    ) -> TensorDictBase | None:
        if not self._has_whole_batch:
            self._final_rollout, self._has_whole_batch = self._final_rollout.clone(), True
        act = self._beside_env(partial(self._act_with, wrap(self._wrapped_policy)))
        changes = {
            "_wrapped_policy_maybe_compiled": lambda data: (
                at_random(data) if self._acts_at_random else act(data)
            ),
            "_cast_to_policy_device": self._cast_to_policy_device and self.env_device is None,
            "no_cuda_sync": True,  # Its copies to the host then block. It may not wait for others.
            "pre_collect_hook": None,  # That has run already.
        }
        before = {name: getattr(self, name) for name in changes}
        try:
            self._set_all(changes)
            return super().rollout()
        finally:
            self._set_all(before)

    def _set_all(self, attributes: Mapping[str, Any]) -> None:
        for name, value in attributes.items():
            setattr(self, name, value)

    def _should_use_random_frames(self) -> bool:
        """TorchRL's loop would move random actions to the policy's device, so it is not told."""
        return False

    def _beside_env(self, policy: Policy) -> Policy:
        """Data stays on the env's device. TorchRL's loop can't stack a state that goes to both."""
        if not self._policy_is_elsewhere:
            return policy
        return on_device(policy, self.policy_device, self.env_device)

    @property
    def _policy_is_elsewhere(self) -> bool:
        return self.env_device is not None and self.policy_device not in (None, self.env_device)

    def _fresh_batches(self) -> Iterator[TensorDictBase]:
        """TorchRL's `iterator` with no replay buffer, less its copy of each batch."""
        while self._frames < self.total_frames:
            self._iter += 1
            yield self._finished(self.rollout())

    def _finished(self, batch: TensorDictBase) -> TensorDictBase:
        self._increment_frames(batch.numel())
        try:
            with self._weight_update_lock:
                batch = self._postproc(batch)
            if self.post_collect_hook is not None:
                self.post_collect_hook(batch)
        except BaseException:
            self._lose_batch()
            raise
        return batch

    def _start_batch(self) -> None:
        if self.reset_at_each_iter:
            self._carrier.update(self.env.reset())
            self._start_new_trajectories()

    def _as_torchrls(self, batch: TensorDictBase) -> TensorDictBase:
        """`batch` with the keys, dtypes, device and flags that TorchRL's loop would give it."""
        self._record_stepped_frames(batch.numel())
        if self.storing_device is None:
            batch.clear_device_()
        else:
            batch = batch.to(self.storing_device, non_blocking=False)
        if self._compact_next_keys:
            batch.exclude(*self._compact_next_keys, inplace=True)
        missing = []
        for key, like in self._final_rollout.items(True, True) if self._use_buffers else ():
            value = batch.get(key, None)
            if value is None:
                missing.append(key)
            elif isinstance(like, Tensor) and value.dtype != like.dtype:
                form, source = (value.shape, like.dtype, value.device), "As on the first step, "
                batch.set(key, conform(value, as_key(key), form, InputError, source))
        if missing:  # With their nodes, which may have a class or a batch size of their own.
            batch.update(self._final_rollout.select(*missing).apply(lambda x: x.new_zeros(x.shape)))
        return self._maybe_set_truncated(batch.refine_names(..., "time"))

    @contextmanager
    def _put_back_on_error(self, with_transforms: bool) -> Iterator[None]:
        """A module that refuses a state has already taken the weights that fit."""
        modules = [self._policy_w_state_dict] if self._has_policy_state else []
        modules += [self.env.transform] if with_transforms else []
        before = [deepcopy(module.state_dict()) for module in modules]
        try:
            yield
        except BaseException:
            for module, state in zip(modules, before, strict=True):
                module.load_state_dict(state)
            raise

    def _load_policy(self, state: Mapping[str, Any], **kwargs: Any) -> None:
        """The policy's part of TorchRL's `load_state_dict`."""
        wanted = "policy_state_dict" in state
        if wanted != self._has_policy_state and (wanted or kwargs.get("strict", True)):
            raise InputError(
                f"The state has {'a' if wanted else 'no'} policy's weights, and this collector's "
                f"policy has {'none' if wanted else 'some'}. To load the rest, leave "
                "'policy_state_dict' out and pass strict=False."
            )
        if wanted:
            self._policy_w_state_dict.load_state_dict(state["policy_state_dict"], **kwargs)

    def _maybe_fallback_update(
        self, policy_or_weights: Any = None, *, model_id: str | None = None
    ) -> None:
        """TorchRL's offers to take a module or its `state_dict()`, and then fails on both."""
        given = policy_or_weights
        is_ours = model_id in (None, "policy") and self._has_policy_state
        is_module = isinstance(given, torch.nn.Module) and not isinstance(given, TensorDictBase)
        if is_ours and (is_module or isinstance(given, dict)):
            with self._put_back_on_error(with_transforms=False):
                self._policy_w_state_dict.load_state_dict(
                    given.state_dict() if is_module else given
                )
                if is_module:
                    _copy_buffers(self._policy_w_state_dict, given)
        else:
            super()._maybe_fallback_update(given, model_id=model_id)

    def _act(self, data: TensorDictBase) -> TensorDictBase:
        with self._weight_update_lock:
            return self._act_with(self._wrapped_policy, data)

    def _act_with(self, policy: Policy, data: TensorDictBase) -> TensorDictBase:
        if (result := policy(data)) is not data:
            data.update(result, keys_to_update=self._policy_output_keys)
        return data

    @property
    def _next_input(self) -> TensorDictBase:
        return self._carrier

    @_next_input.setter
    def _next_input(self, data: TensorDictBase) -> None:
        self._carrier = data.clear_device_() if self._carrier.device is None else data

    @property
    def _next_id(self) -> Tensor:
        """The next trajectory id, which may be written to."""
        counter: Tensor = self._traj_pool._traj_id
        return counter

    @property
    def _id_lock(self) -> AbstractContextManager[Any] | None:
        """To hold while `_next_id` advances, if other processes share it."""
        return self._traj_pool.lock if self._next_id.is_shared() else None  # type: ignore[no-untyped-call]

    def _widen_ids(self) -> None:
        """TorchRL counts in 32 bits, which millions of episodes a second soon use up."""
        if self._id_lock is None:
            self._traj_pool._traj_id = self._next_id.long()

    @property
    def _acts_at_random(self) -> bool:
        return bool(super()._should_use_random_frames())

    @property
    def _written_keys(self) -> list[Key]:
        """What the policy declares or wrote in a trial; nothing if it has no weights yet."""
        return list(map(as_key, self._policy_output_keys))

    @property
    def _is_in_a_worker(self) -> bool:
        """Of one of TorchRL's multi-process collectors."""
        return getattr(self, "_worker_idx", None) is not None

    @property
    def _has_run(self) -> bool:
        return bool(self._frames)

    @property
    def _has_policy_state(self) -> bool:
        return hasattr(self, "_policy_w_state_dict")

    @property
    def _holds_episodes_back(self) -> bool:
        return self.trajs_per_batch is not None or self.replay_write_mode == "trajectory"

    def _start_iterating_anew(self) -> None:
        """`next` would otherwise go on with an iterator that may have finished."""
        self._iterator = None

    @property
    def _fills_buffer(self) -> bool:
        return self.replay_buffer is not None and not self._ignore_rb


@torch.no_grad()
def _copy_buffers(target: torch.nn.Module, source: torch.nn.Module) -> None:
    """Those that a state leaves out. One of another shape is a cache for another batch size."""
    given = dict(source.named_buffers(remove_duplicate=False))
    for name, own in target.named_buffers():
        new = given.get(name, own).to(own)
        # An expanded constant takes no write, and a sparse one no comparison.
        if new.shape == own.shape and not (own.layout == torch.strided and own.equal(new)):
            own.copy_(new)


def _has_masks(env: Any) -> bool:
    return any(ACTION_MASK in as_key(key) for key in env.observation_spec.keys(True, True))


class Watcher(TorchDispatchMode):
    """Calls `note` with each operation, its flat arguments and its flat results."""

    def __init__(self, note: Callable[[Any, list[Any], list[Any]], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._note = note

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self._note(func, _flat((*args, *(kwargs or {}).values())), _flat((result,)))
        return result


def _flat(values: Iterable[Any]) -> list[Any]:
    """An operation's arguments and results hold lists, and nothing deeper."""
    return [y for x in values for y in (x if isinstance(x, list | tuple) else (x,))]


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Small ones of one dtype share a launch. In that, one block of threads copies a tensor."""
    small: dict[torch.dtype, list[tuple[Tensor, Tensor]]] = {}
    for target, source in zip(targets, sources, strict=True):
        if target.numel() > _MOST_FOR_A_BLOCK:
            target.copy_(source)
        else:
            small.setdefault(target.dtype, []).append((target, source))
    for pairs in small.values():
        copy_each(*zip(*pairs, strict=True))


@contextmanager
def as_in_a_capture() -> Iterator[None]:
    """Distributions would wait for the device to check their parameters.

    TorchRL's `TanhNormal` doesn't in a capture, so it must not in the step that is audited either.
    """
    before = Distribution._validate_args, continuous.safe_is_current_stream_capturing
    Distribution.set_default_validate_args(False)
    continuous.safe_is_current_stream_capturing = lambda: True
    try:
        yield
    finally:
        Distribution.set_default_validate_args(before[0])
        continuous.safe_is_current_stream_capturing = before[1]
