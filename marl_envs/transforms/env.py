"""`TransformedEnv`."""

from __future__ import annotations

from itertools import groupby
from typing import Any, Self

import torchrl.envs
from tensordict import TensorDictBase
from torchrl.data import Composite
from torchrl.envs import Compose, EnvBase

from marl_envs.core.errors import CallOrderError, ContractError, InputError
from marl_envs.core.internals import full_device
from marl_envs.env import internals, specs
from marl_envs.env.base import Env, require_env, title_of
from marl_envs.env.boundary import Boundary
from marl_envs.env.from_torchrl import close_env
from marl_envs.env.link import engine_of
from marl_envs.env.modes import outside_inference
from marl_envs.transforms.base import OwnWrapper, Transform
from marl_envs.transforms.frame_skip import torchrl_layer


class TransformedEnv(Env, torchrl.envs.TransformedEnv):
    """An env seen through transforms, ours or TorchRL's. Wrapping changes no reset.

    Args:
        env: any `EnvBase`. It may also be passed as `base_env`.
        transform: one transform, a list of them, or a `Compose`.
        device: moves `env` there first.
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
        super().__init__(inner, transform, device=device, auto_unwrap=False)
        self.__dict__.update(_built=None, _parts=[], _closed=False)

    base_env: EnvBase

    @property
    def _boundary(self) -> Boundary:  # type: ignore[override]
        """Built on first use, since a transform may need the inner env to set itself up."""
        state = self.__dict__
        parts = _flattened(internals.transform_of(self))
        if state["_built"] is None or parts != state["_parts"]:
            try:
                state["_built"], state["_parts"] = self._build(parts), parts
            except AttributeError as error:  # It would be taken for a missing attribute.
                raise ContractError(f"A transform failed to set up: {error}") from error
            layout = state["_built"].layout
            internals.install_specs(self, specs.input_spec(layout), specs.output_spec(layout))
        boundary: Boundary = state["_built"]
        return boundary

    @outside_inference
    def _build(self, parts: list[torchrl.envs.Transform]) -> Boundary:
        if self._closed:
            raise CallOrderError("The env is closed. Make a new one.")
        self.transform.empty_cache()
        engine = engine_of(self.base_env)
        masks_actions = any(isinstance(part, torchrl.envs.ActionMask) for part in parts)
        self.__dict__.update(_base_actions=engine.layout.actions, _masks_actions=masks_actions)
        for ours, run in groupby(parts, lambda part: isinstance(part, Transform)):
            engine = (OwnWrapper if ours else torchrl_layer)(engine, list(run))
        return Boundary(engine)

    @property
    def input_spec(self) -> Composite:
        return self._boundary and internals.installed_spec(self, "input")

    @property
    def output_spec(self) -> Composite:
        return self._boundary and internals.installed_spec(self, "output")

    @property
    def device(self) -> Any:
        return super().device or full_device("cpu")

    def append_transform(self, transform: Any) -> Self:
        torchrl.envs.TransformedEnv.append_transform(self, _checked(transform))
        return self

    def empty_cache(self) -> None:
        self.__dict__["_built"] = None
        super().empty_cache()

    def set_seed(self, seed: int | None = None, static_seed: bool = False) -> int | None:
        next_seed: int | None = self.base_env.set_seed(seed, static_seed=static_seed)
        return next_seed

    def rand_action(self, tensordict: TensorDictBase | None = None) -> TensorDictBase:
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

    def _title(self) -> str:
        parts = ", ".join(type(part).__name__ for part in _flattened(self.transform))
        return f"TransformedEnv({title_of(self.base_env)}, [{parts}])"


def _checked(transform: Any) -> Any:
    if isinstance(transform, type):
        raise InputError(f"Pass a transform, not its class: {transform.__name__}().")
    if not callable(transform):
        raise InputError(f"Expected a transform; got {type(transform).__name__}.")
    return transform


def _flattened(transform: torchrl.envs.Transform) -> list[torchrl.envs.Transform]:
    if type(transform) is not Compose:
        return [transform]
    parts = list(internals.parts_of(transform))
    if Compose in map(type, parts):
        return [inner for part in parts for inner in _flattened(part)]
    return parts
