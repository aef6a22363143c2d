"""The engine behind authored envs: it keeps episodes and lives, and calls the author's hooks."""

from __future__ import annotations

from dataclasses import replace
from itertools import pairwise
from typing import Any, Protocol

import torch
from torch import Tensor
from torchrl.data import TensorSpec

from marl_envs.authoring.group import SPAWN, Group, deciding_groups
from marl_envs.authoring.results import HookReader
from marl_envs.authoring.streams import RowClock
from marl_envs.core import rules
from marl_envs.core.alignment import align, may_be_set, pick
from marl_envs.core.engine import (
    NO_ARGS,
    Engine,
    ResetArgs,
    no_row_stepped,
    paid,
    reset_finished,
    with_frozen_rows,
)
from marl_envs.core.errors import ContractError, InputError, mark_late
from marl_envs.core.keys import ACTION, REWARD, ROOT, Key, TimeStep, nested_key, show
from marl_envs.core.layout import Layout, zeros
from marl_envs.core.masks import Level, Masks, complete_flags, derived_ending
from marl_envs.core.seeding import Seeding
from marl_envs.core.state import Rows, State
from marl_envs.core.validation import ActionRule, counted_actions
from marl_envs.snapshot.row_arrays import RowArrays


class Hooks(Protocol):
    def on_reset(self, mask: Tensor) -> Any: ...
    def on_step(self, actions: dict[Any, Any]) -> Any: ...
    def on_spawn(self, group: Any, mask: Tensor) -> None: ...
    def observe(self) -> Any: ...


class LivesEngine(Engine):
    resets_apart = True

    def __init__(
        self,
        hooks: Hooks,
        groups: dict[Key, Group],
        layout: Layout,
        max_steps: int | None,
        ends_when: Any,
        options: dict[str, Tensor],
        seed: int | None,
    ) -> None:
        forms = {name: (value.shape, value.dtype) for name, value in options.items()}
        self.layout = layout = replace(layout, options=forms)
        self.current = {}
        self.clock = RowClock(layout.batch_size, layout.device, seed)
        self.options = {
            name: value.expand((*layout.batch_size, *value.shape))
            for name, value in options.items()
        }
        self._next_options, self._defaults = self.options, options
        self._hooks, self._groups, self._max_steps = hooks, groups, max_steps
        self._root, self._levels = layout.tree.levels[ROOT], layout.tree.below
        self._ends_when = ends_when
        self._deciders = deciding_groups(layout, ends_when)
        self._action_routes = [self._action_route(*item) for item in layout.actions.items()]
        self._result_keys: set[Key] = set()
        self._row_arrays = RowArrays(hooks, layout.batch_size)

        # The keys that the engine writes itself, as they are at the start of an episode.
        own = [*layout.flags, *(x.alive for x in self._levels)]
        own += [x.spawning for x in self._levels if x.spawns]
        self._false = {x.path: layout.flags[x.done].zero() for x in layout.tree.levels.values()}
        self._start = {key: self._false[key[:-1]] for key in own}
        self._start.update({x.alive: ~self._false[x.path] for x in self._levels})
        self.status = self._start  # up to date while a hook runs
        self._seen = {key: x for key, x in layout.observations.items() if key not in own}
        self._readers = self._hook_readers()

    def reset(self, masks: Masks | None, args: ResetArgs = NO_ARGS) -> TimeStep:
        if masks is None:
            self.current = zeros(self._seen)
            try:
                return self.reset(Masks(self.layout.tree, {ROOT: ~self._false[ROOT]}), args)
            except BaseException:
                self.current = {}  # The zeros are no time step.
                raise
        try:
            time_step = self._reset(masks)
            if self._may_start_done:
                time_step = reset_finished(self.layout, self._reset, time_step, masks)
        except InputError as error:
            mark_late(error)
            raise
        return time_step

    def step(self, inputs: TimeStep, step_mask: Tensor | None) -> TimeStep:
        layout, before, clock = self.layout, self.current, self.clock
        if step_mask is not None and not may_be_set(step_mask):
            return no_row_stepped(layout, before)
        saved = None if step_mask is None else self._row_arrays.saved()
        clock.steps = clock.steps + (clock.one if step_mask is None else step_mask)
        clock.enter("step")
        time_step: TimeStep = {}
        try:
            result = self._call_step(inputs, step_mask)
            for level in self._levels:
                self._advance_group(level, result, time_step)
            self._advance_root(result, time_step)
            self.status = time_step
            time_step.update(self._seen_after_step(step_mask))
        except InputError as error:
            mark_late(error)
            raise
        if step_mask is not None:
            if saved is not None:
                saved.restore_except(step_mask)
            time_step = with_frozen_rows(layout, time_step, before, step_mask)
        self.current = self.status = time_step
        return time_step

    def seed(self, seeding: Seeding) -> None:
        self.clock.reseed(seeding)

    def seed_episodes(self, seed: int, streams: Tensor) -> None:
        self.clock.use_streams(seed, streams)

    def set_options(self, values: dict[str, Tensor], rows: Tensor) -> None:
        self._next_options = {**self._next_options, **_where(rows, values, self._next_options)}

    def next_options(self) -> dict[str, Tensor]:
        return self._next_options

    def state(self) -> State:
        rows: Rows = {"current": self.current, "clock": self.clock.state()}
        rows.update(options=self.options, next_options=self._next_options)
        settings: dict[str, Any] = {
            "max_steps": self._max_steps,
            "ends_when": repr(self._ends_when),
        }
        settings["rewards_after_death"] = self.layout.rewards_after_death
        objects = {"env": self._hooks}
        return State(rows, objects, settings, rows_are_independent=True, defaults=self._defaults)

    def load_state(self, rows: Rows, objects: dict[str, Any]) -> None:
        self.current = rows["current"]
        self.status = self.current or self._start
        self.clock.load_state(rows["clock"])
        self.options, self._next_options = rows["options"], rows["next_options"]

    def _call_step(self, inputs: TimeStep, step_mask: Tensor | None) -> TimeStep:
        result = self._readers["on_step"].read(
            self._hooks.on_step(self._actions(inputs, step_mask))
        )
        if result.keys() != self._result_keys or not result:
            self._check_step_result(result)
        return result

    def _call_reset(self, rows: Tensor) -> TimeStep | None:
        result = self._hooks.on_reset(torch.squeeze_copy(rows, -1))
        return None if result is None else self._readers["on_reset"].read(result)

    def _call_spawn(self, level: Level, agents: Tensor) -> None:
        self._hooks.on_spawn(nested_key(level.path), torch.squeeze_copy(agents, -1))

    def _seen_after_step(self, step_mask: Tensor | None) -> TimeStep:
        return {key: value.clone() for key, value in self._observe().items()}

    def _seen_after_reset(self, masks: Masks) -> TimeStep:
        return self._blend_seen(self._observe(), masks)

    def _blend_seen(self, seen: TimeStep, masks: Masks) -> TimeStep:
        time_step = {}
        for key, fresh in seen.items():
            # What belongs to the whole row, like "state", shows a new life too.
            shared = self.layout.tree.owner(key) is self._root
            mask = align(masks.rows(), fresh.shape) if shared else masks.over(key, fresh.shape)
            old_value = self.current[key]
            time_step[key] = old_value if mask is None else pick(mask, fresh, old_value)
        return time_step

    def _counted(self, key: Key, level: Level, step_mask: Tensor | None) -> Tensor | None:
        """Where the action at `key` has an effect; None for everywhere."""
        if (
            step_mask is None
            and not self._groups[level.path].takes_turns
            and self._nobody_left(level)
        ):
            return None
        return counted_actions(self.layout, key, self.current, step_mask)

    def _actions(self, inputs: TimeStep, step_mask: Tensor | None) -> dict[Any, Any]:
        """Each group's action as the author declared it: a tensor, a dict or a list."""
        actions: dict[Any, Any] = {}
        for key, level, way, name, idle in self._action_routes:
            action, group = inputs[key], self._groups[level.path]
            counts = self._counted(key, level, step_mask)
            action = action.clone() if counts is None else torch.where(counts, action, idle)
            holder = actions
            for part, is_list in way:
                if isinstance(part, int):
                    holder = holder[part]
                else:
                    holder = holder.setdefault(
                        part, [{} for _ in range(group.n)] if is_list else {}
                    )
            holder[name] = action
        return actions

    def _action_route(self, key: Key, spec: TensorSpec) -> tuple[Key, Level, Any, Any, Tensor]:
        level = self.layout.tree.owner(key)
        assert level is not None
        rest = list(key[len(level.path) :])
        rest.remove(ACTION)
        names = [nested_key(level.path), *rest]
        way = [(name, isinstance(inner, int)) for name, inner in pairwise(names)]
        return key, level, way, names[-1], ActionRule(key, spec, self.layout.device, False).idle

    def _nobody_left(self, level: Level) -> bool:
        """True, without a look at the values, for a group that has never reported an ending."""
        return self.current[level.alive] is self._start[level.alive]

    def _advance_group(self, level: Level, result: TimeStep, time_step: TimeStep) -> None:
        before, false, path = self.current, self._false[level.path], level.path
        alive, reward = before[level.alive], (*path, REWARD)
        if self._nobody_left(level):
            time_step[reward] = result[reward].clone()
        else:
            time_step[reward] = paid(self.layout, reward, result[reward], before)
        done, terminated, truncated = level.flags
        for key in terminated, truncated:
            time_step[key] = (
                rules.end_flag(before[key], alive, result[key]) if key in result else before[key]
            )
        cut = None if time_step[truncated] is false else time_step[truncated]
        time_step[done], _, _ = complete_flags(None, time_step[terminated], cut, false)
        time_step[level.alive] = (
            alive if time_step[done] is false else rules.lives_on(alive, time_step[done])
        )
        if level.spawns:
            respawn, asked = self._groups[path].respawn, result.get((*path, SPAWN))
            if asked is None:
                time_step[level.spawning] = time_step[done] if respawn else before[level.spawning]
            else:
                time_step[level.spawning] = rules.spawning(
                    before[level.spawning], asked, time_step[level.alive], time_step[done], respawn
                )

    def _advance_root(self, result: TimeStep, time_step: TimeStep) -> None:
        done, terminated, truncated = self._root.flags
        if (REWARD,) in result:
            time_step[(REWARD,)] = result[(REWARD,)].clone()
        ended, cut = result.get(terminated), result.get(truncated)
        ended = None if ended is None else ended.clone()
        cut = None if cut is None else cut.clone()
        if ended is None or self._ends_when is not None:
            may_truncate = any(
                time_step[x.truncated] is not self._false[x.path] for x in self._deciders
            )
            derived = derived_ending(
                self._deciders, time_step, self._ends_when == "any", may_truncate
            )
            ended, cut = _either(ended, derived[0]), _either(cut, derived[1])
        if self._max_steps is not None:
            cut = _either(cut, rules.out_of_time(self.clock.steps, self._max_steps))
        time_step[done], time_step[terminated], time_step[truncated] = complete_flags(
            None, ended, cut, self._false[ROOT]
        )

    def _reset(self, masks: Masks) -> TimeStep:
        start, old, clock = self._start, self.status, self.clock
        self._may_start_done = False
        rows = masks.given.get(ROOT)
        if rows is not None:
            clock.start_episodes(rows)
            if self.options is not self._next_options:
                self.options = _where(rows, self._next_options, self.options)
            clock.enter("reset")
            result = self._call_reset(rows)
            if result is not None:
                start = self._declared_start(result, masks)
        status = {}
        blended: dict[object, Tensor] = {}  # flags are often the very same tensor
        traced = torch.compiler.is_compiling()  # torch 2.11 can't compile `id`.
        for key, fresh in start.items():
            if fresh is old[key]:
                status[key] = fresh
            elif (pair := key if traced else (id(fresh), id(old[key]))) in blended:
                status[key] = blended[pair]
            else:
                status[key] = blended[pair] = masks.blend(key, fresh, old[key])
        self.status = status
        for level in self._levels:
            agents = masks.alone(level.path) if level.path in masks.given else None
            if agents is not None and may_be_set(agents):
                clock.spawns = clock.spawns + agents.any(-2)
                clock.enter(f"spawn {level.path}")
                self._call_spawn(level, agents)
        time_step = {**status, **self._seen_after_reset(masks)}
        self.current = self.status = time_step
        return time_step

    def _declared_start(self, result: TimeStep, masks: Masks) -> TimeStep:
        """The start of an episode as `on_reset` described it. A spawning agent is always alive."""
        start, (done, terminated, _) = dict(self._start), self._root.flags
        for level in self._levels:
            if level.alive in result:
                rows = align(masks.given[ROOT], level.shape)
                start[level.alive] = result[level.alive] | ~rows
        if terminated in result:
            start[done] = start[terminated] = result[terminated]
            self._may_start_done = True
        return start

    def _observe(self) -> TimeStep:
        self.clock.enter("observe")
        time_step = self._readers["observe"].read(self._hooks.observe())
        if len(time_step) != len(self._seen):
            self._readers["observe"].require(time_step, self._seen)
        return time_step

    def _check_step_result(self, result: TimeStep) -> None:
        self._readers["on_step"].require(result, self.layout.rewards)
        # Whether these keys are there decides a rule, so they can't come and go.
        for key in result.keys() ^ self._result_keys if self._result_keys else ():
            if key[-1] == SPAWN or key == self._root.terminated:
                raise ContractError(f"on_step must return {show(key)} on every step or on none.")
        self._result_keys = set(result)

    def _hook_readers(self) -> dict[str, HookReader]:
        layout, flags = self.layout, self.layout.flags
        endings = {key: flags[key] for x in layout.tree.levels.values() for key in x.causes}
        spawns = {(*x.path, SPAWN): flags[x.done] for x in self._levels if x.spawns}
        start = {x.alive: flags[x.done] for x in self._levels}
        start[self._root.terminated] = flags[self._root.done]
        specs = {
            "on_reset": start,
            "on_step": {**layout.rewards, **endings, **spawns},
            "observe": self._seen,
        }
        name = type(self._hooks).__name__
        return {
            hook: HookReader(
                f"{name}.{hook}",
                own,
                set(self._groups) if hook == "observe" else set(),
                layout.device,
                {key: other for other, theirs in specs.items() for key in theirs},
            )
            for hook, own in specs.items()
        }


def _either(one: Tensor | None, other: Tensor | None) -> Tensor | None:
    return one if other is None else other if one is None else one | other


def _where(rows: Tensor, new: dict[str, Tensor], old: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: torch.where(align(rows, x.shape), x, old[name]) for name, x in new.items()}
