"""The protocol that every layer speaks: masked reset and masked step, over time steps."""

from __future__ import annotations

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from tensordict.utils import is_non_tensor
from torch import Tensor
from torchrl.data import NonTensor

from marl_envs.core.alignment import align, pick
from marl_envs.core.errors import ContractError, InputError, mark_late
from marl_envs.core.keys import FAULTED, Key, TimeStep
from marl_envs.core.layout import Layout
from marl_envs.core.masks import Masks, automatic_masks, cut_short, finished_starts
from marl_envs.core.non_tensors import elements
from marl_envs.core.pending import Workers
from marl_envs.core.rules import is_paid
from marl_envs.core.seeding import Seeding
from marl_envs.core.state import NotState, Rows, State

_Value = TypeVar("_Value")
MOST_RESETS = 100
# A snapshot's layers, from the inside out. Each has a part for every copy of that layer.
Layers = list[list[dict[str, Any]]]


class Scatter(Protocol):
    """Machine code for a batch's contiguous `[rows, length, ...]` tensors on the CPU.

    The functions that it makes take a time first, and check nothing: all that they are given must
    be contiguous and fit.
    """

    def copier(
        self, columns: list[Tensor], rows: int, length: int
    ) -> Callable[[int, Sequence[Tensor]], None]:
        """Copies a value into each of the columns."""

    def renumberer(
        self, ended: Tensor, rows: int, length: int, counter: Tensor
    ) -> Callable[[int, Tensor], Tensor]:
        """Copies int64 ids, with the next from `counter` where `ended`, `(*B, length, 1)`, is."""


class SavePart(Protocol):
    @property
    def backup(self) -> bool:
        """Whether the parts serve only to undo a load."""

    def __call__(self, engine: Engine) -> dict[str, Any]: ...

    def share(self, index: int, count: int) -> SavePart:
        """The same, for one of a batch's envs."""


@dataclass(frozen=True)
class ResetArgs:
    """What a caller's own `reset` passes on to TorchRL code, besides masks."""

    data: TimeStep = field(default_factory=dict)
    kwargs: dict[str, Any] = field(default_factory=dict)


NO_ARGS = ResetArgs()
NO_KEYS: frozenset[Key] = frozenset()


class Outcome(NamedTuple):
    """A step, and the reset that followed it."""

    after: TimeStep  # with rewards and the true last observations
    first: TimeStep  # the next input; it may be `after` itself if nothing was reset
    masks: Masks


class Engine(NotState, ABC):
    """One layer of an env. Its inputs have been checked against `layout`.

    A step's `inputs` are the caller's tensors: copy what you keep or hand to users' code.
    `masks=None` resets everything. `step_mask` is `(*B, 1)`, or None when every row steps.
    """

    layout: Layout
    current: TimeStep  # the latest time step; empty until the first reset, and after a failure
    workers: Workers | None = None  # if there is a batch at or below this layer that has `send`
    resets_apart = False  # `step_and_reset` is no more than a step and then a reset
    donates_next = False  # It keeps no tensor of an `Outcome`'s `after`, unless that is `first`.
    spare = NO_KEYS  # the observations that it may be able to `let_go` of
    scatter: Scatter | None = None  # if a compiler is at work here or beneath, in this process
    seeding = Seeding(None)  # the latest, in a simulator whose streams may be beyond saving
    skipped: Tensor | None = None  # the rows whose latest step a transform here or below skipped

    @property
    def at_hand(self) -> TimeStep:
        """`current`, but perhaps only its boolean tensors, if it has let go of the rest."""
        return self.current

    @property
    def is_started(self) -> bool:
        return len(self.at_hand) > 0  # torch 2.11 can't compile `bool` of a dict.

    @property
    def has_failed_inside(self) -> bool:
        """Whether the last call of an env beneath this layer failed, whoever made it."""
        return False

    @abstractmethod
    def reset(self, masks: Masks | None, args: ResetArgs = NO_ARGS) -> TimeStep:
        """Observations and flags of every row, reset or not."""

    @abstractmethod
    def step(self, inputs: TimeStep, step_mask: Tensor | None) -> TimeStep:
        """Observations, flags and rewards."""

    def step_and_reset(self, inputs: TimeStep, step_mask: Tensor | None) -> Outcome:
        after = self.step(inputs, step_mask)
        masks = automatic_masks(self.layout.tree, after, step_mask)
        return Outcome(after, self.reset_in_step(masks) if masks else after, masks)

    def reset_in_step(self, masks: Masks) -> TimeStep:
        """`reset`, within a call that has taken its step already."""
        try:
            return self.reset(masks)
        except InputError as error:
            mark_late(error)
            raise

    def let_go(self, keys: frozenset[Key]) -> frozenset[Key]:
        """These `spare` `keys`, if the caller may keep their tensors in `after` and `first`.

        Only right after a `step_and_reset` of every row, whose `first` was not its `after`.
        """
        return NO_KEYS

    def step_and_reset_into(
        self, inputs: TimeStep, step_mask: Tensor | None, after: TimeStep, first: TimeStep
    ) -> bool | None:
        """`step_and_reset` into contiguous tensors. Returns whether anything was reset.

        None, with no step, if that saves no copy.
        """
        return None

    def send(self, inputs: TimeStep, step_mask: Tensor | None, chosen: list[int]) -> None:
        """The way down of `step_and_reset`. `step_mask` has rows of the `chosen` workers only."""
        raise NotImplementedError

    def receive(self, chosen: list[int]) -> Outcome:
        """The way up, for workers that are ready. All other rows show as frozen."""
        raise NotImplementedError

    def _with_idle_rows(self, outcome: Outcome, before: TimeStep, chosen: list[int]) -> Outcome:
        """For `receive`. Other workers' rows took no step, so they still show their last pay."""
        layout = self.layout
        rows = self.workers.rows(layout, chosen) if self.workers and layout.shown_rewards else None
        if rows is None:
            return outcome
        shown = {key: x for key, x in before.items() if key in layout.shown_rewards}
        self.current = pick_rows(rows, outcome.first, shown)
        return outcome._replace(first=self.current)

    @abstractmethod
    def seed(self, seeding: Seeding) -> None: ...

    def seed_episodes(self, seed: int, streams: Tensor) -> None:
        """Have each row's next episode be the first of the row with flat index `streams`.

        `streams` is `(*B, 1)`, and negative for rows that keep their own. A simulator that draws
        for the whole batch leaves this out.
        """

    def set_options(self, values: dict[str, Tensor], rows: Tensor) -> None:
        """Only called with names from `layout.options`, unless it takes `any_options`."""
        raise NotImplementedError

    def next_options(self) -> dict[str, Tensor]:
        """The options of each row's next episode."""
        return {}

    def state(self) -> State:
        """All that this layer's later results depend on. Its rows include "current"."""
        raise InputError(
            "The env can't be saved: its simulator keeps state outside Python's attributes, "
            "tensors and NumPy arrays."
        )

    def load_state(self, rows: Rows, objects: dict[str, Any]) -> None:
        """Take back what `state` named. Mutable objects have been restored in place."""
        self.current = rows["current"]

    def save(self, save_part: SavePart) -> Layers:
        """This layer and those inside it."""
        return [[save_part(self)]]

    def load(self, spans: list[Any]) -> None:
        """`spans` has a `snapshot.layers.Span` for each layer that `save` gave."""
        spans[-1].load_into(self)

    def close(self) -> None:
        """Release what the layer holds."""


class FetchingEngine(Engine):
    """An engine that can do without part of `current`, since the layer beneath can show it again.

    Whatever needs those values has to read `current` before that layer moves.
    """

    _at_hand: TimeStep
    _away: frozenset[Key]

    @property
    def current(self) -> TimeStep:
        if self._away:
            if shown := self.fetch():
                whole = with_keys(self._at_hand, self._away, shown)
                self._at_hand.clear()  # In place, for whoever took `at_hand` to go back to.
                self._at_hand.update(whole)
            self.current = self._at_hand if shown else {}
        return self._at_hand

    @current.setter
    def current(self, time_step: TimeStep) -> None:
        self._at_hand, self._away = time_step, NO_KEYS

    @property
    def at_hand(self) -> TimeStep:
        return self._at_hand

    @abstractmethod
    def fetch(self) -> TimeStep:
        """The time step beneath; empty if that layer needs a reset."""

    def forget(self, keys: frozenset[Key]) -> frozenset[Key]:
        if keys:
            self._at_hand, self._away = without_keys(self._at_hand, keys), keys
        return keys


def all_but_flags(layout: Layout) -> frozenset[Key]:
    """What an engine may spare. Every layer goes on reading the boolean tensors."""
    return frozenset(
        key
        for key, spec in layout.observed.items()
        if not isinstance(spec, NonTensor) and spec.dtype != torch.bool
    )


def without_keys(values: dict[Key, _Value], keys: frozenset[Key]) -> dict[Key, _Value]:
    rest = values.copy()
    for key in keys:
        del rest[key]
    return rest


def with_keys(own: TimeStep, keys: frozenset[Key], source: TimeStep) -> TimeStep:
    """`own` with `source`'s values at `keys`. Users may join the entries, so their order stays."""
    return {key: x for key, x in source.items() if key in keys or key in own} | own


def no_row_stepped(layout: Layout, before: TimeStep) -> TimeStep:
    """The result of a step that every row sat out."""
    return {**before, **layout.no_rewards}


def warn_if_stuck(layout: Layout, cancelled: Tensor) -> None:
    """`cancelled` has the rows whose ending a transform has cleared."""
    if layout.stays_ended and cancelled.any():
        warnings.warn(
            "A transform has cancelled an ending, but this simulator can't go on after one. The "
            "row stands still and earns 0 until it is reset. Turn the ending off in the simulator.",
            stacklevel=1,
        )


def lost_step(layout: Layout, before: TimeStep, faulted: Tensor) -> TimeStep:
    """What the `faulted` rows show for a step that their worker's fault has lost."""
    return {**cut_short(layout.tree, no_row_stepped(layout, before)), (FAULTED,): faulted}


def payees(layout: Layout, before: TimeStep, key: Key, shape: torch.Size) -> Tensor | None:
    """Who is paid for the step after `before`, fitted to the value at `key`; None for everyone."""
    level = layout.tree.owner(key)
    if level is None or not level.has_alive:
        return None
    agents = before[level.alive]
    if level.rewards_after_death:
        agents = is_paid(agents, before[level.done], layout.pays_dead(level))
    return layout.tree.fit(agents, key, shape)


def paid(layout: Layout, key: Key, reward: Tensor, before: TimeStep) -> Tensor:
    """The reward at `key`, with 0 for the agents that are not paid for the step after `before`."""
    agents = payees(layout, before, key, reward.shape)
    return reward if agents is None else torch.where(agents, reward, layout.no_rewards[key])


def with_frozen_rows(
    layout: Layout, after: TimeStep, before: TimeStep, step_mask: Tensor
) -> TimeStep:
    """`after`, in which the rows that did not step show `before` and earn nothing."""
    return pick_rows(step_mask, after, {**before, **layout.no_rewards})


def pick_rows(rows: Tensor, chosen: TimeStep, other: TimeStep) -> TimeStep:
    """`chosen`, with the values that `other` has for its keys outside `rows`."""
    time_step = dict(chosen)
    masks: dict[int, Tensor] = {}  # by rank
    for key, value in chosen.items():
        if (old := other.get(key, value)) is not value:
            if (rank := value.ndim) not in masks:
                masks[rank] = align(rows, value.shape)
            time_step[key] = pick(masks[rank], value, old)
    return time_step


def rows_that_differ(one: TimeStep, other: TimeStep, rows: int) -> NDArray[np.bool_]:
    """By flat index, in the tensors and text that both have. NaN equals NaN."""
    differ = np.zeros(rows, bool)
    for key in one.keys() & other.keys():
        if isinstance(now := one[key], Tensor):
            old = other[key].to(now.device)
            same = ((now == old) | (now.isnan() & old.isnan())).numpy(force=True)
        elif is_non_tensor(now):
            pairs = zip(elements(now), elements(other[key]), strict=True)
            same = np.array([not isinstance(x, str) or x == y for x, y in pairs])
        else:
            continue
        differ |= ~same.reshape(rows, same.size // rows).all(1)
    return differ


def reset_finished(
    layout: Layout, reset: Callable[[Masks], TimeStep], time_step: TimeStep, masks: Masks | None
) -> TimeStep:
    """Reset again wherever an episode that `masks` started is over before its first step."""
    for _ in range(MOST_RESETS):
        masks = finished_starts(layout.tree, time_step, masks)
        if not masks:
            return time_step
        time_step = reset(masks)
    row = int(masks.rows().flatten().nonzero()[0]) if masks else 0
    raise ContractError(
        f"Row {row} was already done at the start of {MOST_RESETS} episodes in a row. "
        "Check that the env's reset clears what its done flags depend on."
    )
