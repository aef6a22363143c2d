"""A batch of shards as one engine, whatever the transport."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchrl.data import NonTensor

from marl_envs.batching.recovery import Recovery
from marl_envs.batching.transport import Calls, Transport
from marl_envs.core.alignment import align, pick
from marl_envs.core.engine import (
    NO_ARGS,
    NO_KEYS,
    FetchingEngine,
    Layers,
    Outcome,
    ResetArgs,
    SavePart,
    all_but_flags,
    lost_step,
    with_frozen_rows,
)
from marl_envs.core.errors import InputError, WorkerError
from marl_envs.core.keys import FAULTED, Key, TimeStep
from marl_envs.core.layout import flag_spec
from marl_envs.core.masks import Masks, automatic_masks
from marl_envs.core.pending import Sent, Workers
from marl_envs.core.seeding import Seeding
from marl_envs.snapshot.format import checksum
from marl_envs.snapshot.layers import Span

# A step's result, the next input unless that is the same, and the rows that took part.
_Stepped = tuple[TimeStep, TimeStep | None, Tensor | None]


class _ShardWorkers(Workers):
    def __init__(self, transport: Transport) -> None:
        super().__init__(len(transport.layouts))
        self._transport = transport

    def __getstate__(self) -> dict[str, Any]:
        """Workers' steps don't go with a copy."""
        if self._transport.in_process:
            return vars(self)
        return {**vars(self), "pending": [], "failed": set()}

    def ready(self, least: int) -> list[int]:
        try:
            return self._transport.ready(self.pending, least)
        except WorkerError as error:
            if error.worker is not None and error.worker in self.pending:
                self.pending.remove(error.worker)
                self.failed.add(error.worker)
            raise

    def raised(self) -> dict[int, WorkerError]:
        return self._transport.step_failures()


class BatchEngine(FetchingEngine):
    """With `max_restarts`, a shard that fails is rebuilt, and its rows end as "faulted".

    A large next input goes to the caller alone. Whatever needs it later asks the shards again.
    """

    workers: Workers

    def __init__(
        self, transport: Transport, device: torch.device | None, max_restarts: int | None = None
    ) -> None:
        self.transport, first = transport, transport.layouts[0]
        self._count, self._rows_each = len(transport.layouts), first.batch_size.numel()
        self._everyone: dict[int, Tensor | None] = dict.fromkeys(range(self._count))
        self.recovery = Recovery(transport, max_restarts)
        self.workers = _ShardWorkers(transport)
        self.current = {}
        self._before: TimeStep = {}
        self._woken: set[int] = set()  # by the latest step that each was sent
        # Shards whose episodes were lost, until a step has said so or a reset has replaced them.
        self._lost: set[int] = set()
        self._ahead: set[int] = set()  # shards that show a new episode which `current` doesn't
        self._stale: set[int] = set()  # lost, and given options since their new episodes started
        transport.survives = max_restarts is not None
        self.move_to(device or first.device)
        transport.start(transport.layout)
        self.spare = all_but_flags(self.layout) if transport.lends else NO_KEYS
        # Even envs that were made with one seed get streams of their own.
        self.seed(Seeding(None))

    def __getstate__(self) -> dict[str, Any]:
        """Workers' episodes don't go with a copy, so it needs a reset."""
        if self.transport.in_process:
            return vars(self)
        return {**vars(self), "_at_hand": {}, "_away": NO_KEYS, "_before": {}}

    def fetch(self) -> TimeStep:
        return self.transport.refresh("show", dict.fromkeys(range(self._count), ()))

    @property
    def is_started(self) -> bool:
        """Also while a step in which a worker raised can be finished."""
        return bool(self.at_hand or self._before)

    def move_to(self, device: torch.device) -> None:
        layouts = self.transport.layouts
        self.layout = self.transport.layout = layout = layouts[0].stacked(layouts, device)
        self._healthy: TimeStep = {}
        if self.transport.survives and (FAULTED,) not in layout.observations:
            spec = flag_spec(layout.tree.row_shape, device)
            self.layout = replace(layout, observations={**layout.observations, (FAULTED,): spec})
            self._healthy = {(FAULTED,): spec.zero()}
        # A stack of text shares its elements with the shards' time steps.
        has_text = any(isinstance(spec, NonTensor) for spec in layout.outputs.values())
        self.donates_next = not self._healthy and not has_text
        self._sent = Sent(self.workers, self.layout)
        self.current = {key: value.to(device) for key, value in self.current.items()}

    def reset(self, masks: Masks | None, args: ResetArgs = NO_ARGS) -> TimeStep:
        calls = self._reset_calls(masks, args)
        old, self.current = {} if masks is None else self.current, {}
        time_step = self.transport.refresh("reset", calls)
        if lost := set(self.recovery.recover(calls)):
            time_step = self.transport.refresh("reset", {})
            self._lost, self._ahead = self._lost | lost, self._ahead | lost
        self.recovery.note_reset(masks)
        time_step.update(self._healthy)
        if masks is None:
            self._lost, self._ahead = set(), set()
        elif self._ahead or self.workers.pending or self.workers.failed:
            # A reset may also change rows outside its mask, if they share a simulation.
            sound = self.workers.rows(self.layout, calls.keys() - self._ahead)
            anew = masks.whole_rows()
            rows = ~self.layout.step_mask_spec.zero() if sound is None else anew | sound
            time_step = {
                key: pick(align(rows, x.shape), x, old[key]) for key, x in time_step.items()
            }
            whole = self._by_shard(anew)
            self._ahead = {index for index in self._ahead if whole[index] < self._rows_each}
            self._lost &= self._ahead
        self.current = time_step
        return time_step

    def step(
        self, inputs: TimeStep, step_mask: Tensor | None, seen: Collection[int] = ()
    ) -> TimeStep:
        """If the caller is shown only the shards in `seen`, the others' faults wait."""
        self.current = self._step(inputs, step_mask, seen, then_reset=False)[0]
        return self.current

    def step_and_reset(
        self, inputs: TimeStep, step_mask: Tensor | None, seen: Collection[int] = ()
    ) -> Outcome:
        if step_mask is None and not (self._lost or self._ahead):
            self.current = self.at_hand  # enough, since no row is frozen
        return self._outcome(*self._step(inputs, step_mask, seen, then_reset=True))

    def let_go(self, keys: frozenset[Key]) -> frozenset[Key]:
        if self._lost or self._ahead:  # The shards don't show what `current` does.
            return NO_KEYS
        self.transport.let_go(keys)
        return self.forget(keys)

    def send(self, inputs: TimeStep, step_mask: Tensor | None, chosen: list[int]) -> None:
        self._fetch()
        woken = self._stepping(step_mask)
        self.transport.send(inputs, woken, then_reset=True)
        self._woken = self._woken.difference(chosen).union(woken)
        self._sent.add(chosen, {}, step_mask)

    def receive(self, chosen: list[int]) -> Outcome:
        step_mask = self._sent.take(chosen)[1]
        woken = [index for index in chosen if index in self._woken and index not in self._lost]
        self._before, self.current = self.current, {}
        after, first = self.transport.receive(woken)
        outcome = self._outcome(*self._completed(after, first, step_mask, woken, chosen, True))
        return self._with_idle_rows(outcome, self._before, chosen)

    def seed(self, seeding: Seeding) -> None:
        seedings = [seeding.of_child(index, self._rows_each) for index in range(self._count)]
        self.recovery.seedings, self.recovery.episode_seeds = seedings, []
        self.call("seed", {index: (own,) for index, own in enumerate(seedings)})

    def seed_episodes(self, seed: int, streams: Tensor) -> None:
        shards = [index for index, count in enumerate(self._by_shard(streams >= 0)) if count]
        self.call("seed_episodes", {index: (seed, streams[index]) for index in shards})
        if self.transport.survives:
            self.recovery.episode_seeds.append((seed, streams))

    def set_options(self, values: dict[str, Tensor], rows: Tensor) -> None:
        calls = {
            index: ({name: value[index] for name, value in values.items()}, rows[index])
            for index, count in enumerate(self._by_shard(rows))
            if count
        }
        self.call("set_options", calls)
        self.recovery.note_options(values, rows)
        self._stale = self._lost.intersection([*self._stale, *calls])

    def next_options(self) -> dict[str, Any]:
        own, device = self.call_all("next_options"), self.layout.device
        if self.layout.any_options:
            unset, names = np.full(self.layout.tree.row_shape[1:], None), set().union(*own)
            return {name: np.stack([x.get(name, unset) for x in own]) for name in names}
        return {
            name: torch.stack([x[name] for x in own]).to(device) for name in self.layout.options
        }

    def save(self, save_part: SavePart) -> Layers:
        calls: Calls = {i: (save_part.share(i, self._count),) for i in range(self._count)}
        try:
            shards = self.call("save", calls)
        except WorkerError as error:
            raise (error.__cause__ if isinstance(error.__cause__, InputError) else error) from None
        if self._lost or self._ahead:
            raise InputError(
                "A worker has just been restarted. Call step_and_maybe_reset or reset first."
            )
        return [[part for parts in layer for part in parts] for layer in zip(*shards, strict=True)]

    def load(self, spans: list[Span]) -> None:
        shards = range(self._count)
        calls: Calls = {i: ([span.share(i, self._count) for span in spans],) for i in shards}
        time_step = self.transport.refresh("load", calls)
        self.current = {**time_step, **self._healthy} if spans[-1].was_reset else {}
        if self.transport.survives and isinstance(spans[0], Span):  # and not some copied rows
            self.recovery.loaded = (checksum({"parts": spans[0].parts}),)
        if self.transport.survives and (self.layout.options or self.layout.any_options):
            self.recovery.forget_options()
            self.recovery.note_options(self.next_options(), ~self.layout.step_mask_spec.zero())

    def call(self, method: str, calls: Calls) -> list[Any]:
        """With restarts, a worker that has died is made anew, and is then asked once more."""
        if name := self.workers.hidden_from:
            raise InputError(
                f"{name} looks at the envs in the workers, which have reset their ended rows by "
                "the time that recv shows it the step. Put that transform inside the workers."
            )
        self._fetch()
        replies = self.transport.answers(method, calls)
        if again := {index: args for index, args in calls.items() if index not in replies}:
            for index in self.recovery.recover():  # one by one, since a later restart may fail
                self._lost, self._ahead = self._lost | {index}, self._ahead | {index}
            replies.update(zip(again, self.transport.call(method, again), strict=True))
        return [replies[index] for index in calls]

    def call_all(self, method: str, *args: Any) -> list[Any]:
        return self.call(method, dict.fromkeys(range(self._count), args))

    def close(self) -> None:
        if self._away:
            self.current = {}  # Nobody is left to ask.
        self.transport.close()

    def _fetch(self) -> None:
        """Have `current` here, before the shards are busy or can change."""
        _ = self.current

    def _step(
        self, inputs: TimeStep, step_mask: Tensor | None, seen: Collection[int], then_reset: bool
    ) -> _Stepped:
        woken = self._stepping(step_mask)
        # Empty until the step is through, so that an exception leaves the batch in need of a reset.
        self._before, self.current = self.current or self._before, {}
        after, first = self.transport.step(inputs, woken, then_reset)
        return self._completed(after, first, step_mask, woken, seen or self._everyone, then_reset)

    def _completed(
        self,
        after: TimeStep,
        first: TimeStep | None,
        step_mask: Tensor | None,
        woken: Collection[int],
        reporting: Collection[int],
        then_reset: bool,
    ) -> _Stepped:
        """Fill in the shards that were not `woken`, and end those `reporting` that were lost."""
        if self._stale:
            for index in self._stale.intersection(self._lost, reporting) if then_reset else ():
                self.recovery.start_anew(index)
            self._stale = self._stale.difference(reporting)
        layout, lost = self.layout, self._lost.union(self.recovery.recover())
        partly: set[int] = set()  # their waiting rows must not show the new episode yet
        if lost or self._ahead:
            self._lost = lost.difference(reporting)
            lost -= self._lost
            if step_mask is not None:
                counts = self._by_shard(step_mask)
                partly = {i for i in self._ahead - lost if 0 < counts[i] < self._rows_each}
            self._ahead = self._ahead.difference(woken, lost) | self._lost | partly
            if not then_reset:
                self._ahead |= lost
        if lost:
            first = self.transport.refresh("reset", {})
        if len(woken) < self._count or partly:
            moved = self.workers.rows(layout, {*woken, *lost} - partly)
            if partly and moved is not None and step_mask is not None:
                moved = moved | step_mask
            if moved is not None:
                after = with_frozen_rows(layout, after, self._before, moved)
                first = first and with_frozen_rows(layout, first, self._before, moved)
        if self._healthy:
            after.update(self._healthy)
            first = first and {**first, **self._healthy}
        if not lost:
            return after, first, step_mask
        faulted = layout.step_mask_spec.zero()
        faulted[sorted(lost)] = True
        # Only with restarts does anyone see this step, and then nothing was given away.
        invented = after | lost_step(layout, self._before, faulted)
        after = {key: pick(align(faulted, x.shape), invented[key], x) for key, x in after.items()}
        return after, first, None if step_mask is None else step_mask | faulted

    def _outcome(
        self, after: TimeStep, first: TimeStep | None, step_mask: Tensor | None
    ) -> Outcome:
        self.current = after if first is None else first
        tree = self.layout.tree
        masks = tree.nothing if first is None else automatic_masks(tree, after, step_mask)
        return Outcome(after, self.current, masks)

    def _reset_calls(self, masks: Masks | None, args: ResetArgs) -> Calls:
        kwargs = dict(args.kwargs)
        own_kwargs = kwargs.pop("list_of_kwargs", None) or [{}] * self._count
        if len(own_kwargs) != self._count:
            raise InputError(
                f"list_of_kwargs has {len(own_kwargs)} entries for {self._count} envs."
            )
        calls: Calls = {}
        parts = {} if masks is None else {p: self._by_shard(x) for p, x in masks.given.items()}
        for index in range(self._count):
            given = {p: masks.given[p][index] for p in parts if masks and parts[p][index]}
            if masks is None or given:
                data = {key: value[index] for key, value in args.data.items()}
                anew = not given or index in self.workers.failed
                calls[index] = None if anew else given, ResetArgs(data, own_kwargs[index] | kwargs)
        return calls

    def _stepping(self, step_mask: Tensor | None) -> dict[int, Tensor | None]:
        """The healthy shards with a row to step, each with its mask unless that is all true."""
        rows = self._everyone
        if step_mask is not None:
            rows = {
                index: None if count == self._rows_each else step_mask[index]
                for index, count in enumerate(self._by_shard(step_mask))
                if count
            }
        return {i: mask for i, mask in rows.items() if i not in self._lost} if self._lost else rows

    def _by_shard(self, mask: Tensor) -> list[int]:
        return mask.reshape(self._count, -1).sum(1).tolist()
