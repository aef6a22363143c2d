"""`from_vmas`."""

from __future__ import annotations

import contextlib
import inspect
import io
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from marl_envs.adapters.render import RGB
from marl_envs.adapters.streams import PrivateStream, one_thread_at_a_time
from marl_envs.adapters.vmas.agents import Agents
from marl_envs.adapters.vmas.catalogue import ROWS_INTERACT, check_options, require_vmas
from marl_envs.adapters.vmas.changes import Watch, plain_attributes, shipped_name
from marl_envs.adapters.vmas.picture import picture
from marl_envs.adapters.vmas.resets import VmasWay, resetter_for
from marl_envs.adapters.vmas.rows import RowsElsewhere, SavedWorld
from marl_envs.core.engine import (
    NO_ARGS,
    Engine,
    ResetArgs,
    no_row_stepped,
    with_frozen_rows,
)
from marl_envs.core.errors import InputError
from marl_envs.core.keys import ROOT, TimeStep, whole_number
from marl_envs.core.layout import zeros
from marl_envs.core.masks import Masks, complete_flags
from marl_envs.core.seeding import Seeding, checked_seed, digest
from marl_envs.core.state import Rows, State
from marl_envs.env.base import Env, default_device
from marl_envs.env.modes import outside_inference
from marl_envs.env.render import Image, checked_row, row_to_render
from marl_envs.snapshot.row_arrays import find_arrays


def from_vmas(
    env: Any, *, group_map: Any = None, seed: int | None = None, categorical_actions: bool = True
) -> Env:
    """The result of `vmas.make_env`, with batch size `(env.num_envs,)`.

    Args:
        env: the simulator. Step and reset it only through the env returned.
        group_map: group names with their agents' names. By default as TorchRL groups them.
        seed: by default it follows from the simulator's present state. Give one if the scenario
            always starts alike, since VMAS's own seed then has no effect.
        categorical_actions: whether a discrete action is an index. If false, it is one-hot.
    """
    if not isinstance(env, _import_vmas().simulator.environment.Environment):
        raise InputError(
            f"from_vmas takes what vmas.make_env(...) returns with no wrapper; got "
            f"{type(env).__name__}. For a scenario's name, use make('vmas/NAME')."
        )
    if env.grad_enabled:
        raise InputError("marl_envs passes no gradients through a step; set grad_enabled=False.")
    seed = _seed_from_state(env) if seed is None else checked_seed(seed)
    return VmasEnv(env, group_map, seed, categorical_actions)


@outside_inference
def make_vmas(
    scenario: str,
    num_envs: int,
    seed: int | None = None,
    max_steps: int | None = None,
    device: Any = None,
    group_map: Any = None,
    categorical_actions: bool = True,
    **options: Any,
) -> Env:
    check_options(scenario, list(options))
    vmas, seed, device = _import_vmas(), checked_seed(seed), default_device(device)
    kind = vmas.simulator.environment.Environment
    simulator = kind.__new__(kind)
    try:
        with PrivateStream(digest(seed, "build"), device):
            _unswapped(kind.__init__)(
                simulator, _load(scenario), num_envs, device, max_steps, **options
            )
    except AssertionError as error:
        raise InputError(f"vmas/{scenario} refuses the options {options}: {error}") from error
    return VmasEnv(simulator, group_map, seed, categorical_actions, options)


class VmasEnv(Env):
    """A VMAS simulator under our rules. It is `env.simulator`."""

    def __init__(
        self, simulator: Any, group_map: Any, seed: int, categorical: bool, options: Any = None
    ) -> None:
        engine = _VmasEngine(simulator, group_map, seed, not categorical, options)
        super().__init__(batch_size=engine.layout.batch_size, device=engine.layout.device)
        self.simulator, self.scenario, self.world = simulator, simulator.scenario, simulator.world
        # What scripts read from TorchRL's `VmasEnv`.
        self.agents, self.n_agents = simulator.agents, simulator.n_agents
        self.agent_names = [agent.name for agent in simulator.agents]
        self.num_envs, self.continuous_actions = simulator.num_envs, simulator.continuous_actions
        self.categorical_actions = categorical
        self._attach(engine)

    def _simulations(self) -> list[Any]:
        return [*super()._simulations(), self.simulator]

    def render(
        self,
        row: int | str = 0,
        *,
        mode: str | None = None,
        env_index: int | None = None,
        agent_index_focus: int | None = None,
        visualize_when_rgb: bool = False,
    ) -> Image:
        """The row with this flat index, as RGB bytes. It needs no display and no OpenGL.

        The other arguments are VMAS's: `env_index` is its name for `row`, and `agent_index_focus`
        is the agent to put in the middle of the frame.
        """
        if isinstance(row, str):  # VMAS's first argument
            mode = row
            row = 0
        if mode not in (None, RGB) or visualize_when_rgb:
            raise InputError(
                f"render() opens no window. Call render(mode={RGB!r}), and show the frame that it "
                "returns; or use env.simulator.render() for VMAS's own viewer."
            )
        if env_index is not None and row not in (0, env_index):
            raise InputError(f"row={row} and env_index={env_index} mean the same; give one.")
        # VMAS's own call needs no reset: it draws the world as it was built.
        index = (checked_row if mode else row_to_render)(self, env_index or row)
        focus = agent_index_focus
        if focus is not None and whole_number("agent_index_focus", focus, 0) >= self.n_agents:
            raise InputError(f"agent_index_focus must be below {self.n_agents}; got {focus}.")
        engine = self._boundary.engine
        assert isinstance(engine, _VmasEngine)
        with engine.simulating(), PrivateStream(0, self.device), torch.no_grad():
            return picture(self.scenario, index, None if focus is None else self.agents[focus])


class _VmasEngine(Engine):
    def __init__(
        self, simulator: Any, group_map: Any, seed: int, one_hot: bool, options: Any
    ) -> None:
        self._simulator, self._seed = simulator, seed
        # As they are now: what a curriculum changes later is state. A user's scenario may have
        # drawn its numbers at random, so they are state too.
        scenario = simulator.scenario
        self._name = shipped_name(scenario)
        self._settings = plain_attributes(scenario) if self._name else {}
        if options is not None:
            self._settings["options"] = {
                k: options[k] for k in options.keys() - self._settings.keys()
            }
        with PrivateStream(0, simulator.world.device):  # Some observations are noisy.
            self._agents = Agents(simulator, group_map, one_hot)
        interplay = ROWS_INTERACT.get(self._name or "", "")
        layout = replace(self._agents.layout, rows_interact=interplay, seeds_episodes=False)
        self.layout = layout
        self.current = {}
        self._resetter = resetter_for(self._name, scenario, self._agents)
        # Our shortcuts are for VMAS's own scenarios, for as long as nobody changes them.
        self._watch = Watch(scenario) if self._name else None
        self._vmas_way, self._elsewhere = VmasWay(scenario, self._agents), RowsElsewhere(scenario)
        self._root = layout.tree.levels[ROOT]
        self._running = zeros(layout.flags)
        self._running.update({x.alive: ~self._running[x.done] for x in layout.tree.below})
        self.seed(Seeding(None))

    def reset(self, masks: Masks | None, args: ResetArgs = NO_ARGS) -> TimeStep:
        mask = ~self._running[self._root.done] if masks is None else masks.given.get(ROOT)
        rows = None if mask is None else mask.squeeze(-1).nonzero().squeeze(-1)
        if mask is None or rows is None or not len(rows):
            return self.current
        if self._watch is not None and shipped_name(self._simulator.scenario) is None:
            self._watch = None
        with self.simulating(), torch.no_grad():
            resetter = self._vmas_way if self._watch is None else self._resetter
            fresh = {**self._running, **resetter.reset(mask, rows, self._resets)}
        self._simulator.steps[rows] = 0
        if masks is not None:
            fresh = {key: masks.blend(key, x, self.current[key]) for key, x in fresh.items()}
        self.current = fresh
        return fresh

    def step(self, inputs: TimeStep, step_mask: Tensor | None) -> TimeStep:
        simulator, layout = self._simulator, self.layout
        if step_mask is not None and not step_mask.any():
            return no_row_stepped(layout, self.current)
        with self.simulating(), self._freezing(step_mask), self._steps, _plain_results(simulator):
            observations, rewards, terminated, truncated, infos = _unswapped(type(simulator).step)(
                simulator, self._agents.actions(inputs)
            )
        terminated, truncated = (x.reshape(-1, 1).bool() for x in (terminated, truncated))
        flags = complete_flags(None, terminated, truncated, self._running[self._root.done])
        time_step = {
            **self._running,
            **self._agents.observations(observations, infos),
            **self._agents.rewards(rewards),
            **dict(zip(self._root.flags, flags, strict=True)),
        }
        if step_mask is not None:
            time_step = with_frozen_rows(layout, time_step, self.current, step_mask)
        self.current = time_step
        return time_step

    @contextlib.contextmanager
    def simulating(self) -> Iterator[None]:
        """What changes in the scenario within it is the simulation's own doing."""
        self._notice_changes()
        try:
            yield
        finally:
            if self._watch is not None:
                self._watch.accept()

    def _notice_changes(self) -> None:
        if self._watch is not None and self._watch.has_changed():
            self._watch = None

    @contextlib.contextmanager
    def _freezing(self, step_mask: Tensor | None) -> Iterator[None]:
        """VMAS steps every row, so those outside `step_mask` are put back."""
        if step_mask is None:
            yield
            return
        saved = SavedWorld(self._simulator, self._simulator.scenario)
        if self._watch is None:
            with self._elsewhere.kept(saved, step_mask):
                yield
        else:
            yield
            saved.restore_except(step_mask)

    def state(self) -> State:
        simulator = self._simulator
        self._notice_changes()
        objects = {
            # These come first, so that a goal that is one of them is saved as a reference.
            "entities": list(simulator.world.entities),
            "scenario": simulator.scenario,
            "steps": simulator.steps,
            "step stream": list(self._steps.states),
            "reset stream": list(self._resets.states),
            **self._resetter.state(),
            "changed": self._name is not None and self._watch is None,
        }
        name = self._name or type(simulator.scenario).__name__
        settings = {"scenario": name, "max_steps": simulator.max_steps, **self._settings}
        return State({"current": self.current}, objects, settings)

    def load_state(self, rows: Rows, objects: dict[str, Any]) -> None:
        self.current, self._simulator.steps = rows["current"], objects["steps"]
        self._steps.load(objects["step stream"])
        self._resets.load(objects["reset stream"])
        self._resetter.load_state(objects)
        as_shipped = self._name is not None and not objects["changed"]
        self._watch = Watch(self._simulator.scenario) if as_shipped else None

    def seed(self, seeding: Seeding) -> None:
        self._seed = self._seed if seeding.seed is None else seeding.seed
        # Two streams, so that a reset of some rows leaves the noise in the others as it was.
        self._steps, self._resets = (
            PrivateStream(digest(self._seed, seeding.first_row, use), self.layout.device)
            for use in ("steps", "resets")
        )
        self._resetter.forget()


def _import_vmas() -> Any:
    require_vmas()
    # `gym` prints a notice about its own end.
    with one_thread_at_a_time(), contextlib.redirect_stderr(io.StringIO()):
        import vmas
    return vmas


def _load(scenario: str) -> Any:
    # Not `vmas.scenarios`, which the package rebinds to a list of names.
    from vmas.scenarios import load

    return load(f"{scenario}.py").Scenario()


def _unswapped(method: Any) -> Any:
    """A method without VMAS's switch to the one random state that all its envs share."""
    return inspect.unwrap(method)


@contextlib.contextmanager
def _plain_results(simulator: Any) -> Iterator[None]:
    """Have `step` give lists, and the time limit apart from the scenario's own end."""
    own = simulator.dict_spaces, simulator.terminated_truncated
    simulator.dict_spaces, simulator.terminated_truncated = False, True
    try:
        yield
    finally:
        simulator.dict_spaces, simulator.terminated_truncated = own


def _seed_from_state(simulator: Any) -> int:
    state = find_arrays(simulator.world, torch.Size([simulator.num_envs]))
    return digest([array[:64].tolist() for _, array in state]) % 2**31
