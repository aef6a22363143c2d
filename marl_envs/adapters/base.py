"""What all simulators' engines share: the env around them, their seeds and their refusals."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable
from copy import deepcopy
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from marl_envs.adapters.reseeding import next_seed
from marl_envs.core.engine import Engine
from marl_envs.core.errors import InputError
from marl_envs.core.keys import ROOT, Key
from marl_envs.core.layout import Layout, Specs, flag_specs
from marl_envs.core.seeding import Seeding, checked_seed, digest, simulator_seed
from marl_envs.core.state import Rows, State
from marl_envs.env.base import Env
from marl_envs.env.render import Image, row_to_render
from marl_envs.env.sharing import cores_of, require_apart
from marl_envs.snapshot.objects import STATE
from marl_envs.snapshot.row_arrays import walk

_SEEDS = {"seed": "_seed", "waiting seeds": "seeds", "reset options": "options"}
# Where Gymnasium and PettingZoo keep the arguments of an env, and the way that it draws.
_NO_STATE = frozenset(
    "render_mode spec _cached_spec _saved_kwargs _ezpickle_args _ezpickle_kwargs".split()  # noqa: SIM905
)


class SimulatorEngine(Engine):
    simulator: Any
    # The names in a snapshot, with their attributes. Empty if the simulator can't be saved.
    STATE: ClassVar[dict[str, str]] = {}
    takes_options: ClassVar[bool] = False  # Its reset has Gymnasium's `options`.
    seeds_episodes: ClassVar[bool] = True
    is_pure: ClassVar[bool] = False  # The simulator holds no episode, so envs may share it.
    seed_each_episode: bool | None = None  # None: if a trial shows that the simulator needs it

    def __init__(self, layout: Layout, seed: int | None) -> None:
        layout = replace(
            layout,
            any_options=self.takes_options,
            seeds_episodes=self.seeds_episodes,
            stays_ended=True,
        )
        self.layout, self.current = layout, {}
        self.options: dict[int, dict[str, Any]] = {}  # by row
        self._reseeds: dict[Any, bool] = {}  # by kind of env
        self.count = layout.batch_size.numel()
        self._seed = None if seed is None else checked_seed(seed)
        # Simulators are seeded by a reset, so each row's seed waits here for its next one.
        self.seeds: dict[int, int] = {}
        self.seed(Seeding(None))

    def __getstate__(self) -> dict[str, Any]:
        """Gymnasium's `EzPickle` makes a simulator anew from its arguments, so it needs a reset."""
        parts = (part for *_, part in walk([self.simulator], lambda _: False, STATE))
        is_made_anew = any(map(_is_made_anew, parts))
        return {**vars(self), "current": {}} if is_made_anew else vars(self)

    def seed(self, seeding: Seeding) -> None:
        self._seed = self._seed if seeding.seed is None else seeding.seed
        self.seeding = Seeding(self._seed, seeding.first_row)
        if self._seed is not None:
            first = seeding.first_row
            self.seeds = {row: _row_seed(self._seed, first + row) for row in range(self.count)}

    def seed_episodes(self, seed: int, streams: Tensor) -> None:
        if self.seeds_episodes and not self.layout.rows_interact:
            chosen = enumerate(streams.flatten().tolist())
            self.seeds.update({row: _row_seed(seed, x) for row, x in chosen if x >= 0})

    def set_options(self, values: dict[str, Any], rows: Tensor) -> None:
        for row in rows.flatten().nonzero().flatten().tolist():
            own = {name: value.flat[row] for name, value in values.items()}
            joined = {**self.options.get(row, {}), **own}
            self.options[row] = {name: x for name, x in joined.items() if x is not None}

    def next_options(self) -> dict[str, Any]:
        names, shape = {x for own in self.options.values() for x in own}, self.layout.tree.row_shape
        values = {name: np.full(shape, None) for name in names}
        for row, own in self.options.items():
            for name, value in own.items():
                values[name].reshape(-1)[row] = value
        return values

    def options_for(self, row: int) -> dict[str, Any]:
        """The `options` argument of a row's reset, if it has one. The simulator may change it."""
        return {"options": deepcopy(self.options[row])} if self.options.get(row) else {}

    def take_seed(self, row: int) -> int | None:
        """The seed for the reset that a row is about to have."""
        seed = self.seeds.pop(row, None)
        if seed is not None and self._needs_seeds(row):
            self.seeds[row] = next_seed(seed)
        return seed

    def take_arguments(self, row: int) -> dict[str, Any]:
        return {"seed": self.take_seed(row), **self.options_for(row)}

    def kind_of_env(self, row: int) -> Any:
        """Rows of one kind share a trial."""

    def reseeds_itself(self, row: int) -> bool:
        """Whether a reset with no seed draws one from the system. It may reset that row."""
        return False

    def _needs_seeds(self, row: int) -> bool:
        if self.seed_each_episode is not None:
            return self.seed_each_episode
        if (kind := self.kind_of_env(row)) not in self._reseeds:
            self._reseeds[kind] = self.reseeds_itself(row)
        return self._reseeds[kind]

    def settings(self) -> dict[str, Any]:
        """What the simulator was made with, as far as it says."""
        return {}

    def state(self) -> State:
        if not self.STATE:
            return super().state()
        objects = {name: getattr(self, x) for name, x in {**_SEEDS, **self.STATE}.items()}
        return State({"current": self.current}, objects, self.settings(), ignored=_NO_STATE)

    def load_state(self, rows: Rows, objects: dict[str, Any]) -> None:
        self.current = rows["current"]
        for name, attribute in {**_SEEDS, **self.STATE}.items():
            setattr(self, attribute, objects[name])

    @abstractmethod
    def render(self, row: int) -> Image:
        """One row's frame; or an `InputError` that says why there is none."""

    def take_seeds(self) -> list[int]:
        """Every row's seed, if they wait, for a simulator that is only seeded as a whole."""
        seeds, self.seeds = self.seeds, {}
        return list(seeds.values())


class SimulatorEnv(Env):
    """An outside simulator under our rules. It is `env.simulator`."""

    def __init__(self, engine: SimulatorEngine) -> None:
        super().__init__(batch_size=engine.layout.batch_size, device=engine.layout.device)
        self._attach(engine)
        require_apart(self._simulations())

    @property
    def simulator(self) -> Any:
        return self._engine.simulator

    def _simulations(self) -> list[Any]:
        own = [] if self._engine.is_pure else cores_of(self.simulator)
        return [*super()._simulations(), *own]

    def render(self, row: int = 0) -> Image:
        """The simulator's own picture of the row with this flat index, as RGB bytes."""
        return self._engine.render(row_to_render(self, row))

    @property
    def _engine(self) -> SimulatorEngine:
        engine = self._boundary.engine
        assert isinstance(engine, SimulatorEngine)
        return engine


def seeding_episodes(engine: SimulatorEngine, seed_each_episode: Any) -> SimulatorEngine:
    engine.seed_each_episode = three_way("seed_each_episode", seed_each_episode)
    return engine


def three_way(name: str, value: Any) -> bool | None:
    if value is not None and value not in (True, False):
        raise InputError(f"{name} must be True, False or None; got {value!r}.")
    return None if value is None else bool(value)


def arguments_of(env: Any) -> dict[str, Any]:
    """The arguments that a Gymnasium or PettingZoo env has recorded, but for its render mode."""
    spec, own = getattr(env, "spec", None), getattr(env, "unwrapped", env)
    found = {"class": type(own).__name__, **getattr(own, "_ezpickle_kwargs", {})}
    if spec is not None and hasattr(spec, "max_episode_steps"):
        found.update(spec.kwargs, max_episode_steps=spec.max_episode_steps)
    found.pop("render_mode", None)
    return found


def arguments_by_row(envs: Iterable[Any]) -> dict[str, Any]:
    return {f"the arguments of env {row}": arguments_of(env) for row, env in enumerate(envs)}


def _is_made_anew(part: Any) -> bool:
    if "_ezpickle_args" not in getattr(part, "__dict__", ()):
        return False
    from gymnasium.utils import EzPickle

    kind = type(part)
    return kind.__setstate__ is EzPickle.__setstate__ and not hasattr(kind, "__deepcopy__")


def _row_seed(seed: int, row: int) -> int:
    return simulator_seed(seed if seed < 2**31 else digest(seed) % 2**31, row)


def flat_layout(
    size: torch.Size, device: torch.device, observations: Specs, rewards: Specs, actions: Specs
) -> Layout:
    """The layout of an env with no groups, from one row's specs."""
    nodes: dict[Key, torch.Size] = {
        key[:end]: size for key in {**observations, **actions} for end in range(len(key))
    }
    return Layout(
        batch_size=size,
        device=device,
        nodes=nodes,
        observations=batched(observations, size, device),
        flags=flag_specs(ROOT, (*size, 1), device),
        rewards=batched(rewards, size, device),
        actions=batched(actions, size, device),
    )


def batched(specs: Specs, size: torch.Size, device: torch.device) -> Specs:
    return {key: x.to(device).expand(torch.Size((*size, *x.shape))) for key, x in specs.items()}


def cloned(value: Any) -> Any:
    """A tensor, or nested dicts of them, that the simulator can't overwrite."""
    return value.clone() if isinstance(value, Tensor) else {k: cloned(x) for k, x in value.items()}


def cannot_wait(source: str, row: int, ended: bool, way_out: str = "") -> InputError:
    cause = (
        f"row {row}, which has ended, can't wait. Reset it, or use step_and_maybe_reset"
        if ended
        else f"'_step' can't freeze row {row}. Leave '_step' out"
    )
    return InputError(f"{source} steps all of its rows at once, so {cause}.{way_out}")
