"""One env of a batch, as the batch talks to it. The same code runs in a worker or in-process."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

from torch import Tensor
from torchrl.envs import EnvBase

from marl_envs.core.engine import Layers, Outcome, ResetArgs, SavePart
from marl_envs.core.errors import InputError
from marl_envs.core.keys import Key, TimeStep
from marl_envs.core.masks import Masks
from marl_envs.core.seeding import Seeding
from marl_envs.env.base import Env, require_env
from marl_envs.env.link import engine_of
from marl_envs.env.render import can_render, renders_one_row, without_transforms
from marl_envs.snapshot.layers import Span


class EnvFactory(NamedTuple):
    factory: Callable[..., EnvBase] | EnvBase
    kwargs: dict[str, Any]


class Shard:
    def __init__(self, factory: EnvFactory) -> None:
        create, kwargs = factory
        made = create if isinstance(create, EnvBase) else create(**kwargs)
        self.env = require_env(made, "What create_env_fn returns")
        self.engine = engine_of(self.env)

    def reset(self, given: dict[Key, Tensor] | None, args: ResetArgs) -> TimeStep:
        masks = None if given is None else Masks(self.engine.layout.tree, self._here(given))
        return self.engine.reset(masks, ResetArgs(self._here(args.data), args.kwargs))

    def step(self, inputs: TimeStep, step_mask: Tensor | None, then_reset: bool) -> Outcome:
        inputs = self._here(inputs)
        if step_mask is not None:
            step_mask = step_mask.to(self.engine.layout.device)
        if then_reset:
            return self.engine.step_and_reset(inputs, step_mask)
        after = self.engine.step(inputs, step_mask)
        return Outcome(after, after, self.engine.layout.tree.nothing)

    def seed(self, seeding: Seeding) -> None:
        self.engine.seed(seeding)

    def seed_episodes(self, seed: int, streams: Tensor) -> None:
        self.engine.seed_episodes(seed, streams.to(self.engine.layout.device))

    def set_options(self, values: dict[str, Tensor], rows: Tensor) -> None:
        values = values if self.engine.layout.any_options else self._here(values)
        self.engine.set_options(values, rows.to(self.engine.layout.device))

    def next_options(self) -> dict[str, Tensor]:
        return self.engine.next_options()

    def save(self, save_part: SavePart) -> Layers:
        if self.engine.has_failed_inside and not save_part.backup:
            raise InputError("The env can't be saved, since a worker's last call failed. Reset it.")
        return self.engine.save(save_part)

    def load(self, spans: list[Span]) -> TimeStep:
        self.engine.load(spans)
        return self.engine.current

    def show(self) -> TimeStep:
        return self.engine.current

    def attribute(self, path: tuple[str, ...]) -> Any:
        return reduce(getattr, path, self.env)

    def invoke(self, path: tuple[str, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call the attribute at `path`; for plain data, just return it."""
        target = self.attribute(path)
        return target(*args, **kwargs) if callable(target) or args or kwargs else target

    def renders_one_row(self) -> bool:
        return isinstance(self.env, Env) and (renders_one_row(self.env) or self.can_render())

    def can_render(self) -> bool:
        return can_render(self.env)

    def render(self, row: int, kwargs: dict[str, Any]) -> Any:
        if isinstance(without_transforms(self.env), Env) or self.can_render():
            return self.env.render(row, **kwargs)
        if self.env.batch_size.numel() > 1:
            raise InputError(f"{type(self.env).__name__} has many rows; call render() with none.")
        return self.env.render(**kwargs)

    def apply(self, function: Callable[[EnvBase], Any]) -> Any:
        return function(self.env)

    def echo(self, token: bytes) -> bytes:
        return token

    def close(self) -> None:
        self.engine.close()

    def _here(self, values: dict[Any, Tensor]) -> dict[Any, Tensor]:
        device = self.engine.layout.device
        return {key: x if x.device in (device, None) else x.to(device) for key, x in values.items()}
