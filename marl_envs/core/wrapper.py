"""A layer over one engine, which forwards a step together with its reset."""

from __future__ import annotations

from abc import abstractmethod
from functools import cached_property
from typing import Any

from torch import Tensor

from marl_envs.core.alignment import may_be_set
from marl_envs.core.engine import (
    NO_ARGS,
    NO_KEYS,
    Engine,
    FetchingEngine,
    Layers,
    Outcome,
    ResetArgs,
    SavePart,
    pick_rows,
)
from marl_envs.core.errors import InputError, mark_late
from marl_envs.core.keys import ALIVE, DONE, ROOT, Key, TimeStep
from marl_envs.core.layout import Layout
from marl_envs.core.masks import Masks, automatic_masks, finished_rows, masks_of
from marl_envs.core.pending import Sent
from marl_envs.core.rules import and_not
from marl_envs.core.seeding import Seeding
from marl_envs.core.state import State


class Wrapper(FetchingEngine):
    """An engine that transforms the one `inner` it. What it can `spare`, it passes on uncopied."""

    forwards = True  # False if the wrapper must see a step before anything is reset
    may_end = False  # whether it can end an episode
    _shows_one_tensor = False  # whether the latest outcome inside had the same `after` and `first`

    def __init__(self, inner: Engine, layout: Layout) -> None:
        self.inner = inner
        self.layout = layout
        self.current = {}
        self.workers, self.scatter = inner.workers, inner.scatter

    @property
    def has_failed_inside(self) -> bool:
        return self.inner.has_failed_inside

    @property
    def moves_waiting_rows(self) -> bool:
        """Whether the rows that this wrapper has ended move on beneath it, which it must hide."""
        return self.may_end and not self.inner.layout.can_freeze

    @abstractmethod
    def stepped(self, after: TimeStep, inputs: TimeStep, step_mask: Tensor | None) -> TimeStep:
        """Transform the result of a step."""

    @abstractmethod
    def restarted(self, first: TimeStep, masks: Masks | None, args: ResetArgs) -> TimeStep:
        """Transform the result of a reset."""

    def inner_inputs(
        self, inputs: TimeStep, step_mask: Tensor | None
    ) -> tuple[TimeStep, Tensor | None]:
        return inputs, step_mask

    def remembered(self, inputs: TimeStep) -> TimeStep:
        """What `stepped` is to be given, once `inner_inputs` has returned `inputs`."""
        return inputs

    def reset_inner(self, masks: Masks | None, args: ResetArgs) -> TimeStep:
        return self.inner.reset(masks, args)

    def masks_from_inner(self, masks: Masks, after: TimeStep) -> Masks:
        return masks

    def passed_on(self, shown: TimeStep) -> TimeStep:
        """At least the `spare` values of a time step from inside, as this wrapper shows them."""
        return shown

    def let_go_inside(self, keys: frozenset[Key]) -> frozenset[Key]:
        return self.inner.let_go(keys)

    def reset(self, masks: Masks | None, args: ResetArgs = NO_ARGS) -> TimeStep:
        before = self.inner.current if masks and self.inner.layout.agents_as_rows > 1 else None
        first = self.reset_inner(masks, args)
        if masks and before:
            masks = self._with_revived(masks, before, first)
        try:
            self.current = self.restarted(first, masks, args)
        except InputError as error:
            mark_late(error)
            raise
        return self.current

    def step(self, inputs: TimeStep, step_mask: Tensor | None) -> TimeStep:
        inputs, stepping = self.inner_inputs(inputs, step_mask)
        if stepping is not None and self.moves_waiting_rows:
            stepping = self._with_waiting_rows(stepping)
        after = self.inner.step(inputs, stepping)
        self._note_skipped()
        try:
            self.current = self.stepped(after, self.remembered(inputs), step_mask)
        except InputError as error:
            mark_late(error)
            raise
        return self.current

    def step_and_reset(self, inputs: TimeStep, step_mask: Tensor | None) -> Outcome:
        # So that one reset serves the inner engine's endings and this wrapper's.
        if not self.forwards or self.resets_apart:
            return super().step_and_reset(inputs, step_mask)
        inputs, stepping = self.inner_inputs(inputs, step_mask)
        outcome = self.inner.step_and_reset(inputs, stepping)
        return self._lifted(outcome, self.remembered(inputs), step_mask)

    def let_go(self, keys: frozenset[Key]) -> frozenset[Key]:
        if self.moves_waiting_rows or self._shows_one_tensor:
            return NO_KEYS
        return self.forget(self.let_go_inside(keys))

    def fetch(self) -> TimeStep:
        shown = self.inner.current
        return shown and self.passed_on(shown)

    def send(self, inputs: TimeStep, step_mask: Tensor | None, chosen: list[int]) -> None:
        inputs, stepping = self.inner_inputs(inputs, step_mask)
        self.inner.send(inputs, stepping, chosen)
        self._sent.add(chosen, self.remembered(inputs), step_mask)

    def receive(self, chosen: list[int]) -> Outcome:
        before = self.current
        outcome = self._lifted(self.inner.receive(chosen), *self._sent.take(chosen))
        return self._with_idle_rows(outcome, before, chosen)

    def seed(self, seeding: Seeding) -> None:
        self.inner.seed(seeding)

    def seed_episodes(self, seed: int, streams: Tensor) -> None:
        self.inner.seed_episodes(seed, streams)

    def set_options(self, values: dict[str, Tensor], rows: Tensor) -> None:
        self.inner.set_options(values, rows)

    def next_options(self) -> dict[str, Tensor]:
        return self.inner.next_options()

    def state(self) -> State:
        return State({"current": self.current}, rows_are_independent=True)

    def save(self, save_part: SavePart) -> Layers:
        return self.inner.save(save_part) + super().save(save_part)

    def load(self, spans: list[Any]) -> None:
        self.inner.load(spans[:-1])
        super().load(spans)

    def close(self) -> None:
        self.inner.close()

    @cached_property
    def _sent(self) -> Sent:
        assert self.workers is not None
        return Sent(self.workers, self.layout)

    def _with_waiting_rows(self, stepping: Tensor) -> Tensor:
        """`stepping`, and unless no row steps, the rows that only this wrapper has ended."""
        here = finished_rows(self.layout.tree, self.current).to(stepping.device)
        own: Tensor = and_not(here, finished_rows(self.inner.layout.tree, self.inner.current))
        return stepping | (own & stepping.any())

    def _still_waiting(self, first: TimeStep, masks: Masks | None) -> TimeStep:
        """A reset's result, in which the waiting rows outside `masks` show what they did."""
        if masks is None or not self.moves_waiting_rows:
            return first
        waiting = and_not(finished_rows(self.layout.tree, self.current), masks.rows())
        if not may_be_set(waiting):
            return first
        return pick_rows(~waiting, first, self.current)

    def _note_skipped(self) -> None:
        """A view's rows are those below in their order, or the agents of each."""
        self.skipped = below = self.inner.skipped
        if below is not None:
            shape = self.layout.tree.row_shape
            self.skipped = below.repeat_interleave(shape.numel() // below.numel()).view(shape)

    def _with_revived(self, masks: Masks, before: TimeStep, first: TimeStep) -> Masks:
        """Where rows are agents, a reset of a simulation's living ones starts its others too."""
        revived = and_not(before[(DONE,)], first[(DONE,)])
        if (ALIVE,) in first:
            revived = revived | and_not(first[(ALIVE,)], before[(ALIVE,)])
        rows = revived.reshape(masks.tree.row_shape).to(self.layout.device)
        return masks.joined(masks_of(masks.tree, {ROOT: rows}))

    def _by_simulation(self, extra: Masks, ended: Masks) -> Masks:
        """`extra`, and where it completes `ended` over a simulation's agent rows, all of those.

        The simulation then starts anew, as it does when one reset serves them all.
        """
        if (agents := self.layout.agents_as_rows) < 2:
            return extra
        rows = extra.rows()
        whole = ended.rows().reshape(-1, agents).all(1) & rows.reshape(-1, agents).any(1)
        return Masks(extra.tree, {ROOT: rows | whole.repeat_interleave(agents).view(rows.shape)})

    def _lifted(self, outcome: Outcome, inputs: TimeStep, step_mask: Tensor | None) -> Outcome:
        after, first, masks = outcome
        self._note_skipped()
        try:
            self.current = after = self.stepped(after, inputs, step_mask)
            masks = self.masks_from_inner(masks, after)
            if self.may_end:
                extra = automatic_masks(self.layout.tree, after, step_mask).without(masks)
                if extra:
                    masks = extra.joined(masks)
                    first = self.reset_inner(self._by_simulation(extra, masks), NO_ARGS)
            self._shows_one_tensor = first is outcome.after
            if masks:
                self.current = self.restarted(first, masks, NO_ARGS)
            elif self.spare and step_mask is None and not self._shows_one_tensor:
                first = self.passed_on(first)
                self.current = after | {key: first[key] for key in self.spare}  # Copies, for free.
        except InputError as error:
            mark_late(error)
            raise
        return Outcome(after, self.current, masks)
