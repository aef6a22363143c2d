"""The private names of TorchRL's envs, transforms and collectors, and how its versions differ.

`tests/core/test_internals.py` pins what is assumed here, and `pyproject.toml` holds the versions.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import partial, wraps
from inspect import Parameter, signature
from types import FunctionType, MethodType
from typing import Any

import torch
import torchrl.envs.transforms
from tensordict import TensorDictBase
from tensordict.nn import probabilistic
from torchrl.data import Composite
from torchrl.envs import Compose, EnvBase, GymLikeEnv, Transform, TransformedEnv
from torchrl.envs.libs import PettingZooWrapper, VmasWrapper
from torchrl.envs.utils import _make_compatible_policy
from torchrl.objectives.value import ValueEstimatorBase

from marl_envs.core.keys import DONE, NEXT, OWN_FLAGS, Key, as_key

_HAS_STEP_HOOK = hasattr(Transform, "_post_step_mdp_hooks")  # since 0.13


def overrides(instance: object, base: type, *names: str) -> bool:
    """Whether a subclass or the instance itself has replaced one of `base`'s methods."""
    return any(
        getattr(getattr(instance, name), "__func__", None) is not getattr(base, name)
        for name in names
        if hasattr(base, name)  # Older versions lack some hooks.
    )


# Envs. `step` and `reset` only add bookkeeping that the core does itself, so they are called only
# where an env has its own.


def call_step(env: EnvBase, data: TensorDictBase) -> TensorDictBase:
    return env.step(data)["next"] if overrides(env, EnvBase, "step") else env._step(data)


def call_reset(env: EnvBase, data: TensorDictBase | None, **kwargs: Any) -> TensorDictBase:
    if overrides(env, EnvBase, "reset"):
        return env.reset(data, **kwargs)
    set_state = _resolved_set_state(env, kwargs.pop("set_state", False), data)
    if set_state is not None:
        kwargs["set_state"] = set_state
    return env._reset(data, **kwargs)


def wrapped_simulator(env: EnvBase) -> Any:
    """The simulator that holds the state of one of TorchRL's adapters, if `env` is such."""
    has_one = isinstance(env, GymLikeEnv | PettingZooWrapper | VmasWrapper)
    return env._env if has_one else None


@contextlib.contextmanager
def around_reset(env: EnvBase, context: Callable[[TensorDictBase], Any]) -> Iterator[None]:
    """Within it, `env` resets inside `context(input)`, whichever wrapper calls it."""
    own, reset = vars(env).get("_reset"), env._reset

    def inside(tensordict: TensorDictBase, **kwargs: Any) -> Any:
        with context(tensordict):
            return reset(tensordict, **kwargs)

    vars(env)["_reset"] = inside
    try:
        yield
    finally:
        del vars(env)["_reset"]
        vars(env).update({} if own is None else {"_reset": own})


def _resolved_set_state(env: EnvBase, set_state: bool, data: TensorDictBase | None) -> Any:
    """What `_reset` is to be told. Before 0.13 it is told nothing, and always takes the state."""
    if not hasattr(EnvBase, "_resolve_set_state"):
        return None
    if hasattr(EnvBase, "_input_td_has_state"):  # 0.13 and 0.14
        return env._resolve_set_state(set_state, data, False)
    return env._resolve_set_state(set_state, False)


def resets_by_itself(env: EnvBase) -> bool:
    """Whether `step_and_maybe_reset` does more than a step and a reset would."""
    return bool(vars(env).get("_torchrl_native_autoreset")) or overrides(
        env, EnvBase, "step_and_maybe_reset", "_step_and_maybe_reset"
    )


def as_policy(env: EnvBase, policy: Any, trusted: bool) -> Any:
    """A function of TensorDicts, from any kind of policy that TorchRL's `rollout` takes."""
    spec = env.observation_spec
    # TorchRL would pass a function every observation, so one with a single argument wants them all.
    if isinstance(policy, FunctionType | MethodType | partial) and len(env.observation_keys) > 1:
        kinds = [parameter.kind for parameter in signature(policy).parameters.values()]
        trusted = trusted or kinds == [Parameter.POSITIONAL_OR_KEYWORD]
    return _make_compatible_policy(policy, spec, env=env, fast_wrap=True, trust_policy=trusted)


def threads_own_exploration() -> Any:
    """The exploration type that this thread has set with `thread_local`, or None."""
    own = probabilistic._interaction_type.get_thread_mode()
    return own if isinstance(own, probabilistic.InteractionType) else None


def install_specs(env: EnvBase, input_spec: Composite, output_spec: Composite) -> None:
    vars(env).update(_input_spec=input_spec, _output_spec=output_spec, _device=output_spec.device)
    EnvBase.empty_cache(env)
    env.set_spec_lock_(env.is_spec_locked)


def installed_spec(env: EnvBase, side: str) -> Composite | None:
    return vars(env).get(f"_{side}_spec")


class EnvHooks(EnvBase):
    """TorchRL's private hooks of an env, under names of our own."""

    def __getstate__(self) -> dict[str, Any]:
        """A copy belongs to no collector, and the weak reference to one can't be pickled."""
        state: dict[str, Any] = super().__getstate__()
        state.pop("_collector", None)
        return state

    def _post_step_mdp_hooks(
        self, tensordict: TensorDictBase, tensordict_: TensorDictBase
    ) -> tuple[TensorDictBase, TensorDictBase]:
        return self._after_outer_step(tensordict, tensordict_)

    def _after_outer_step(
        self, transition: TensorDictBase, next_input: TensorDictBase
    ) -> tuple[TensorDictBase, TensorDictBase]:
        """Called by TorchRL's `TransformedEnv` once its transforms have seen a step."""
        raise NotImplementedError


def innermost(env: EnvBase) -> EnvBase:
    """The env inside all of TorchRL's `TransformedEnv`s, which may be a wrapper of ours."""
    while isinstance(env, TransformedEnv) and not isinstance(env, EnvHooks):
        env = env._modules["base_env"]
    return env


_stock_rand_action = TransformedEnv.rand_action


@wraps(_stock_rand_action)
def _rand_action(wrapper: TransformedEnv, tensordict: TensorDictBase | None = None) -> Any:
    """TorchRL's raises if a transform changes the actions of an env that draws its own."""
    is_ours = isinstance(innermost(wrapper), EnvHooks)
    if is_ours and wrapper.full_action_spec != wrapper.base_env.full_action_spec:
        return EnvBase.rand_action(wrapper, tensordict)
    return _stock_rand_action(wrapper, tensordict)


TransformedEnv.rand_action = _rand_action


# Before 0.13, no hook follows a wrapper's step. Its loops call `_step_mdp` at that very point.


def _step_mdp_with_hook(wrapper: TransformedEnv) -> Callable[[TensorDictBase], TensorDictBase]:
    step_mdp: Callable[[TensorDictBase], TensorDictBase] = EnvBase._step_mdp.fget(wrapper)
    env = innermost(wrapper)
    if env is wrapper or not isinstance(env, EnvHooks):
        return step_mdp
    return lambda data: env._after_outer_step(data, step_mdp(data))[1]


def _step_mdp_alone(wrapper: TransformedEnv, next_tensordict: TensorDictBase) -> TensorDictBase:
    return EnvBase._step_mdp.fget(wrapper)(next_tensordict)


if not _HAS_STEP_HOOK:
    TransformedEnv._step_mdp = property(_step_mdp_with_hook)
    TransformedEnv.step_mdp = _step_mdp_alone


def allow_done_after_reset(env: EnvBase) -> None:
    """Turn off TorchRL's error for a row that is done when it has just been reset."""
    for part in env.modules():
        if "_allow_done_after_reset" in vars(part):
            vars(part)["_allow_done_after_reset"] = True


class OwnsRecurrentState:
    """Keeps TorchRL's collectors from asking for primers for a module's children."""

    _owns_tensordict_primers = True


def around_value_estimates(context: Callable[[Any, TensorDictBase, bool], Any]) -> None:
    """From now on, a value estimator runs its network inside `context(itself, batch, shifted)`."""
    both, after = ValueEstimatorBase._call_value_nets, ValueEstimatorBase._next_value

    @wraps(both)
    def call(estimator: Any, data: TensorDictBase, *args: Any, **kwargs: Any) -> Any:
        with context(estimator, data, estimator.shifted):
            return both(estimator, data, *args, **kwargs)

    @wraps(after)
    def call_after(estimator: Any, tensordict: TensorDictBase, *args: Any, **kwargs: Any) -> Any:
        with context(estimator, tensordict, False):
            return after(estimator, tensordict, *args, **kwargs)

    ValueEstimatorBase._call_value_nets, ValueEstimatorBase._next_value = call, call_after


def numbers_alone(collector: Any) -> bool:
    """Whether a collector is a later one of several that share no counter of trajectories."""
    later = bool(getattr(collector, "_worker_idx", None))
    return later and isinstance(collector._traj_pool.lock, contextlib.nullcontext)


def keep_buffers_apart(collector: Any, keys: list[Any]) -> bool:
    """Copy what a collector's postproc leaves at `keys`. False if that was arranged before.

    The postproc is given the buffer that the next batch is written into, so a view that it puts
    there would be written through.
    """
    is_new = "_postproc" not in vars(collector) and hasattr(collector, "_postproc")
    if is_new:
        collector._postproc = _Postproc(collector, keys)
    return is_new


def keep_next(collector: Any, keys: Iterable[Key]) -> None:
    """Have a collector with `compact_obs` store these entries of "next" all the same."""
    if dropped := vars(collector).get("_compact_next_keys"):
        kept = {(NEXT, *key) for key in keys}
        collector._compact_next_keys = tuple(key for key in dropped if key not in kept)


def keep_own_flags(collector: Any) -> None:
    """Have a collector with `set_truncated` store the flags that it overwrites, at `OWN_FLAGS`."""
    vars(collector).setdefault("_maybe_set_truncated", _SetTruncated(collector))


class _SetTruncated:
    def __init__(self, collector: Any) -> None:
        self._collector = weakref.ref(collector)

    def __reduce__(self) -> tuple[Any, ...]:
        return _SetTruncated, (self._collector(),)

    def __call__(self, batch: TensorDictBase) -> TensorDictBase:
        collector: Any = self._collector()
        for truncated in map(as_key, collector._truncated_keys):
            keys = truncated, (*truncated[:-1], DONE)
            cut, done = (batch.get((NEXT, *key)).clone() for key in keys)
            if collector.reset_at_each_iter:  # The episodes under way do end here.
                last = (*[slice(None)] * (batch.ndim - 1), -1)
                cut[last], done[last] = cut[last] | ~done[last], True
            for key, flag in zip(keys, (cut, done), strict=True):
                # In place from the second batch on, since another process may share the buffer.
                batch.set((*OWN_FLAGS, *key), flag, inplace=True)
        return type(collector)._maybe_set_truncated(collector, batch)


class _Postproc:
    def __init__(self, collector: Any, keys: list[Any]) -> None:
        self._collector, self._flags = weakref.ref(collector), keys

    def __reduce__(self) -> tuple[Any, ...]:
        return _Postproc, (self._collector(), self._flags)

    def __call__(self, batch: TensorDictBase) -> TensorDictBase:
        collector: Any = self._collector()
        result = type(collector)._postproc(collector, batch)
        for key in self._flags if not batch.is_locked else ():
            if (flag := batch.get(key, None)) is not None:
                batch.set(key, flag.clone(memory_format=torch.contiguous_format))
        return result


# Transforms.


def torchrl_twin(env: TransformedEnv) -> TransformedEnv:
    """TorchRL's wrapper with the base env and the transform of `env`, which stays their owner."""
    twin = TransformedEnv(env.base_env, cache_specs=env.cache_specs, auto_unwrap=False)
    twin._modules["_transform"] = transform_of(env)
    return twin


def after_own_step(
    env: EnvBase, transition: TensorDictBase, next_input: TensorDictBase
) -> tuple[TensorDictBase, TensorDictBase]:
    """What the loops of TorchRL's wrapper `env` do after `step_mdp`."""
    pair = transition, next_input
    if _HAS_STEP_HOOK:
        pair = env._post_step_mdp_hooks(*pair)
    elif isinstance(inner := innermost(env), EnvHooks):
        pair = inner._after_outer_step(*pair)
    return pair


def transform_step(
    transform: Transform, data: TensorDictBase, after: TensorDictBase
) -> TensorDictBase:
    return transform._step(data, after)


def transform_before_reset(transform: Transform, data: TensorDictBase | None) -> TensorDictBase:
    return transform._reset_env_preprocess(data)


def transform_reset(
    transform: Transform, data: TensorDictBase, first: TensorDictBase
) -> TensorDictBase:
    return transform._reset(data, first)


def transform_of(env: EnvBase) -> Transform:
    """`env.transform`, which is slow to look up."""
    return env._modules["_transform"]


def parts_of(compose: Transform) -> Iterable[Transform]:
    parts: Iterable[Transform] = compose._modules["transforms"]._modules.values()
    return parts


def settle_reset_key(transform: Transform) -> None:
    """Some transforms refuse to choose among several `_reset` keys. The root's is the episode's."""
    if isinstance(getattr(type(transform), "reset_key", None), property):
        transform.__dict__["_reset_key"] = transform.__dict__.get("_reset_key") or "_reset"


def edits_transitions(transform: Transform) -> bool:
    if isinstance(transform, Compose) and not overrides(transform, Compose, "_post_step_mdp_hooks"):
        return any(map(edits_transitions, parts_of(transform)))
    return overrides(transform, Transform, "_post_step_mdp_hooks")


def takes_undeclared_actions(transform: Transform) -> bool:
    """This one, new in 0.12, takes an action's mean and variance, but keeps the spec as it is."""
    return isinstance(transform, getattr(torchrl.envs.transforms, "MeanActionSelector", ()))


# Through these, a transform can affect a step or what a reset is given.
STEP_METHODS = "_step", "_call", "_inv_call", "_reset_env_preprocess", "_apply_transform"


def replaced_hooks(transform: Transform, base: type) -> list[str]:
    """The hooks of TorchRL's that `transform` has, and that `base` has not given it."""
    hooks = *STEP_METHODS, "_reset", "_inv_apply_transform"
    return [name for name in hooks if overrides(transform, base, name)]


def step_code(transform: Transform) -> dict[str, Any]:
    """Those of `STEP_METHODS` that a transform has replaced."""
    return {
        name.lstrip("_"): getattr(transform, name)
        for name in STEP_METHODS
        if overrides(transform, Transform, name)
    }
