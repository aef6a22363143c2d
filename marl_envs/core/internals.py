"""Every use of a private name of torch, TorchRL or tensordict.

`tests/core/test_internals.py` pins what is assumed here, and `pyproject.toml` holds the versions.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterable, Sequence
from functools import partial
from inspect import Parameter, signature
from types import FunctionType, MethodType
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.base import _is_leaf_nontensor
from torchrl._utils import _make_ordinal_device
from torchrl.data import Composite, TensorSpec
from torchrl.envs import EnvBase, EnvCreator, Transform
from torchrl.envs.utils import _make_compatible_policy


def unchecked_tensordict(
    source: dict[str, Any], batch_size: torch.Size, device: torch.device
) -> TensorDict:
    """A TensorDict around `source` itself, at a third of the cost of its own unchecked one."""
    data = object.__new__(TensorDict)
    data._tensordict, data._batch_size, data._device = source, batch_size, device
    data._td_dim_names = None
    return data


def entries(data: TensorDictBase) -> Iterable[tuple[str, Any]]:
    items: Iterable[tuple[str, Any]] = (
        data._tensordict.items()
        if type(data) is TensorDict
        else data.items(is_leaf=_is_leaf_nontensor)
    )
    return items


def set_unchecked(data: TensorDictBase, name: str, value: TensorDictBase) -> None:
    """`data.set`, without its checks where they can't matter."""
    plain = type(data) is TensorDict and not data._is_locked and data._td_dim_names is None
    if plain and data._device in (None, value.device):
        data._tensordict[name] = value
    else:
        data.set(name, value)


def assert_later(condition: torch.Tensor, message: str) -> None:
    torch._assert_async(condition, message)


def clone_all(values: tuple[Any, ...]) -> list[Any]:
    try:
        return list(torch._foreach_clone(values))
    except (AttributeError, TypeError, RuntimeError):
        # torch 2.11 has no such function; or not all are tensors, or there are none.
        return [value.clone() for value in values]


class _Watched(torch.Tensor):
    reads: list[bool]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
        if func in (torch.clone, torch.Tensor.clone):  # A copy is no look at the values.
            return watched(result, args[0].reads)
        if getattr(func, "__name__", "") != "__get__":
            for arg in (*args, *(kwargs or {}).values()):
                for item in arg if isinstance(arg, list | tuple) else (arg,):
                    if isinstance(item, _Watched):
                        item.reads.append(True)
        return result


def watched(mask: torch.Tensor, reads: list[bool]) -> torch.Tensor:
    """`mask`, which adds to `reads` whenever its values, or those of a clone, are used."""
    own = mask.as_subclass(_Watched)
    own.reads = reads
    return own


def full_device(device: Any) -> torch.device:
    """A device as TorchRL compares them: "cuda" is "cuda:0"."""
    full: torch.device = _make_ordinal_device(torch.device(device))
    return full


def stacked_specs(spec: TensorSpec) -> Sequence[TensorSpec]:
    specs: Sequence[TensorSpec] = spec._specs
    return specs


def overrides(instance: object, base: type, *names: str) -> bool:
    """Whether a subclass or the instance itself has replaced one of `base`'s methods."""
    return any(
        getattr(getattr(instance, name), "__func__", None) is not getattr(base, name)
        for name in names
    )


# Envs. `step` and `reset` only add bookkeeping that the core does itself, so they are called only
# where an env has its own.


def call_step(env: EnvBase, data: TensorDictBase) -> TensorDictBase:
    return env.step(data)["next"] if overrides(env, EnvBase, "step") else env._step(data)


def call_reset(env: EnvBase, data: TensorDictBase | None, **kwargs: Any) -> TensorDictBase:
    if overrides(env, EnvBase, "reset"):
        return env.reset(data, **kwargs)
    set_state = env._resolve_set_state(kwargs.pop("set_state", False), False)
    if set_state is not None:
        kwargs["set_state"] = set_state
    return env._reset(data, **kwargs)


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


def install_specs(env: EnvBase, input_spec: Composite, output_spec: Composite) -> None:
    vars(env).update(_input_spec=input_spec, _output_spec=output_spec, _device=output_spec.device)
    EnvBase.empty_cache(env)
    env.set_spec_lock_(env.is_spec_locked)


def installed_spec(env: EnvBase, side: str) -> Composite | None:
    return vars(env).get(f"_{side}_spec")


class EnvHooks(EnvBase):
    """TorchRL's private hooks of an env, under names of our own."""

    def _post_step_mdp_hooks(
        self, tensordict: TensorDictBase, tensordict_: TensorDictBase
    ) -> tuple[TensorDictBase, TensorDictBase]:
        return self._after_outer_step(tensordict, tensordict_)

    def _after_outer_step(
        self, transition: TensorDictBase, next_input: TensorDictBase
    ) -> tuple[TensorDictBase, TensorDictBase]:
        """Called by TorchRL's `TransformedEnv` once its transforms have seen a step."""
        raise NotImplementedError


# An `EnvCreator` calls `state_dict()` for the transforms' buffers, with nothing to tell its call
# from a user's. It sets its `env_type` just before, so that assignment is the announcement.
_creator = threading.local()


def _set_creator_attribute(creator: EnvCreator, name: str, value: Any) -> None:
    _creator.asks = name == "env_type" and issubclass(value, EnvHooks)
    object.__setattr__(creator, name, value)


EnvCreator.__setattr__ = _set_creator_attribute


def is_asked_by_creator() -> bool:
    return bool(vars(_creator).pop("asks", False))


MODULE_CONTENTS = {"_buffers", "_modules", "_parameters"}
_BOOKKEEPING = (vars(torch.nn.Module()).keys() - MODULE_CONTENTS) | set(
    """
    _batch_size _cache _cache_in_keys _collector _container _device _inplace_update _input_spec
    _is_spec_locked _output_spec _parent _state_keys is_closed
    _allow_done_after_reset _missing_tolerance _run_type_checks
    _boundary _built _held _lives _outer _tracker
    """.split()  # noqa: SIM905
)


def is_bookkeeping(holder: object, name: str) -> bool:
    """Whether an attribute is a library's note about an object, and no state of it."""
    if isinstance(holder, torch.nn.Module):
        cached = (
            isinstance(holder, Transform)
            and name.startswith("_")
            and name.endswith(("_keys", "_key"))
        )
        return name in _BOOKKEEPING or cached
    return isinstance(holder, TensorDictBase) and name.startswith(("_last_op", "_lock", "_cache"))


class OwnsRecurrentState:
    """Keeps TorchRL's collectors from asking for primers for a module's children."""

    _owns_tensordict_primers = True


def numbers_alone(collector: Any) -> bool:
    """Whether a collector is a later one of several that share no counter of trajectories."""
    later = bool(getattr(collector, "_worker_idx", None))
    return later and isinstance(collector._traj_pool.lock, contextlib.nullcontext)


# Transforms.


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
    return overrides(transform, Transform, "_post_step_mdp_hooks")


def step_code(transform: Transform) -> dict[str, Any]:
    """The methods through which a transform can affect a step or what a reset is given."""
    names = "_step", "_call", "_inv_call", "_reset_env_preprocess", "_apply_transform"
    return {
        name.lstrip("_"): getattr(transform, name)
        for name in names
        if overrides(transform, Transform, name)
    }
