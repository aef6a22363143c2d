"""The engine of a `KernelEnv`: its state in fixed buffers, and one call of a back end a step."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from functools import partial
from operator import is_
from typing import Any, NoReturn

import torch
from torch import Tensor

from marl_envs.authoring.group import Group, deciding_groups
from marl_envs.authoring.kernel import program
from marl_envs.authoring.kernel.calls import ONE_STEP, Backend, Code, Fault, Place
from marl_envs.authoring.kernel.declaration import Declaration
from marl_envs.authoring.kernel.fields import Home
from marl_envs.authoring.kernel.phases import AUTORESET, OBSERVE, OUTERMOST, RESET, STEP, UNKEPT
from marl_envs.authoring.kernel.source import Source
from marl_envs.authoring.streams import RowClock
from marl_envs.core.alignment import align
from marl_envs.core.engine import NO_ARGS, NO_KEYS, Engine, Outcome, ResetArgs, all_but_flags
from marl_envs.core.errors import InputError
from marl_envs.core.keys import ROOT, Key, TimeStep
from marl_envs.core.layout import Layout
from marl_envs.core.masks import Masks, automatic_masks
from marl_envs.core.seeding import Seeding
from marl_envs.core.state import Rows, State
from marl_envs.core.validation import BadAction, conform
from marl_envs.env.storage import Destination

_address, _contiguous = Tensor.data_ptr, Tensor.contiguous
_FOR_CALLER = STEP | AUTORESET | OUTERMOST


class KernelEngine(Engine):
    """Calls write to the buffers, so `current` is a copy of them, made when it is asked for.

    In a run of steps for a caller, observations go to the caller alone, which saves a third of the
    writes. Whatever needs them later has `observe` run again, on state that has not changed.
    """

    def __init__(
        self,
        env: Any,
        declared: Declaration,
        backend: Callable[[Code, int], Backend],
        groups: dict[Key, Group],
        layout: Layout,
        max_steps: int | None,
        ends_when: Any,
        options: dict[str, Tensor],
        seed: int | None,
    ) -> None:
        forms = {name: (value.shape, value.dtype) for name, value in options.items()}
        self.layout = layout = replace(layout, options=forms)
        declared.check(layout)
        ending = program.Ending(max_steps, ends_when, deciding_groups(layout, ends_when))
        sources = {name: Source(hook) for name, hook in declared.hooks.items()}
        uses = {name: x.names if x.is_whole else {*declared.scratch} for name, x in sources.items()}
        built = program.Builder(declared, groups, layout, ending, uses)
        self.code = Code(declared.name, declared.hooks, built.program)
        self._env, self._new_backend, self._defaults = env, backend, options
        self._settings: dict[str, Any] = {"max_steps": max_steps, "ends_when": repr(ends_when)}
        self._settings["rewards_after_death"] = layout.rewards_after_death
        for role in "constants", "variables", "scratch":
            self._settings.update({f"{role}.{k}": x for k, x in getattr(declared, role).items()})
        self._slots, self._initial = built.names, declared.variables
        self.started, self._copy = False, TimeStep()
        self._may_skip = not built.can_spawn  # A spawn keeps others' old observations.
        self._in_a_run = self._out_of_date = False
        self._after, self._first = tuple(layout.outputs), tuple(layout.observed)
        with torch.inference_mode(False):
            self._memory = self._allocate(built, options)
            self.clock = RowClock(layout.batch_size, layout.device, seed)
            self._every_row = ~layout.step_mask_spec.zero()
            self._no_resets = [layout.flags[x.done].zero() for x in layout.tree.levels.values()]
        self._store(program.CLOCK, self.clock.state())
        vars(env)["variables"] = self._tensors(program.VARIABLE)
        self._connect()

    def __getstate__(self) -> dict[str, Any]:
        """Copies, since multiprocessing moves the tensors that it sends, and shares them.

        The variables go as they are, so that they stay the very tensors that the env holds.
        """
        self._end_run()
        state = {name: x for name, x in vars(self).items() if name not in _CONNECTED}
        with torch.inference_mode(False):
            state["_memory"] = {
                name: x if name[0] == program.VARIABLE else x.clone()
                for name, x in self._memory.items()
            }
            state["clock"] = deepcopy(self.clock)
            state["_every_row"] = self._every_row.clone()
            state["_no_resets"] = [x.clone() for x in self._no_resets]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        with torch.inference_mode(False):
            for value in self._tensors(program.VARIABLE).values():
                if value.is_shared():  # type: ignore[no-untyped-call]
                    value.data = value.clone()  # The env holds this very tensor.
        self._connect()

    @property
    def current(self) -> TimeStep:
        if self.started and (not self._copy or self._backend.was_captured):
            self._raise_deferred()
            self._copy = {key: x.clone() for key, x in self.status.items()}
        return self._copy

    @current.setter
    def current(self, time_step: TimeStep) -> None:
        self.started, self._copy = bool(time_step), time_step

    @property
    def is_started(self) -> bool:
        return self.started

    @property
    def status(self) -> TimeStep:
        self._end_run()
        return self._tensors(program.CURRENT)

    @property
    def options(self) -> dict[str, Tensor]:
        return self._tensors(program.OPTION)

    def reset(self, masks: Masks | None, args: ResetArgs = NO_ARGS) -> TimeStep:
        given = {ROOT: self._every_row} if masks is None else masks.given
        levels = zip(self.layout.tree.levels, self._no_resets, strict=True)
        selected = [given.get(path, none).contiguous() for path, none in levels]
        values = self._new_first()
        self._call(RESET, [*self._unread_actions, self._every_row, *selected], values)
        self.current = dict(zip(self._first, values, strict=True))
        return self._copy

    def step(self, inputs: TimeStep, step_mask: Tensor | None) -> TimeStep:
        values = self._new_after()
        self._call(STEP, self._inputs(self._actions(inputs), step_mask), values)
        self.current = dict(zip(self._after, values, strict=True))
        return self._copy

    def step_and_reset(self, inputs: TimeStep, step_mask: Tensor | None) -> Outcome:
        values = self._new_both()
        self._call_for_caller(STEP | AUTORESET, self._actions(inputs), step_mask, values)
        after = dict(zip(self._after, values, strict=False))
        self.current = dict(zip(self._first, values[len(after) :], strict=True))
        return Outcome(after, self._copy, automatic_masks(self.layout.tree, after, step_mask))

    def let_go(self, keys: frozenset[Key]) -> frozenset[Key]:
        self._copy = {}
        return keys

    def step_and_reset_into(
        self, inputs: TimeStep, step_mask: Tensor | None, after: TimeStep, first: TimeStep
    ) -> bool | None:
        if self.layout.device.type != "cpu":
            return None
        outputs = [*map(after.__getitem__, self._after), *map(first.__getitem__, self._first)]
        self._call_for_caller(STEP | AUTORESET, self._actions(inputs), step_mask, outputs)
        return bool(automatic_masks(self.layout.tree, after, step_mask))

    def step_for_caller(
        self, actions: list[Tensor], step_mask: Tensor | None, out: Destination | None
    ) -> list[Tensor]:
        """A step and its reset, with no layer above: values of `outputs`, and then of `observed`.

        The actions need only be contiguous, in their specs' forms. Nobody changes the list.
        """
        if out is not None and self._backend.takes_columns:
            values, place, out = out.columns + self._new_first(), (out.length, out.at), None
        else:
            values, place = self._new_both(), ONE_STEP
        self._call_for_caller(_FOR_CALLER, actions, step_mask, values, place)
        if out is not None:
            out.write(dict(zip(self._after, values, strict=False)))
        return values

    def keep_observations(self) -> None:
        """From now on. Whoever holds the variables may change them, and `observe` would see it."""
        self._end_run()
        self._may_skip = False

    @contextmanager
    def deferring_faults(self) -> Iterator[None]:
        """Within this, no call waits for the device. A fault is raised by the first read after."""
        self._backend.release()  # An audit must see each output allocated.
        self._backend.defers = True
        try:
            yield
        finally:
            self._backend.defers = False

    def bare_step(self, actions: TimeStep) -> Callable[[], object]:
        """The compiled call of `step_for_caller` alone, into fixed destinations, for benchmarks."""
        given, outputs = self._actions(actions), self._new_both()
        for _ in range(2):
            self._call_for_caller(_FOR_CALLER, given, None, outputs)
        mode, inputs = _FOR_CALLER | UNKEPT * self._out_of_date, self._inputs(given, None)
        return partial(self._backend.run, mode, inputs, outputs, ONE_STEP)

    def seed(self, seeding: Seeding) -> None:
        with self._changing_clock():
            self.clock.reseed(seeding)

    def seed_episodes(self, seed: int, streams: Tensor) -> None:
        with self._changing_clock():
            self.clock.use_streams(seed, streams)

    def set_options(self, values: dict[str, Tensor], rows: Tensor) -> None:
        for name, value in values.items():
            old = self._memory[program.NEXT_OPTION, name]
            old.copy_(torch.where(align(rows, old.shape), value, old))

    def next_options(self) -> dict[str, Tensor]:
        return {name: x.clone() for name, x in self._tensors(program.NEXT_OPTION).items()}

    def state(self) -> State:
        self._raise_deferred()
        rows = {
            "current": self.status if self.started else {},
            "clock": self._tensors(program.CLOCK),
            "options": self.options,
            "next_options": self._tensors(program.NEXT_OPTION),
        }
        objects, settings = {"env": self._env}, self._settings
        return State(rows, objects, settings, rows_are_independent=True, defaults=self._defaults)

    def load_state(self, rows: Rows, objects: dict[str, Any]) -> None:
        current = rows["current"]
        self._in_a_run = self._out_of_date = False
        self._store(program.CURRENT, current)
        self._store(program.CLOCK, rows["clock"])
        self._store(program.OPTION, rows["options"])
        self._store(program.NEXT_OPTION, rows["next_options"])
        self.started, self._copy = bool(current), {}

    def close(self) -> None:
        self._backend.release()

    def _allocate(self, built: program.Builder, options: dict[str, Tensor]) -> dict[Any, Tensor]:
        layout, size, device = self.layout, self.layout.batch_size, self.layout.device

        def rows(value: Tensor) -> Tensor:
            every = value.to(device).expand((*size, *value.shape))
            return every.clone(memory_format=torch.contiguous_format)

        memory = {name: x.to(device, copy=True).contiguous() for name, x in built.values.items()}
        memory.update({(program.VARIABLE, name): rows(x) for name, x in self._initial.items()})
        for role in program.OPTION, program.NEXT_OPTION:
            memory.update({(role, name): rows(x) for name, x in options.items()})
        for term in "keys", "episodes", "steps", "spawns":
            memory[program.CLOCK, term] = rows(torch.zeros(1, dtype=torch.int64))
        alive = {level.alive for level in layout.tree.below}
        for key, spec in layout.observed.items():
            memory[program.CURRENT, key] = torch.full(
                spec.shape, key in alive, dtype=spec.dtype, device=device
            )
        assert {self._slots[name] for name in memory} >= {
            at for at, slot in enumerate(built.program.slots) if slot.home is Home.STATE
        }
        return memory

    def _connect(self) -> None:
        """Make all that holds an address."""
        layout = self.layout
        self._backend = self._new_backend(self.code, layout.batch_size.numel())
        self._backend.bind({self._slots[name]: x for name, x in self._memory.items()})
        # On a GPU copies are cheap, and a graph would fetch these again in every step.
        self.spare = all_but_flags(layout) if self._backend.takes_unkept else NO_KEYS
        self.scatter = self._backend.scatter
        allocators = self._backend.allocators(layout.outputs, layout.observed, layout.device)
        self._new_after, self._new_first, self._new_both = allocators
        self._unread_actions = [spec.zero().contiguous() for spec in layout.actions.values()]
        self._variables = list(self._tensors(program.VARIABLE).values())
        self._addresses = list(map(_address, self._variables))
        self.clock.load_state(self._tensors(program.CLOCK))

    def _tensors(self, role: str) -> dict[Any, Tensor]:
        return {name[1]: x for name, x in self._memory.items() if name[0] == role}

    def _store(self, role: str, values: dict[Any, Tensor]) -> None:
        for name, buffer in self._tensors(role).items() if values else ():
            buffer.copy_(values[name])

    @contextmanager
    def _changing_clock(self) -> Iterator[None]:
        """The clock rebinds its tensors, and the kernel knows only the buffers."""
        self._end_run()
        yield
        self._store(program.CLOCK, self.clock.state())
        self.clock.load_state(self._tensors(program.CLOCK))

    def _actions(self, inputs: TimeStep) -> list[Tensor]:
        return [*map(_contiguous, map(inputs.__getitem__, self.layout.actions))]

    def _inputs(self, actions: list[Tensor], step_mask: Tensor | None) -> list[Tensor]:
        mask = self._every_row if step_mask is None else step_mask.contiguous()
        return [*actions, mask, *self._no_resets]

    def _call_for_caller(
        self,
        mode: int,
        actions: list[Tensor],
        step_mask: Tensor | None,
        outputs: list[Tensor],
        place: Place = ONE_STEP,
    ) -> None:
        """A run starts after one such step, which leaves no row waiting with an old observation."""
        if step_mask is None and self._in_a_run:
            self._out_of_date = unkept = self._backend.takes_unkept
            self._run(mode | UNKEPT * unkept, actions, outputs, place)  # with the same masks
        else:
            self._call(mode, self._inputs(actions, step_mask), outputs, place)
            self._in_a_run = step_mask is None and self._may_skip

    def _end_run(self) -> None:
        self._in_a_run = False
        if self._out_of_date and self._copy:
            self._store(program.CURRENT, self._copy)
        elif self._out_of_date and self.started:
            inputs = self._inputs(self._unread_actions, None)
            self._run(RESET | OBSERVE, inputs, self._new_first(), ONE_STEP)
        self._out_of_date = False

    def _call(
        self,
        mode: int,
        inputs: list[Tensor],
        outputs: list[Tensor],
        place: Place = ONE_STEP,
    ) -> None:
        self._end_run()
        variables, known = vars(self._env)["variables"].values(), self._variables
        same = len(variables) == len(known) and all(map(is_, variables, known))
        if not same or list(map(_address, known)) != self._addresses:
            self._load_variables()
        self._run(mode, inputs, outputs, place)

    def _run(self, mode: int, inputs: list[Tensor], outputs: list[Tensor], place: Place) -> None:
        """Until the call is through, the env needs a reset. An interrupt may leave rows behind."""
        started, self.started, self._copy = self.started, False, {}
        fault = self._backend.run(mode, inputs, outputs, place)
        self.started = started
        if fault:
            self._raise(fault)

    def _raise_deferred(self) -> None:
        if self._backend.was_captured and (fault := self._backend.take_fault()) is not None:
            self._raise(fault)

    def _raise(self, fault: Fault) -> NoReturn:
        if fault.error is None:
            self._copy = {}
            raise BadAction(
                f"Row {fault.row} of {self.code.name} was given an action outside its spec, or a "
                "NaN. No row has moved since. Check the policy's outputs against env.action_spec."
            )
        self.current = {}  # Some rows have moved, and others not.
        fault.error.add_note(f"Raised in row {fault.row} of {self.code.name}.")
        raise fault.error

    def _load_variables(self) -> None:
        """Kernels get bare addresses, so a tensor that was put in `env.variables` is checked."""
        variables, device = vars(self._env)["variables"], self.layout.device
        if variables.keys() != self._initial.keys():
            raise InputError(
                f"env.variables must keep the names {list(self._initial)}; got {list(variables)}."
            )
        checked: dict[str, Tensor] = {}
        known = zip(self._initial.items(), self._variables, self._addresses, strict=True)
        for (name, one_row), old, address in known:
            form = torch.Size((*self.layout.batch_size, *one_row.shape)), one_row.dtype, device
            value = conform(variables[name], (name,), form, InputError, "The variable ")
            if value is not old or _address(value) != address:
                with torch.inference_mode(False):
                    value = value.clone(memory_format=torch.contiguous_format)
            checked[name] = value
        variables.clear()
        variables.update(checked)
        moved = {(program.VARIABLE, name): x for name, x in checked.items()}
        self._memory.update(moved)
        self._backend.bind({self._slots[name]: x for name, x in moved.items()})
        self._variables = list(checked.values())
        self._addresses = list(map(_address, self._variables))


_ALLOCATORS = "_new_after", "_new_first", "_new_both"
_CONNECTED = "_backend", *_ALLOCATORS, "_unread_actions", "_variables", "_addresses"
