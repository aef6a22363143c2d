"""A layer over one engine, which forwards a step together with its reset."""

from __future__ import annotations

from abc import abstractmethod
from functools import cached_property
from typing import Any

from torch import Tensor

from marl_envs.core.engine import (
    NO_ARGS,
    Engine,
    Layers,
    Outcome,
    ResetArgs,
    SavePart,
    with_frozen_rows,
)
from marl_envs.core.keys import Frame
from marl_envs.core.layout import Layout
from marl_envs.core.masks import Masks, automatic_masks, finished_rows, may_be_set
from marl_envs.core.pending import Sent
from marl_envs.core.rules import and_not
from marl_envs.core.seeding import Seeding
from marl_envs.core.state import State


class Stage(Engine):
    """An engine that transforms the one `below` it."""

    forwards = True  # False if the stage must see a step before anything is reset
    may_end = False  # whether it can end an episode

    def __init__(self, below: Engine, layout: Layout) -> None:
        self.below = below
        self.layout = layout
        self.current = {}
        self.workers = below.workers

    @property
    def moves_waiting_rows(self) -> bool:
        """Whether the rows that this stage has ended move on beneath it, which it must hide."""
        return self.may_end and not self.below.layout.can_freeze

    @abstractmethod
    def stepped(self, after: Frame, inputs: Frame, active: Tensor | None) -> Frame:
        """Transform the result of a step."""

    @abstractmethod
    def restarted(self, first: Frame, masks: Masks | None, args: ResetArgs) -> Frame:
        """Transform the result of a reset."""

    def inputs_below(self, inputs: Frame, active: Tensor | None) -> tuple[Frame, Tensor | None]:
        return inputs, active

    def remembered(self, inputs: Frame) -> Frame:
        """What `stepped` is to be given, once `inputs_below` has returned `inputs`."""
        return inputs

    def reset_below(self, masks: Masks | None, args: ResetArgs) -> Frame:
        return self.below.reset(masks, args)

    def masks_from_below(self, masks: Masks | None, after: Frame) -> Masks | None:
        return masks

    def reset(self, masks: Masks | None, args: ResetArgs = NO_ARGS) -> Frame:
        self.current = self.restarted(self.reset_below(masks, args), masks, args)
        return self.current

    def step(self, inputs: Frame, active: Tensor | None) -> Frame:
        inputs, stepping = self.inputs_below(inputs, active)
        if stepping is not None and self.moves_waiting_rows:
            stepping = self._with_waiting_rows(stepping)
        after = self.below.step(inputs, stepping)
        self.current = self.stepped(after, self.remembered(inputs), active)
        return self.current

    def step_and_reset(self, inputs: Frame, active: Tensor | None) -> Outcome:
        if not self.forwards:
            return super().step_and_reset(inputs, active)
        inputs, stepping = self.inputs_below(inputs, active)
        outcome = self.below.step_and_reset(inputs, stepping)
        return self._lifted(outcome, self.remembered(inputs), active)

    def send(self, inputs: Frame, active: Tensor | None, chosen: list[int]) -> None:
        inputs, stepping = self.inputs_below(inputs, active)
        self.below.send(inputs, stepping, chosen)
        self._sent.add(chosen, self.remembered(inputs), active)

    def receive(self, chosen: list[int]) -> Outcome:
        return self._lifted(self.below.receive(chosen), *self._sent.take(chosen))

    def seed(self, seeding: Seeding) -> None:
        self.below.seed(seeding)

    def seed_episodes(self, seed: int, streams: Tensor) -> None:
        self.below.seed_episodes(seed, streams)

    def set_options(self, values: dict[str, Tensor], rows: Tensor) -> None:
        self.below.set_options(values, rows)

    def next_options(self) -> dict[str, Tensor]:
        return self.below.next_options()

    def state(self) -> State:
        return State({"current": self.current}, rows_are_independent=True)

    def save(self, save_part: SavePart) -> Layers:
        return self.below.save(save_part) + super().save(save_part)

    def load(self, spans: list[Any]) -> None:
        self.below.load(spans[:-1])
        super().load(spans)

    def close(self) -> None:
        self.below.close()

    @cached_property
    def _sent(self) -> Sent:
        assert self.workers is not None
        return Sent(self.workers, self.layout)

    def _with_waiting_rows(self, stepping: Tensor) -> Tensor:
        """`stepping`, and unless no row steps, the rows that only this stage has ended."""
        here = finished_rows(self.layout.tree, self.current).to(stepping.device)
        own: Tensor = and_not(here, finished_rows(self.below.layout.tree, self.below.current))
        return stepping | (own & stepping.any())

    def _still_waiting(self, first: Frame, masks: Masks | None) -> Frame:
        """A reset's result, in which the waiting rows outside `masks` show what they did."""
        if masks is None or not self.moves_waiting_rows:
            return first
        waiting = and_not(finished_rows(self.layout.tree, self.current), masks.rows())
        if not may_be_set(waiting):
            return first
        return with_frozen_rows(self.layout, first, self.current, ~waiting)

    def _lifted(self, outcome: Outcome, inputs: Frame, active: Tensor | None) -> Outcome:
        after, first, masks = outcome
        self.current = after = self.stepped(after, inputs, active)
        masks = self.masks_from_below(masks, after)
        if self.may_end:
            wanted = automatic_masks(self.layout.tree, after, active)
            extra = wanted and wanted.without(masks)
            if extra is not None:
                first, masks = self.reset_below(extra, NO_ARGS), extra.joined(masks)
        if masks is not None:
            self.current = self.restarted(first, masks, NO_ARGS)
        return Outcome(after, self.current, masks)
