"""`TransformedEnv`."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from itertools import groupby
from os import PathLike
from typing import Any, Self, cast

import torchrl.envs
from tensordict import TensorDictBase
from torchrl.data import Composite
from torchrl.envs import Compose, EnvBase

from marl_envs.core.errors import CallOrderError, ContractError, InputError
from marl_envs.core.internals import full_device
from marl_envs.core.layout import Layout
from marl_envs.env import internals, render, specs
from marl_envs.env.base import Env, require_env, share_notes, title_of
from marl_envs.env.boundary import Boundary
from marl_envs.env.creators import SharedBuffers
from marl_envs.env.from_torchrl import close_env
from marl_envs.env.link import engine_of
from marl_envs.env.modes import outside_inference
from marl_envs.transforms.base import OwnWrapper, Tracker, Transform
from marl_envs.transforms.frame_skip import torchrl_layer
from marl_envs.transforms.layouts import transformed_layout
from marl_envs.transforms.undeclared import UndeclaredKeysBoundary


def _or_stand_in(name: str) -> Any:
    """`Env`'s method of that name, or the stand-in's if there is one."""
    ours: Callable[..., Any] = getattr(Env, name)

    @wraps(ours)
    def method(self: TransformedEnv, *args: Any, **kwargs: Any) -> Any:
        twin = self._stand_in()
        return ours(self, *args, **kwargs) if twin is None else getattr(twin, name)(*args, **kwargs)

    return method


class TransformedEnv(Env, torchrl.envs.TransformedEnv):
    """An env seen through transforms, ours or TorchRL's. Wrapping changes no reset.

    What our step can't hold, such as a shape that changes, is run by TorchRL's own.

    Args:
        env: any `EnvBase`. It may also be passed as `base_env`.
        transform: one transform, a list of them, or a `Compose`.
        cache_specs: if false, the specs are worked out anew whenever they are read.
        device: moves `env` there first.
        auto_unwrap: if true and `env` is a `TransformedEnv`, takes over its env and transforms.
    """

    def __init__(
        self,
        env: EnvBase | None = None,
        transform: Any = None,
        cache_specs: bool = True,
        *,
        base_env: EnvBase | None = None,
        device: Any = None,
        auto_unwrap: bool | None = None,
    ) -> None:
        if (env is None) == (base_env is None):
            raise InputError("TransformedEnv takes one env: first, or as env= or base_env=.")
        inner = require_env(env if base_env is None else base_env, "TransformedEnv's env")
        if isinstance(transform, list | tuple):
            transform = Compose(*map(_checked, transform))
        elif transform is not None:
            transform = _checked(transform)
        if auto_unwrap and type(inner) in (TransformedEnv, torchrl.envs.TransformedEnv):
            inner, transform = inner.base_env, _joined(inner.transform.clone(), transform)
        super().__init__(inner, transform, cache_specs, device=device, auto_unwrap=False)
        self.__dict__.update(_built=None, _twin=None, _parts=[], _closed=False)
        self._warn_of_skipped_overrides(TransformedEnv)

    base_env: EnvBase

    @property
    def _boundary(self) -> Boundary:  # type: ignore[override]
        """Built on first use, since a transform may need the inner env to set itself up."""
        state = self.__dict__
        parts = _flattened(internals.transform_of(self))
        is_built = state["_built"] is not None and parts == state["_parts"]
        if not is_built and self._stand_in() is not None:
            raise specs.UnfitError(
                state["_unfit"],
                "So this env runs as TorchRL's TransformedEnv does, and has only its calls.",
            )
        boundary: Boundary = state["_built"]
        return boundary

    def _stand_in(self) -> Any:
        state, parts = self.__dict__, _flattened(internals.transform_of(self))
        if parts != state["_parts"] or (state["_built"] is None and state["_twin"] is None):
            state.update(_built=None, _twin=None)
            try:
                state["_built"] = self._build(parts)
            except specs.UnfitError as error:
                self._hand_over(error.args[0], error.__cause__)
            except AttributeError as error:  # It would be taken for a missing attribute.
                raise ContractError(f"A transform failed to set up: {error}") from error
            else:
                self._show(state["_built"].layout)
            state["_parts"] = parts
        twin = state["_twin"]
        if twin is not None and self.collector is not None:
            twin.register_collector(self.collector)
        return twin

    @outside_inference
    def _build(self, parts: list[torchrl.envs.Transform]) -> Boundary:
        if self._closed:
            raise CallOrderError("The env is closed. Make a new one.")
        self.transform.empty_cache()
        for part in parts:
            render.give_rows_their_pictures(part, self.base_env)
        engine = engine_of(self.base_env)
        masks_actions = any(isinstance(part, torchrl.envs.ActionMask) for part in parts)
        self.__dict__.update(_base_actions=engine.layout.actions, _masks_actions=masks_actions)
        for ours, run in groupby(parts, lambda part: isinstance(part, Transform)):
            engine = (OwnWrapper if ours else torchrl_layer)(engine, list(run))
        for part in self.base_env.modules():
            is_single = isinstance(part, torchrl.envs.Transform) and not isinstance(part, Compose)
            if is_single and internals.edits_transitions(part):
                raise specs.UnfitError(f"{type(part).__name__} edits the transition after the step")
        kind = UndeclaredKeysBoundary if engine.layout.foreign else Boundary
        return share_notes(kind(engine), self.base_env)

    def _hand_over(self, reason: str, failure: BaseException | None = None) -> None:
        """Have TorchRL's wrapper run the env from now on, unless it has the same `failure`."""
        self.transform.empty_cache()
        twin = internals.torchrl_twin(self)
        if failure is not None:
            try:
                twin.specs  # noqa: B018
            except Exception:
                raise failure from None
        EnvBase.empty_cache(self)
        self.__dict__.update(_built=None, _twin=twin, _unfit=reason)

    def _show(self, layout: Layout) -> None:
        self.__dict__["_shown"] = layout
        internals.install_specs(self, specs.input_spec(layout), specs.output_spec(layout))

    def _spec(self, side: str) -> Composite:
        if (twin := self._stand_in()) is not None:
            return getattr(twin, f"{side}_spec")
        if not self.cache_specs:
            self._show_changes()
        return internals.installed_spec(self, side)

    def _show_changes(self) -> None:
        """Work the specs out anew. The engine keeps its own until the next full reset."""
        self.transform.empty_cache()
        layout = engine_of(self.base_env).layout
        for ours, run in groupby(self._parts, lambda part: isinstance(part, Transform)):
            if not ours:
                layout = transformed_layout(layout, list(run))
            for part in run if ours else ():
                layout = Tracker(cast(Transform, part), layout).layout
        if _specs_of(layout) != _specs_of(self._shown):
            self._show(layout)

    def _prepare_reset(self, given: Any) -> Any:
        if (twin := self._stand_in()) is not None:
            return twin
        size = self._built.layout.batch_size
        if isinstance(given, TensorDictBase) and given.batch_size != size[: given.ndim]:
            if not self.batch_locked:
                self._hand_over("The env takes its batch size from its input")
        elif given is None and not self.cache_specs:
            self._show_changes()
            if self._shown is not self._boundary.layout:
                self.empty_cache()
        return self._twin

    @property
    def input_spec(self) -> Composite:
        return self._spec("input")

    @property
    def output_spec(self) -> Composite:
        return self._spec("output")

    @property
    def device(self) -> Any:
        return super().device or full_device("cpu")

    @property
    def group_map(self) -> dict[str, list[str]]:
        """Each group's name, with the names of its agents."""
        twin = self._stand_in()
        return super().group_map if twin is None else dict(getattr(twin, "group_map", {}))

    @wraps(Env.rollout)
    def rollout(self, *args: Any, **kwargs: Any) -> TensorDictBase:
        twin = self._prepare_reset(kwargs.get("tensordict"))
        return super().rollout(*args, **kwargs) if twin is None else twin.rollout(*args, **kwargs)

    maybe_reset = _or_stand_in("maybe_reset")
    fake_tensordict = _or_stand_in("fake_tensordict")
    _step = _or_stand_in("_step")
    _reset = _or_stand_in("_reset")

    def step_mdp(self, next_tensordict: TensorDictBase) -> TensorDictBase:
        next_input = super().step_mdp(next_tensordict)
        if isinstance(self._built, UndeclaredKeysBoundary):
            self._built.bring_up_to_date(next_input, next_tensordict)
        return next_input

    def _after_outer_step(
        self, transition: TensorDictBase, next_input: TensorDictBase
    ) -> tuple[TensorDictBase, TensorDictBase]:
        if (twin := self._stand_in()) is None:
            return super()._after_outer_step(transition, next_input)
        return internals.after_own_step(twin, transition, next_input)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """A snapshot; or, where TorchRL's wrapper runs the env, only the transforms' buffers."""
        if args or kwargs or self._closed or (twin := self._stand_in()) is None:
            return super().state_dict(*args, **kwargs)
        return SharedBuffers(twin.state_dict())

    def save_snapshot(self, path: str | PathLike[str]) -> None:
        """Write `state_dict()` to a file, which is replaced only by a complete one."""
        self._boundary.require_open()
        super().save_snapshot(path)

    def update_kwargs(self, kwargs: Any) -> None:
        """`update_kwargs` of the batch inside. Reset the env afterwards."""
        self.base_env.update_kwargs(kwargs)
        self.empty_cache()

    def add_truncated_keys(self) -> Self:
        if (twin := self._stand_in()) is not None:
            twin.add_truncated_keys()
            EnvBase.empty_cache(self)
        return self

    def append_transform(self, transform: Any) -> Self:
        torchrl.envs.TransformedEnv.append_transform(self, _checked(transform))
        return self

    def empty_cache(self) -> None:
        self.__dict__.update(_built=None, _twin=None)
        super().empty_cache()

    def set_seed(self, seed: int | None = None, static_seed: bool = False) -> int | None:
        next_seed: int | None = self.base_env.set_seed(seed, static_seed=static_seed)
        return next_seed

    def rand_action(self, tensordict: TensorDictBase | None = None) -> TensorDictBase:
        if (twin := self._stand_in()) is not None:
            return twin.rand_action(tensordict)
        base, actions = self.base_env, self._boundary.layout.actions
        # An env may know which actions are legal, unless the transforms have changed them.
        knows = not isinstance(base, Env) and internals.overrides(base, EnvBase, "rand_action")
        if knows and actions == self._base_actions and not self._masks_actions:
            return base.rand_action(tensordict)
        return super().rand_action(tensordict)

    def to(self, device: Any) -> Self:
        if full_device(device) != self.device:
            self.base_env = self.base_env.to(device)
            self.transform.to(device)
            self.empty_cache()
        return self

    def close(self, *, raise_if_closed: bool = False) -> None:
        if not self._closed:
            self.__dict__["_closed"] = True
            if self._built is not None:
                self._built.closed = True
            close_env(self.base_env)
            self.transform.close()
            self.is_closed = True

    def __repr__(self) -> str:
        if self._stand_in() is None:
            return super().__repr__()
        return f"{self._title()}\n  {self._unfit}, so TorchRL's step runs it."

    def _title(self) -> str:
        parts = ", ".join(type(part).__name__ for part in _flattened(self.transform))
        return f"TransformedEnv({title_of(self.base_env)}, [{parts}])"


def _checked(transform: Any) -> Any:
    if isinstance(transform, type):
        raise InputError(f"Pass a transform, not its class: {transform.__name__}().")
    if not callable(transform):
        raise InputError(f"Expected a transform; got {type(transform).__name__}.")
    return transform


def _joined(first: torchrl.envs.Transform, second: Any) -> Compose:
    parts = [part for x in (first, second) if x is not None for part in _flattened(x)]
    for part in parts:
        if isinstance(part, torchrl.envs.Transform):
            part.reset_parent()
    return Compose(*parts)


def _specs_of(layout: Layout) -> list[Any]:
    return [layout.outputs, layout.actions, layout.states]


def _flattened(transform: torchrl.envs.Transform) -> list[torchrl.envs.Transform]:
    if type(transform) is not Compose:
        return [transform]
    parts = list(internals.parts_of(transform))
    if Compose in map(type, parts):
        return [inner for part in parts for inner in _flattened(part)]
    return parts
